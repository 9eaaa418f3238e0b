"""Each kernel against numpy, torch or gguf."""

import sys

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from convert.arrays import Scratch
from convert.errors import UnwritableValueError
from convert.kernels import decode
from convert.kernels.encode import encode
from tests.support.command import ENVIRONMENT
from tests.support.waiting import run_program

EVERY_16_BITS = np.arange(2**16, dtype=np.uint16)


def finite_inputs(kind, limit):
    """Values as the kernels take them, and as F32: every 16-bit pattern, or for F32 every tie and its neighbours."""
    stored = {"bf16": EVERY_16_BITS, "f16": EVERY_16_BITS.view(np.int16)}.get(kind)
    values = (EVERY_16_BITS.astype(np.uint32) << 16).view(np.float32)
    if kind == "f16":
        values = EVERY_16_BITS.view(np.float16).astype(np.float32)
    elif kind == "f32":
        ties = np.arange(2**20, dtype=np.uint32) << 12
        stored = values = np.concatenate([ties, ties + 1, ties - 1]).view(np.float32)
    kept = np.flatnonzero(np.abs(values) < limit)
    kept = kept[: len(kept) // 32 * 32]
    return stored[kept], values[kept]


@pytest.mark.parametrize("kind", ["bf16", "f16", "f32"])
@pytest.mark.parametrize(
    ("type_", "limit"), [(Type.F32, np.inf), (Type.F16, 65520), (Type.BF16, 3.39e38), (Type.Q8_0, 8e6)]
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_encoders_give_the_bytes_of_gguf(kind, type_, limit):
    stored, values = finite_inputs(kind, limit)
    for order in (slice(None), np.random.default_rng(0).permutation(len(values))):
        assert encode(stored[order], type_, Scratch()).tobytes() == gguf.quants.quantize(values[order], type_).tobytes()


def test_q8_0_on_halves_zeros_and_noise():
    halves = np.concatenate([[127], np.arange(31) - 15.5])
    noise = np.random.default_rng(0).standard_normal(32 * 999)
    values = np.concatenate([halves, np.nextafter(halves.astype(np.float32), 0), np.zeros(32), noise]).astype(
        np.float32
    )
    assert encode(values, Type.Q8_0, Scratch()).tobytes() == gguf.quants.quantize(values, Type.Q8_0).tobytes()


@pytest.mark.parametrize("type_", [Type.F32, Type.F16, Type.BF16, Type.Q8_0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_what_is_not_finite_is_found_anywhere(type_, dtype, value, word):
    for position in (0, 37, 2079):
        values = torch.ones(2080, dtype=dtype)
        values[position] = value
        bits = {torch.float16: torch.int16, torch.bfloat16: torch.uint16}.get(dtype, dtype)
        with pytest.raises(UnwritableValueError, match=word):
            encode(values.view(bits).numpy(), type_, Scratch())


@pytest.mark.parametrize(("type_", "value"), [(Type.F16, -65520), (Type.BF16, 3.4e38), (Type.Q8_0, 8.4e6)])
def test_overflow_is_refused(type_, value):
    with pytest.raises(UnwritableValueError, match=f"overflows {type_.name}"):
        encode(np.full(32, value, np.float32), type_, Scratch())


@pytest.mark.parametrize(
    ("kernel", "dtype"), [(decode.from_e4m3, torch.float8_e4m3fn), (decode.from_e5m2, torch.float8_e5m2)]
)
def test_every_fp8_code_decodes_as_in_torch(kernel, dtype):
    codes, out = np.arange(256, dtype=np.uint8), np.empty(256, np.float32)
    kernel(codes, out)
    np.testing.assert_array_equal(out, torch.from_numpy(codes).view(dtype).float().numpy())


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("columns", [1, 8, 13, 64, 203])
def test_bit_streams_decode_to_their_codes(bits, columns):
    codes, out = np.random.default_rng(0).integers(0, 2**bits, (3, columns)), np.empty((3, columns), np.float32)
    digits = (codes[..., None] >> np.arange(bits) & 1).reshape(3, -1)
    decode.from_packed_bits(np.packbits(digits, axis=1, bitorder="little"), bits, out)
    np.testing.assert_array_equal(out, codes)


def test_half_conversions_on_a_cpu_without_instructions_for_them(tmp_path):
    program = """
import numpy as np
from convert.kernels import bits, decode, floats
assert bits.to_half is bits._software_half
halves, wide = np.arange(2**16, dtype=np.uint16).view(np.float16), np.empty(2**16, np.float32)
floats.to_f32(halves.view(np.int16), wide)
np.testing.assert_array_equal(wide, halves.astype(np.float32))
ties = np.arange(2**20, dtype=np.uint32) << 12
values = np.concatenate([ties, ties + 1, ties - 1]).view(np.float32)
values = values[np.abs(values) < 65520]
narrow = np.empty(len(values), np.int16)
floats.to_f16(values, narrow)
assert narrow.tobytes() == values.astype(np.float16).tobytes()
pairs, tables, picked = np.arange(256, dtype=np.uint8), np.arange(128, dtype=np.uint16), np.empty(512, np.uint16)
decode.look_up_pairs(pairs, tables, 64, picked)
assert (picked == np.stack([pairs >> 4, pairs & 15], 1).ravel() + np.arange(512) // 64 * 16).all()
"""
    environment = ENVIRONMENT | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    done = run_program([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
