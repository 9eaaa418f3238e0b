"""The block decoder gives ggml's bits."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from convert.containers.gguf_decoding import decode
from convert.tensor_types import ENCODABLE, block_size, row_size
from tests.support.quantising import ggml_decode

TYPES = [*(each for each in ENCODABLE if block_size(each) > 1), Type.Q1_0, Type.NVFP4]


@pytest.mark.parametrize("type_", TYPES, ids=lambda each: each.name)
@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (3, 5), (67, 9)])
def test_random_bytes_decode_as_in_ggml(type_, rows, blocks):
    shape = rows, blocks * block_size(type_)
    raw = np.random.default_rng(0).integers(0, 256, (rows, row_size(type_, shape[1])), np.uint8)
    ours, theirs = decode(raw, type_), ggml_decode(raw, type_, shape)
    is_finite = np.isfinite(theirs)
    assert ours.shape == shape
    assert np.array_equal(np.isfinite(ours), is_finite)
    assert np.array_equal(ours[is_finite].view(np.uint32), theirs[is_finite].view(np.uint32))
