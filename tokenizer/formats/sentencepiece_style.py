"""A tokenizer.json that stands for a SentencePiece model: spaces are U+2581, and bytes are the fallback."""

import re
from collections.abc import Collection
from pathlib import Path

from gguf import TokenType

from tokenizer.bpe import BYTE_LETTERS, products, unreachable_tokens
from tokenizer.findings import Findings, TokenizerError, examples, quote
from tokenizer.formats.pipeline import BpeFile, Step, report_normalizers, unsupported
from tokenizer.formats.sentencepiece_model import SPACE, as_raw_text, byte_token_types, report_extra_spaces
from tokenizer.settings import Settings
from tokenizer.source import LineBpe, SentencePieceBpe, Source

_ALTERNATIVE = re.compile(r"(?:\\.|[^\\|])+", re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)


def read_sentencepiece_style(file: BpeFile, settings: Settings, findings: Findings) -> Source:
    _refuse_byte_level_vocabulary(file)
    user_defined = [piece for step in file.pre_tokenizers for piece in _isolated_pieces(step, file)]
    add_space_prefix = _read_space_handling(file, findings)
    if settings.tokenizer_class == "LlamaTokenizer" and settings.add_prefix_space is not None:
        add_space_prefix = settings.add_prefix_space  # That class rebuilds its steps from the flag.
    if add_space_prefix:
        _note_extra_spaces(file, findings)
        report_extra_spaces(user_defined, file.path, findings, space_after_special=True)

    types = byte_token_types(file.ids, file.path)
    names = {"bos": "<s>", "eos": "</s>", "unknown": file.model.unk_token}
    roles = {role: file.ids[text] for role, text in names.items() if text is not None and text in file.ids}
    if "unknown" in roles:
        types[roles["unknown"]] = TokenType.UNKNOWN
    types = {file.ids[piece]: TokenType.USER_DEFINED for piece in user_defined} | types
    raw_texts = {piece: as_raw_text(piece) for piece in user_defined if as_raw_text(piece) not in file.ids}
    ids = {raw_texts.get(text, text): token_id for text, token_id in file.ids.items()} if raw_texts else file.ids

    if file.model.ignore_merges and (words := list(_unreachable(file, types))):
        findings.warnings.append(
            f"llama.cpp will not apply the ignore_merges of {file.path.name}, which keeps {examples(words)} whole"
        )
    if settings.model_type.startswith("gemma4") and file.merges and not add_space_prefix:
        algorithm = express_line_bpe(file.path, file.ids, file.merges, file.added, findings)
        return Source(file.path, algorithm, ids, types, roles=roles)
    scores = _scores(file, types, findings)
    return Source(file.path, SentencePieceBpe(scores, add_space_prefix), ids, types, roles=roles)


def _refuse_byte_level_vocabulary(file: BpeFile) -> None:
    if "<0x00>" not in file.ids and all(letter in file.ids for letter in BYTE_LETTERS.values()):
        raise TokenizerError(
            f"{file.path} has a byte-level vocabulary under SentencePiece's steps, so it loses spaces. That is "
            "what the LlamaTokenizer class of transformers 5 saves. Copy tokenizer.json from the base model."
        )


def _isolated_pieces(step: Step, file: BpeFile) -> list[str]:
    """SentencePiece's user-defined pieces, which transformers 5 saves as a Split at each, with ignore_merges."""
    regex = step.pattern.Regex
    if not (step.type == "Split" and step.behavior == "Isolated" and regex and file.model.ignore_merges):
        return []
    pieces = [_ESCAPE.sub(r"\1", alternative) for alternative in _ALTERNATIVE.findall(regex)]
    is_list_of_tokens = "|".join(map(re.escape, pieces)) == regex and all(piece in file.ids for piece in pieces)
    return pieces if is_list_of_tokens else []


def _unreachable(file: BpeFile, types: dict[int, TokenType]) -> dict[str, int]:
    """The ordinary tokens that merging does not rebuild, with the pieces that it leaves."""
    unreachable = unreachable_tokens(file.ids, file.merges).items()
    return {token: pieces for token, pieces in unreachable if token not in file.added and file.ids[token] not in types}


def _scores(file: BpeFile, types: dict[int, TokenType], findings: Findings) -> dict[int, float]:
    # llama.cpp joins any two neighbours that spell a token, best score first. That is BPE by rank,
    # except for a token whose two halves the source leaves apart.
    if apart := [token for token, pieces in _unreachable(file, types).items() if pieces == 2]:
        findings.warnings.append(
            f"llama.cpp will form tokens that no merge in {file.path.name} makes: {examples(apart)}"
        )

    scores = dict.fromkeys(file.ids.values(), -float(len(file.merges)))
    for rank, token in reversed(list(enumerate(products(file.merges)))):
        scores[file.ids[token]] = float(-rank)
    return scores


def _read_space_handling(file: BpeFile, findings: Findings) -> bool:
    """Check that spaces become U+2581, and return whether one is put before the text."""
    marks_spaces = adds_prefix = False
    other_normalizers = []
    has_metaspace_prefix = any(_is_prefixing_metaspace(step) for step in file.pre_tokenizers)
    for step in file.normalizers:
        if step.type == "Replace" and step.pattern.String == " " and step.content == SPACE:
            marks_spaces = True
        elif step.type == "Prepend" and step.prepend == SPACE:
            adds_prefix = True
        elif not (marks_spaces and has_metaspace_prefix and _doubles_leading_space(step)):
            other_normalizers.append(step.type)
    report_normalizers(other_normalizers, file.path, findings)

    normalized = [text for text, token in file.added.items() if token.normalized]
    if adds_prefix and normalized:
        findings.warnings.append(
            f"{file.path.name} matches the normalized tokens {examples(normalized)} only after a space, "
            "but llama.cpp will match them anywhere"
        )

    for step in file.pre_tokenizers:
        if step.type == "Metaspace" and step.replacement == SPACE:
            marks_spaces = True
            adds_prefix |= _is_prefixing_metaspace(step)
            _check_metaspace_split(step, file, findings)
        elif marks_spaces and step.type == "Split" and step.pattern.String == " ":
            continue  # None are left.
        elif not _isolated_pieces(step, file):
            findings.warnings.append(
                f"llama.cpp will not apply the pre_tokenizer {quote(step.type)} of {file.path.name}"
            )
    if not marks_spaces:
        raise unsupported(file.path, f"it has byte_fallback but does not write spaces as {SPACE}")
    return adds_prefix


def _is_prefixing_metaspace(step: Step) -> bool:
    return step.type == "Metaspace" and step.add_prefix_space and step.prepend_scheme != "never"


def _check_metaspace_split(step: Step, file: BpeFile, findings: Findings) -> None:
    if step.split and (spanning := [token for token in products(file.merges) if SPACE in token[1:]]):
        findings.warnings.append(
            f"{file.path.name} has a Metaspace split at every space, but llama.cpp will merge "
            f"across spaces into {examples(spanning)}"
        )


def _doubles_leading_space(step: Step) -> bool:
    """transformers 5 puts this before Metaspace, so that a text with a leading space gets the prefix too."""
    return step.type == "Replace" and step.pattern.Regex == rf"\A{SPACE}" and step.content == 2 * SPACE


def _note_extra_spaces(file: BpeFile, findings: Findings) -> None:
    """Metaspace alone never doubles a leading space. The older Prepend does, exactly as llama.cpp does."""
    is_doubled = any(map(_doubles_leading_space, file.normalizers))
    for step in file.pre_tokenizers:
        if step.type == "Metaspace" and not (is_doubled and step.prepend_scheme == "always"):
            after_special = ", and after each special token" if step.prepend_scheme == "first" else ""
            findings.notes.append(
                "unlike this tokenizer, llama.cpp adds a space before text that starts with one" + after_special
            )


# Gemma 4's tokenizer: BPE by rank over whole lines, with spaces as U+2581 and bytes as a fallback.

# llama.cpp's chat parser looks for these in the generated text, where a control token does not show.
_MARKUP = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')


def express_line_bpe(
    path: Path, ids: dict[str, int], merges: list[str], added: Collection[str], findings: Findings
) -> LineBpe:
    with_breaks = [merge for merge in merges if "\n" in merge]
    if crossing := [token for token in products(with_breaks) if token.strip("\n")]:
        findings.warnings.append(
            f"{path.name} merges line breaks with other text, but llama.cpp will not form {examples(crossing)}"
        )
    # llama.cpp takes a run of line breaks whole if that is a token.
    runs = {token: token_id for token, token_id in ids.items() if not token.strip("\n")}
    merges_of_runs = [merge for merge in with_breaks if not merge.strip("\n ")]
    if unmerged := [token for token in unreachable_tokens(runs, merges_of_runs) if token not in added]:
        findings.warnings.append(f"llama.cpp will form tokens that no merge in {path.name} makes: {examples(unmerged)}")
    return LineBpe(merges, visible=_MARKUP)
