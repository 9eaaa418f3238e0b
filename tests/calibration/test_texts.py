"""Files of text become the chunks that llama.cpp's tools make of them."""

import json
import shutil

import numpy as np
import pytest
import transformers

from convert import InputError, UsageError, calibrate, hf2gguf
from fixtures.corpus import CORPUS
from fixtures.tokenizers import write_tiny_tekken
from tests.calibration.texts import CONTEXT, chunks, chunks_of, write_letters
from tests.support.files import read_keys
from tests.support.real import GRANITE, real_file, real_model
from tests.tokenizer.builders import configure, load
from tests.tokenizer.publishers import FAMILIES
from tests.tokenizer.runtime import Runtime, write_gguf
from tests.tokenizer.test_split_rules import KNOWN_DIFFERENCES, TEXTS, convert_family
from tokenizer.encoding import Encoder

PROSE = "\n".join(CORPUS) + "\n"
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
TALK = [{"role": "user", "content": "Grüße <|eos|>"}, {"role": "assistant", "content": "the tide is in"}]


@pytest.fixture
def keys(model, tmp_path):
    (model / "chat_template.jinja").write_text(TEMPLATE)
    return read_keys(hf2gguf(model, tmp_path / "vocabulary.gguf", vocab_only=True).paths[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_set_of_split_rules_encodes_as_in_llama_cpp(family, tmp_path):
    vocabulary = convert_family(tmp_path, family)
    runtime, encode = Runtime(write_gguf(vocabulary, tmp_path / "v.gguf")), Encoder(vocabulary.metadata())
    for text in [*(set(TEXTS) - KNOWN_DIFFERENCES.get(vocabulary.pre, set())), "a<|endoftext|>b"]:
        assert encode(text, True) == runtime.encode(text, add_special=False), text
    runtime.close()


def real_vocabulary(name, folder):
    if name == "tekken":
        write_tiny_tekken(folder)
        return load(folder, 300)
    if name == "granite":
        return load(real_model(GRANITE), 49155)
    if name == "kimi":
        return load(real_file("configs/moonshotai--Kimi-K2-Instruct"), 163840)
    return load(real_file(f"tokenizers/{name}"), {"llama-2": 32000, "mistral-7b-v0.3": 32768}[name])


@pytest.mark.parametrize("name", ["tekken", "granite", "kimi", "llama-2", "mistral-7b-v0.3"])
def test_a_long_file_is_cut_as_llama_cpp_cuts_it_whole(name, tmp_path, monkeypatch):
    vocabulary = real_vocabulary(name, tmp_path)
    runtime = Runtime(write_gguf(vocabulary, tmp_path / "v.gguf"))
    plain = [text for text in CORPUS if text not in KNOWN_DIFFERENCES.get(vocabulary.pre, ())]
    text = "\n".join([*plain, f"So {vocabulary.tokens[vocabulary.special_ids['eos']]} is text here.", *plain])
    (tmp_path / "text.txt").write_bytes(f"{text}\n".encode())
    monkeypatch.setattr("convert.texts.files.BLOCK", 400)
    ids = runtime.encode(text.replace("\r\n", "\n"), parse_special=False)
    expected = np.reshape(ids[: len(ids) // 16 * 16], (-1, 16))
    if vocabulary.add_bos:
        expected[:, 0] = vocabulary.special_ids["bos"]
    runtime.close()

    np.testing.assert_array_equal(chunks(vocabulary.metadata(), tmp_path / "text.txt", context=16), expected)


@pytest.mark.parametrize("saved", [lambda text: "\ufeff" + text, lambda text: text.replace("\n", "\r\n"), str.rstrip])
@pytest.mark.parametrize("name", ["a.txt", "a.JSONL"])
def test_however_an_editor_saves_it(name, saved, keys, tmp_path):
    clean = "one\ntwo é\n" * 9 if name == "a.txt" else (json.dumps({"messages": TALK}) + "\n\n") * 3
    (tmp_path / name).write_bytes(clean.encode())
    expected = chunks(keys, tmp_path / name)
    (tmp_path / name).write_bytes(saved(clean).encode())
    np.testing.assert_array_equal(chunks(keys, tmp_path / name), expected)


def test_conversations_are_rendered_as_transformers_renders_them(keys, model, tmp_path):
    tools = [{"type": "function", "function": {"name": "tide"}}]
    share_gpt = [{"from": "human", "value": TALK[0]["content"]}, {"from": "gpt", "value": TALK[1]["content"]}]
    lines = [{"messages": TALK}, {"messages": TALK, "tools": tools}, TALK, {"conversations": share_gpt}, {"text": "A"}]
    (tmp_path / "talks.jsonl").write_text("\n".join(map(json.dumps, lines * 2)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    plain, with_tools = (tokenizer.apply_chat_template(TALK, tools=each)["input_ids"] for each in (None, tools))

    found = chunks(keys, tmp_path / "talks.jsonl").ravel().tolist()

    expected = (plain + with_tools + plain + plain + tokenizer.encode("A")) * 2
    assert found == expected[: len(expected) // 8 * 8]


def test_any_number_of_conversations(keys, tmp_path, monkeypatch):
    monkeypatch.setattr("convert.chat.sandbox._TOTAL_BUDGET", 100_000)
    (tmp_path / "talks.jsonl").write_text((json.dumps(TALK) + "\n") * 300)
    assert len(chunks(keys, tmp_path / "talks.jsonl")) > 300


def test_files_take_turns_under_a_limit(keys, model, tmp_path):
    short, long = write_letters(tmp_path / "a.txt", 20), write_letters(tmp_path / "b.txt", 80, seed=1)
    first, second = chunks_of(short, model, 8), chunks_of(long, model, 8)
    in_turns = [first[0], second[0], first[1], *second[1:]]
    np.testing.assert_array_equal(chunks(keys, short, long), in_turns)
    np.testing.assert_array_equal(chunks(keys, short, long, tokens=39), in_turns[:4])


def test_a_limit_spares_the_rest_of_a_file(keys, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"word " * 100_000 + b"\xff")
    assert len(chunks(keys, tmp_path / "a.txt", tokens=16)) == 2


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\xef\xbb\xbf\r\n", "is empty"),
        ("a.jsonl", b"\n\n", "is empty"),
        ("a.json", b"[]", "is empty"),
        ("a.txt", b"ABC", "has 3 tokens, and one chunk takes 48"),
        ("a.txt", PROSE.encode("utf-16"), "not UTF-8"),
        ("a.txt", "plain words ".encode("utf-16-le") * 50, "not UTF-8"),
        ("a.txt", "Grüße ".encode("latin-1") * 50, "not UTF-8"),
        ("a.jsonl", b'{"text": "A"}\n{"messages": [', "line 2 is not JSON"),
        ("a.jsonl", b"[" * 100_000, "line 1 is not JSON"),
        ("a.jsonl", b'{"prompt": "A"}', "line 1 holds no conversation"),
        ("a.jsonl", b'{"messages": ["A"]}', "line 1 holds no conversation"),
        ("a.jsonl", b'[{"role": "tool", "content": "A"}]', "line 1: the chat template refuses it.*no tools"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_text_is_refused_and_leaves_nothing(name, contents, words, keys, model, text, tmp_path):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(InputError, match=f"{name}.*{words}"):
        calibrate(model, [text, tmp_path / name], tmp_path / "out" / "m.gguf", context=CONTEXT, tokens=CONTEXT)
    assert not (tmp_path / "out").exists()


def test_conversations_need_a_template(model, tmp_path):
    (tmp_path / "talks.jsonl").write_text((json.dumps(TALK) + "\n") * 9)
    configure(model, chat_template=None)
    with pytest.raises(InputError, match="--chat-template"):
        calibrate(model, tmp_path / "talks.jsonl", context=CONTEXT)
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    assert calibrate(model, tmp_path / "talks.jsonl", context=CONTEXT, chat_template=tmp_path / "t.jinja").chunks


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"context": 1}, "--context"),
        ({"context": 10**9}, "more than this model's"),
        ({"context": CONTEXT, "tokens": 0}, "--tokens 0"),
        ({"context": CONTEXT, "device": "abacus"}, "--device abacus"),
        ({"context": CONTEXT, "device": "meta"}, "--device meta"),
    ],
)
def test_wrong_options(options, words, model, text):
    before = set(model.iterdir())
    with pytest.raises(UsageError, match=words):
        calibrate(model, text, **options)
    assert set(model.iterdir()) == before


def test_split_rules_that_only_llama_cpp_knows(model, text, tmp_path):
    folder = shutil.copytree(model, tmp_path / "other")
    assert "Llama 3's rules" in calibrate(folder, text, context=CONTEXT, tokenizer_pre="falcon").notes[0]
