"""Gemma 4's own kind of tokenizer."""

import json

import pytest
from gguf import TokenType
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import GemmaTokenizer

from fixtures.corpus import CORPUS
from tests.tokenizer.builders import editing, load, reference

pytestmark = pytest.mark.family("gemma")

SPECIALS = ["<pad>", "<eos>", "<bos>", "<unk>", "<turn|>", "<|channel>", "<|tool_response>"]
CONFIG = {"model_type": "gemma4", "eos_token_id": [1, 4], "text_config": {"model_type": "gemma4_text"}}
SIZE = 1200


@pytest.fixture
def folder(tmp_path):
    """Trained on ASCII lines, so that other text falls back to bytes."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    lines = [line for text in CORPUS if text.isascii() for line in text.replace("\0", "").split("\n")]
    reserved = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=SIZE - 10, special_tokens=reserved, show_progress=False)
    tokenizer.train_from_iterator([*lines, *["\n\n\n"] * 20], trainer)
    document = json.loads(tokenizer.to_str())
    del document["added_tokens"][len(SPECIALS) :]
    (tmp_path / "tokenizer.json").write_text(json.dumps(document))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<bos>", "eos_token": "<eos>"}))
    return tmp_path


def test_it_tokenises_and_stops_as_the_source_does(folder, llama):
    vocabulary = load(folder, SIZE, CONFIG)
    runtime = llama(vocabulary)
    texts = [*CORPUS, "a\n\n\n\n\nb  c\n", "<|channel>thought<turn|>\n"]

    assert (vocabulary.model, vocabulary.warnings) == ("gemma4", ())
    assert runtime.disagreements(reference(folder), texts) == []
    assert runtime.stop_ids() == {1, 4, 6}
    assert vocabulary.token_types[4:6] == (TokenType.CONTROL, TokenType.USER_DEFINED)


def test_saved_again_by_transformers(folder, llama):
    GemmaTokenizer.from_pretrained(folder).save_pretrained(folder)
    vocabulary = load(folder, SIZE, {"model_type": "gemma4_unified"})
    assert (vocabulary.model, vocabulary.warnings) == ("gemma4", ())
    assert llama(vocabulary).disagreements(GemmaTokenizer.from_pretrained(folder).encode, CORPUS) == []


def drop_bos(document):
    document["post_processor"] = None


def merge_across_lines(document):
    document["model"]["vocab"]["e\n"] = len(document["model"]["vocab"])
    document["model"]["merges"].insert(0, ["e", "\n"])


def add_unmerged_run(document):
    document["model"]["vocab"]["\n" * 9] = len(document["model"]["vocab"])


@pytest.mark.parametrize(
    ("change", "words"), [(drop_bos, "BOS"), (merge_across_lines, "line breaks"), (add_unmerged_run, "no merge")]
)
def test_each_difference_is_real_and_draws_a_warning(change, words, folder, llama):
    with editing(folder / "tokenizer.json") as document:
        change(document)

    vocabulary = load(folder, SIZE, CONFIG)

    (warning,) = vocabulary.warnings
    assert words in warning
    assert llama(vocabulary).disagreements(reference(folder), ["e" + "\n" * 9])


def test_other_models_keep_sentencepiece(folder):
    assert load(folder, SIZE, {"model_type": "llama"}).model == "llama"


def test_sarvam_decodes_the_runs_of_spaces_that_are_listed_as_added_tokens(folder, llama):
    with editing(folder / "tokenizer.json") as document:
        run = document["model"]["vocab"]["▁▁"]
        document["added_tokens"].append({**document["added_tokens"][0], "id": run, "content": "▁▁", "special": False})
    runtime, source = llama(load(folder, SIZE, {"model_type": "sarvam_moe"})), reference(folder)

    assert run in source("\n  \n")
    assert runtime.disagreements(source, [*CORPUS, "\n  \n"]) == []
    assert runtime.decode(source("\n  \n")) == "\n  \n"
