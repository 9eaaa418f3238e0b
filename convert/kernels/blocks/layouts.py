"""Where the bits of each type go. Every function fills `out`, which has a row of bytes for each of its blocks."""

from typing import NamedTuple

import numpy as np

from convert.arrays import Array
from convert.kernels.bits import kernel
from convert.kernels.simd import load, store, view


class Parts(NamedTuple):
    codes: Array  # bytes, with a row for each row of `out`
    scales: Array  # F32, with a row for each 256 weights
    offsets: Array
    scale_units: Array  # F32, with one for each 256 weights
    offset_units: Array


@kernel
def _interleave(codes: Array, out: Array, at: int, low_bit: int, bits: int, span: int) -> None:
    """Put `bits` bits of every code into each block from byte `at` on. Codes `span` apart share a byte."""
    block, per_byte = codes.shape[1], 8 // bits
    mask = ((1 << bits) - 1) * 0x01010101
    for run in range(block // (span * per_byte)):
        for within in range(0, span, 16):
            for number in range(len(out)):
                source = number * block + run * span * per_byte + within
                packed = view(load(codes, source, 16), np.uint32) >> low_bit & mask
                for part in range(1, per_byte):
                    field = view(load(codes, source + part * span, 16), np.uint32) >> low_bit & mask
                    packed = packed | field << part * bits
                store(out, number * out.shape[1] + at + run * span + within, packed)


def _put(out: Array, at: int, column: Array) -> None:
    out[:, at : at + column.itemsize].view(column.dtype)[:, 0] = column


def _put_halves(out: Array, at: int, *columns: Array) -> None:
    for number, column in enumerate(columns):
        _put(out, at + 2 * number, column.astype(np.float16).reshape(-1)[: len(out)])


def _words(multiples: Array) -> Array:
    """Pack four successive multiples into each word, and give a row for each word of a block."""
    return multiples.astype(np.int8).view(np.uint32).T


def small_block(parts: Parts, out: Array) -> None:
    """A block of Q4_0, Q4_1, Q5_0 or Q5_1 holds the scale, any offset, any fifth bits, and the nibbles."""
    nibbles_at = out.shape[1] - 16
    has_fifth_bits = nibbles_at > 4  # they take four bytes, and the scale and the offset two each
    has_offset = nibbles_at % 4 == 0
    _put_halves(out, 0, parts.scales)
    if has_offset:
        _put_halves(out, 2, parts.offsets)
    if has_fifth_bits:
        _put(out, nibbles_at - 4, np.packbits(parts.codes & 16, bitorder="little").view(np.uint32))
    _interleave(parts.codes, out, at=nibbles_at, low_bit=0, bits=4, span=16)


def q2_k(parts: Parts, out: Array) -> None:
    for number, word in enumerate(_words(parts.scales) | _words(parts.offsets) << 4):
        _put(out, 4 * number, word)
    _interleave(parts.codes, out, at=16, low_bit=0, bits=2, span=32)
    _put_halves(out, 80, parts.scale_units, -parts.offset_units)


def q3_k(parts: Parts, out: Array) -> None:
    _interleave(parts.codes, out, at=0, low_bit=2, bits=1, span=32)
    _interleave(parts.codes, out, at=32, low_bit=0, bits=2, span=32)
    words = _words(parts.scales + 32)
    low, high = words & 0x0F0F0F0F, words >> 4 & 0x03030303
    _put(out, 96, low[0] | low[2] << 4)
    _put(out, 100, low[1] | low[3] << 4)
    _put(out, 104, high[0] | high[1] << 2 | high[2] << 4 | high[3] << 6)
    _put_halves(out, 108, parts.scale_units)


def q4_k(parts: Parts, out: Array) -> None:
    _put_halves(out, 0, parts.scale_units, -parts.offset_units)
    # Six bits each. The last four scales and offsets keep their top bits above the first four.
    scales, offsets = _words(parts.scales), _words(parts.offsets)
    _put(out, 4, scales[0] | (scales[1] & 0x30303030) << 2)
    _put(out, 8, offsets[0] | (offsets[1] & 0x30303030) << 2)
    _put(out, 12, scales[1] & 0x0F0F0F0F | (offsets[1] & 0x0F0F0F0F) << 4)
    _interleave(parts.codes, out, at=out.shape[1] - 128, low_bit=0, bits=4, span=32)


def q5_k(parts: Parts, out: Array) -> None:
    q4_k(parts, out)
    _interleave(parts.codes, out, at=16, low_bit=4, bits=1, span=32)


def q6_k(parts: Parts, out: Array) -> None:
    _interleave(parts.codes, out, at=0, low_bit=0, bits=4, span=64)
    _interleave(parts.codes, out, at=128, low_bit=4, bits=2, span=32)
    out[:, 192:208] = parts.scales.astype(np.int8).view(np.uint8)
    _put_halves(out, 208, parts.scale_units)
