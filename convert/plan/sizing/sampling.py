"""How far each type would miss a tensor's weights, found by encoding a few of its rows."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import prod

import numpy as np
from gguf import GGMLQuantizationType as Type

from convert.arrays import F32, Array, Scratch
from convert.containers.gguf_decoding import decode
from convert.containers.imatrix import Entry
from convert.errors import OverflowingValueError
from convert.plan.plan import PlannedTensor
from convert.rows.interpreter import RowReader
from convert.sources.weights import Weight

# Of all tensors together, so that the time hardly grows with the model.
_WEIGHTS_IN_ALL, _RUNS_IN_ALL = 2**24, 2**10
_MOST_RUNS = 8
_WEIGHTS_PER_TENSOR = (2**14, 2**17)  # the least and the most

Sample = list[tuple[Array, Array]]  # runs of rows as F32, each with the importance of its columns


def read_sample(tensor: PlannedTensor, entry: Entry | None, weights: Mapping[str, Weight], tensor_count: int) -> Sample:
    """Runs of rows that are spread over the tensor, each within one expert or head."""
    from convert.kernels.floats import widened

    *leading, height, columns = 1, *tensor.shape
    run_count = int(np.clip(_RUNS_IN_ALL // tensor_count, 1, _MOST_RUNS))
    weight_count = int(np.clip(_WEIGHTS_IN_ALL // tensor_count, *_WEIGHTS_PER_TENSOR))
    length = int(np.clip(weight_count // run_count // columns, 1, height))
    scratch, sample = Scratch(), []
    reader = RowReader(lambda name, start, stop: weights[name].rows(start, stop, scratch), scratch)
    row_count = prod(leading) * height
    middles = [(2 * run + 1) * row_count // (2 * run_count) for run in range(run_count)]  # of equal parts
    places = [divmod(middle, height) for middle in middles]
    for matrix, row in dict.fromkeys((matrix, row - row % length) for matrix, row in places):
        scratch.release()
        first = matrix * height + min(row, height - length)
        rows = widened(reader.run(tensor.repacker, range(first, first + length)), scratch).copy()
        sample.append((rows, entry.row(matrix, columns) if entry else np.ones(columns, F32)))
    if not any(rows.any() for rows, _ in sample):  # which says nothing of the other rows
        noise = np.random.default_rng(0).standard_normal(sample[0][0].shape, np.float32)
        return [(noise, sample[0][1])]
    return [(rows, importance) for rows, importance in sample if rows.any()]


def relative_errors(sample: Sample, types: Sequence[Type]) -> dict[Type, float]:
    """The mean squared error, weighted by importance, over the weights' mean square. A type that overflows has none."""
    from convert.kernels.encode import encode

    rows = np.stack([each for each, _ in sample])
    shares = np.stack([each / each.sum(dtype=np.float64) for _, each in sample])
    shares /= np.square(rows, dtype=np.float64).mean(axis=2).sum(axis=1, keepdims=True)
    scratch, errors = Scratch(), {}
    for type_ in types:
        scratch.release()
        with suppress(OverflowingValueError):
            encoded = np.concatenate([encode(each, type_, scratch, importance) for each, importance in sample])
            misses = decode(encoded.view(np.uint8).reshape(prod(rows.shape[:2]), -1), type_).reshape(rows.shape) - rows
            errors[type_] = float((np.square(misses, dtype=np.float64).sum(axis=1) * shares).sum()) / len(sample)
    return errors
