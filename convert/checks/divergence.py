"""How far a model's predictions are from a reference's, measured as llama-perplexity measures it."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from math import sqrt
from typing import IO, NamedTuple

import numpy as np

from convert.arrays import F32, Array, as_bytes

# The reference's logits are kept as 16-bit levels below their largest. Anything further below has no probability.
_RANGE, _LEVELS = 24.0, 2**16 - 1
_CODE = np.dtype(np.uint16)
_VALUES_AT_ONCE = 2**18
_BLOCKS_PER_THREAD = 16


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float  # the standard error, as if tokens were independent


@dataclass(frozen=True)
class Predictions:
    """One value for each token that is scored."""

    losses: Array  # the negative logarithm of the true token's probability
    favourites: Array  # the most probable token
    divergences: Array  # from the reference

    @property
    def are_finite(self) -> bool:
        return bool(np.isfinite(self.losses).all() and np.isfinite(self.divergences).all())

    @property
    def perplexity(self) -> Estimate:
        loss = mean(self.losses)
        value = float(np.exp(min(loss.value, 700)))  # which a float can hold
        return Estimate(value, value * loss.error)


class _Block(NamedTuple):
    """A few rows of logits, and the tokens that they should predict."""

    logits: Array
    targets: Array


def scored_positions(context: int) -> slice:
    """The first half of a chunk is only context, and its last token has nothing to predict."""
    return slice(context // 2, context - 1)


def reference_size(chunks: Array, vocabulary: int) -> int:
    return int(chunks[:, scored_positions(chunks.shape[1])].size * vocabulary * _CODE.itemsize)


def save_reference(file: IO[bytes], chunks: Array, logits: Iterable[Array], threads: int) -> Predictions:
    """`logits` are those of each chunk's scored positions."""
    parts = []
    with ThreadPoolExecutor(threads) as pool:
        for blocks in _blocks(chunks, logits, threads):
            for part, codes in pool.map(_as_reference, blocks):
                parts.append(part)
                file.write(as_bytes(codes))
    return _joined(parts)


def compare(reference: IO[bytes], chunks: Array, logits: Iterable[Array], threads: int) -> Predictions:
    reference.seek(0)
    parts: list[Predictions] = []
    with ThreadPoolExecutor(threads) as pool:
        for blocks in _blocks(chunks, logits, threads):
            codes = (reference.read(block.logits.size * _CODE.itemsize) for block in blocks)
            parts += pool.map(_compared, blocks, codes)
    return _joined(parts)


def mean(values: Array) -> Estimate:
    return Estimate(float(values.mean()), float(values.std()) / sqrt(max(1, len(values) - 1)))


def percentile(values: Array, share: float) -> Estimate:
    """Its error is half the distance between the values that lie one standard deviation of rank to either side."""
    spread = sqrt(share * (1 - share) / len(values))
    low, value, high = np.quantile(values, np.clip([share - spread, share, share + spread], 0, 1))
    return Estimate(float(value), float(high - low) / 2)


def _blocks(chunks: Array, logits: Iterable[Array], threads: int) -> Iterator[list[_Block]]:
    """Some blocks for each thread at a time, all of one chunk."""
    first = scored_positions(chunks.shape[1]).start
    for ids, rows in zip(chunks, logits, strict=True):
        targets, count = ids[first + 1 :], max(1, _VALUES_AT_ONCE // rows.shape[1])
        scored = rows[: len(targets)]
        starts = range(0, len(targets), count)
        blocks = (_Block(scored[start : start + count], targets[start : start + count]) for start in starts)
        while some := list(islice(blocks, _BLOCKS_PER_THREAD * threads)):
            yield some


def _as_reference(block: _Block) -> tuple[Predictions, Array]:
    """The reference's predictions, and its logits as 16-bit codes."""
    shifted = _less_largest(block.logits)
    predictions = Predictions(_losses(shifted, block.targets)[0], shifted.argmax(axis=1), np.zeros(len(shifted)))
    codes = np.rint((shifted + _RANGE) * (_LEVELS / _RANGE))
    return predictions, np.fmax(codes, 0).astype(_CODE)


def _compared(block: _Block, reference: bytes) -> Predictions:
    shifted = _less_largest(block.logits)
    codes = np.frombuffer(reference, _CODE).reshape(shifted.shape)
    theirs = codes.astype(F32) * F32.type(_RANGE / _LEVELS) - F32.type(_RANGE)
    weights = np.exp(theirs) * (codes > 0)
    total = weights.sum(axis=1, dtype=np.float64)
    losses, log_total = _losses(shifted, block.targets)
    gap = (weights * (theirs - shifted)).sum(axis=1, dtype=np.float64) / total
    return Predictions(losses, shifted.argmax(axis=1), np.maximum(gap - np.log(total) + log_total, 0))


def _joined(parts: Sequence[Predictions]) -> Predictions:
    return Predictions(
        losses=np.concatenate([part.losses for part in parts]),
        favourites=np.concatenate([part.favourites for part in parts]),
        divergences=np.concatenate([part.divergences for part in parts]),
    )


def _less_largest(logits: Array) -> Array:
    shifted: Array = np.maximum(logits - logits.max(axis=1, keepdims=True), -1e4)  # a suppressed token has -inf
    return shifted


def _losses(shifted: Array, targets: Array) -> tuple[Array, Array]:
    """Each target's negative log-likelihood, and each row's log-sum-exp."""
    log_total = np.log(np.exp(shifted).sum(axis=1, dtype=np.float64))
    return log_total - shifted[np.arange(len(targets)), targets], log_total
