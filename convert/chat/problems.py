"""The checks of a file's stop tokens and chat templates."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from gguf import Keys, TokenType

from convert.chat import ANSWER, FOLLOW_UP, QUESTION, ChatTemplate, ChatTemplateError, render
from tokenizer.special_tokens import STOP_ROLES, model_name_problem, stop_texts

_TEMPLATE = Keys.Tokenizer.CHAT_TEMPLATE


def tokens_of(keys: Mapping[str, Any]) -> list[str]:
    tokens = keys.get(Keys.Tokenizer.LIST)
    return tokens if isinstance(tokens, list) and all(isinstance(token, str) for token in tokens[:1]) else []


def named_stops(keys: Mapping[str, Any]) -> set[int]:
    stops = (keys.get(f"tokenizer.ggml.{role}_token_id") for role in STOP_ROLES)
    return {stop for stop in stops if isinstance(stop, int)}


def stop_ids(keys: Mapping[str, Any]) -> set[int]:
    """The ids on which llama.cpp ends generation."""
    texts = set(stop_texts(str(keys.get(Keys.Tokenizer.PRE))))
    return named_stops(keys) | {index for index, token in enumerate(tokens_of(keys)) if token in texts}


def is_token_id_key(key: str) -> bool:
    return key.startswith("tokenizer.ggml.") and key.endswith("_token_id")


def stop_problems(keys: Mapping[str, Any]) -> Iterator[str]:
    tokens, types = tokens_of(keys), keys.get(Keys.Tokenizer.TOKEN_TYPE)
    if not tokens:
        yield "tokenizer.ggml.tokens is missing"
        return
    if problem := model_name_problem(str(keys.get(Keys.General.NAME, "")), tokens):
        yield problem
    if Keys.Tokenizer.EOS_ID not in keys:
        yield "tokenizer.ggml.eos_token_id is missing, so llama.cpp would stop on an arbitrary token"
    for key, value in keys.items():
        if is_token_id_key(key) and value not in range(len(tokens)):
            yield f"{key} is {value}, which is outside the {len(tokens)} tokens"
    if not isinstance(types, list) or len(types) < len(tokens):
        yield "tokenizer.ggml.token_type does not have one entry per token"
        return
    with suppress(ChatTemplateError):
        after = render(str(keys.get(_TEMPLATE, "")), keys, QUESTION, ANSWER, FOLLOW_UP).partition(ANSWER)[2].lstrip()
        # The model learnt to end its turn with the control token that the template puts there.
        enders = {
            index
            for index, token in enumerate(tokens)
            if types[index] == TokenType.CONTROL and token and after.startswith(token)
        }
        # Some close the answer's text with one token, and the turn with a later one.
        closing = after.partition(FOLLOW_UP)[0]
        if enders and not any(tokens[stop] in closing for stop in stop_ids(keys) if stop in range(len(tokens))):
            yield f"the chat template ends an answer with {tokens[min(enders)]}, which is no stop token"


def template_problems(keys: Mapping[str, Any]) -> Iterator[str]:
    """Named templates are only compiled: they need tools or documents to render."""
    for key in (key for key in keys if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")):
        try:
            if key != _TEMPLATE:
                ChatTemplate(str(keys[key]), keys)
            elif QUESTION not in render(str(keys[key]), keys, QUESTION):
                yield f"{key} leaves the user's message out of the prompt"
        except ChatTemplateError as error:
            yield f"{key} does not render: {error}"
