"""Files as people keep them give the same result; damaged ones give a result or our own error."""

import codecs
import contextlib
import json
import math
import re
import shutil
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from convert.containers.jsonfile import read_object
from fixtures.tokenizers import write_json, write_tiny_tekken, write_tiny_tokenizer
from tests.support.real import ROOT
from tests.support.waiting import run_program
from tests.tokenizer.builders import (
    convert_to_vocab_and_merges,
    editing,
    load,
    sentencepiece_style_document,
    train_sentencepiece,
    write_small_tiktoken,
)
from tokenizer import TOKENIZER_FILES, TokenizerError, files

SIZE = 480  # room for the special tokens of every format
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 7\n"
FILES = [
    ("byte-level", "tokenizer.json"),
    ("byte-level", "tokenizer_config.json"),
    ("byte-level", "generation_config.json"),
    ("byte-level", "chat_template.jinja"),
    ("byte-level", "additional_chat_templates/tool_use.jinja"),
    ("sentencepiece-style", "tokenizer.json"),
    ("sentencepiece-style", "chat_template.json"),
    ("sentencepiece", "tokenizer.model"),
    ("vocab", "vocab.json"),
    ("vocab", "merges.txt"),
    ("vocab", "added_tokens.json"),
    ("vocab", "special_tokens_map.json"),
    ("tiktoken", "tiktoken.model"),
    ("tiktoken", "tokenizer_config.json"),
    ("hunyuan", "hy.tiktoken"),
    ("tekken", "tekken.json"),
    ("versioned", "tokenizer.model.v3"),
]
JSON_FILES = [entry for entry in FILES if entry[1].endswith(".json")]
SEEDED = settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("kinds")
    for kind, name in FILES:
        (root / kind / name).parent.mkdir(parents=True, exist_ok=True)
    write_tiny_tokenizer(root / "byte-level")
    write_json(root / "byte-level/generation_config.json", {"eos_token_id": [1, 5], "pad_token_id": 0})
    (root / "byte-level/chat_template.jinja").write_text("a\nb\n")
    (root / "byte-level/additional_chat_templates/tool_use.jinja").write_text("c\nd\n")
    template = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"<s>": {"ids": [1]}},
    }
    document = sentencepiece_style_document(post_processor=template)
    write_json(root / "sentencepiece-style/tokenizer.json", document)
    named = [{"name": "default", "template": "a"}]
    write_json(root / "sentencepiece-style/chat_template.json", {"chat_template": named})
    (root / "sentencepiece/tokenizer.model").write_bytes(train_sentencepiece())
    write_tiny_tokenizer(root / "vocab")
    convert_to_vocab_and_merges(root / "vocab")
    write_json(root / "vocab/added_tokens.json", {"<pad>": 300})
    write_json(root / "vocab/special_tokens_map.json", {"pad_token": {"content": "<pad>"}})
    write_small_tiktoken(root / "tiktoken")
    shutil.copyfile(root / "tiktoken/tiktoken.model", root / "hunyuan/hy.tiktoken")
    write_tiny_tekken(root / "tekken", "v13", ["<unk>", "<s>", "</s>"])
    shutil.copyfile(root / "sentencepiece/tokenizer.model", root / "versioned/tokenizer.model.v3")
    return root


@contextlib.contextmanager
def restoring(path):
    original = path.read_bytes()
    try:
        yield original
    finally:
        path.unlink()
        path.write_bytes(original)


def assert_sound_or_refused(folder, config=None):
    try:
        vocabulary = load(folder, SIZE, config)
    except TokenizerError as error:
        str(error).encode()
        return
    # What llama.cpp would abort on, or GGUF could not store.
    assert len(set(vocabulary.tokens)) == len(vocabulary.token_types) == SIZE
    assert all(token and "\0" not in token for token in vocabulary.tokens)
    assert all(0 <= token_id < SIZE for token_id in vocabulary.special_ids.values())
    assert "bos" in vocabulary.special_ids or not vocabulary.add_bos
    assert not any("\n" in line for line in vocabulary.warnings + vocabulary.notes)
    json.dumps(vocabulary.metadata(), ensure_ascii=False).encode()


def test_every_file_that_may_be_read_is_covered():
    assert {name.replace("tool_use", "*").replace("v3", "v*") for _, name in FILES} == set(TOKENIZER_FILES)


@pytest.mark.parametrize(("kind", "name"), [entry for entry in FILES if "tokenizer.model" not in entry[1]])
def test_a_bom_and_crlf_change_nothing(kind, name, root):
    expected = load(root / kind, SIZE)
    with restoring(root / kind / name) as original:
        (root / kind / name).write_bytes(codecs.BOM_UTF8 + original.replace(b"\n", b"\r\n"))
        assert load(root / kind, SIZE) == expected


@pytest.mark.parametrize(("kind", "name"), JSON_FILES)
def test_ids_written_as_floats_change_nothing(kind, name, root):
    expected = load(root / kind, SIZE)
    with restoring(root / kind / name) as original:
        write_json(root / kind / name, json.loads(original, parse_int=float))
        assert repr(load(root / kind, SIZE).metadata()) == repr(expected.metadata())


@pytest.mark.parametrize(("kind", "name"), JSON_FILES)
def test_utf_16_changes_nothing(kind, name, root):
    expected = load(root / kind, SIZE)
    with restoring(root / kind / name) as original:
        (root / kind / name).write_bytes(original.decode().encode("utf-16"))
        assert load(root / kind, SIZE) == expected


def test_only_a_true_lone_surrogate_is_refused_and_only_in_a_tokenizer(tiny):
    (tiny / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|eos|>", "chat_template": "\\ud800 🙂"}))
    assert load(tiny).chat_templates == {"default": "\\ud800 🙂"}
    (tiny / "config.json").write_text(json.dumps({"_name_or_path": "caf\udce9", "a": math.inf}), encoding="utf-16")
    assert read_object(tiny / "config.json") == {"_name_or_path": "caf\udce9", "a": math.inf}


def test_the_largest_vocabulary_loads_and_a_larger_one_is_refused(tiny):
    assert len(load(tiny, 4_194_304).tokens) == 4_194_304
    with pytest.raises(TokenizerError, match="vocab_size"):
        load(tiny, 4_194_305)


def test_infinity_and_nulls_change_nothing(tiny):
    expected = load(tiny)
    with editing(tiny / "tokenizer_config.json") as config:
        config |= {"model_max_length": math.inf, "unk_token": None, "additional_special_tokens": None}
    assert load(tiny, config={"eos_token_id": None, "text_config": None, "bos_token_id": [None]}) == expected


@pytest.mark.parametrize(("kind", "name"), FILES)
def test_lfs_pointers_and_dangling_links_are_named(kind, name, root):
    path = root / kind / name
    with restoring(path):
        path.write_bytes(LFS_POINTER)
        with pytest.raises(TokenizerError, match=f"{path.name} is a Git LFS pointer"):
            load(root / kind, SIZE)
        path.unlink()
        path.symlink_to("gone")
        with pytest.raises(TokenizerError, match=f"{path.name} is a link to a missing file"):
            load(root / kind, SIZE)


@pytest.mark.parametrize("content", [b"", b"[]", b'{"a": ' * 100_000, b'{"a": "\\ud800"}', b'{"a": "\xff"}'], ids=len)
def test_malformed_json_is_refused_by_name(content, root):
    for kind, name in JSON_FILES:
        with restoring(root / kind / name):
            (root / kind / name).write_bytes(content)
            with pytest.raises(TokenizerError, match=re.escape(name)):
                load(root / kind, SIZE)


@pytest.mark.parametrize("token_id", [10**18, 10**400, -1, 1.5, math.nan, "7", None, True, 5], ids=repr)
def test_impossible_ids_are_refused(token_id, tiny):
    with editing(tiny / "tokenizer.json") as document:
        document["model"]["vocab"]["odd"] = token_id
    with pytest.raises(TokenizerError, match=r"tokenizer.json.*'odd'"):
        load(tiny)


def test_limits_and_missing_files(tiny, tmp_path, monkeypatch):
    with pytest.raises(TokenizerError, match="vocab_size"):
        load(tiny, 10**12)
    with pytest.raises(TokenizerError, match="has no tokenizer"):
        load(tmp_path)
    (tmp_path / "tokenizer.json").mkdir()
    with pytest.raises(TokenizerError, match="not a regular file"):
        load(tmp_path)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1000)
    with pytest.raises(TokenizerError, match="larger than the limit"):
        load(tiny)


def test_a_truncated_sentencepiece_model(root):
    path = root / "sentencepiece/tokenizer.model"
    with restoring(path) as original:
        for length in range(0, len(original), 211):
            path.write_bytes(original[:length])
            with pytest.raises(TokenizerError, match="truncated"):
                load(path.parent, SIZE)


@pytest.mark.parametrize(("kind", "name"), FILES)
@SEEDED
@given(position=st.floats(0, 1), removed=st.sampled_from([0, 1, 2, 9, 10**6]), inserted=st.binary(max_size=3))
def test_damaged_bytes_load_or_are_refused(kind, name, root, position, removed, inserted):
    with restoring(root / kind / name) as original:
        start = int(position * len(original))
        (root / kind / name).write_bytes(original[:start] + inserted + original[start + removed :])
        assert_sound_or_refused(root / kind)


_SCALARS = st.sampled_from(
    [
        None,
        True,
        -1,
        0,
        1,
        300,
        10**30,
        0.5,
        math.inf,
        "",
        " ",
        "\n",
        "\0",
        "\ud800",
        "e",
        "e e",
        "<s>",
        "<|eos|>",
    ]
)
_KEYS = st.sampled_from(["", "0", "type", "content", "id", "eos_token_id", "bos_token_id", "model_type"])
_VALUES = st.recursive(
    _SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=2),
    max_leaves=3,
)


def _places(node):
    """Every container and key in a document; of a long container, only the first few."""
    keys = list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else []
    for key in keys[: 3 if len(keys) > 20 else None]:
        yield node, key
        yield from _places(node[key])


@pytest.mark.parametrize(("kind", "name"), JSON_FILES)
@SEEDED
@given(data=st.data())
def test_damaged_json_values_load_or_are_refused(kind, name, root, data):
    with restoring(root / kind / name) as original:
        document = json.loads(original)
        places = list(_places(document))
        container, key = places[data.draw(st.integers(0, len(places) - 1))]
        container[key] = data.draw(_VALUES)
        (root / kind / name).write_text(json.dumps(document, indent=2))
        assert_sound_or_refused(root / kind)


@SEEDED
@given(config=st.dictionaries(_KEYS | st.just("text_config"), _VALUES))
def test_a_damaged_model_config_loads_or_is_refused(root, config):
    assert_sound_or_refused(root / "byte-level", config)


def test_the_usual_path_imports_nothing_heavy(tiny):
    program = (
        "import pathlib, sys, tokenizer\n"
        "tokenizer.load_vocabulary(pathlib.Path(sys.argv[1]), size=300, model_config={})\n"
        "assert not {'google.protobuf', 'tokenizers', 'torch', 'transformers'} & set(sys.modules)"
    )
    run_program([sys.executable, "-c", program, tiny], cwd=ROOT, check=True)
