"""Random chains of repackers give the rows that numpy gives."""

import random
from itertools import combinations

import numpy as np
import pytest

from arch.repack import Concat, Source, Take
from convert.arrays import Scratch
from convert.rows import RowReader

pytestmark = pytest.mark.quick


def random_step(rng, step, array):
    axis = rng.randrange(array.ndim)
    length = array.shape[axis]
    match rng.choice(["slice", "take", "transpose", "reshape", "concat", "times", "plus", "scale"]):
        case "slice":
            start, stride = rng.randrange(length), rng.choice([1, 2, 7])
            return step.slice(axis, start, length, stride), array.take(range(start, length, stride), axis)
        case "take":
            indices = rng.choices(range(length), k=6)
            return step.take(axis, indices), array.take(indices, axis)
        case "transpose" if array.ndim > 1:
            return step.transpose(), array.swapaxes(-1, -2)
        case "reshape":
            divisor = rng.choice([size for size in range(1, array.size + 1) if array.size % size == 0])
            shape = rng.choice([(array.size,), (divisor, array.size // divisor), (array.size // divisor, 1, divisor)])
            return step.reshape(*shape), array.reshape(shape)
        case "concat":
            return Concat((step, step.scale(-1)), axis), np.concatenate([array, -array], axis)
        case "times":
            return step.times(step.add(1)), array * (array + 1)
        case "plus":
            return step.plus(step.scale(3)), array + array * 3
    return step.scale(0.5), array * np.float32(0.5)


@pytest.mark.parametrize("seed", range(4))
def test_random_chains(seed):
    rng = random.Random(seed)
    stored = np.arange(4 * 18 * 10, dtype=np.float32).reshape(-1, 10)
    for _ in range(100):
        step, array = Source("weight", (4, 18, 10)), stored.reshape(4, 18, 10)
        for _ in range(4):
            step, array = random_step(rng, step, array)
        assert step.shape == array.shape
        rows = array.reshape(-1, array.shape[-1])
        wanted = np.arange(rng.randrange(len(rows)), len(rows))
        reader = RowReader(lambda name, start, stop: stored[start:stop].copy(), Scratch())
        np.testing.assert_array_equal(reader.rows(step, wanted), rows[wanted], err_msg=repr(step))
        run = range(wanted[0], rng.choice([*wanted[:5], *wanted[-1:]]) + 1)
        np.testing.assert_array_equal(reader.run(step, run), rows[run], err_msg=repr(step))


def test_every_run_of_stacked_slices():
    stored = {name: np.arange(48.0).reshape(12, 4) + 100 * number for number, name in enumerate("ab")}
    halves = Concat(tuple(Take(Source(name, (2, 6, 4)), 1, range(3, 6)) for name in stored), axis=1)
    rows = np.concatenate([each.reshape(2, 6, 4)[:, 3:] for each in stored.values()], axis=1).reshape(-1, 4)
    reader = RowReader(lambda name, start, stop: stored[name][start:stop], Scratch())
    for start, stop in combinations(range(13), 2):
        np.testing.assert_array_equal(reader.run(halves, range(start, stop)), rows[start:stop])


def test_short_lived_transposes_do_not_read_each_others_data():
    matrices = {str(number): np.full((2, 3), number, np.float32) for number in range(20)}
    reader = RowReader(lambda name, start, stop: matrices[name][start:stop], Scratch())
    for name, matrix in matrices.items():
        np.testing.assert_array_equal(reader.rows(Source(name, (2, 3)).transpose(), np.arange(3)), matrix.T)
