"""What `make bench` does with its figures. Its cases are stood in for by commands that print their own."""

import re
import subprocess
import sys

import pytest
import typer

from convert.cli.commands import app
from tests.benchmark import __main__ as benchmark
from tests.benchmark import report
from tests.benchmark.measure import Case

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")
PEERS = ["--native", "bin", "--peer", "peer"]


def taking(name, seconds, *rest):
    return Case(name, ["echo", seconds, 100], *rest, times_itself=True)


def sound_cases(_):
    yield (limit := taking("the limit", 2))
    yield taking("ours", 3, limit, 2)


@pytest.fixture
def page(tmp_path, monkeypatch):
    copy = tmp_path / "benchmarks.md"
    copy.write_text(report.PAGE.read_text())
    monkeypatch.setattr(report, "PAGE", copy)
    return copy


@pytest.fixture
def exit_code(page, tmp_path, monkeypatch):
    def run(arguments, **groups):
        monkeypatch.setattr(benchmark, "GROUPS", dict.fromkeys(benchmark.CPU_GROUPS, sound_cases) | groups)
        monkeypatch.setattr(sys, "argv", ["bench", "--ram-disk", str(tmp_path), "--rounds", "1", *arguments])
        with pytest.raises(SystemExit) as exit_:
            benchmark.main()
        return exit_.value.code

    return run


def test_the_page_has_a_row_for_every_command():
    page = report.PAGE.read_text()
    for command in typer.main.get_command(app).commands:
        assert re.search(rf"^\| `{command}[` ][^|]*\| [\d.]+ \| \S[^|]* \|", page, re.MULTILINE), command


def test_a_whole_run_replaces_every_table_and_nothing_else(page, exit_code):
    before = page.read_text()
    assert exit_code(PEERS) == 0
    after = page.read_text()
    assert after.count("| ours | 3.00 | 1.50 times the limit | 100 |\n") == len(benchmark.CPU_GROUPS)
    assert "`cat` |" not in after
    tables = re.compile(r"<!-- bench.*?<!-- end -->", re.DOTALL)
    assert tables.split(after) == tables.split(before)


@pytest.mark.parametrize("arguments", [PEERS[:2], PEERS[2:], [*PEERS, "--groups", "cold"], [*PEERS, "--only", "ours"]])
def test_a_part_of_a_run_leaves_the_page(arguments, page, exit_code):
    before = page.read_text()
    assert (exit_code(arguments), page.read_text()) == (0, before)


def test_a_missed_target_shows_in_the_terminal_and_the_exit_code(page, exit_code, capsys):
    limit = taking("the limit", 2)
    assert exit_code(PEERS, cold=lambda _: [limit, taking("slow", 5, limit, 2)]) == 1
    assert "| slow | 5.00 | 2.50 times the limit | 100 | 2 times: MISSED |" in capsys.readouterr().out
    assert "| slow | 5.00 | 2.50 times the limit | 100 |\n" in page.read_text()


def test_a_failure_costs_only_its_own_figures(page, exit_code):
    peer = Case("the peer", ["false"])
    assert exit_code(PEERS, cold=lambda _: [peer, taking("beside it", 5, peer, 2)]) == 1
    assert "| the peer | failed |  |  |\n| beside it | 5.00 |  | 100 |\n" in page.read_text()
    assert page.read_text().count("| ours | 3.00 |") == len(benchmark.CPU_GROUPS) - 1


def test_a_small_program_is_not_given_the_peak_of_the_benchmark(tmp_path):
    program = """
import pathlib, sys
from tests.benchmark.measure import Case, run_once
ballast = b"x" * 50_000_000
for command in (["true"], [sys.executable, "-c", "b'x' * 200_000_000"]):
    print(run_once(Case("", command), pathlib.Path(sys.argv[1]))[1])
"""
    # Under a shell, so that it does not start from the peak of pytest.
    command = ["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", program, tmp_path / "output"]
    small, large = map(float, subprocess.check_output(command, cwd=report.PAGE.parents[1]).split())
    assert small == 0
    assert 200 < large < 240


def test_a_table_that_the_run_lacks_is_not_left_among_new_ones():
    with pytest.raises(ValueError, match="machine"):
        report.with_sections(report.PAGE.read_text(), dict.fromkeys(benchmark.CPU_GROUPS, "NEW"))
