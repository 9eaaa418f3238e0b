"""Special tokens: which plays each role, whether BOS and EOS are put around a text, and what ends generation.

GGUF has no list of stop ids, so they are spread over the roles that llama.cpp counts as end of generation (EOG,
`special_eog_ids`).
"""

from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass

from gguf import TokenType

from tokenizer.findings import Findings, TokenizerError, examples, quote
from tokenizer.source import ByteLevelBpe, LineBpe, Settings, Source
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

_STOPS_BY_NAME = {"flint": ("<|user|>", "<|observation|>")}
"""The texts that end generation only under this name of split rules."""

_MARKER_TEXTS = (
    *("<PRE>", "▁<PRE>", "<SUF>", "▁<SUF>", "<MID>", "▁<MID>", "<PAD>", "[PAD]", "<REPO>", "<reponame>"),
    *("<fim-prefix>", "<fim-suffix>", "<fim-middle>", "<fim-pad>", "<fim-repo>"),
    *("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<fim_pad>"),
)
"""Texts that an ordinary token could have, and that llama.cpp takes for special tokens."""

_PHI3_TOKENS = ("</s>", "<unk>", "<s>", "<|endoftext|>")


@dataclass(frozen=True)
class SpecialTokens:
    ids: dict[str, int]
    add_bos: bool
    add_eos: bool
    borrows_bos: bool
    """Whether the file has a BOS token, though the tokenizer has none."""


def choose_special_tokens(source: Source, table: TokenTable, settings: Settings, findings: Findings) -> SpecialTokens:
    own = _tokenizer_roles(source, table, settings)
    pre = source.algorithm.pre if isinstance(source.algorithm, ByteLevelBpe) else ""
    stops = _assign_stop_slots(table, own.get("eos"), pre, settings, findings)
    ids = _model_roles(table, settings) | own | stops

    bos_flag = (source.add_bos_by_default and "bos" in ids) if settings.add_bos is None else settings.add_bos
    eos_flag = bool(settings.add_eos) and source.heeds_add_eos
    add_bos = _is_added("bos", source.prefix, bos_flag, ids, findings)
    add_eos = _is_added("eos", source.suffix, eos_flag, ids, findings)
    _report_eos(add_eos, source, settings, findings)
    if isinstance(source.algorithm, LineBpe) and not add_bos:
        findings.warnings.append(
            "llama.cpp puts BOS before every text for Gemma 4, "
            "though neither the post_processor of tokenizer.json nor add_bos_token asks for it"
        )

    # Left unset, BOS would be whichever token has id 11 or 1. Only `glm4` can do without one.
    if pre != "glm4":
        ids.setdefault("bos", ids["eos"])
    return SpecialTokens(dict(sorted(ids.items())), add_bos, add_eos, borrows_bos="bos" in ids and "bos" not in own)


def _report_eos(add_eos: bool, source: Source, settings: Settings, findings: Findings) -> None:
    """Training ends each text with EOS. After a prompt, it tells the model that the text is over."""
    if add_eos and settings.add_eos:
        findings.warnings.append(
            "tokenizer_config.json sets add_eos_token, so llama.cpp will end every prompt with EOS; "
            "if that is left from training, save the tokenizer with add_eos_token=False"
        )
    elif add_eos:
        findings.notes.append(
            f"the post_processor of {source.path.name} ends every prompt with EOS, and so will llama.cpp; "
            "if that is left from training, save the tokenizer with add_eos_token=False"
        )
    elif settings.add_eos and not source.heeds_add_eos:
        findings.notes.append(
            f"the add_eos_token of tokenizer_config.json has no effect beside {source.path.name}, so no EOS is added"
        )


def _tokenizer_roles(source: Source, table: TokenTable, settings: Settings) -> dict[str, int]:
    """The tokenizer's config outranks its post-processor, which outranks the file's own defaults."""
    roles = dict(source.roles)
    for role, added in (("bos", source.prefix), ("eos", source.suffix)):
        if len(added) == 1 and 0 <= added[0] < len(table.tokens):
            roles[role] = added[0]
    return roles | {role: table.ids[text] for role, text in settings.role_texts.items() if text in table.ids}


def _model_roles(table: TokenTable, settings: Settings) -> dict[str, int]:
    """Configs often write an id such as -1 for "none", so one outside the vocabulary is no fault."""
    roles: dict[str, int] = {}
    for role, candidates in settings.role_ids.items():
        for token_id in candidates:
            if 0 <= token_id < len(table.tokens):
                roles.setdefault(role, token_id)
    return roles


def _is_added(role: str, added: Sequence[int], flag: bool, ids: dict[str, int], findings: Findings) -> bool:
    """A post-processor that adds tokens decides. Otherwise the config's flag does."""
    if added:
        if list(added) != [ids.get(role)]:
            findings.warnings.append(
                f"the post_processor of tokenizer.json adds the ids {examples(added)} to every text, "
                f"but llama.cpp can add only the {role.upper()} token there"
            )
        return ids.get(role) in added
    if flag and role not in ids:
        findings.warnings.append(
            f"tokenizer_config.json sets add_{role}_token, but no file names a {role}_token, so none is added"
        )
    return flag and role in ids


def _assign_stop_slots(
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
    if unasked := [text for text in _STOPS_BY_NAME.get(pre, ()) if text in table.ids and table.ids[text] not in stops]:
        findings.warnings.append(
            f"the {pre} split rules also make llama.cpp stop on {examples(unasked)}, which no eos_token_id names"
        )
    _note_ordinary_stop_texts(table, stops, findings)
    return slots


def stop_texts(pre: str = "") -> tuple[str, ...]:
    """The texts on which a current llama.cpp stops under these split rules, but for `ignored_stop_texts`."""
    return (*STOP_TEXTS, *_NEWER_STOP_TEXTS, *_STOPS_BY_NAME.get(pre, ()))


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
    present = [table.ids[text] for text in (*stop_texts(), *_MARKER_TEXTS) if text in table.ids and text not in never]
    ordinary = [index for index in present if table.types[index] == TokenType.NORMAL and index not in stops]
    if ordinary:
        findings.notes.append(
            f"llama.cpp treats {examples([table.tokens[index] for index in ordinary])} as a special "
            "token that may end generation, though it is ordinary text in this vocabulary"
        )


def model_name_problem(name: str, tokens: Collection[str]) -> str | None:
    """What goes wrong if a file with these tokens has this `general.name`."""
    lowered = name.lower()
    if "phi-3" in lowered or "phi3" in lowered:
        missing = [text for text in _PHI3_TOKENS if text not in tokens]
        effect = f"fail to load it for want of {examples(missing)}" if missing else "drop spaces after special tokens"
    elif "modern-bert" in lowered and "[MASK]" in tokens:
        effect = "drop the spaces before [MASK]"
    else:
        return None
    return f"the model's name {quote(name)} makes llama.cpp {effect}; choose another with --model-name"
