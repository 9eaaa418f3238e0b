"""Added tokens, padding, BOS and EOS, and stopping, as llama.cpp sees them."""

import llama_cpp
import pytest
from gguf import TokenType
from transformers import AutoTokenizer

from fixtures.tokenizers import added_token, write_json
from tests.tokenizer.builders import configure, convert_to_vocab_and_merges, editing, load, reference
from tests.tokenizer.publishers import pre_tokenizer_of
from tokenizer import TokenizerError
from tokenizer.special_tokens import STOP_TEXTS

pytestmark = pytest.mark.quick


def add_tokens(folder, *texts, **options):
    with editing(folder / "tokenizer.json") as document:
        document["added_tokens"] += [added_token(*entry, **options) for entry in enumerate(texts, 300)]


def surround(folder, before, after):
    ids = {"<|bos|>": 0, "<|eos|>": 1}
    single = [{"SpecialToken": {"id": text, "type_id": 0}} for text in before + after]
    single.insert(len(before), {"Sequence": {"id": "A", "type_id": 0}})
    tokens = {text: {"id": text, "ids": [token_id], "tokens": [text]} for text, token_id in ids.items()}
    template = {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": tokens}
    with editing(folder / "tokenizer.json") as document:
        document["post_processor"] = {
            "type": "Sequence",
            "processors": [document["post_processor"], template],
        }


def test_token_types_and_padding(tiny, llama):
    add_tokens(tiny, "<think>", "é 中", "[PAD305]", "<listed>", special=False)
    configure(tiny, extra_special_tokens={"image_token": "<listed>"})
    vocabulary = load(tiny, 306)
    runtime = llama(vocabulary)

    assert vocabulary.token_types[:3] == (TokenType.CONTROL, TokenType.CONTROL, TokenType.NORMAL)
    assert vocabulary.token_types[300:] == (
        *[TokenType.USER_DEFINED] * 3,
        TokenType.CONTROL,
        *[TokenType.UNUSED] * 2,
    )
    assert runtime.disagreements(reference(tiny), ["a<think> é 中[PAD305][PAD304]<|eos|>"]) == []
    assert runtime.decode([300, 301, 303, 304]) == "<think>é 中"
    assert 1 not in runtime.encode("<|eos|>", parse_special=False)


def test_tokens_added_only_in_the_older_files(tiny, llama):
    convert_to_vocab_and_merges(tiny)
    write_json(tiny / "added_tokens.json", {"<tool>": 300, "<turn>": 301})
    write_json(tiny / "special_tokens_map.json", {"eos_token": {"content": "<turn>"}})
    vocabulary = load(tiny)
    assert vocabulary.token_types[300:302] == (TokenType.USER_DEFINED, TokenType.CONTROL)
    assert llama(vocabulary).stop_ids() == {301}


def test_a_tokenizer_larger_than_the_embedding(tiny):
    with pytest.raises(TokenizerError, match=r"tokenizer.json.*larger than the embedding.*299.*299 rows"):
        load(tiny, 299)
    configure(tiny, added_tokens_decoder={300: {"content": "<pad>"}})
    with pytest.raises(TokenizerError, match=r"tokenizer_config.json.*larger than the embedding.*<pad>"):
        load(tiny, 300)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"added_tokens_decoder": {1: {"content": "<renamed>"}}}, "<renamed>"),
        ({"added_tokens_decoder": {300: {"content": "<|eos|>"}}}, "<|eos|>"),
        ({"added_tokens_decoder": {300: {"content": "e\0"}}}, "NUL"),
        ({"pad_token": "<absent>"}, "<absent>"),
        ({"bos_token": None, "add_bos_token": True}, "add_bos_token"),
    ],
)
def test_configs_at_odds_with_the_vocabulary_warn_and_still_load(keys, named, tiny, llama):
    configure(tiny, **keys)
    vocabulary = load(tiny)
    (warning,) = vocabulary.warnings
    assert named in warning
    assert llama(vocabulary).encode("e<|eos|>") == reference(tiny)("e<|eos|>")


def test_a_gap_in_the_added_ids(tiny, llama):
    with editing(tiny / "tokenizer.json") as document:
        document["added_tokens"].append(added_token(310, "<far>"))
    vocabulary = load(tiny)
    assert "gap" in vocabulary.warnings[0]
    assert (llama(vocabulary).encode("<far>"), reference(tiny)("<far>")) == ([310], [300])


@pytest.mark.parametrize("flag", [None, False, True])
@pytest.mark.parametrize("after", [[], ["<|eos|>"]])
def test_the_post_processor_adds_bos_whatever_the_flag(flag, after, tiny, llama):
    surround(tiny, ["<|bos|>"], after)
    configure(tiny, add_bos_token=flag)
    vocabulary = load(tiny)
    assert vocabulary.warnings == ()
    assert llama(vocabulary).disagreements(reference(tiny), ["", "Hi"]) == []


@pytest.mark.parametrize(("flag", "expected"), [(None, []), (False, []), (True, [0])])
def test_otherwise_the_flag_decides_on_bos(flag, expected, tiny, llama):
    configure(tiny, add_bos_token=flag)
    assert llama(load(tiny)).encode("") == expected


def test_add_eos_token_has_no_effect_beside_tokenizer_json(tiny, llama):
    configure(tiny, add_eos_token=True)
    vocabulary = load(tiny)
    assert llama(vocabulary).encode("Hi") == AutoTokenizer.from_pretrained(tiny).encode("Hi")
    assert (vocabulary.add_eos, vocabulary.warnings) == (False, ())
    assert "add_eos_token" in vocabulary.notes[0]


def test_add_eos_token_warns_where_it_has_effect(tiny, llama):
    convert_to_vocab_and_merges(tiny)
    configure(tiny, add_eos_token=True)
    vocabulary = load(tiny)
    assert llama(vocabulary).encode("") == AutoTokenizer.from_pretrained(tiny).encode("") == [1]
    assert "add_eos_token" in vocabulary.warnings[0]


def test_eos_from_the_post_processor_is_named(tiny):
    surround(tiny, [], ["<|eos|>"])
    assert "ends every prompt with EOS" in load(tiny).notes[0]


def test_suppress_tokens_reach_llama_cpp(tiny, llama):
    assert llama(load(tiny, config={"suppress_tokens": [9]})).suppressed_ids() == [9]
    write_json(tiny / "generation_config.json", {"suppress_tokens": [7, 299, 320, -1]})
    assert llama(load(tiny, config={"suppress_tokens": [9]})).suppressed_ids() == [7, 299]
    write_json(tiny / "generation_config.json", {"suppress_tokens": []})
    assert not [key for key in load(tiny).metadata() if "suppress" in key]


def test_a_stale_added_tokens_json_yields_to_tokenizer_json(tiny, llama):
    add_tokens(tiny, "<|im_end|>")
    write_json(tiny / "added_tokens.json", {"<old>": 300, "<new>": 301})
    vocabulary = load(tiny)
    assert vocabulary.warnings == ()
    assert "'<old>'" in vocabulary.notes[0]
    assert llama(vocabulary).disagreements(AutoTokenizer.from_pretrained(tiny).encode, ["<old><|im_end|><new>"]) == []


def test_a_stale_vocab_json_yields_to_tokenizer_json(tiny):
    expected = load(tiny)
    write_json(tiny / "vocab.json", {"a": 0})
    (tiny / "merges.txt").write_text("")
    assert load(tiny) == expected


@pytest.mark.parametrize("before", [["<|eos|>"], ["<|bos|>", "<|eos|>"]])
def test_a_prefix_other_than_bos_warns(before, tiny):
    surround(tiny, before, [])
    assert "post_processor" in load(tiny).warnings[0]


def test_a_missing_bos_is_not_left_to_the_default(tiny, llama):
    configure(tiny, bos_token=None)
    for config, expected in [({}, 1), ({"bos_token_id": 5}, 5), ({"model_type": "glm4_moe"}, -1)]:
        runtime = llama(load(tiny, config=config))
        assert llama_cpp.llama_vocab_bos(runtime.vocab) == expected


def test_stop_ids_come_from_every_file(tiny, llama):
    write_json(tiny / "generation_config.json", {"eos_token_id": [10, 11.0]})
    config = {"eos_token_id": 12, "pad_token_id": -1, "text_config": {"eos_token_id": [13, 14, 1]}}
    vocabulary = load(tiny, config=config)
    assert vocabulary.warnings == ()
    assert llama(vocabulary).stop_ids() == {1, 10, 11, 12, 13, 14}


@pytest.mark.parametrize(("stops", "warns"), [([1, 300, 301], False), ([1, 300], True)])
def test_flints_split_rules_bring_stop_tokens_of_their_own(stops, warns, tiny, llama):
    add_tokens(tiny, "<|user|>", "<|observation|>")
    with editing(tiny / "tokenizer.json") as document:
        document["pre_tokenizer"] = pre_tokenizer_of("flint")
        document["model"]["ignore_merges"] = False
    vocabulary = load(tiny, config={"eos_token_id": stops})
    assert llama(vocabulary).stop_ids() == {1, 300, 301}
    assert ["<|observation|>" in warning for warning in vocabulary.warnings] == [True] * warns


@pytest.mark.parametrize("text", ["<|eot|>", "[e~[", "<|ifm|im_end|>"])
def test_texts_that_only_a_current_llama_cpp_stops_on_get_a_role_too(text, tiny, llama):
    add_tokens(tiny, text)
    assert llama(load(tiny)).stop_ids() == {1, 300}
    assert 300 in load(tiny, config={"eos_token_id": [1, 300]}).special_ids.values()


@pytest.mark.parametrize(("model_type", "kind"), [("laguna", TokenType.CONTROL), ("llama", TokenType.USER_DEFINED)])
def test_lagunas_stop_token_is_not_printed(model_type, kind, tiny):
    add_tokens(tiny, "</assistant>", special=False)
    assert load(tiny, config={"model_type": model_type, "eos_token_id": [1, 300]}).token_types[300] == kind


def test_a_gap_before_reserved_tokens_is_only_noted(tiny):
    with editing(tiny / "tokenizer.json") as document:
        document["added_tokens"].append(added_token(310, "<|reserved_1|>"))
    vocabulary = load(tiny)
    assert vocabulary.warnings == ()
    assert "gap" in vocabulary.notes[0]


def test_tokens_that_stop_by_name_need_no_slot(tiny, llama):
    names = [text for text in STOP_TEXTS if text not in ("<|end|>", "</s>")]
    add_tokens(tiny, *names)
    stops = [*range(300, 300 + len(names)), *range(10, 15)]
    vocabulary = load(tiny, config={"eos_token_id": stops})
    assert vocabulary.warnings == ()
    assert llama(vocabulary).stop_ids() == {1, *stops}


@pytest.mark.parametrize(
    ("texts", "stops", "missed"),
    [
        ([], list(range(10, 16)), 15),
        (["<|end|>", "<|return|>", "<|call|>"], [300, 301, 302], 300),
        (["</s>", "<|tool_response>"], [300], 300),
        (["</s>", '<rfl:parameter name="'], [300], 300),
    ],
)
def test_stop_ids_that_cannot_stop_warn(texts, stops, missed, tiny, llama):
    add_tokens(tiny, *texts)
    vocabulary = load(tiny, config={"eos_token_id": stops})
    assert set(stops) - llama(vocabulary).stop_ids() == {missed}
    assert f"eos_token_id {missed};" in vocabulary.warnings[0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"eos_token_id": 320}, "320, which is outside the vocabulary"),
        ({"eos_token_id": -1}, "-1, which is outside the vocabulary"),
        ({"stop_strings": "END"}, "'END'"),
    ],
)
def test_stops_that_gguf_cannot_hold_warn(keys, message, tiny):
    write_json(tiny / "generation_config.json", keys)
    (warning,) = load(tiny).warnings
    assert "generation_config.json" in warning
    assert message in warning


@pytest.mark.parametrize("text", ["</s>", "<PAD>"])
def test_ordinary_text_that_llama_cpp_stops_on_is_noted(text, tiny, llama):
    with editing(tiny / "tokenizer.json") as document:
        document["model"]["vocab"][text] = 300
    vocabulary = load(tiny)
    assert text in vocabulary.notes[0]
    assert llama(vocabulary).stop_ids() == {1, 300}


def test_no_eos_at_all_is_refused(tiny):
    configure(tiny, eos_token=None)
    with pytest.raises(TokenizerError, match="eos_token_id"):
        load(tiny)
