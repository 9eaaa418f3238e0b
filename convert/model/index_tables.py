"""Checks of the stored integers that a runtime indexes with. It trusts them, so a wrong one reads past a tensor.

They take plain arrays, whether those come from a checkpoint or from a GGUF file. Each raises InputError for values
that cannot be run.
"""

from collections.abc import Sequence

import numpy as np

from convert.arrays import Array
from convert.errors import InputError

CUDA_RISK = "may crash llama.cpp on CUDA"  # in each warning about a table that the CPU runs all the same


def check_routing_table(name: str, table: Array, expert_count: int) -> str | None:
    """Hash routing (`ffn_gate_tid2eid`): a row for each token lists its experts. Returns a warning, if one is due."""
    outside = (table < 0) | (table >= expert_count)
    if outside.any():
        token, place = np.argwhere(outside)[0]
        raise InputError(
            f"{name} sends token {token} to expert {table[token, place]}, but the experts are numbered 0 to "
            f"{expert_count - 1}. If experts were pruned, renumber this table too; otherwise download the model again."
        )
    if expert_count > 1 and not table.any():
        return (
            f"{name} is all zeros, as transformers leaves a table that it has not loaded, so every token goes to "
            f"expert 0 alone, which {CUDA_RISK}; copy the table from the base model"
        )
    repeating = np.flatnonzero((np.diff(np.sort(table, axis=1), axis=1) == 0).any(axis=1))
    if repeating.size:
        return (
            f"{name} gives {repeating.size:,} tokens the same expert twice, such as token {repeating[0]}, which "
            f"{CUDA_RISK}; run it on the CPU, or give each token distinct experts"
        )
    return None


def check_hash_ranges(name: str, offsets: Sequence[int], sizes: Sequence[int], row_count: int) -> None:
    """N-gram embeddings (`ple.head_offsets`, `ple.head_vocab_sizes`): each head hashes into a range of one table."""
    for head, (offset, size) in enumerate(zip(offsets, sizes, strict=True)):
        if offset < 0 or size < 1 or offset + size > row_count:
            raise InputError(
                f"{name} give head {head} a range of {size:,} rows from row {offset:,}, but the n-gram table has "
                f"{row_count:,} rows, and a head needs at least one. Copy them from the base model."
            )


def check_token_ids(name: str, ids: Array, token_count: int) -> None:
    """A draft's reduced vocabulary (`d2t`): each row of its head stands for one of the target's tokens."""
    if ids.min() < 0 or ids.max() >= token_count or len(np.unique(ids)) < ids.size:
        raise InputError(
            f"{name} does not give each row of the draft's head its own token among the target's {token_count:,}. "
            "Download or save the draft again."
        )
