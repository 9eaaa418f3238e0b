"""Decides which token plays each role, and whether BOS and EOS are put around a text."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenizer.findings import Findings, examples
from tokenizer.settings import Settings
from tokenizer.source import ByteLevelBpe, LineBpe, Source
from tokenizer.stopping import assign_stop_slots
from tokenizer.token_table import TokenTable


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
    stops = assign_stop_slots(table, own.get("eos"), pre, settings, findings)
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
