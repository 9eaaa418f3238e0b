"""Data sets as people bring them give the chunks that transformers makes of their clean twins."""

import gzip
import json
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers

from convert import InputError, StorageError, UsageError, calibrate, hf2gguf
from convert.containers.imatrix import read_imatrix
from convert.remarks import Remarks
from convert.specs.values import texts
from convert.texts.chunks import digest_of
from fixtures.corpus import CORPUS
from tests.calibration.texts import CONTEXT, chunks, write_letters, write_lines
from tests.support.command import BAD_INPUT, run
from tests.support.files import read_keys
from tests.support.hub import COMMIT, DATASET, as_the_hub
from tests.support.real import GRANITE, ROOT, real_file, real_model
from tokenizer.encoding import Encoder

# It shows every field, and like most real ones it skips a role that it does not know.
TEMPLATE = (
    "{% if tools %}{% for tool in tools %}{{ tool | tojson }};{% endfor %}{% endif %}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}<{{ m.role }}>"
    "{% if m.reasoning_content is defined %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% if m.tool_calls is defined %}[{% for call in m.tool_calls %}{{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}{% endfor %}]{% endif %}"
    "{{ eos_token }}{% endfor %}"
)
REAL = ["zai-org--GLM-4.5", "zai-org--GLM-4.7-Flash", "moonshotai--Kimi-K2-Instruct", "deepseek-ai--DeepSeek-V3.1"]
ADDRESS = f"hf://datasets/{DATASET}"


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def spoken(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


def calling(*functions, content="", **more):
    return said("assistant", content, tool_calls=[{"type": "function", "function": each} for each in functions], **more)


def as_string(function):
    return function | {"arguments": json.dumps(function["arguments"], separators=(",", ":"))}


SYSTEM, ASKED, ANSWERED = said("system", "Be brief."), said("user", "Rain in\nLimä?"), said("assistant", "No.")
WEATHER, CLOCK = {"name": "weather", "arguments": {"city": "Limä"}}, {"name": "clock", "arguments": {"zone": -5}}
SCHEMA = {"name": "weather", "description": "Tell it", "parameters": {"type": "object", "properties": {"city": {}}}}
SCHEMA["parameters"]["properties"]["city"]["type"] = "string"
TOOLS, RESULT = [{"type": "function", "function": SCHEMA}], said("tool", '{"sky": "dry"}')

CHAT = {"messages": [SYSTEM, ASKED, ANSWERED]}
HISTORY = {"messages": [SYSTEM, said("user", "Hi"), said("assistant", "Ho"), ASKED, ANSWERED]}
CALL = {"messages": [SYSTEM, ASKED, calling(WEATHER), RESULT, ANSWERED], "tools": TOOLS}
CALLS = {"messages": [SYSTEM, ASKED, calling(WEATHER, CLOCK, content="Wait."), RESULT, RESULT, ANSWERED]}
REASONING = {"messages": [SYSTEM, ASKED, ANSWERED | {"reasoning_content": "A desert."}]}
Q, PARTS = ASKED["content"], [{"type": "text", "text": "Rain in\n"}, {"type": "input_text", "text": "Limä?"}]
FORMS = {
    "parts": (CHAT, {"messages": [SYSTEM, said("user", PARTS), ANSWERED]}),
    "developer": (CHAT, {"messages": [said("developer", "Be brief."), ASKED, ANSWERED]}),
    "null fields": (CHAT, {"messages": [SYSTEM, ASKED, ANSWERED | {"tool_calls": None, "refusal": None}], "tools": ""}),
    "no calls": (CHAT, {"messages": [SYSTEM, ASKED, ANSWERED | {"tool_calls": []}], "tools": "[]"}),
    "messages in a string": (CHAT, {"Messages": json.dumps(CHAT["messages"])}),
    "capitalised": (CHAT, {"conversations": spoken(("System", "Be brief."), ("Human", Q), ("GPT", "No."))}),
    "other speakers": (CHAT, {"conversation": [said("HUMAN", Q), said("model", "No.")], "system": "Be brief."}),
    "alpaca": (CHAT, {"instruction": "Rain in", "input": "Limä?", "output": "No.", "system": "Be brief.", "text": "#"}),
    "history": (
        HISTORY,
        {"instruction": Q, "input": "", "output": "No.", "system": "Be brief.", "history": [["Hi", "Ho"]]},
    ),
    "prompt": (CHAT, {"system": "Be brief.", "prompt": Q, "completion": "No."}),
    "prompt of messages": (CHAT, {"prompt": [SYSTEM, ASKED], "completion": [ANSWERED]}),
    "reasoning": (REASONING, {"messages": [SYSTEM, ASKED, ANSWERED | {"reasoning": "A desert."}]}),
    "reasoning in parts": (
        REASONING,
        [SYSTEM, ASKED, said("assistant", [{"type": "thinking", "thinking": "A desert."}, "No."])],
    ),
    "openai": (
        CALL,
        {
            "messages": [SYSTEM, ASKED, calling(as_string(WEATHER), content=None), RESULT, ANSWERED],
            "tools": json.dumps(TOOLS),
        },
    ),
    "legacy": (
        CALL,
        {
            "messages": [
                *(SYSTEM, ASKED, {"role": "assistant", "function_call": as_string(WEATHER)}),
                *(said("function", {"sky": "dry"}), ANSWERED),
            ],
            "functions": [SCHEMA],
        },
    ),
    "llama-factory": (
        CALL,
        {
            "conversations": spoken(
                ("human", Q), ("function_call", json.dumps(WEATHER)), ("observation", RESULT["content"]), ("gpt", "No.")
            ),
            "system": "Be brief.",
            "tools": json.dumps([SCHEMA]),
        },
    ),
    "text and two calls": (
        CALLS,
        spoken(
            *(("system", "Be brief."), ("human", Q), ("gpt", "Wait."), ("Function_Call", json.dumps([WEATHER, CLOCK]))),
            *(("Observation", RESULT["content"]), ("tool", RESULT["content"]), ("gpt", "No.")),
        ),
    ),
}


@pytest.fixture(scope="module")
def tokenizer(published):
    return transformers.AutoTokenizer.from_pretrained(published("glm-4.7-flash", torch.bfloat16))


@pytest.fixture(scope="module")
def keys(published, tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "vocabulary.gguf"
    hf2gguf(published("glm-4.7-flash", torch.bfloat16), path, vocab_only=True)
    return with_template(read_keys(path), TEMPLATE)


def with_template(keys, template):
    return keys | {"tokenizer.chat_template": template}


def template_of(folder):
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text()
    return json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]


@pytest.fixture
def assert_renders(keys, tokenizer, tmp_path):
    def check(given, twin, template=TEMPLATE):
        ids = tokenizer.apply_chat_template(twin["messages"], twin.get("tools"), chat_template=template)["input_ids"]
        found = chunks(with_template(keys, template), write_lines(tmp_path / "a.jsonl", [given] * 4), context=4)
        assert tokenizer.decode(found.ravel()) == tokenizer.decode(ids * 4)
        assert found.ravel().tolist() == ids * 4

    return check


@pytest.mark.parametrize("form", FORMS)
def test_each_form(form, assert_renders):
    twin, given = FORMS[form]
    assert_renders(given, twin)


def with_string_arguments(twin):
    def change(call):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    messages = [
        m | {"tool_calls": [*map(change, m["tool_calls"])]} if "tool_calls" in m else m for m in twin["messages"]
    ]
    return twin | {"messages": messages}


@pytest.mark.parametrize("name", REAL)
def test_each_form_with_real_templates(name, assert_renders):
    template = template_of(real_file(f"configs/{name}"))
    for twin, given in [*FORMS.values(), (CALL, CALL)]:
        assert_renders(given, with_string_arguments(twin) if "DeepSeek" in name else twin, template)


def test_granite_gets_calls_as_its_template_describes_them(assert_renders):
    written = said("assistant", '<|tool_call|>[{"name": "weather", "arguments": {"city": "Limä"}}]')
    twin = {"messages": [SYSTEM, ASKED, written, RESULT, ANSWERED], "tools": TOOLS}
    assert_renders(FORMS["openai"][1], twin, template_of(real_model(GRANITE)))


def each_message(body):
    return "{% for m in messages %}<{{ m.role }}>" + body + "{% endfor %}"


EACH_CALL = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
WITH_IDS = [SYSTEM, ASKED, calling(WEATHER), RESULT | {"tool_call_id": "functions.weather:0"}, ANSWERED]
WITH_IDS[2]["tool_calls"][0]["id"] = "functions.weather:0"
THOUGHT = {"messages": [said("user", " Hi \n"), said("assistant", "<think>Hm</think>\nHo "), *CALL["messages"][1:]]}
HABITS = {
    "trims, escapes and drops reasoning": (
        each_message("{{ m.content.split('</think>')[-1] | trim | tojson }}" + EACH_CALL),
        THOUGHT,
        THOUGHT,
    ),
    "drops text beside calls once it is answered": (
        each_message("{{ m.content if loop.last or not m.tool_calls }}" + EACH_CALL),
        CALLS,
        CALLS,
    ),
    "prints the arguments": (
        each_message("{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments }}")
        + "{% endfor %}",
        CALL,
        with_string_arguments(CALL),
    ),
    "wants null beside calls": (
        each_message("{% if m.content is none %}" + EACH_CALL + "{% else %}{{ m.content }}{% endif %}"),
        CALL,
        {"messages": [SYSTEM, ASKED, said("assistant", json.dumps(WEATHER, ensure_ascii=False)), RESULT, ANSWERED]},
    ),
    "shows only the first call": (
        each_message("{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}"),
        CALLS,
        {"messages": [SYSTEM, ASKED, calling(WEATHER, content="Wait."), RESULT, calling(CLOCK), RESULT, ANSWERED]},
    ),
    "names a call by its id": (
        each_message(
            "{{ m.tool_call_id }}{{ m.content }}"
            "{% for c in m.tool_calls or [] %}{{ c.id }}{{ c.function.arguments | tojson }}{% endfor %}"
        ),
        CALL,
        {"messages": WITH_IDS},
    ),
    "reads one system message": (
        each_message("{{ m.content if loop.first or m.role != 'system' }}"),
        [SYSTEM, said("developer", "Be kind."), ASKED],
        {"messages": [said("system", "Be brief.\n\nBe kind."), ASKED]},
    ),
    "knows developers": (
        each_message("{{ '!' if m['role'] == 'developer' }}{{ m.content }}"),
        [said("developer", "Be kind."), ASKED],
        {"messages": [said("developer", "Be kind."), ASKED]},
    ),
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_template_that(habit, assert_renders):
    template, given, twin = HABITS[habit]
    assert_renders(given, twin, template)


def test_reasoning_is_dropped_where_it_has_no_room_beside_text(assert_renders):
    template = each_message("{{ raise_exception('both') if m.thinking and m.content }}{{ m.content }}" + EACH_CALL)
    given = [ASKED, calling(WEATHER, content="Wait.", reasoning_content="Hm")]
    assert_renders(given, {"messages": [ASKED, calling(WEATHER, content="Wait.")]}, template)


@pytest.mark.parametrize(
    ("template", "record", "words"),
    [
        (TEMPLATE, [ASKED, said("narrator", Q)], "leaves out the text of message 2, whose role is 'narrator'"),
        (each_message("{{ m.content }}"), CALL, "leaves out the call of 'weather' in message 3"),
        (each_message("{{ m.content[:40] }}"), [said("user", Q * 9)], "leaves out the text of message 1"),
        (each_message("{{ m.content if loop.last }}"), CHAT, "leaves out the text of message 1"),
        (each_message("{{ m.content if not m.tool_calls }}" + EACH_CALL), CALLS, "leaves out the text of message 3"),
        (TEMPLATE, [ASKED, {"role": "assistant", "utterance": "No."}], "message 2.*`utterance`"),
        (TEMPLATE, [said("user", [{"type": "tool_result", "content": "A"}])], "part of type 'tool_result'"),
        (TEMPLATE, spoken(("human", Q), ("function_call", "weather(Lima)")), "call in message 2 that is not JSON"),
        (TEMPLATE, [ASKED, calling({"arguments": {}})], "without a `name`"),
        (TEMPLATE, CHAT | {"tools": "weather"}, "`tools`"),
        (TEMPLATE, {"title": "A", "body": "B"}, "it has title, body"),
        (TEMPLATE, ASKED, "holds no conversation"),
    ],
    ids=range(12),
)
def test_nothing_is_lost_in_silence(template, record, words, keys, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [[said("user", "Hi")], record])
    with pytest.raises(InputError, match=rf"a\.jsonl, line 2\b.*{words}"):
        chunks(with_template(keys, template), path)


def test_a_few_empty_conversations_are_counted(keys, tmp_path):
    empty = [{"messages": []}, [], {"conversations": None, "id": 3}, [SYSTEM, said("user", " "), said("gpt", None)]]
    empty.append({"instruction": "", "input": "", "output": ""})
    pictured = {"messages": [SYSTEM, said("user", [{"type": "image_url", "image_url": {}}, *PARTS]), ANSWERED]}
    remarks, path = Remarks(), write_lines(tmp_path / "a.jsonl", [CHAT, *empty, pictured])
    found = chunks(keys, path, remarks=remarks)
    np.testing.assert_array_equal(found, chunks(keys, write_lines(tmp_path / "b.jsonl", [CHAT] * 2)))
    assert remarks.notes[0] == f"skipped 5 empty conversations, starting with {path}, line 2"
    assert "media" in remarks.notes[1]
    with pytest.raises(InputError, match="50 of the first 51 conversations are empty"):
        chunks(keys, write_lines(path, [CHAT, *empty * 10]))


def test_a_model_without_a_template_takes_the_text_that_a_record_has(keys, tmp_path):
    keys = {name: value for name, value in keys.items() if name != "tokenizer.chat_template"}
    records = [{"prompt": "The sky is", "completion": " blue."}, {"instruction": "A", "output": "B", "text": "So."}]
    twin = write_lines(tmp_path / "b.jsonl", [{"text": "The sky is blue."}, {"text": "So."}] * 4)
    np.testing.assert_array_equal(chunks(keys, write_lines(tmp_path / "a.jsonl", records * 4)), chunks(keys, twin))


def parquet_of(records, **options):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), sink, **options)
    return sink.getvalue().to_pybytes()


def lines_of(records):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records).encode()


RECORDS = [CHAT, CALL, CALLS, {"text": "Some \u2028 text", "id": 7}, REASONING] * 3
CONTAINERS = {
    "a.json": lambda records: json.dumps(records).encode(),
    "indented.JSON": lambda records: json.dumps(records, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "lines.json": lines_of,
    "array.jsonl": lambda records: json.dumps(records).encode(),
    "indented.jsonl": lambda records: "\n".join(json.dumps(each, indent=1) for each in records).encode(),
    "joined.jsonl": lambda records: b"".join(b"\xef\xbb\xbf" + lines_of([each]) for each in records),
    "a.jsonl.gz": lambda records: gzip.compress(lines_of(records)),
    "a.json.gz": lambda records: gzip.compress(json.dumps(records).encode()),
    "train.gz": lambda records: gzip.compress(lines_of(records)),
    "a.parquet": parquet_of,
    "groups.parquet": lambda records: parquet_of(records, row_group_size=4),
    "sorted.parquet": lambda records: parquet_of(json.loads(json.dumps(records, sort_keys=True))),
    "a.parquet.gz": lambda records: gzip.compress(parquet_of(records)),
}


@pytest.mark.parametrize("block", [50, 2**17])
@pytest.mark.parametrize("name", CONTAINERS)
def test_each_container(name, block, keys, tmp_path, monkeypatch):
    expected = chunks(keys, write_lines(tmp_path / "twin.jsonl", RECORDS))
    (tmp_path / name).write_bytes(CONTAINERS[name](RECORDS))
    monkeypatch.setattr("convert.texts.files.BLOCK", block)
    np.testing.assert_array_equal(chunks(keys, tmp_path / name), expected)


def test_plain_text_in_gzip(keys, tmp_path):
    path = write_letters(tmp_path / "a.txt", 100)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(path.read_bytes()))
    np.testing.assert_array_equal(chunks(keys, tmp_path / "a.txt.gz"), chunks(keys, path))


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("a.json", b'[\n{"text": "A"},\n{"text": A}]', r"line 3 \(item 2\) is not JSON"),
        ("a.json", b'[{"text": "A"}', "the array does not end"),
        ("a.json", b'[{"text": "A"}, {"text": "A', r"line 1 \(item 2\) is not JSON"),
        ("a.jsonl", b'{"text": "A"}\n\n{"text": "A\n' + lines_of([CHAT] * 9), "line 3 is not JSON"),
        ("a.jsonl", b'{"text": "' + b"A" * 3000, "line 1 is longer than 2,000"),
        ("a.jsonl", lines_of([[ASKED] * 99]), "line 1 is longer than 2,000"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.jsonl.gz", gzip.compress(lines_of([CHAT] * 9))[:-20], "damaged gzip"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd", "Unpack it"),
        ("a.parquet", parquet_of([CHAT])[:-20], "cannot be read as parquet"),
        ("a.parquet", b"PAR1" + bytes(40) + parquet_of([{"text": "A" * 99}])[44:], "cannot be read as parquet"),
        ("a.parquet", parquet_of([{"body": "A"}]), "it has body"),
        ("a.parquet", parquet_of([CHAT, {"messages": [said("narrator", "A")]}]), "row 2: the chat template leaves"),
    ],
    ids=range(13),
)
def test_a_bad_container_is_refused(name, contents, words, keys, tmp_path, monkeypatch):
    monkeypatch.setattr("convert.texts.files.MAX_RECORD_CHARACTERS", 2000)
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(InputError, match=f"{name}.*{words}"):
        chunks(keys, tmp_path / name)


@pytest.mark.parametrize("form", ["text", "message", "array"])
def test_only_as_much_is_tokenised_as_is_needed(form, keys, tmp_path):
    long = "some words " * 300_000
    record = {"text": {"text": long}, "message": [said("user", long)], "array": [{"text": "some words "}] * 300_000}
    path, encoder, sizes = write_lines(tmp_path / "a.jsonl", [record[form], "}"]), Encoder(keys), []
    tracemalloc.start()
    found = chunks(
        keys, path, tokens=64, encode=lambda text, special: sizes.append(len(text)) or encoder(text, special)
    )
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found.size == 64
    assert sum(sizes) < 200_000
    assert peak < (2e6 if form == "array" else 10 * len(long))


def test_a_long_conversation_is_no_hostile_template(keys, tokenizer, tmp_path):
    template = each_message("{{ messages[loop.index0:] | length }}{{ m.content }}")  # it looks ahead, as gpt-oss's does
    messages = [said("user", "some words " * 200)] * 150
    found = chunks(with_template(keys, template), write_lines(tmp_path / "a.jsonl", [messages]), tokens=64)
    assert found.ravel().tolist() == tokenizer.encode("<user>150" + messages[0]["content"])[:64]


RANDOM = random.Random(0)
PROSE = " ".join(text for text in CORPUS if "\0" not in text)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.txt", "A" * 3000, "the same one"),
        ("a.txt", "Start here. " + "A" * 3000 + " The end.", "the same one"),
        ("a.txt", "".join(RANDOM.choices("01", k=3000)), "the same 2"),
        ("a.txt", "".join(RANDOM.choices(" \t\n", k=3000)), "whitespace"),
        ("a.txt", "The quick brown fox jumps over the lazy dog.\n" * 60, "over and over"),
        ("a.txt", "A title\n" + PROSE[:500] * 10, "over and over"),
        ("a.txt", "".join(RANDOM.choices([PROSE[:40], PROSE[40:80], PROSE[80:120]], k=200)), "over and over"),
        ("a.jsonl", '{"text": "QWERTYUIOP12"}\n' * 200, "over and over"),
    ],
    ids=range(8),
)
def test_degenerate_text_is_refused_only_for_calibrating(name, text, words, keys, tmp_path):
    good = write_letters(tmp_path / "good.txt", 3000)
    (tmp_path / name).write_text(text)
    assert len(chunks(keys, tmp_path / name))
    with pytest.raises(InputError, match=f"{name} is too repetitive.*{words}.*Give varied text"):
        chunks(keys, good, tmp_path / name, for_calibrating=True)


@pytest.mark.parametrize(
    "text",
    [
        PROSE,
        PROSE * 3,
        (ROOT / "convert/texts/files.py").read_text(),
        "\n".join(",".join(str(RANDOM.randrange(1000)) for _ in range(8)) for _ in range(99)),
        "\n".join(f"| {number:>12} | {number**2:>12} |" for number in range(300)),
        "\n".join(f"{PROSE[:900]} What is {number} squared?" for number in range(30)),
    ],
    ids=["prose", "a few copies", "code", "digits", "table", "one long prompt"],
)
def test_ordinary_text_is_not_degenerate(text, keys, tmp_path):
    (tmp_path / "a.txt").write_text(text)
    remarks = Remarks()
    assert len(chunks(keys, tmp_path / "a.txt", remarks=remarks, for_calibrating=True))
    assert not remarks.notes


def test_the_command_refuses_one_token_and_notes_copied_conversations(model, tmp_path):
    (model / "chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "a.txt").write_text("A" * 500)
    done = run(model, "--calibrate", tmp_path / "a.txt", "--context", CONTEXT, "--outfile", tmp_path / "out/a.gguf")
    assert (done.returncode, "too repetitive" in done.stderr, (tmp_path / "out").exists()) == (BAD_INPUT, True, False)
    path = write_lines(tmp_path / "a.jsonl", [FORMS["capitalised"][1]] * 12)
    assert "Varied text would calibrate better" in calibrate(model, path, context=CONTEXT).notes[0]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "hub").mkdir()
    with as_the_hub(tmp_path / "hub", monkeypatch) as hub:
        yield hub


def upload(hub, name, records):
    path = hub.folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(CONTAINERS.get("a" + "".join(path.suffixes), lines_of)(records))
    return path


@pytest.mark.parametrize(
    ("address", "for_calibrating", "names"),
    [
        (f"{ADDRESS}/more/b c.json.gz", True, ["more/b c.json.gz"]),
        (f"{ADDRESS}@refs/pr/1/more/a.jsonl", True, ["more/a.jsonl"]),
        (f"{ADDRESS}@refs%2Fpr%2F1/more/", True, ["more/a.jsonl"]),
        (Path(f"{ADDRESS}@{COMMIT}/more/*"), True, ["more/a.jsonl", "more/b c.json.gz"]),
        (f"https://huggingface.co/datasets/{DATASET}/blob/main/more/b%20c.json.gz?x=1", True, ["more/b c.json.gz"]),
        (f"{ADDRESS}/**/t**-1.parquet", False, ["data/train-1.parquet"]),
        (ADDRESS, True, ["data/train-0.parquet", "data/train-1.parquet"]),
        (ADDRESS, False, ["data/test-0.parquet"]),
    ],
    ids=range(8),
)
def test_what_an_address_stands_for(address, for_calibrating, names, hub, keys, tmp_path):
    every = ["data/train-0.parquet", "data/train-1.parquet", "data/test-0.parquet", "more/a.jsonl", "more/b c.json.gz"]
    for name in [*every, "more/dataset_info.json", "more/README.md"]:
        upload(hub, name, [CALL, {"text": name}])
    twin = write_lines(tmp_path / "twin.jsonl", [each for name in names for each in (CALL, {"text": name})])
    np.testing.assert_array_equal(chunks(keys, address, for_calibrating=for_calibrating), chunks(keys, twin))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_data_set_is_streamed(name, hub, keys):
    noise = np.random.default_rng(0)
    path = upload(hub, name, [{"text": noise.bytes(500).hex()} for _ in range(12_000)])
    np.testing.assert_array_equal(chunks(keys, ADDRESS, tokens=800), chunks(keys, path, tokens=800))
    assert hub.served < path.stat().st_size / 3
    assert not any("authorization" in map(str.lower, headers) for is_storage, _, headers in hub.requests if is_storage)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_network_that_fails(name, hub, keys):
    expected = chunks(keys, upload(hub, name, RECORDS))
    for fault in ({2: "drop", 3: 503}.get, lambda _: "ignore"):
        hub.fault, hub.reads = fault, 0
        np.testing.assert_array_equal(chunks(keys, ADDRESS), expected)
    hub.fault, hub.reads = lambda number: 503 if number > 1 else None, 0
    with pytest.raises(StorageError, match="HTTP 503, after 8 tries"):
        chunks(keys, ADDRESS)
    hub.hub_fault = lambda _: "hang up"
    with pytest.raises(StorageError, match="Check the connection"):
        chunks(keys, ADDRESS)


@pytest.mark.parametrize(
    ("address", "error", "words"),
    [
        (ADDRESS, InputError, f"several subsets: de, en. Name one, as in {ADDRESS}/en"),
        (f"{ADDRESS}/en/tarin.jsonl", InputError, "names no file.*has de/train.jsonl, en/train.jsonl"),
        (f"{ADDRESS}/de", InputError, "is empty"),
        (f"{ADDRESS}@v9/en", InputError, "no such revision"),
        (f"{ADDRESS}s", InputError, "no data set that you can read"),
        (f"hf://{DATASET}", UsageError, "hf://datasets/OWNER/NAME"),
    ],
    ids=range(6),
)
def test_a_wrong_address(address, error, words, hub, keys):
    upload(hub, "en/train.jsonl", RECORDS)
    upload(hub, "de/train.jsonl", [])
    with pytest.raises(error, match=words):
        chunks(keys, address)


def test_a_data_set_out_of_reach(hub, keys, monkeypatch):
    upload(hub, "a.jsonl", RECORDS)
    hub.is_gated = True
    with pytest.raises(InputError, match="is gated"):
        chunks(keys, ADDRESS)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(StorageError, match="Unset HF_HUB_OFFLINE"):
        chunks(keys, ADDRESS)


def test_a_digest_follows_the_text(hub):
    path = upload(hub, "a.jsonl", [CHAT])
    given = texts([path, ADDRESS], "--evaluate")
    first, again = ([*map(digest_of, given)] for _ in range(2))
    upload(hub, "a.jsonl", [CALL])
    hub.commit = "1" * 40
    assert first == again
    assert not set(first) & set(map(digest_of, given))


def test_a_matrix_from_the_hub_is_that_of_its_twin(hub, model, tmp_path):
    (model / "chat_template.jinja").write_text(TEMPLATE)
    twin, given = FORMS["llama-factory"]
    upload(hub, "a.parquet", [given])
    sources = {"twin": write_lines(tmp_path / "twin.jsonl", [twin]), "given": f"{ADDRESS}/a.parquet"}
    expected, found = (
        read_imatrix(calibrate(model, text, tmp_path / f"{name}.gguf", context=CONTEXT).path)
        for name, text in sources.items()
    )
    assert [text.name for text in texts(sources.values(), "--text")] == ["twin.jsonl", sources["given"]]
    assert found.entries.keys() == expected.entries.keys()
    for name, entry in expected.entries.items():
        np.testing.assert_array_equal(found.entries[name].sums(0, entry.size), entry.sums(0, entry.size))
