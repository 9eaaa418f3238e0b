"""A new family touches only arch/, so no module of convert/ may name one, even in a comment."""

import re

import pytest

from arch.families import BY_CLASS, BY_GGUF_ARCHITECTURE, BY_MODEL_TYPE
from arch.ollama import DIALECTS
from tests.support.real import ROOT

pytestmark = pytest.mark.quick

BRANDS = ("deepseek", "ernie", "gemma", "glm", "granite", "hunyuan", "kimi", "minimax", "qwen")
NAMES = {*BY_GGUF_ARCHITECTURE, *BY_CLASS, *BY_MODEL_TYPE, *DIALECTS, *BRANDS}
# These two also name llama.cpp's programs and a vendor's file format, so only strings and keys count.
AMBIGUOUS = {"llama", "mistral"}
ANYWHERE = "|".join(map(re.escape, sorted(NAMES - AMBIGUOUS, key=len, reverse=True)))
PATTERN = re.compile(rf"""(?<![a-z])(?i:{ANYWHERE})(?![a-z])|["'](?:{"|".join(AMBIGUOUS)})(?:["']|\.(?!cpp))""")


def test_no_module_of_convert_names_a_family():
    paths = sorted((ROOT / "convert").rglob("*.py"))
    found = {str(path.relative_to(ROOT)): PATTERN.findall(path.read_text(encoding="utf-8")) for path in paths}

    assert paths
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "line", ['== "llama"', '"llama.block_count"', "_GEMMA_GATE", "# as gpt-oss does", "OlmoeForCausalLM", "'mistral'"]
)
def test_a_planted_name_is_found(line):
    assert PATTERN.search(line)
