from dataclasses import replace

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from fixtures.tokenizers import CHAT_TEMPLATE, write_json
from tests.tokenizer.builders import editing, load
from tokenizer import TokenizerError


def set_template(folder, value):
    with editing(folder / "tokenizer_config.json") as config:
        config["chat_template"] = value


def test_which_chat_template_wins(tiny, tmp_path):
    write_json(tiny / "chat_template.json", {"chat_template": "processor"})
    assert load(tiny).chat_templates == {"default": CHAT_TEMPLATE}
    set_template(tiny, None)
    assert load(tiny).chat_templates == {"default": "processor"}
    set_template(tiny, "config")
    (tiny / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\nfile")
    assert load(tiny).chat_templates == {"default": "a\nfile"}

    (tiny / "additional_chat_templates").mkdir()
    (tiny / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    (tiny / "additional_chat_templates" / "._tool_use.jinja").write_bytes(b"\0\xff")
    assert load(tiny).chat_templates == {"default": "a\nfile", "tool_use": "tools"}
    (tmp_path / "mine.txt").write_text("mine")
    assert load(tiny, chat_template=tmp_path / "mine.txt").chat_templates == {"default": "mine"}


def test_named_templates_reach_llama_cpp(tiny, llama):
    named = {"tool_use": "tools", "default": "main", "with docs": "docs"}
    set_template(tiny, [{"name": name, "template": text} for name, text in named.items()])
    vocabulary = load(tiny)
    runtime = llama(vocabulary)
    assert vocabulary.metadata()["tokenizer.chat_templates"] == ["tool_use", "with_docs"]
    assert [runtime.chat_template(name) for name in (None, "tool_use", "with_docs")] == [
        "main",
        "tools",
        "docs",
    ]


def test_named_templates_without_a_default_warn(tiny):
    set_template(tiny, {"rag": "docs"})
    assert "--chat-template" in load(tiny).warnings[0]


def test_a_base_model_has_no_template_keys(tiny):
    set_template(tiny, "")
    assert not [key for key in load(tiny).metadata() if "chat_template" in key]
    assert load(tiny).warnings == ()
    assert "no chat template" in load(tiny).notes[0]


@pytest.mark.parametrize(
    "config",
    [{"model_type": "deepseek_v32"}, {"model_type": "deepseek_v4"}, {"architectures": ["DeepseekV32ForCausalLM"]}],
)
def test_a_chat_model_without_a_template_warns(config, tiny):
    assert load(tiny, config=config).warnings == ()
    set_template(tiny, None)
    vocabulary = load(tiny, config=config)
    assert "--chat-template" in vocabulary.warnings[0]
    assert replace(vocabulary, chat_templates={"default": "from the base model"}).warnings == ()


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "does not exist"), (b" \n", "no chat template"), ("hi".encode("utf-16"), "UTF-8")],
)
def test_a_bad_override_is_refused(content, message, tiny, tmp_path):
    if content:
        (tmp_path / "mine.jinja").write_bytes(content)
    with pytest.raises(TokenizerError, match=f"mine.jinja.*{message}"):
        load(tiny, chat_template=tmp_path / "mine.jinja")


@pytest.mark.parametrize("template", ["{{ bos_token }}a", "\n{% macro m() %}{{ bos_token }}{% endmacro %}{{ m() }}b"])
def test_a_template_writes_no_bos_that_the_tokenizer_lacks(template, tiny):
    def rendered(text, **tokens):
        return render_jinja_template([[{"role": "user", "content": ""}]], chat_template=text, **tokens)[0]

    with editing(tiny / "tokenizer_config.json") as config:
        config |= {"bos_token": None, "chat_template": template}
    vocabulary = load(tiny)
    stand_in = vocabulary.tokens[vocabulary.special_ids["bos"]]  # which llama.cpp hands to the template

    assert not vocabulary.warnings
    assert rendered(vocabulary.chat_templates["default"], bos_token=stand_in) == rendered(template)
