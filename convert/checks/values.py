"""One pass over a file's tensors: finite values, unwritten regions and, given the source, each value."""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from math import prod

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from arch.repack import Repacker
from convert.arrays import Array, Scratch
from convert.checks.model_files import ModelFiles, read_raw_rows
from convert.sources.derived import read_rows
from convert.sources.gguf_file import GgufTensor
from convert.sources.weights import Weight
from convert.write.chunks import row_ranges
from convert.write.writer import OnProgress

_PAGE = 4096
_LONGEST_ZERO_RUN = 16 * _PAGE
# For each type: the byte offsets of a block's F16 fields, which alone can be NaN or infinite.
_HALF_FIELDS = {
    **dict.fromkeys((Type.Q8_0, Type.Q4_0, Type.Q5_0, Type.IQ4_NL, Type.IQ4_XS), (0,)),
    **dict.fromkeys((Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K), (0, 2)),
    Type.Q2_K: (80, 82),
    Type.Q3_K: (108,),
    Type.Q6_K: (208,),
}
_EXPONENTS = {Type.F32: (np.uint32, 0x7F800000), Type.F16: (np.uint16, 0x7C00), Type.BF16: (np.uint16, 0x7F80)}
_INTEGERS = {Type.I8: np.int8, Type.I16: np.int16, Type.I32: np.int32, Type.I64: np.int64}
# Floats are compared one by one. 16 bits allow for a passage through the other 16-bit type.
_ELEMENT_TOLERANCES = {Type.F32: 1e-5, Type.F16: 2**-7, Type.BF16: 2**-7, **dict.fromkeys(_INTEGERS, 0.0)}
# Quantised types are compared by row: the error's length over the row's, by the least bits per weight.
# Zeros would give 1, and an unrelated row 1.4.
_ROW_TOLERANCES = {8: 0.04, 6: 0.12, 5: 0.2, 4: 0.35, 3: 0.6, 2: 0.8, 0: 0.95}
_SMALLEST_QUANTISED = 1e-4  # below this, F16 scales run out


@dataclass
class ValueProblems:
    """The first of each kind in each tensor, by the tensor's name."""

    not_finite: dict[str, str] = field(default_factory=dict)
    unwritten: dict[str, str] = field(default_factory=dict)
    different: dict[str, str] = field(default_factory=dict)


class ValueChecker:
    def __init__(self, model: ModelFiles, expected: Mapping[str, Repacker], weights: Mapping[str, Weight]) -> None:
        self._model, self._expected, self._weights = model, expected, weights
        self._own = threading.local()
        types = model.keys.get(gguf.Keys.Tokenizer.TOKEN_TYPE)
        self._is_ordinary_token = np.array(types if isinstance(types, list) else []) == gguf.TokenType.NORMAL

    def run(self, threads: int, progress: OnProgress | None) -> ValueProblems:
        found, done = ValueProblems(), 0
        tensors = list(self._model.tensors.values())
        total = sum(tensor.size for tensor in tensors)
        pieces = ((tensor, rows) for tensor in tensors for rows in row_ranges(tensor.shape))
        with ThreadPoolExecutor(threads) as pool:
            while batch := list(islice(pieces, 16 * threads)):
                if progress:
                    progress(done, total)
                for (tensor, rows), problems in zip(batch, pool.map(self._check, batch), strict=True):
                    for kind, problem in problems:
                        getattr(found, kind).setdefault(tensor.name, f"{tensor.name} {problem}")
                    done += len(rows) * tensor.row_size
        if progress:
            progress(done, total)
        # A shared expert that is zero throughout stands in for none, where llama.cpp insists on one.
        for name in [name for name in found.unwritten if ".ffn_down_shexp." in name]:
            trio = [name.replace("down", side) for side in ("gate", "up", "down")]
            if all(found.unwritten.get(each, "").endswith("from row 0") for each in trio):
                found.unwritten = {key: text for key, text in found.unwritten.items() if key not in trio}
        return found

    def _check(self, piece: tuple[GgufTensor, range]) -> list[tuple[str, str]]:
        tensor, rows = piece
        raw = read_raw_rows(tensor, rows)
        with np.errstate(all="ignore"):
            problems = [] if _is_finite(raw, tensor.type) else [("not_finite", "holds NaN or infinity")]
            wrong_row = self._first_wrong_row(tensor, rows, raw) if tensor.name in self._expected else None
        if wrong_row is not None:
            problems.append(("different", f"differs from the source, first in {_place(tensor, wrong_row)}"))
        # Zeros that the source has too were written.
        if wrong_row is not None or tensor.name not in self._expected:
            problems += (
                ("unwritten", f"is all zeros from {_place(tensor, row)}") for row in self._zeros(tensor, rows, raw)
            )
        return problems

    def _zeros(self, tensor: GgufTensor, rows: range, raw: Array) -> Iterator[int]:
        """The row at which a suspicious run of zeros begins, if there is one."""
        if tensor.name in ("token_embd.weight", "output.weight") and len(self._is_ordinary_token) >= rows.stop:
            raw = raw.copy()
            raw[~self._is_ordinary_token[rows.start : rows.stop]] = 1  # padding and unused tokens are often zero
        flat = raw.reshape(-1)
        is_whole_matrix = len(tensor.shape) > 1 and len(rows) == tensor.shape[-2] > 1
        if not flat.any():
            if flat.size >= _LONGEST_ZERO_RUN or (is_whole_matrix and tensor.name.endswith(".weight")):
                yield rows.start
            return
        pages = flat[: flat.size // _PAGE * _PAGE].view(np.uint64).reshape(-1, _PAGE // 8)
        if (start := (pages.max(axis=1, initial=0) == 0).tobytes().find(b"\1" * (_LONGEST_ZERO_RUN // _PAGE))) >= 0:
            yield rows.start + start * _PAGE // tensor.row_size

    def _first_wrong_row(self, tensor: GgufTensor, rows: range, raw: Array) -> int | None:
        from convert.kernels.floats import widened

        scratch = vars(self._own).setdefault("scratch", Scratch())
        scratch.release()
        source = read_rows(self._expected[tensor.name], self._weights, rows.start, rows.stop, scratch)
        source = source if tensor.type in _INTEGERS else widened(source, scratch)
        error = np.abs(self._decoded(tensor, rows, raw) - source)
        if tensor.type in _ELEMENT_TOLERANCES:
            is_right = (error <= _ELEMENT_TOLERANCES[tensor.type] * np.abs(source) + 1e-7).all(axis=1)
        else:
            bits = 8 * tensor.row_size / tensor.shape[-1]
            tolerance = next(each for least, each in _ROW_TOLERANCES.items() if bits >= least)
            allowed = tolerance * np.linalg.norm(source, axis=1) + _SMALLEST_QUANTISED * tensor.shape[-1] ** 0.5
            is_right = np.linalg.norm(error, axis=1) <= allowed
        return None if is_right.all() else rows.start + int(is_right.argmin())

    def _decoded(self, tensor: GgufTensor, rows: range, raw: Array) -> Array:
        if tensor.type in _INTEGERS:
            return raw.view(_INTEGERS[tensor.type])
        values = gguf.quants.dequantize(raw, tensor.type)
        scale = self._model.tensors.get(f"{tensor.name.removesuffix('.weight')}.scale")
        if scale is None or scale.name in self._expected:  # Gemma's is a weight of its own, and no part of this one
            return values
        if scale.type == Type.F32 and len(tensor.shape) > 1 and scale.shape == (prod(tensor.shape[:-2]),):
            values = values * read_raw_rows(scale, range(1)).view(np.float32)[0, rows.start // tensor.shape[-2]]
        return values


def _is_finite(raw: Array, type_: Type) -> bool:
    if type_ in _INTEGERS:
        return True
    if type_ in _EXPONENTS:
        dtype, exponent = _EXPONENTS[type_]
        return bool((raw.view(dtype) & exponent).max() < exponent)
    blocks = raw.reshape(-1, gguf.GGML_QUANT_SIZES[type_][1])
    if type_ in _HALF_FIELDS:
        return all((blocks[:, offset + 1] & 0x7C).max() < 0x7C for offset in _HALF_FIELDS[type_])
    if type_ == Type.MXFP4:
        return bool(blocks[:, 0].max() < 0xFF)
    return bool(np.isfinite(gguf.quants.dequantize(raw, type_)).all())


def _place(tensor: GgufTensor, row: int) -> str:
    if len(tensor.shape) < 3:
        return f"row {row}"
    matrix, row = divmod(row, tensor.shape[-2])
    return f"row {row} of {'expert' if '_exps' in tensor.name else 'matrix'} {matrix}"
