"""Makes llama.cpp end generation on every stop id, though GGUF has no list of them."""

from collections.abc import Container

from gguf import TokenType

from tokenizer.findings import Findings, TokenizerError, examples, quote
from tokenizer.implied import MARKER_TEXTS, STOPS_BY_NAME
from tokenizer.settings import Settings
from tokenizer.token_table import TokenTable

_TURN_SLOTS = ("eot", "eom")
_INFILL_SLOTS = ("fim_pad", "fim_rep", "fim_sep")  # These end generation too.
STOP_ROLES = ("eos", *_TURN_SLOTS, *_INFILL_SLOTS)

# llama.cpp (b9222 and later) stops on these texts whatever the file says.
STOP_TEXTS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "</s>",
    "<eos>",
    "[EOS]",
    "<｜end▁of▁sentence｜>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|tool_response>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
)
# A current llama.cpp stops on these too. For the sake of b9222 they still get a role.
_NEWER_STOP_TEXTS = ("<|eot|>", "[e~[", "<|ifm|im_end|>")
# It never stops on the first text of one of these rows if the vocabulary also has the others.
_NEVER_STOPS = (
    ("<|end|>", "<|return|>", "<|call|>"),
    ("<|end|>", "<|return|>", "<|calls|>"),
    ("<|end|>", "<|flush|>", "<|call|>"),
    ("<|end|>", "<|flush|>", "<|calls|>"),
    ("</s>", "<|tool_response>"),
    ("</s>", '<rfl:parameter name="'),
)


def assign_stop_slots(
    table: TokenTable, tokenizer_eos: int | None, pre: str, settings: Settings, findings: Findings
) -> dict[str, int]:
    """Spread the stop ids over the roles that end generation. `eos` is always among them."""
    stops = _stop_ids(table, tokenizer_eos, settings, findings)
    eos, *others = stops
    # llama.cpp knows some stops by their text, so the others get the slots first.
    known = [token_id for token_id in others if table.tokens[token_id] in STOP_TEXTS]
    unknown = [token_id for token_id in others if table.tokens[token_id] not in STOP_TEXTS]
    slots = {"eos": eos}
    slots.update(zip(_TURN_SLOTS, unknown + known, strict=False))
    slots.update(zip(_INFILL_SLOTS, unknown[len(_TURN_SLOTS) :], strict=False))

    never = ignored_stop_texts(table.ids)
    stopping = {*slots.values(), *known}
    if missed := [stop for stop in stops if stop not in stopping or table.tokens[stop] in never]:
        findings.warnings.append(
            f"llama.cpp cannot be made to stop on the eos_token_id {examples(missed)}; "
            f"pass {examples([table.tokens[stop] for stop in missed])} as stop strings when generating, and start "
            "llama-server with --special, without which it drops special tokens before it looks for those"
        )
    if settings.stop_strings:
        findings.warnings.append(
            "GGUF cannot hold the stop_strings of generation_config.json; "
            f"pass {examples(settings.stop_strings)} as stop strings when generating"
        )
    if unasked := [text for text in STOPS_BY_NAME.get(pre, ()) if text in table.ids and table.ids[text] not in stops]:
        findings.warnings.append(
            f"the {pre} split rules also make llama.cpp stop on {examples(unasked)}, which no eos_token_id names"
        )
    _note_ordinary_stop_texts(table, stops, findings)
    return slots


def stop_texts(pre: str = "") -> tuple[str, ...]:
    """The texts on which a current llama.cpp stops under these split rules, but for `ignored_stop_texts`."""
    return (*STOP_TEXTS, *_NEWER_STOP_TEXTS, *STOPS_BY_NAME.get(pre, ()))


def ignored_stop_texts(tokens: Container[str]) -> set[str]:
    """The texts that never end generation in this vocabulary, whatever the file says."""
    return {row[0] for row in _NEVER_STOPS if all(text in tokens for text in row)}


def _stop_ids(table: TokenTable, tokenizer_eos: int | None, settings: Settings, findings: Findings) -> list[int]:
    # The tokenizer's own EOS comes first, since that is what `eos_token` means in a chat template.
    stops = [] if tokenizer_eos is None else [tokenizer_eos]
    for token_id, file in settings.stop_ids.items():
        if not 0 <= token_id < len(table.tokens):
            findings.warnings.append(
                f"{file} has the eos_token_id {quote(token_id)}, which is outside the vocabulary "
                f"of {len(table.tokens)} tokens and is left out"
            )
        elif token_id != tokenizer_eos:
            stops.append(token_id)
    stops = stops or [table.ids[text] for text in STOP_TEXTS if text in table.ids][:1]
    if not stops:
        raise TokenizerError(
            f"{settings.folder}: no file names an end-of-text token in the vocabulary, so llama.cpp would "
            "stop on an arbitrary one. Set eos_token_id in config.json or generation_config.json."
        )
    return stops


def _note_ordinary_stop_texts(table: TokenTable, stops: list[int], findings: Findings) -> None:
    never = ignored_stop_texts(table.ids)
    present = [table.ids[text] for text in (*stop_texts(), *MARKER_TEXTS) if text in table.ids and text not in never]
    ordinary = [index for index in present if table.types[index] == TokenType.NORMAL and index not in stops]
    if ordinary:
        findings.notes.append(
            f"llama.cpp treats {examples([table.tokens[index] for index in ordinary])} as a special "
            "token that may end generation, though it is ordinary text in this vocabulary"
        )
