"""The Modelfile's prompts in a real Ollama, against those of transformers."""

import json
import re
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest
import transformers
from jinja2 import TemplateError
from transformers.utils import chat_template_utils

from convert import hf2gguf
from tests.support.ollama import running_ollama
from tests.support.real import real_file

pytestmark = pytest.mark.xdist_group("ollama")

LATE, FIRST, PREFILLED = "system message that is not the first", "speaks first", "prefilled"
CONSECUTIVE, EMPTY, SPACES, REASONING = "consecutive", "empty", "spaces around", "reasoning"
TWICE = "second </think>"
WORDS = (LATE, FIRST, PREFILLED, CONSECUTIVE, EMPTY, SPACES, REASONING, TWICE)
ROLES = {"s": "system", "u": "user", "a": "assistant"}


def chat(initials, **contents):
    """A keyword such as `m1` gives the text of that message."""
    return [
        {"role": ROLES[initial], "content": contents.get(f"m{number}", f'Text {number}: "é" {{{{ x }}}}.')}
        for number, initial in enumerate(initials)
    ]


# Each with what is unusual about it, in the words of the note.
CONVERSATIONS = [
    *((chat(initials), ()) for initials in ("u", "su", "uau", "suauauau")),
    *((chat(initials), (FIRST,)) for initials in ("au", "sau", "sauauau")),
    *((chat(initials), (PREFILLED,)) for initials in ("ua", "sua", "uauaua")),
    *((chat(initials), (FIRST, PREFILLED)) for initials in ("a", "saua")),
    *((chat(initials), (LATE,)) for initials in ("uasu", "suasuau", "uaus", "susau")),
    *((chat(initials), (CONSECUTIVE,)) for initials in ("suu", "ssuaau")),
    *((chat("suau", **{place: ""}), (EMPTY,)) for place in ("m0", "m1", "m2", "m3")),
    (chat("sua", m2=""), (EMPTY, PREFILLED)),
    (chat("suau", m0=" S\n", m1="\n\n\xa0é é\u2003\t", m2="\n A \n", m3=" Q\r\n"), (SPACES,)),
    (chat("ua", m1="\nWell, "), (SPACES, PREFILLED)),
    (chat("uauau", m1="é</think>é</think>\n No.", m3="\n</think"), (REASONING, TWICE, SPACES)),
    (chat("ua", m1="<think>Hm.</think>So"), (PREFILLED, REASONING)),
    (chat("uau", m1="<think>\nHm.\n</think>\n\nYes."), (REASONING,)),
]

TURN = "<{{ m.role }}>{{ m.content }}</>"
ASK = "{% if add_generation_prompt %}<assistant>{% endif %}"
OTHERS = "{% for m in messages if m.role != 'system' %}" + TURN + "{% endfor %}" + ASK
SYSTEMS = "{% set texts = messages|selectattr('role', 'eq', 'system')|map(attribute='content')|list %}"
IN_PLACE = "{% for m in messages %}" + TURN + "{% endfor %}" + ASK
TEMPLATES = {
    "a default system prompt": "{% if messages[0].role != 'system' %}<system>Be kind.</>{% endif %}" + IN_PLACE,
    "trimmed": IN_PLACE.replace("m.content", "m.content.lstrip('\n') if m.role == 'user' else m.content|trim"),
    "all systems at the top": SYSTEMS + "{{ texts|join('\n\n') }}" + OTHERS,
    "the latest system": SYSTEMS + "{% if texts %}[{{ texts[-1] }}]{% endif %}" + OTHERS,
    "the earliest system": SYSTEMS + "{% if texts %}[{{ texts[0] }}]{% endif %}" + OTHERS,
    "only a first system": "{% if messages[0].role == 'system' and messages[0].content %}[{{ messages[0].content }}]"
    + "{% endif %}"
    + OTHERS,
    "no system": OTHERS,
    "the system with the last question": SYSTEMS
    + OTHERS.replace(
        "{{ m.content }}",
        "{% if m is sameas messages[-1] and m.role == 'user' and texts %}{{ texts|join('\n\n') }}: {% endif %}"
        "{{ m.content }}",
    ),
    "reasoning dropped from earlier answers": IN_PLACE.replace(
        "m.content",
        "m.content.split('</think>')[-1].lstrip('\n') if m.role == 'assistant' and not loop.last "
        "and '</think>' in m.content else m.content",
    ),
    "a last answer of its own kind": IN_PLACE.replace(
        "{{ m.content }}", "{{ '<final>' if loop.last and m.role == 'assistant' }}{{ m.content }}"
    ),
}
PUBLISHED = {
    "zai-org--GLM-4.5/chat_template.jinja": {CONSECUTIVE, EMPTY, (PREFILLED, REASONING)},
    "moonshotai--Kimi-K2-Instruct/tokenizer_config.json": {CONSECUTIVE},
    "deepseek-ai--DeepSeek-V3.1/tokenizer_config.json": {CONSECUTIVE, (PREFILLED, REASONING), (REASONING, TWICE)},
}


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with running_ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture
def converted(published, tmp_path):
    def convert(template, family="qwen3-moe"):
        (tmp_path / "t.jinja").write_text(template)
        folder = published(family)
        result = hf2gguf(folder, tmp_path / "m.gguf", target="ollama", chat_template=tmp_path / "t.jinja")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.chat_template = template
        return result, tokenizer

    return convert


def expected_prompt(tokenizer, messages):
    is_prefilled = messages[-1]["role"] == "assistant"
    return tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=not is_prefilled, continue_final_message=is_prefilled
    )


def differences(ollama, result, tokenizer):
    """What the note names. Any other difference fails the test."""
    ollama.create(result.modelfile)
    listed = re.findall(r"gives another prompt .* for: (.*?)\.", "\n".join(result.notes))
    named = {tuple(word for word in WORDS if word in kind) for each in listed for kind in each.split("; ")}
    assert () not in named
    for messages, words in CONVERSATIONS:
        found = ollama.prompt(messages)
        try:
            expected = expected_prompt(tokenizer, messages)
        except TemplateError:
            assert any("refuses" in note for note in result.notes)
        except ValueError:  # transformers will not continue an answer that the template rewrites
            assert any(set(kind) <= set(words) for kind in named)
        else:
            assert found == expected or any(set(kind) <= set(words) for kind in named), (found, expected)
    return {kind[0] if len(kind) == 1 else kind for kind in named}


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_what_ollama_merges_differs(name, ollama, converted):
    assert differences(ollama, *converted(TEMPLATES[name])) == {CONSECUTIVE}


@pytest.mark.parametrize("name", PUBLISHED)
def test_publishers_templates_differ_only_as_listed(name, ollama, converted):
    text = real_file(f"configs/{name}").read_text()
    template = json.loads(text)["chat_template"] if name.endswith(".json") else text
    assert differences(ollama, *converted(template)) == PUBLISHED[name]


def test_ollamas_own_renderer_cannot_continue_an_answer_but_the_template_can(ollama, converted):
    template = real_file("configs/zai-org--GLM-4.7-Flash/chat_template.jinja").read_text()
    result, tokenizer = converted(template, "glm-4.7-flash")
    assert differences(ollama, result, tokenizer) == {PREFILLED, SPACES, REASONING}

    result.modelfile.write_text(re.sub("(RENDERER|PARSER) .*\n", "", result.modelfile.read_text()))
    ollama.create(result.modelfile)
    assert ollama.prompt(chat("sua")) == expected_prompt(tokenizer, chat("sua"))


def test_a_system_message_that_the_template_refuses_goes_before_the_question(ollama, converted):
    result, tokenizer = converted(SYSTEMS + "{{ raise_exception('No') if texts }}" + OTHERS)
    assert differences(ollama, result, tokenizer) == {CONSECUTIVE}
    assert ollama.prompt(chat("su", m0="S", m1="Q")) == "<user>S\n\nQ</><assistant>"


def test_dates_are_written_as_in_transformers(ollama, converted, monkeypatch):
    formats = "%d %b %Y|%B %-d, %y|%F|%D|%e.%-m. 100%%"
    yesterday = "{{ strftime_now('%Y-%m-') }}{{ '%02d' % (strftime_now('%d')|int - 1) }}"
    result, tokenizer = converted(f"November 23: {{{{ strftime_now('{formats}') }}}} {yesterday}{IN_PLACE}")
    assert not any("blank" in note for note in result.notes)
    modelfile = result.modelfile.read_text()

    ollama.create(result.modelfile)
    assert re.search(r"\|\d{4}-\d\d-\d\d\|.* \d{4}-\d\d-\d\d<user>", ollama.prompt(chat("u")))
    for now in (datetime(2031, 2, 7), datetime(2040, 10, 31)):
        monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda now=now: now))
        fixed = modelfile.replace("currentDate", f'"{now:%F}"').replace("yesterdayDate", f'"{now - timedelta(1):%F}"')
        result.modelfile.write_text(fixed)
        ollama.create(result.modelfile)
        assert ollama.prompt(chat("su")) == expected_prompt(tokenizer, chat("su"))


@pytest.mark.parametrize("date", ["strftime_now('%A %F')", "strftime_now('%H:%M')", "strftime_now('%B')|upper"])
def test_a_date_that_ollama_cannot_print_is_named(date, converted):
    result, _ = converted(f"{{{{ {date} }}}}{IN_PLACE}")
    assert any("leaves that blank" in note for note in result.notes)


def test_a_difference_in_plain_chat_is_a_warning(converted):
    result, _ = converted(IN_PLACE.replace("</>", "</{{ loop.index }}>"))
    assert "for: plain questions and answers." in result.warnings[0]
