"""What transformers renders is rendered alike."""

import json
from datetime import datetime
from types import SimpleNamespace

import pytest
from transformers.utils import chat_template_utils

from convert.chat import ANSWER, FOLLOW_UP, QUESTION, SYSTEM, ChatTemplateError, render
from tests.support.real import real_file

TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
KEYS = {"tokenizer.ggml.tokens": list(TOKENS.values())} | {
    f"tokenizer.ggml.{role}_token_id": index for index, role in enumerate(("bos", "eos", "padding", "unknown"))
}
TURNS = [("system", SYSTEM), ("user", QUESTION), ("assistant", ANSWER), ("user", FOLLOW_UP)]
LONG = "{% set text = 'Some words. ' * 2000 %}"


@pytest.fixture(autouse=True)
def _sample_day(monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(2087, 11, 23)))


def assert_renders_alike(template):
    messages = [{"role": role, "content": content} for role, content in TURNS]
    (expected,), _ = chat_template_utils.render_jinja_template(
        [messages], chat_template=template, add_generation_prompt=True, **TOKENS
    )
    assert render(template, KEYS, *(content for _, content in TURNS)) == expected


@pytest.mark.parametrize(
    "template",
    [
        "{{ pad_token + unk_token + bos_token }}{{ mask_token is defined }}{{ tools is none }}{{ documents }}",
        "{{ messages|tojson(false, 2) }}{{ {'é': 1, 'a': '<'}|tojson(sort_keys=true, separators=(',', ':')) }}",
        "{%+ generation %}{% set a = 1 %}x{% endgeneration +%}\n{{ a }}{{ '{% generation %}' }}",
        "{{ strftime_now('%d %b %Y, %A %%')}}{{ strftime_now('%F').split('-')[1]|int + 1 }}",
        "{% for i in range(99999) %}{% if i == 99998 %}{{ i }}{% endif %}{% endfor %}",
        "{% for m in messages if m.role != 'user' %}{{ loop.cycle(1, 2) }}{{ loop.length }}{% continue %}{% endfor %}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% else %}none{% endfor %}",
        "{% macro f(a, b=2) %}{{ caller(a) }}{{ kwargs }}{% endmacro %}{% call(x) f(1, c=3) %}{{ x }}{% endcall %}",
        "{{ messages|selectattr('role', 'eq', 'user')|map(attribute='content')|map('upper')|join(', ') }}",
        "{{ messages|reverse|first }}{{ messages[::-1][1:] }}{{ messages[0]|dictsort }}{{ messages[0].items()|list }}",
        "{{ '{} {x:>9.2f}'.format(1, x=2) }}{{ '%5s%%' % 'a' }}{{ '%d'|format(3) }}{{ ('{}'|safe).format('<') }}",
        "{{ dict(a=1) }}{{ dict.fromkeys('ab') }}{{ namespace(self=1).self }}{{ 2 ** 70 // 3 }}{{ 1 < 2 < 3 }}",
        "{% filter upper %}a{% endfilter %}{% set b | trim %} b {% endset %}{{ b }}{% block c %}c{% endblock %}",
        "{% if false %}{{ 1|unknown }}{% endif %}{{ [1, 1, 2]|unique|sum }}{{ 2.55|round(1) }}{{ '-' * 80 }}",
        LONG + "{{ text|replace('none', text)|trim|indent(4) }}{{ text.strip('S. ').split()|join('\n') }}",
        LONG + "{% for letter in text %}{{ letter if letter != ' ' }}{% endfor %}",
    ],
)
def test_each_feature_of_jinja_renders_as_in_transformers(template):
    assert_renders_alike(template)


@pytest.mark.parametrize(
    "name",
    [
        "zai-org--GLM-4.7-Flash/chat_template.jinja",
        "zai-org--GLM-4.5/chat_template.jinja",
        "moonshotai--Kimi-K2-Instruct/tokenizer_config.json",
        "deepseek-ai--DeepSeek-V3.1/tokenizer_config.json",
    ],
)
def test_publishers_templates_render_as_in_transformers(name):
    text = real_file(f"configs/{name}").read_text()
    assert_renders_alike(json.loads(text)["chat_template"] if name.endswith(".json") else text)


def test_a_special_token_that_gguf_cannot_name_is_no_error():
    assert render("{{ image_token + 'a' + pad_token }}", {}, QUESTION) == "a"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{{ missing + 'a' }}", "'missing' is undefined"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_errors_name_their_cause(template, cause):
    with pytest.raises(ChatTemplateError, match=cause):
        render(template, KEYS, QUESTION)
