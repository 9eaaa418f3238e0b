"""Every rule set, on a vocabulary that shows each split, in both builds of llama.cpp."""

from subprocess import CalledProcessError

import pytest

from fixtures.corpus import CORPUS
from fixtures.tokenizers import GLM_PATTERN, added_token, byte_level, sequence, split
from tests.tokenizer.builders import editing, load, reference, write_revealing_tokenizer
from tests.tokenizer.publishers import FAMILIES, pre_tokenizer_of
from tests.tokenizer.runtime import Runtime, encode_with_program, write_gguf
from tokenizer import TokenizerError
from tokenizer.special_tokens import model_name_problem
from tokenizer.split_rules import LACKING_IN_B9222, RULE_SETS, WHOLE_WORD_NAMES


def text_with(fragment):
    (text,) = [text for text in CORPUS if fragment in text]
    return text


CYRILLIC_CASE = "ПриветМир"
TEXTS = [*CORPUS, CYRILLIC_CASE]
CAMEL_CASE, WIDE_SPACE, TILDE = map(text_with, ["getHTTPResponse", "\u2003", "~/src"])
CRLF, SPACED_NUMBER, DATE = map(text_with, ["b->c;\r\n", "rose  42%", "2025년"])
COMBINING_MARKS = {text_with("नमस्ते"), text_with("สวัสดี")}

KNOWN_DIFFERENCES = {
    "gpt-4o": {CYRILLIC_CASE},
    "tekken": {CYRILLIC_CASE},
    "tekken-num3": {CYRILLIC_CASE},
    "youtu": {CYRILLIC_CASE, CAMEL_CASE},
    "kimi-k2": {CYRILLIC_CASE, CAMEL_CASE, *COMBINING_MARKS},
    "deepseek-llm": {WIDE_SPACE},
    "inkling2": {CYRILLIC_CASE},
    "flint": {CYRILLIC_CASE, CAMEL_CASE},
    "laguna": {CRLF},
    "tiny_aya": {CYRILLIC_CASE, CAMEL_CASE, SPACED_NUMBER, DATE},
    "afmoe": {SPACED_NUMBER, text_with("สวัสดี")},
}
WARNED_ABOUT = ("laguna", "tiny_aya", "afmoe")
FIXED_SINCE_B9222 = {"gpt-4o": COMBINING_MARKS, "tekken": COMBINING_MARKS, "deepseek-v3": {TILDE}, "afmoe": {TILDE}}


def convert_family(folder, family):
    size = write_revealing_tokenizer(folder, pre_tokenizer_of(family), FAMILIES[family][1], TEXTS)
    if family == "deepseek-v2":  # As in the real vocabulary, digits never merge.
        with editing(folder / "tokenizer.json") as document:
            model = document["model"]
            numbers = {token for token in model["vocab"] if _has_two_digits(token)}
            model["merges"] = [pair for pair in model["merges"] if not numbers & {*pair, "".join(pair)}]
            model["vocab"] = {f"<{i}>" if token in numbers else token: i for token, i in model["vocab"].items()}
    return load(folder, size, {"model_type": family})


def _has_two_digits(token):
    return sum(letter in "0123456789Ù" for letter in token) > 1  # Ù is the first byte of an Arabic digit.


def test_every_rule_set_is_tested():
    tested = {name for _, _, name in FAMILIES.values()}
    assert all(tested.intersection(rules.names) for rules in RULE_SETS)


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_splits_as_the_source(family, tmp_path, llama):
    vocabulary = convert_family(tmp_path, family)
    runtime = llama(vocabulary)

    assert vocabulary.pre == FAMILIES[family][2]
    assert set(runtime.disagreements(reference(tmp_path), TEXTS)) == KNOWN_DIFFERENCES.get(vocabulary.pre, set())
    assert bool(vocabulary.warnings) == (vocabulary.pre in WARNED_ABOUT)
    assert bool(vocabulary.notes + vocabulary.warnings) == (vocabulary.pre in KNOWN_DIFFERENCES)
    assert [runtime.decode(runtime.encode(text)) for text in TEXTS] == TEXTS


@pytest.mark.parametrize("family", FAMILIES)
def test_the_older_build_agrees(family, tmp_path, llama):
    vocabulary = convert_family(tmp_path, family)
    runtime = llama(vocabulary)
    if vocabulary.pre in LACKING_IN_B9222:
        with pytest.raises(CalledProcessError):
            encode_with_program(runtime.path, "a")
        return
    changed = FIXED_SINCE_B9222.get(vocabulary.pre, set())
    text = "<|endoftext|>".join(text for text in TEXTS if text not in changed)
    assert encode_with_program(runtime.path, text) == runtime.encode(text)
    assert all(encode_with_program(runtime.path, text) != runtime.encode(text) for text in changed)


@pytest.mark.parametrize("rules", [rules for rules in RULE_SETS if rules.aliases], ids=lambda rules: rules.names[0])
def test_aliases_split_alike(rules, tmp_path, llama):
    family = next(family for family, (_, _, name) in FAMILIES.items() if name == rules.names[0])
    size = write_revealing_tokenizer(tmp_path, pre_tokenizer_of(family), False, TEXTS)
    for alias in rules.aliases:
        vocabulary = load(tmp_path, size, pre=alias)
        assert (vocabulary.pre, bool(vocabulary.warnings)) == (alias, rules.name in WARNED_ABOUT)
        differences = set(llama(vocabulary).disagreements(reference(tmp_path), TEXTS))
        assert differences == KNOWN_DIFFERENCES.get(rules.names[0], set()), alias


def test_the_wrong_name_is_caught_and_warned_about(tmp_path, llama):
    size = write_revealing_tokenizer(tmp_path, pre_tokenizer_of("llama-3"), True, TEXTS)
    vocabulary = load(tmp_path, size, pre="qwen2")
    assert "--tokenizer-pre qwen2" in vocabulary.warnings[0]
    assert llama(vocabulary).disagreements(reference(tmp_path), TEXTS)


def test_deepseek_v2_rules_warn_if_digits_can_merge(tmp_path, llama):
    size = write_revealing_tokenizer(tmp_path, pre_tokenizer_of("deepseek-v2"), False, TEXTS)
    vocabulary = load(tmp_path, size)
    assert "single digits" in vocabulary.warnings[0]
    assert llama(vocabulary).disagreements(reference(tmp_path), ["3", "33"]) == ["33"]


@pytest.mark.parametrize(
    ("family", "ignore_merges", "matches"),
    [("llama-3", True, True), ("llama-3", False, True), ("gpt-oss", True, False), ("tekken", False, False)],
)
def test_a_word_that_no_merge_makes(family, ignore_merges, matches, tiny, llama):
    with editing(tiny / "tokenizer.json") as document:
        document["pre_tokenizer"] = pre_tokenizer_of(family)
        document["model"]["ignore_merges"] = ignore_merges
        document["model"]["vocab"]["zebra"] = 300
    vocabulary = load(tiny)
    assert (llama(vocabulary).encode("zebra") == reference(tiny)("zebra")) == matches
    assert ["ignore_merges" in warning for warning in vocabulary.warnings] == ([] if matches else [True])


@pytest.mark.parametrize("name", [*WHOLE_WORD_NAMES, "falcon", "chatglm-bpe", "chameleon"])
def test_a_name_taken_on_trust_implies_nothing_in_silence(name, tiny, llama):
    with editing(tiny / "tokenizer.json") as document:
        document["pre_tokenizer"] = sequence(split(r"\w+"), byte_level())
        document["model"]["ignore_merges"] = False
        document["model"]["vocab"]["zebra"] = 300
    vocabulary = load(tiny, pre=name)
    runtime = llama(vocabulary)
    differs = runtime.encode("zebra") != reference(tiny)("zebra")
    assert ["ignore_merges" in warning for warning in vocabulary.warnings] == ([True] if differs else [])
    assert runtime.encode("") == []
    assert runtime.decode(runtime.encode("a , it 's")) == "a , it 's"


@pytest.mark.parametrize(("name", "text"), [("sarvam-moe", "a b"), ("jina-v2-code", "a <mask>")])
def test_a_name_with_other_effects_warns(name, text, tiny, llama):
    with editing(tiny / "tokenizer.json") as document:
        document["pre_tokenizer"] = sequence(split(r"\w+"), byte_level())
        document["added_tokens"].append(added_token(300, "<mask>"))
    vocabulary = load(tiny, pre=name)
    assert f"--tokenizer-pre {name} also" in vocabulary.warnings[0]
    assert llama(vocabulary).disagreements(reference(tiny), [text]) == [text]


def test_a_model_name_that_changes_the_tokenizer(tiny, tmp_path):
    with editing(tiny / "tokenizer.json") as document:
        texts = ["<s>", "</s>", "<unk>", "<|endoftext|>"]
        document["added_tokens"] += [added_token(*entry) for entry in enumerate(texts, 300)]
    vocabulary = load(tiny)
    for name, is_changed in [("My-Phi-3-merge", True), ("Dolphin3", False)]:
        runtime = Runtime(write_gguf(vocabulary, tmp_path / f"{name}.gguf", name))
        assert bool(runtime.disagreements(reference(tiny), ["<|eos|> e"])) == is_changed
        assert bool(model_name_problem(name, vocabulary.tokens)) == is_changed
        runtime.close()
    assert "fail to load" in model_name_problem("phi3", ["<s>"])


def test_only_the_newer_build_takes_glm_words_unmerged(tiny, llama):
    with editing(tiny / "tokenizer.json") as document:
        document["model"]["vocab"]["zebra"] = 300
    runtime = llama(load(tiny, config={"model_type": "glm4_moe_lite"}))
    assert runtime.encode("zebra") == reference(tiny)("zebra") == [300]
    assert encode_with_program(runtime.path, "zebra") != [300]


@pytest.mark.parametrize(
    "pattern",
    [
        GLM_PATTERN.replace(r"\r\n", "\r\n"),
        GLM_PATTERN.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)", "'(?i:[sdmt]|ll|ve|re)"),
    ],
)
def test_equivalent_spellings_of_a_rule_are_recognised(pattern, tiny):
    with editing(tiny / "tokenizer.json") as document:
        document["pre_tokenizer"] = sequence(sequence(split(pattern)), byte_level())
    assert load(tiny).pre == "llama-bpe"


@pytest.mark.parametrize(
    "steps",
    [
        [split(r"\w+"), byte_level()],
        [split(GLM_PATTERN, "Removed"), byte_level()],
        [split(GLM_PATTERN, "MergedWithNext"), byte_level()],
        [split(GLM_PATTERN), byte_level(use_regex=True)],
        [split(r"\p{N}", "Removed", invert=True), byte_level(use_regex=True)],
        [byte_level(), split(GLM_PATTERN)],
        [{"type": "Punctuation"}, byte_level(use_regex=True)],
        [byte_level()],
    ],
)
def test_unknown_rules_are_shown_and_can_be_named(steps, tiny):
    with editing(tiny / "tokenizer.json") as document:
        document["pre_tokenizer"] = sequence(*steps)
    with pytest.raises(TokenizerError, match=rf"(?s)tokenizer.json.*{steps[0]['type']}.*--tokenizer-pre NAME"):
        load(tiny)
    vocabulary = load(tiny, pre="falcon")
    assert (vocabulary.pre, vocabulary.warnings) == ("falcon", ())
    assert "not checked" in vocabulary.notes[0]
