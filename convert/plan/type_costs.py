"""What each type would cost a tensor: the KL divergence that it is expected to add to the model's predictions.

That is the type's relative error on a sample of the tensor's rows, times the tensor's sensitivity.
"""

import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import hypot, prod, sqrt
from statistics import median
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type

from arch.base.output import Role
from convert.arrays import F32, Array, Scratch
from convert.containers.gguf_decoding import decode
from convert.containers.imatrix import Entry, Imatrix
from convert.errors import OverflowingValueError, UnwritableValueError
from convert.model.model import Model
from convert.plan.imatrix import entry_for
from convert.plan.plan import PlannedTensor
from convert.plan.presets import layer_of
from convert.plan.types import free_matrices
from convert.sources.weights import Weight, read_rows
from convert.tensor_types import bits_per_weight, block_size

# A matrix's relative error is about that of its output, whatever its size, so one figure serves each kind. These are
# for all layers together, rounded from what calibration finds in small models. The first pattern that fits decides.
_BY_KIND = {
    r"attn_(v|v_b|qkv\w*|kv\w*)\.": 14.0,
    r"ffn_down": 5.0,
    r"ffn_up": 4.0,
    r"": 2.5,
}
_HEAD, _EMBEDDING = 5.0, 1.0
_FIRST_LAYER, _LAST_MLPS = 2.0, (6.0, 2.0)  # factors; those of the MLPs count from the last layer back
# The share of the guess that any tensor costs, with all columns alike. A few tokens can sway a measurement. And the
# massive activations of attention sinks can give two columns all of an imatrix's weight, which the encoder then fits
# almost exactly, while the errors of all others go unseen.
_LEAST_COST = 0.1
_TRUST_IN_GAINS, _COARSENESS = 0.75, 1.5
_SHARE_OF_INPUTS = 0.25  # their errors differ from token to token, so attention averages most of them away
_CAUTION = 4.0  # for a tensor that has no gradient where others do, such as one that only picks what to attend to

# The sample is of all tensors together, so that the time hardly grows with the model.
_WEIGHTS_IN_ALL, _RUNS_IN_ALL = 2**24, 2**10
_MOST_RUNS = 8
_WEIGHTS_PER_TENSOR = (2**14, 2**17)  # the least and the most

_Sample = list[tuple[Array, Array]]  # runs of rows as F32, each with the importance of its columns


class _Error(NamedTuple):
    """A mean squared error, over the weights' mean square."""

    weighted: float  # by the columns' importance
    plain: float
    of_inputs: float = 0.0  # what rounding the activations adds to the weighted one


def expected_costs(
    model: Model,
    candidates: Sequence[tuple[PlannedTensor, Sequence[Type]]],
    imatrix: Imatrix | None,
    threads: int,
    *,
    has_feedback: bool,
) -> list[dict[Type, float]]:
    """For each tensor, the cost of its present type, which is zero, and of each of its candidates that can hold it.

    With no `threads`, no weight is read, and each type's error is guessed from its bits.
    """
    sensitivities = _sensitivities_of(model, imatrix.sensitivities if imatrix else {})
    gains = _gains_of(imatrix) if imatrix and has_feedback else {}

    def errors_of(tensor: PlannedTensor, types: Sequence[Type]) -> dict[Type, _Error]:
        if types and threads:
            with suppress(UnwritableValueError):  # the writer names the damaged tensor
                entry = entry_for(tensor.name, tensor.shape, imatrix)
                return _relative_errors(_read_sample(tensor, entry, model.weights, len(candidates)), types)
        return {type_: _guessed_error(type_) for type_ in types}

    def costs_of(candidate: tuple[PlannedTensor, Sequence[Type]]) -> dict[Type, float]:
        tensor, types = candidate
        sensitivity, guess = sensitivities[tensor.name]
        costs = {tensor.type: 0.0}
        for type_, error in errors_of(tensor, types).items():
            left = _left_by_feedback(gains.get(tensor.name, 1), error.weighted)
            of_weights = sensitivity * error.weighted + _LEAST_COST * guess * error.plain
            costs[type_] = left * of_weights + sensitivity * _SHARE_OF_INPUTS * error.of_inputs
        return costs

    if threads:
        from convert.kernels.compiling import compile_side_by_side

        compile_side_by_side({type_ for _, types in candidates for type_ in types}, threads)
    with ThreadPoolExecutor(max(1, threads)) as pool:
        return list(pool.map(costs_of, candidates))


# How much KL divergence each tensor's relative error causes: as calibration measured it, or else a guess.


def _sensitivities_of(model: Model, measured: Mapping[str, float]) -> dict[str, tuple[float, float]]:
    """For each matrix: its sensitivity, and the guess for its kind and layer on the same scale."""
    names = [each.name for each in free_matrices(model)]
    layers = 1 + max(map(layer_of, names), default=0)
    guessed = {name: _guess(name, layers, is_tied="output.weight" not in names) for name in names}
    ratios = [measured[name] / guess for name, guess in guessed.items() if name in measured]
    if not ratios:
        return {name: (guess, guess) for name, guess in guessed.items()}
    scale = median(ratios)
    routers = sorted(layer_of(each.name) for each in model.outputs if each.role is Role.EXPERT_DOWN)
    sensitivities = {}
    for name, guess in guessed.items():
        own = measured[name] * _rerouting_factor(name, routers) if name in measured else _CAUTION * scale * guess
        sensitivities[name] = own, scale * guess
    return sensitivities


def _rerouting_factor(name: str, routers: Sequence[int]) -> float:
    """An error can make a later router choose another expert. No gradient shows that, and it costs as much again."""
    if name == "output.weight" or not routers:
        return 1
    first_affected = layer_of(name) + 1 if ".ffn_" in name else layer_of(name)  # an MLP follows its own router
    later = len(routers) - bisect_left(routers, first_affected)
    return 1 + sqrt(later / len(routers))


def _gains_of(imatrix: Imatrix) -> dict[str, float]:
    """For each tensor, the share of its error that is left by feedback between columns and between rows."""
    of_rows = {name: each.gain for name, each in (imatrix.directions or {}).items()}
    return {name: imatrix.gains.get(name, 1) * of_rows.get(name, 1) for name in (*imatrix.gains, *of_rows)}


def _left_by_feedback(gain: float, error: float) -> float:
    """The share of an error's cost. Other text gains less than the measured, and few levels cannot follow feedback."""
    return min(1, hypot(gain**_TRUST_IN_GAINS, _COARSENESS * error))


def _guess(name: str, layers: int, *, is_tied: bool) -> float:
    layer = layer_of(name)
    if name == "token_embd.weight":
        return _EMBEDDING + _HEAD if is_tied else _EMBEDDING
    if layer < 0:
        return _HEAD if name == "output.weight" else _EMBEDDING
    guess = next(total for pattern, total in _BY_KIND.items() if re.search(pattern, name)) / layers
    layers_after = layers - 1 - layer
    if "ffn_" in name and layers_after < len(_LAST_MLPS):
        return guess * _LAST_MLPS[layers_after]
    return guess * _FIRST_LAYER if layer == 0 else guess


# How far each type would miss a tensor's weights, found by encoding a few of its rows.


def _guessed_error(type_: Type) -> _Error:
    """Each further bit halves the rounding error."""
    error = 4 ** -bits_per_weight(type_)
    return _Error(weighted=error, plain=error)


def _read_sample(
    tensor: PlannedTensor, entry: Entry | None, weights: Mapping[str, Weight], tensor_count: int
) -> _Sample:
    """Runs of rows that are spread over the tensor, each within one expert or head."""
    from convert.kernels.floats import widened

    *leading, height, columns = 1, *tensor.shape
    run_count = int(np.clip(_RUNS_IN_ALL // tensor_count, 1, _MOST_RUNS))
    weight_count = int(np.clip(_WEIGHTS_IN_ALL // tensor_count, *_WEIGHTS_PER_TENSOR))
    length = int(np.clip(weight_count // run_count // columns, 1, height))
    scratch, sample = Scratch(), []
    row_count = prod(leading) * height
    middles = [(2 * run + 1) * row_count // (2 * run_count) for run in range(run_count)]  # of equal parts
    places = [divmod(middle, height) for middle in middles]
    for matrix, row in dict.fromkeys((matrix, row - row % length) for matrix, row in places):
        scratch.release()
        first = matrix * height + min(row, height - length)
        rows = widened(read_rows(tensor.repacker, weights, first, first + length, scratch), scratch).copy()
        sample.append((rows, entry.row(matrix, columns) if entry else np.ones(columns, F32)))
    if not any(rows.any() for rows, _ in sample):  # which says nothing of the other rows
        noise = np.random.default_rng(0).standard_normal(sample[0][0].shape, np.float32)
        return [(noise, sample[0][1])]
    return [(rows, importance) for rows, importance in sample if rows.any()]


def _relative_errors(sample: _Sample, types: Sequence[Type]) -> dict[Type, _Error]:
    """The error of each type on the sample. A type that overflows is left out."""
    from convert.kernels.encode import encode

    rows = np.stack([each for each, _ in sample])
    shares = np.stack([each / each.sum(dtype=np.float64) for _, each in sample])
    energies = len(sample) * np.square(rows, dtype=np.float64).mean(axis=2).sum(axis=1, keepdims=True)
    # What a squared error in each run and column adds to the weighted error, and to the plain one.
    parts = np.stack([shares / energies, np.broadcast_to(1 / (energies * rows.shape[2]), shares.shape)])
    of_inputs = {size: _error_of_inputs(shares, size) for size in set(map(_block_of_inputs, types))}
    scratch, errors = Scratch(), {}
    for type_ in types:
        scratch.release()
        with suppress(OverflowingValueError):
            encoded = np.concatenate([encode(each, type_, scratch, importance) for each, importance in sample])
            decoded = decode(encoded.view(np.uint8).reshape(prod(rows.shape[:2]), -1), type_, scratch)
            squares = np.square(decoded.reshape(rows.shape) - rows, dtype=np.float64)
            weighted, plain = np.einsum("krc,rc->k", parts, squares.sum(axis=1)).tolist()
            errors[type_] = _Error(weighted, plain, of_inputs[_block_of_inputs(type_)])
    return errors


def _block_of_inputs(type_: Type) -> int:
    """On a CPU, llama.cpp rounds the activations for a type to 8 bits, in blocks of this size."""
    return 256 if block_size(type_) == 256 else 32


def _error_of_inputs(shares: Array, size: int) -> float:
    """What 8-bit activations add. A column that is far larger than the others sets the step for its whole block."""
    blocks = shares.reshape(len(shares), -1, size)
    squared_peaks = blocks.max(axis=2) + np.log(size) * blocks.mean(axis=2)
    # The step is a peak over 127, and rounding adds a twelfth of its square.
    return float(size * squared_peaks.sum(axis=1).mean() / (12 * 127**2))
