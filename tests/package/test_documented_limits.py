"""The table of limits in the docs is that of the code."""

import re

import pytest

from arch.base import config
from convert.chat import sandbox
from convert.containers import gguf_file, jsonfile, safetensors_file
from convert.model import front_matter
from convert.sources import shards
from fixtures.edit import editing_json
from tests.support.command import refusal
from tests.support.real import ROOT
from tokenizer import files
from tokenizer.files import MAX_DEPTH

LIMITS = {
    "A safetensors header": [safetensors_file.MAX_HEADER_BYTES, safetensors_file.MAX_HEADER_VALUES],
    "Axes of a tensor": [safetensors_file.MAX_AXES],
    "Tensors in a checkpoint": [shards.MAX_TENSORS],
    "An index": [shards.MAX_INDEX_BYTES],
    "A config file": [jsonfile.MAX_CONFIG_BYTES, jsonfile.MAX_CONFIG_VALUES, MAX_DEPTH],
    "A tokenizer file": [files.MAX_FILE_BYTES, files.JSON_LIMITS.values, files.JSON_LIMITS.depth],
    "A model card's front matter": [front_matter.MAX_FRONT_MATTER],
    "A chat template": [sandbox.MAX_SOURCE_CHARACTERS, sandbox.MAX_CODE_TOKENS, sandbox.MAX_PROMPT_CHARACTERS],
    "The header of a GGUF file that is read": [
        gguf_file.MAX_HEADER_BYTES,
        gguf_file.MAX_ENTRIES,
        gguf_file.MAX_ITEMS,
        gguf_file.MAX_NESTING,
    ],
    "Layers": [config.MAX_LAYERS],
    "Experts": [config.MAX_EXPERTS],
    "Attention heads": [config.MAX_HEADS],
    "Any width": [config.MAX_WIDTH],
    "Vocabulary": [files.MAX_VOCABULARY_SIZE],
}


def documented():
    section = (ROOT / "docs" / "guarantees.md").read_text().partition("## Limits")[2]
    rows = re.findall(r"^\| (.*) \| (\d.*) \|$", section, re.MULTILINE)
    return {what: [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", limit)] for what, limit in rows}


def test_the_documented_limits_are_those_of_the_code():
    assert documented() == LIMITS


@pytest.mark.parametrize(
    ("what", "key"),
    [
        ("Vocabulary", "vocab_size"),
        ("Layers", "num_hidden_layers"),
        ("Experts", "n_routed_experts"),
        ("Attention heads", "num_attention_heads"),
        ("Any width", "hidden_size"),
    ],
)
def test_one_past_a_limit_is_refused_by_it(what, key, model):
    (limit,) = documented()[what]
    with editing_json(model / "config.json") as document:
        document[key] = limit + 1
    message = refusal(model, "--vocab-only")
    assert key in message
    assert str(limit) in message


def test_the_largest_vocabulary_is_taken(model, monkeypatch):
    class ReachedError(Exception):
        pass

    def reach(source, settings, size, findings):
        raise ReachedError(size)

    monkeypatch.setattr("tokenizer.vocabulary.build_token_table", reach)  # padding it would take seconds
    (limit,) = documented()["Vocabulary"]
    with editing_json(model / "config.json") as document:
        document["vocab_size"] = limit
    with pytest.raises(ReachedError, match=str(limit)):
        refusal(model, "--vocab-only")
