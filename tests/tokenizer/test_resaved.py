"""Tokenizers that transformers 5 has loaded and saved again, against what it then makes of them."""

import pytest
from transformers import AutoTokenizer, LlamaTokenizer

from fixtures.corpus import CORPUS, LEADING_SPACE
from fixtures.tokenizers import write_json
from tests.tokenizer.builders import (
    configure,
    convert_to_vocab_and_merges,
    editing,
    load,
    train_sentencepiece,
    write_revealing_tokenizer,
    write_small_tiktoken,
)
from tests.tokenizer.publishers import FAMILIES, pre_tokenizer_of
from tokenizer import TokenizerError

ROLES = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}


def resave(folder, model_type, size):
    """In place, which leaves the older files beside the new ones."""
    write_json(folder / "config.json", {"model_type": model_type})
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    return load(folder, size, {"model_type": model_type}), AutoTokenizer.from_pretrained(folder).encode


@pytest.mark.parametrize(
    ("model_type", "options", "keys", "differences"),
    [
        ("mixtral", {}, {}, []),
        ("mixtral", {}, {"legacy": False}, LEADING_SPACE),
        ("mistral", {"user_defined_symbols": ["[REF]", "<a|b>"]}, {}, []),
        ("ernie4_5_moe", {"add_dummy_prefix": False, "user_defined_symbols": ["fox", "▁▁▁"]}, {}, []),
        ("llama", {}, {}, LEADING_SPACE),
        ("llama", {}, {"add_prefix_space": False}, []),
    ],
)
def test_a_resaved_sentencepiece_model_encodes_alike(model_type, options, keys, differences, tmp_path, llama):
    (tmp_path / "tokenizer.model").write_bytes(train_sentencepiece(**options))
    configure(tmp_path, **ROLES, **keys)
    before = load(tmp_path, 400)
    vocabulary, source = resave(tmp_path, model_type, 400)

    assert vocabulary.warnings == ()
    assert (vocabulary.tokens, vocabulary.token_types[1:]) == (before.tokens, before.token_types[1:])  # 0 is <unk>
    assert llama(vocabulary).disagreements(source, [*CORPUS, "a [REF]<a|b>"]) == differences
    assert any("text that starts with one" in note for note in vocabulary.notes) == bool(differences)


@pytest.mark.parametrize(
    ("family", "model_type", "tokenizer_class"),
    [
        ("gpt-2", "olmoe", "GPTNeoXTokenizer"),
        ("llama-3", "llama", "PreTrainedTokenizerFast"),
        ("glm", "glm4_moe", "PreTrainedTokenizer"),
        ("qwen3", "qwen3_moe", "Qwen2Tokenizer"),
        ("qwen3.5", "qwen3_5_moe", "Qwen2Tokenizer"),
        ("gpt-oss", "gpt_oss", "PreTrainedTokenizerFast"),
        ("minimax-m2", "minimax_m2", "GPT2Tokenizer"),
        ("tekken", "mistral", "LlamaTokenizerFast"),
        ("deepseek-v3", "deepseek_v3", "LlamaTokenizerFast"),
    ],
)
def test_a_resaved_byte_level_tokenizer_encodes_alike(family, model_type, tokenizer_class, tmp_path, llama):
    size = 2 + write_revealing_tokenizer(tmp_path, pre_tokenizer_of(family), FAMILIES[family][1])
    configure(tmp_path, tokenizer_class=tokenizer_class, eos_token="<|endoftext|>")
    vocabulary, source = resave(tmp_path, model_type, size)
    assert (vocabulary.pre, vocabulary.warnings) == (FAMILIES[family][2], ())
    assert llama(vocabulary).disagreements(source, CORPUS) == []


def test_resaved_vocab_and_merges_encode_alike(tiny, llama):
    convert_to_vocab_and_merges(tiny, "Qwen2Tokenizer")
    vocabulary, source = resave(tiny, "qwen3", 300)  # The class adds a pad token, which has no row.
    assert (vocabulary.pre, vocabulary.warnings) == ("qwen2", ())
    assert llama(vocabulary).disagreements(source, CORPUS) == []


def test_kimi_loses_its_split_rules(tmp_path, llama):
    write_small_tiktoken(tmp_path)
    with editing(tmp_path / "tokenizer_config.json") as config:
        config["added_tokens_decoder"]["262"] = {"content": "<|im_middle|>", "special": True}
    vocabulary, source = resave(tmp_path, "deepseek_v3", 300)
    assert "Kimi's own rules" in vocabulary.notes[0]
    assert llama(vocabulary).disagreements(source, CORPUS) == []


def test_a_byte_level_vocabulary_that_the_llama_class_broke(tiny):
    LlamaTokenizer.from_pretrained(tiny).save_pretrained(tiny)
    with pytest.raises(TokenizerError, match=r"LlamaTokenizer.*from the base model"):
        load(tiny)
