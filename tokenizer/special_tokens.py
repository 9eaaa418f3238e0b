"""Decides which token plays each role, and whether BOS and EOS are put around a text."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenizer.findings import Findings, examples
from tokenizer.settings import Settings
from tokenizer.source import ByteLevelBpe, Source
from tokenizer.stopping import assign_stop_slots
from tokenizer.token_table import TokenTable


@dataclass(frozen=True)
class SpecialTokens:
    ids: dict[str, int]
    add_bos: bool
    add_eos: bool


def choose_special_tokens(
    source: Source, table: TokenTable, settings: Settings, templates: dict[str, str], findings: Findings
) -> SpecialTokens:
    known = range(len(table.tokens))

    # From the least trusted to the most: the model's configs, the tokenizer file, the tokenizer's config.
    own = dict(source.roles)
    for role, added in (("bos", source.prefix), ("eos", source.suffix)):
        if len(added) == 1 and added[0] in known:
            own[role] = added[0]
    own |= {role: table.ids[text] for role, text in settings.role_texts.items() if text in table.ids}
    ids = {role: id_ for role, found in settings.role_ids.items() for id_ in reversed(found) if id_ in known}
    ids |= own | assign_stop_slots(table, own.get("eos"), settings, findings)

    bos_flag = source.add_bos_by_default and "bos" in ids if settings.add_bos is None else settings.add_bos
    add_bos = _is_added("bos", source.prefix, bos_flag, ids, findings)
    add_eos = _is_added("eos", source.suffix, bool(settings.add_eos), ids, findings)

    # Left unset, BOS would be whichever token has id 11 or 1. Only `glm4` can do without one.
    if not (isinstance(source.algorithm, ByteLevelBpe) and source.algorithm.pre == "glm4"):
        ids.setdefault("bos", ids["eos"])
    if "bos" in ids and "bos" not in own and any("bos_token" in text for text in templates.values()):
        findings.warnings.append(
            "the chat template uses bos_token, which tokenizer_config.json does not set: "
            f"llama.cpp will write {examples([table.tokens[ids['bos']]])} where transformers writes nothing"
        )
    return SpecialTokens(dict(sorted(ids.items())), add_bos, add_eos)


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
