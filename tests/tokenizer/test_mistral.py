"""Mistral's own files in llama.cpp, against mistral-common."""

import importlib
import shutil
import sys

import pytest

from fixtures.corpus import CORPUS
from fixtures.quantised import PRODUCERS
from fixtures.tokenizers import TEKKEN_PATTERN, added_token, write_tiny_tekken
from tests.tokenizer.builders import configure, editing, load, train_sentencepiece
from tests.tokenizer.publishers import TEKKEN_THOUSANDS, mistral_file
from tokenizer import TokenizerError

pytestmark = pytest.mark.family("mistral")

SPECIALS = ["<unk>", "<s>", "</s>", "[INST]", "<SPECIAL_4>", "<pad>", "[THINK]"]


@pytest.fixture
def mistral_common(monkeypatch):
    """Imports one of its tokenizer modules."""
    mistral_file("")
    monkeypatch.setattr(sys, "path", [*sys.path, str(PRODUCERS)])
    return lambda name: importlib.import_module(f"mistral_common.tokens.tokenizers.{name}")


def assert_matches(source, vocabulary, runtime, special_count):
    assert vocabulary.warnings == ()
    assert runtime.disagreements(lambda text: source.encode(text, bos=True, eos=False), [*CORPUS, "1231200"]) == []
    specials = "".join(map(source.id_to_piece, range(special_count)))
    assert runtime.encode(specials, add_special=False) == list(range(special_count))
    assert runtime.stop_ids() == {source.eos_id}


def test_a_published_tekken_matches_mistral_common(mistral_common, tmp_path, llama):
    path = shutil.copyfile(mistral_file("tekken_240911.json"), tmp_path / "tekken.json")
    vocabulary = load(tmp_path, 131072)
    assert_matches(mistral_common("tekken").Tekkenizer.from_file(path), vocabulary, llama(vocabulary), 1000)


@pytest.mark.parametrize(
    ("version", "specials", "pattern"),
    [
        ("v3", None, TEKKEN_PATTERN),
        ("v7", None, TEKKEN_PATTERN),
        *((version, SPECIALS, TEKKEN_PATTERN) for version in ("v7", "v11", "v13")),
        ("v15", SPECIALS, TEKKEN_THOUSANDS),
    ],
    ids=lambda value: str(value)[:3],
)
def test_each_version_of_tekken(version, specials, pattern, mistral_common, tmp_path, llama):
    write_tiny_tekken(tmp_path, version, specials)
    with editing(tmp_path / "tekken.json") as document:
        document["config"]["pattern"] = pattern
    source = mistral_common("tekken").Tekkenizer.from_file(tmp_path / "tekken.json")
    vocabulary = load(tmp_path, 300)
    assert_matches(source, vocabulary, llama(vocabulary), 30)
    assert vocabulary.special_ids == {"bos": 1, "eos": 2, "unknown": 0, "padding": source.pad_id}


@pytest.mark.parametrize("ending", ["v1", "v2", "v3", "v7", "v7m1"])
def test_a_published_sentencepiece_model(ending, mistral_common, tmp_path, llama):
    (published,) = mistral_file("").glob(f"*.model.{ending}")
    path = shutil.copyfile(published, tmp_path / f"tokenizer.model.{ending}")
    source = mistral_common("sentencepiece").SentencePieceTokenizer(path)
    vocabulary = load(tmp_path, source.n_words)
    assert_matches(source, vocabulary, llama(vocabulary), 3 if ending == "v1" else 700)


def test_which_file_wins(tiny):
    (tiny / "tokenizer_config.json").write_text('{"eos_token": "e"}')
    (tiny / "tokenizer.model.v7").write_bytes(b"an older version")
    (tiny / "tokenizer.model.v11").write_bytes(train_sentencepiece())
    assert load(tiny, 400, prefers_mistral=True).model == "llama"
    write_tiny_tekken(tiny)
    assert load(tiny, prefers_mistral=True).pre == "tekken"
    assert load(tiny).pre == "llama-bpe"
    assert "tekken.json" in load(tiny).notes[0]


def test_a_config_may_rename_only_the_fillers(tmp_path):
    write_tiny_tekken(tmp_path, "v13", SPECIALS)
    names = {3: "<|user|>", 4: "<|im_start|>", 20: "<|im_end|>"}
    configure(tmp_path, added_tokens_decoder={index: {"content": text} for index, text in names.items()})
    vocabulary = load(tmp_path)
    assert [vocabulary.tokens[index] for index in names] == ["[INST]", "<|im_start|>", "<|im_end|>"]
    assert ["<|user|>" in warning for warning in vocabulary.warnings] == [True]


@pytest.mark.parametrize(("version", "pre"), [("4.50.0", "tekken"), ("5.1.0", "llama-bpe")])
def test_fix_mistral_regex_counts_where_transformers_applies_it(version, pre, tiny):
    with editing(tiny / "tokenizer.json") as document:
        document["model"]["vocab"] |= {f"<{index}>": index for index in range(300, 100_300)}
        document["added_tokens"].append(added_token(100_300, "[INST]"))
    configure(tiny, fix_mistral_regex=True)
    assert load(tiny, 100_301, {"model_type": "mistral3", "transformers_version": version}).pre == pre


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file["config"].update(version="v13"), "special_tokens"),
        (lambda file: file["config"].update(pattern=r"\w+"), "--tokenizer-pre"),
        (lambda file: file["config"].update(default_vocab_size=310), "280 tokens"),
        (lambda file: file["config"].update(default_num_special_tokens=3), "more than"),
        (lambda file: file["vocab"].pop(7), "entry 7"),
        (lambda file: file["vocab"][7].update(token_bytes="!"), "base64"),
        (lambda file: file["vocab"][7].update(token_bytes="AA=="), "repeats"),
        (lambda file: file.update(special_tokens=[{"rank": 1, "token_str": "<s>"}]), "count up"),
    ],
)
def test_a_tekken_that_is_refused(change, message, tmp_path):
    write_tiny_tekken(tmp_path)
    with editing(tmp_path / "tekken.json") as document:
        change(document)
    with pytest.raises(TokenizerError, match=f"(?s)tekken.json.*{message}"):
        load(tmp_path)
