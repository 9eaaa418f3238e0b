"""Each file format, and each of its options: expressed, warned about or refused."""

import json

import pytest
import sentencepiece
import tiktoken

from fixtures.corpus import CORPUS
from fixtures.tokenizers import (
    LARGE_SIZE,
    LARGE_STOP_IDS,
    split,
    write_json,
    write_large_tokenizer,
    write_tiny_tokenizer,
)
from tests.tokenizer.builders import (
    add_template,
    convert_to_vocab_and_merges,
    editing,
    load,
    reference,
    sentencepiece_style_document,
    train_sentencepiece,
    write_small_tiktoken,
)
from tests.tokenizer.publishers import FAMILIES
from tokenizer import TokenizerError

PIECES = ["abc", "a abc ab  bc", "cabcab", "", "é\n", "a</s>b", "<s> a"]
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": False}


@pytest.mark.parametrize("size", [259, 300, 2000])
def test_the_tiny_fixture_encodes_alike(size, tmp_path, llama):
    write_tiny_tokenizer(tmp_path, size)
    vocabulary = load(tmp_path, size)
    assert (vocabulary.warnings, vocabulary.notes) == ((), ())
    assert vocabulary.special_ids == {"bos": 0, "eos": 1}
    assert not vocabulary.tokens[-1].startswith("[PAD")
    assert llama(vocabulary).disagreements(reference(tmp_path), CORPUS) == []


def test_the_large_fixture_encodes_alike(tmp_path, llama):
    write_large_tokenizer(tmp_path)
    vocabulary = load(tmp_path, LARGE_SIZE)
    runtime = llama(vocabulary)
    assert (vocabulary.pre, len(vocabulary.merges), vocabulary.warnings) == ("glm4", 320_000, ())
    assert runtime.stop_ids() == set(LARGE_STOP_IDS)
    assert runtime.disagreements(reference(tmp_path), CORPUS) == []


def test_metadata_has_only_plain_values(tiny):
    for key, value in load(tiny).metadata().items():
        assert key.startswith("tokenizer.")
        kinds = set(map(type, value)) if isinstance(value, list) else {type(value)}
        assert kinds in ({str}, {int}, {bool}, {float})


@pytest.mark.parametrize("layout", [{}, {"indent": 4}, {"indent": "\t"}, {"indent": 2, "sort_keys": True}])
@pytest.mark.parametrize("as_strings", [slice(0), slice(1, 2), slice(-1, None), slice(None)])
def test_merges_in_any_layout(layout, as_strings, tiny):
    document = json.loads((tiny / "tokenizer.json").read_text(encoding="utf-8"))
    model = document["model"]
    awkward = [['"', ","], ["\\", '"'], ['",', "]"], ["[", "\\"]]
    model["merges"] += awkward
    model["vocab"] |= {"".join(pair): 300 + index for index, pair in enumerate(awkward)}
    expected = tuple(map(" ".join, model["merges"]))
    model["merges"][as_strings] = expected[as_strings]
    model["later"] = [["x", "y"]]
    (tiny / "tokenizer.json").write_text(json.dumps(document, **layout))
    assert load(tiny).merges == expected


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda file: file.update(normalizer={"type": "Lowercase"}), "Lowercase"),
        (
            lambda file: file.update(normalizer={"type": "Sequence", "normalizers": [{"type": "NFKC"}]}),
            "NFKC",
        ),
        (lambda file: file.update(post_processor={"type": "Novel"}), "Novel"),
        (
            lambda file: file["pre_tokenizer"]["pretokenizers"][1].update(add_prefix_space=True),
            "add_prefix_space",
        ),
        (lambda file: file["model"].update(dropout=0.1), "dropout"),
        (
            lambda file: file["model"].update(unk_token="<|eos|>") or file["model"]["vocab"].pop("~"),
            "unk_token",
        ),
        (lambda file: file["added_tokens"][0].update(lstrip=True), "lstrip"),
        (lambda file: file["added_tokens"][0].update(rstrip=True), "rstrip"),
        (lambda file: file["added_tokens"][0].update(single_word=True), "single_word"),
    ],
)
def test_byte_level_options_that_warn(change, named, tiny):
    with editing(tiny / "tokenizer.json") as document:
        change(document)
    (warning,) = load(tiny).warnings
    assert named in warning


def test_nfc_is_a_note(tiny, llama):
    with editing(tiny / "tokenizer.json") as document:
        document["normalizer"] = {"type": "NFC"}
    vocabulary = load(tiny)
    assert vocabulary.warnings == ()
    assert "NFC" in vocabulary.notes[0]
    assert llama(vocabulary).disagreements(reference(tiny), [*CORPUS, "e\u0301"]) == ["e\u0301"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"type": "Unigram", "vocab": [["a", 0.0]]}, "Unigram"),
        ({"type": "WordPiece"}, "WordPiece"),
        ({"end_of_word_suffix": "</w>"}, "end_of_word_suffix"),
        ({"continuing_subword_prefix": "##"}, "continuing_subword_prefix"),
        ({"merges": []}, "no merges"),
        ({"merges": [["z", "z"]]}, "not in the vocabulary"),
        ({"merges": [["e", "e", "e"]]}, "merge 1"),
        ({"merges": ["e e", 5]}, "merge 2"),
    ],
)
def test_models_that_are_refused(change, message, tiny):
    with editing(tiny / "tokenizer.json") as document:
        document["model"] |= change
    with pytest.raises(TokenizerError, match=f"tokenizer.json.*{message}"):
        load(tiny)


@pytest.mark.parametrize("steps", [{}, {"normalizer": None, "pre_tokenizer": METASPACE}])
def test_sentencepiece_style_scores_follow_the_merges(steps, tmp_path, llama):
    write_json(tmp_path / "tokenizer.json", sentencepiece_style_document(**steps))
    add_template(tmp_path)
    vocabulary = load(tmp_path)
    assert (vocabulary.model, vocabulary.warnings, vocabulary.notes) == ("llama", (), ())
    assert vocabulary.add_space_prefix == (not steps)
    assert llama(vocabulary).disagreements(reference(tmp_path), PIECES + CORPUS) == []


def test_llama_tokenizer_takes_its_prefix_from_the_config(tmp_path):
    write_json(tmp_path / "tokenizer.json", sentencepiece_style_document())
    config = {"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": False}
    write_json(tmp_path / "tokenizer_config.json", config)
    assert not load(tmp_path).add_space_prefix


@pytest.mark.parametrize(
    ("change", "named", "text"),
    [
        (lambda file: file["model"]["vocab"].update(cc=268), "'cc'", "bacc"),
        (lambda file: file.update(pre_tokenizer=METASPACE | {"split": True}), "split", "c  c"),
        (lambda file: file.update(pre_tokenizer=split("b")), "Split", "abc"),
        (lambda file: file["added_tokens"][2].update(normalized=True), "normalized", "a</s>"),
    ],
)
def test_sentencepiece_style_warnings_are_real(change, named, text, tmp_path, llama):
    document = sentencepiece_style_document()
    change(document)
    write_json(tmp_path / "tokenizer.json", document)
    vocabulary = load(tmp_path)
    (warning,) = vocabulary.warnings
    assert named in warning
    assert llama(vocabulary).encode(text) != reference(tmp_path)(text)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file["model"]["vocab"].pop("<0x80>"), "<0x80>"),
        (lambda file: file["model"].update(byte_fallback=False), "byte_fallback"),
        (lambda file: file.update(normalizer=None), "spaces"),
    ],
)
def test_sentencepiece_style_refusals(change, message, tmp_path):
    document = sentencepiece_style_document()
    change(document)
    write_json(tmp_path / "tokenizer.json", document)
    with pytest.raises(TokenizerError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    "options",
    [{}, {"add_dummy_prefix": False}, {"add_dummy_prefix": False, "user_defined_symbols": ["fox", "▁▁▁"]}],
)
def test_a_sentencepiece_model_encodes_alike(options, tmp_path, llama):
    model = train_sentencepiece(**options)
    (tmp_path / "tokenizer.model").write_bytes(model)
    add_template(tmp_path)
    source = sentencepiece.SentencePieceProcessor(model_proto=model)
    vocabulary = load(tmp_path, 416)
    assert (vocabulary.warnings, vocabulary.notes) == ((), ())
    assert llama(vocabulary).disagreements(lambda text: source.encode(text, add_bos=True), CORPUS) == []


def test_a_run_of_spaces_that_the_config_lists_as_added_stays_spaces(tmp_path, llama):
    model = train_sentencepiece(add_dummy_prefix=False, user_defined_symbols=["▁▁▁"])
    (tmp_path / "tokenizer.model").write_bytes(model)
    source = sentencepiece.SentencePieceProcessor(model_proto=model)
    added = {source.piece_to_id("▁▁▁"): {"content": "▁▁▁"}}
    write_json(tmp_path / "tokenizer_config.json", {"added_tokens_decoder": added})
    runtime = llama(load(tmp_path, 416))
    assert runtime.encode("a   b", add_special=False) == source.encode("a   b")
    assert runtime.decode(source.encode("a   b")) == "a   b"


def test_sentencepiece_model_with_added_tokens(tmp_path, llama):
    (tmp_path / "tokenizer.model").write_bytes(train_sentencepiece(control_symbols=["<spare>"]))
    added = {3: {"content": "<|user|>", "special": True}, 400: {"content": "<|done|>", "special": True}}
    write_json(tmp_path / "tokenizer_config.json", {"added_tokens_decoder": added, "legacy": False})
    vocabulary = load(tmp_path, 416, {"eos_token_id": [2, 400]})
    runtime = llama(vocabulary)
    assert vocabulary.warnings == ()
    assert "adds a space" in vocabulary.notes[0]
    assert runtime.encode("<|user|><|done|>") == [1, 3, 400]
    assert runtime.stop_ids() == {2, 400}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"normalization_rule_name": "nfkc"}, "normalization"),
        ({"remove_extra_whitespaces": True}, "remove_extra_whitespaces"),
        ({"user_defined_symbols": ["fox"]}, "'fox'"),
    ],
)
def test_sentencepiece_options_that_warn(options, named, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(train_sentencepiece(**options))
    (warning,) = load(tmp_path, 416).warnings
    assert named in warning


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "unigram"}, "Unigram"),
        ({"byte_fallback": False}, "byte fallback"),
        ({"treat_whitespace_as_suffix": True}, "treat_whitespace_as_suffix"),
    ],
)
def test_sentencepiece_models_that_are_refused(options, message, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(train_sentencepiece(**options))
    with pytest.raises(TokenizerError, match=f"tokenizer.model.*{message}"):
        load(tmp_path, 416)


def test_tokenizer_json_wins_over_tokenizer_model(tiny):
    (tiny / "tokenizer.model").write_bytes(b"never read")
    assert load(tiny).model == "gpt2"


@pytest.mark.parametrize(
    ("tokenizer_class", "model_type", "pre"),
    [
        ("GPT2TokenizerFast", "llama", "gpt-2"),
        ("Qwen2Tokenizer", "llama", "qwen2"),
        ("Qwen2Tokenizer", "qwen3_5_moe", "qwen35"),
        (None, "qwen3_moe", "qwen2"),
        (None, "olmoe", "gpt-2"),
        (None, "dots3_note", "qwen2"),
    ],
)
def test_vocab_and_merges_take_their_rules_from_the_class(tokenizer_class, model_type, pre, tiny):
    convert_to_vocab_and_merges(tiny, tokenizer_class)
    vocabulary = load(tiny, config={"model_type": model_type})
    assert (vocabulary.pre, vocabulary.warnings) == (pre, ())


def test_vocab_and_merges_in_llama_cpp(tiny, llama):
    with editing(tiny / "tokenizer.json") as document:
        document["pre_tokenizer"] = FAMILIES["gpt-2"][0]
    source = reference(tiny)
    convert_to_vocab_and_merges(tiny)
    assert llama(load(tiny)).disagreements(source, [*CORPUS, "a<|eos|>"]) == []


def test_vocab_and_merges_of_an_unknown_class(tiny):
    convert_to_vocab_and_merges(tiny, "NovelTokenizer")
    with pytest.raises(TokenizerError, match=r"(?s)NovelTokenizer.*--tokenizer-pre"):
        load(tiny)
    assert load(tiny, pre="qwen2").pre == "qwen2"


@pytest.mark.parametrize("model_type", ["dbrx", "granitemoehybrid", "mellum"])
def test_vocab_and_merges_whose_class_hides_their_rules(model_type, tiny):
    convert_to_vocab_and_merges(tiny, "GPT2Tokenizer")
    with pytest.raises(TokenizerError, match="--tokenizer-pre"):
        load(tiny, config={"model_type": model_type})


def test_a_vocabulary_that_code_would_download(tmp_path):
    (tmp_path / "tiktoken.py").write_text("raise SystemExit")
    with pytest.raises(TokenizerError, match=r"tiktoken\.py.*later revision"):
        load(tmp_path)


def test_truncated_merges_draw_a_warning(tiny):
    convert_to_vocab_and_merges(tiny)
    (tiny / "merges.txt").write_text("Ġ e\n", encoding="utf-8")
    assert "truncated" in load(tiny).warnings[0]


def test_a_tiktoken_model_encodes_alike(tmp_path, llama):
    words = [b"he", b"th", b"the", b" the", b"ee", b"eee"]
    write_small_tiktoken(tmp_path, words)
    ranks = {token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + words)}
    source = tiktoken.Encoding("small", pat_str=r" ?\w+|\W", mergeable_ranks=ranks, special_tokens={})
    vocabulary = load(tmp_path, 270)
    assert vocabulary.tokens[-1] == "<|reserved_token_269|>"
    assert llama(vocabulary).disagreements(source.encode, [*CORPUS, "theeeee the other"]) == []


def test_hunyuan_tiktoken(tmp_path, llama):
    words = [b"he", b"th", b"the", b" the", b"12"]
    write_small_tiktoken(tmp_path, [b"he", *words])  # a repeated token takes no id
    (tmp_path / "tiktoken.model").rename(tmp_path / "hy.tiktoken")
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "HYTokenizer", "eos_token": "<|eos|>"})
    ranks = {token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + words)}
    specials = {"<|startoftext|>": 262, "<|eos|>": 264, "<|extra_0|>": 266, "<|extra_204|>": 470}
    source = tiktoken.Encoding("small", pat_str=r" ?[a-z]+|[^a-z]", mergeable_ranks=ranks, special_tokens=specials)
    texts = ["the other 123", "the".join(specials)]

    vocabulary = load(tmp_path, 471)

    assert (vocabulary.pre, vocabulary.special_ids["eos"], vocabulary.warnings) == ("qwen2", 264, ())
    assert llama(vocabulary).disagreements(lambda text: source.encode(text, allowed_special="all"), texts) == []
    write_json(tmp_path / "generation_config.json", {"eos_token_id": 900})
    with pytest.raises(TokenizerError, match="truncated"):
        load(tmp_path, 1000)


def test_tiktoken_model_that_is_truncated_or_not_kimi(tmp_path):
    write_small_tiktoken(tmp_path)
    path = tmp_path / "tiktoken.model"
    path.write_bytes(b"\n".join(path.read_bytes().splitlines()[:-1]))
    with pytest.raises(TokenizerError, match="truncated"):
        load(tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    with pytest.raises(TokenizerError, match="--tokenizer-pre"):
        load(tmp_path)
