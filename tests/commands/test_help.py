"""--help lists each command with a whole summary, and gives an example of each."""

import re
import shlex

import pytest
from typer.main import get_command

from convert.cli.commands import app
from tests.support.command import run

COMMANDS = get_command(app).commands


@pytest.mark.parametrize("columns", [50, 80])
def test_no_summary_is_cut_off(columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    listing = run(command="--help").stdout.partition("Commands:\n")[2]
    summaries = dict(re.findall(r"^  (\S+) +(.*(?:\n   .*)*)", listing, re.MULTILINE))
    assert summaries.keys() == COMMANDS.keys()
    for name, summary in summaries.items():
        assert summary.split() == COMMANDS[name].help.split()


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_an_example_that_parses(name):
    program, command, *arguments = shlex.split(run("--help", command=name).stdout.partition("\nExample:\n")[2])
    assert (program, command) == ("moe2gguf", name)
    context = COMMANDS[name].make_context(name, list(arguments))  # it raises for a wrong or missing argument
    assert arguments[0].startswith("--") or arguments[0] in str(context.params)
