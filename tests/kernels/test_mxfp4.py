"""The MXFP4 encoder against ggml's, both as gguf decodes them."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from convert.arrays import Scratch
from convert.errors import UnwritableValueError
from convert.kernels.encode import encode
from tests.kernels.test_block_encoders import awkward_blocks
from tests.support.quantising import ggml_encode, random_importance


def decoded(data, rows):
    return gguf.quants.dequantize(data.reshape(len(rows), -1), Type.MXFP4)


def block_errors(data, rows, importance):
    errors = np.square(decoded(data, rows).astype(np.float64) - rows) * (1 if importance is None else importance)
    return errors.reshape(-1, 32).sum(axis=1)


@pytest.mark.parametrize("importance", [None, random_importance(512)], ids=["plain", "imatrix"])
def test_no_block_is_worse_than_ggmls(importance):
    noise = np.random.default_rng(1).standard_normal((64, 512), np.float32)
    edges = {"just under a power of two": np.full((1, 512), np.nextafter(np.float32(1024), 0)), "huge": noise * 1e37}
    for name, rows in (awkward_blocks() | edges | {"noise": noise}).items():
        ours = block_errors(encode(rows, Type.MXFP4, Scratch(), importance), rows, importance)
        with np.errstate(over="ignore"):  # ggml's exponent wraps around for the tiniest values
            theirs = block_errors(ggml_encode(rows, Type.MXFP4), rows, importance)
        assert (ours <= theirs * (1 + 1e-5)).all(), name
    assert ours.sum() < 0.97 * theirs.sum()


def test_values_that_were_mxfp4_stay_exact():
    blocks = np.random.default_rng(0).integers(0, 256, (4096, 17), np.uint8)
    blocks[:, 0] %= 250
    blocks[::2, 1:] &= 0xBB  # so that the peak is small
    rows = decoded(blocks, blocks)
    np.testing.assert_array_equal(decoded(encode(rows, Type.MXFP4, Scratch()), rows), rows)


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (-np.inf, "infinity"), (3.3e38, "overflows MXFP4")])
def test_what_cannot_be_written(value, cause):
    with pytest.raises(UnwritableValueError, match=cause):
        encode(np.full((1, 32), value, np.float32), Type.MXFP4, Scratch())
