"""Chat templates, rendered in a sandbox as transformers renders them."""

import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

_LONGEST_PROMPT = 1_000_000
SYSTEM, QUESTION, ANSWER, FOLLOW_UP = "SystemText", "FirstQuestion", "FirstAnswer", "SecondQuestion"
_ROLES = {SYSTEM: "system", QUESTION: "user", ANSWER: "assistant", FOLLOW_UP: "user"}


class ChatTemplateError(Exception):
    """The template does not render."""


def token_text(keys: Mapping[str, Any], role: str) -> str:
    """The text of the token in a role such as `bos`, or nothing."""
    tokens, index = keys.get("tokenizer.ggml.tokens"), keys.get(f"tokenizer.ggml.{role}_token_id")
    return str(tokens[index]) if isinstance(tokens, list) and type(index) is int and 0 <= index < len(tokens) else ""


def render(template: str, keys: Mapping[str, Any], *turns: str) -> str:
    """The prompt for a conversation of the sample turns above. `keys` are the file's."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    variables = {
        "messages": [{"role": _ROLES[turn], "content": turn} for turn in turns],
        "add_generation_prompt": True,
        "raise_exception": _raise,
        "strftime_now": lambda format_: "",  # a date would make a Modelfile stale, and its bytes vary
        **{f"{role}_token": token_text(keys, role) for role in ("bos", "eos")},
    }
    prompt = ""
    try:
        # {% generation %} only marks spans for training.
        source = re.sub(
            r"(\{%-?\s*)(end)?generation(\s*-?%\})", lambda m: m[1] + ("endif" if m[2] else "if true") + m[3], template
        )
        for piece in environment.from_string(source).generate(variables):
            prompt += piece
            if len(prompt) > _LONGEST_PROMPT:
                _raise("its output does not end")
    except Exception as error:  # a template's expressions can raise anything
        raise ChatTemplateError(f"{type(error).__name__}: {error!s:.200}") from None
    return prompt


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
