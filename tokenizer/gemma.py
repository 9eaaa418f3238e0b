"""Gemma 4's tokenizer: BPE by rank over whole lines, with spaces as U+2581 and bytes as a fallback."""

from collections.abc import Collection
from pathlib import Path

from tokenizer.bpe import products, unreachable_tokens
from tokenizer.findings import Findings, examples
from tokenizer.source import LineBpe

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
