"""`rank_pattern` and `alpha_pattern` against PEFT's own matching, and the work that they take."""

import re
import resource
import sys
from itertools import product

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from convert import InputError
from convert.lora.config import PatternTable
from tests.support.command import ENVIRONMENT
from tests.support.waiting import run_program

ATOMS = st.sampled_from(["a", "b", "1", ".", r"\.", r"\d", r"\w", "[ab]", "[^.]", "[].]", r"\x61", ".*", "^", "$", "{"])
REPEATS = ["*", "+", "?", "*?", "{2}", "{1,2}", "{,1}", "{2,}"]
PATHS = ["".join(each) for length in range(1, 5) for each in product("ab1.", repeat=length)]


def compound(inner):
    return st.one_of(
        st.builds("{}{}".format, inner, inner),
        st.builds("{}|{}".format, inner, inner),
        st.builds("({}{})".format, st.sampled_from(["", "?:", "?=", "?!"]), inner),
        st.builds("({}){}".format, inner, st.sampled_from(REPEATS)),
        st.builds("{}{}{}".format, inner, st.sampled_from(["a", r"\."]), st.sampled_from(REPEATS)),
        st.builds("(?<{}a){}".format, st.sampled_from("=!"), inner),
    )


KEYS = st.lists(ATOMS, max_size=4).map("".join) | st.recursive(ATOMS, compound, max_leaves=5)


@settings(max_examples=200, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(KEYS, min_size=1, max_size=4))
def test_the_first_match_is_pefts(keys):
    from peft.utils.other import get_pattern_key

    values = {key: number for number, key in enumerate(keys)}
    table = PatternTable(values, None, "here")
    for path in PATHS:
        assert table.value_for(path) == values.get(get_pattern_key(values, path)), path


@pytest.mark.parametrize("key", ["(", "a**", r"(a)\1", "(?i:a)", "a*+", "a{99999999999}", "(" * 3000 + ")" * 3000])
def test_what_cannot_be_matched_is_refused(key):
    with pytest.raises(InputError, match="here: the regular expression"):
        PatternTable({key: 1}, 0, "here")


@pytest.mark.filterwarnings("ignore:Possible nested set")
@pytest.mark.parametrize("key", ["ab{e}", "(?:ab){e<=1}", "[[:alpha:]]", "[^[:digit:]]", r"a\N{DIGIT ONE}", "ab{,}"])
def test_what_only_the_regex_package_knows_means_what_it_means_to_re(key):
    table = PatternTable({key: True}, False, "here")
    for path in [*PATHS, "ab{e}", "ab{e<=1}", ":]", "a]", "x]"]:
        assert table.value_for(path) == bool(re.match(rf"(.*\.)?({key})$", path)), path


def test_exponential_backtracking_is_given_up(monkeypatch):
    """No machine tries 2**200 ways in the time allowed, and a slow one only gives up after fewer."""
    monkeypatch.setattr("convert.lora.config._SECONDS_AT_FIRST", 0.05)
    with pytest.raises(InputError, match="too much work"):
        PatternTable({r"(.|.)*\d": 1}, 0, "here").value_for("a" * 200)


@pytest.mark.parametrize("key", ["(((((.?){99}){99}){99}){99}){99}", "(" * 40 + "a" + ")+" * 40, "a{4000000000}"])
def test_repeats_that_would_fill_the_memory_are_refused_before_they_are_compiled(key):
    with pytest.raises(InputError, match="too much work"):
        PatternTable({key: 1}, 0, "here")


def match_large_tables():
    matrices = [(layer, expert) for layer in range(100) for expert in range(500)]
    paths = [f"model.layers.{layer}.mlp.experts.{expert}.up_proj" for layer, expert in matrices]
    for spelled in (str, re.escape):
        table = PatternTable({spelled(path): path for path in paths}, None, "here")
        assert list(map(table.value_for, paths)) == paths

    table = PatternTable({rf"layers\.{number}\..*(up|down)_proj": number for number in range(768)}, None, "here")
    assert [table.value_for(f"model.layers.{number}.mlp.up_proj") for number in range(768)] == list(range(768))


def test_large_tables_do_not_hang():
    """They take a few seconds. Trying every key on every module would take hours."""
    run_program(
        [sys.executable, "-c", f"from {__name__} import match_large_tables; match_large_tables()"],
        env=ENVIRONMENT,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (300, 300)),
        check=True,
    )
