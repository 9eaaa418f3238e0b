"""One pass over a file's tensors: finite values, unwritten regions and, given the source, each value."""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice
from math import prod

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from arch.repack import Repacker
from convert.arrays import Array, Scratch
from convert.containers.gguf_decoding import FLOAT_DTYPES, INTEGERS, decode, is_finite
from convert.containers.gguf_file import GgufTensor
from convert.containers.gguf_model import ModelFiles, read_raw_rows
from convert.model.gguf import working_shape
from convert.plan.rounding import has_feedback
from convert.rows import row_ranges
from convert.sources.weights import Weight, read_rows
from convert.threads import OnProgress

_PAGE = 4096
_LONGEST_ZERO_RUN = 16 * _PAGE
# Floats are compared one by one. 16 bits allow for a passage through the other 16-bit type.
_ELEMENT_TOLERANCES = {
    Type.F64: 1e-5,
    Type.F32: 1e-5,
    Type.F16: 2**-7,
    Type.BF16: 2**-7,
    **dict.fromkeys(INTEGERS, 0.0),
}
# Quantised types are compared by row: the error's length over the row's, by the least bits per weight.
# Zeros would give 1, and an unrelated row 1.4.
_ROW_TOLERANCES = {8: 0.04, 6: 0.12, 5: 0.2, 4: 0.35, 3: 0.6, 2: 0.8, 0: 0.95}
# Error feedback moves weights further on purpose, and from one row to another. Under 3 bits a row can then be as far
# from its source as an unrelated one. A run of rows still holds about all of its source, where others hold none.
_FEEDBACK_FACTOR, _LEAST_BITS_FOR_ROWS = 2.5, 3
_RUN_OF_ROWS, _LEAST_SHARE_OF_SOURCE = 16, 0.5
_SMALLEST_QUANTISED = 1e-4  # below this, F16 scales run out


@dataclass
class ValueProblems:
    """Each field holds the first problem of its kind in each tensor, by the tensor's name."""

    not_finite: dict[str, str] = field(default_factory=dict)
    unwritten: dict[str, str] = field(default_factory=dict)
    different: dict[str, str] = field(default_factory=dict)
    undecoded: dict[str, str] = field(default_factory=dict)


class ValueChecker:
    def __init__(self, model: ModelFiles, expected: Mapping[str, Repacker], weights: Mapping[str, Weight]) -> None:
        self._model, self._expected, self._weights = model, expected, weights
        self._has_feedback = has_feedback(model.keys)
        self._per_thread = threading.local()
        self._zero_from_the_start: set[str] = set()
        types = model.keys.get(gguf.Keys.Tokenizer.TOKEN_TYPE)
        self._is_ordinary_token = np.array(types if isinstance(types, list) else []) == gguf.TokenType.NORMAL

    def run(self, threads: int, progress: OnProgress | None) -> ValueProblems:
        found, done = ValueProblems(), 0
        tensors = [
            each if each.name in self._expected else replace(each, shape=working_shape(each))
            for each in self._model.tensors.values()
        ]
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
            if self._zero_from_the_start.issuperset(trio):
                found.unwritten = {key: text for key, text in found.unwritten.items() if key not in trio}
        return found

    def _check(self, piece: tuple[GgufTensor, range]) -> list[tuple[str, str]]:
        tensor, rows = piece
        scratch = vars(self._per_thread).setdefault("scratch", Scratch())
        scratch.release()
        raw = read_raw_rows(tensor, rows, scratch)
        try:
            with np.errstate(all="ignore"):
                problems = [] if is_finite(raw, tensor.type) else [("not_finite", "holds NaN or infinity")]
                wrong_row = self._first_wrong_row(tensor, rows, raw, scratch) if tensor.name in self._expected else None
        except NotImplementedError:
            return [("undecoded", f"is {tensor.type.name}, which cannot be decoded, so its values are not checked")]
        if wrong_row is not None:
            problems.append(("different", f"differs from the source, first in {_place(tensor, wrong_row)}"))
        # Zeros that the source has too were written.
        if wrong_row is not None or tensor.name not in self._expected:
            stored = self._model.tensors[tensor.name]  # `tensor` may have other rows
            starts = [row * tensor.shape[-1] // stored.shape[-1] for row in self._zeros(tensor, rows, raw)]
            if 0 in starts:
                self._zero_from_the_start.add(tensor.name)
            problems += (("unwritten", f"is all zeros from {_place(stored, row)}") for row in starts)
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
        is_zero_page = pages.max(axis=1, initial=0) == 0
        start = is_zero_page.tobytes().find(b"\1" * (_LONGEST_ZERO_RUN // _PAGE))
        if start >= 0:
            yield rows.start + start * _PAGE // tensor.row_size

    def _first_wrong_row(self, tensor: GgufTensor, rows: range, raw: Array, scratch: Scratch) -> int | None:
        source = read_rows(self._expected[tensor.name], self._weights, rows.start, rows.stop, scratch)
        scale = self._scale_of(tensor, rows)
        is_same_type = tensor.type in FLOAT_DTYPES and source.dtype == FLOAT_DTYPES[tensor.type]
        if is_same_type and scale is None and np.array_equal(raw.view(source.dtype), source):
            return None
        from convert.kernels.floats import widened

        source = source if tensor.type in INTEGERS else widened(source, scratch)
        values = decode(raw, tensor.type, scratch)
        if scale is not None:
            values = values * scale
        misses = np.subtract(values, source, out=scratch.empty(source.shape, np.result_type(values, source)))
        if tensor.type in _ELEMENT_TOLERANCES:
            allowed = np.abs(source, out=source) * _ELEMENT_TOLERANCES[tensor.type] + 1e-7
            is_right = (np.abs(misses, out=misses) <= allowed).all(axis=1)
        else:
            is_right = _are_near(misses, source, tensor.bits_per_weight, has_feedback=self._has_feedback)
        return None if is_right.all() else rows.start + int(is_right.argmin())

    def _scale_of(self, tensor: GgufTensor, rows: range) -> np.float32 | None:
        """What llama.cpp multiplies these rows by."""
        scale = self._model.tensors.get(f"{tensor.name.removesuffix('.weight')}.scale")
        if scale is None or scale.name in self._expected:  # an expected one is a weight of its own
            return None
        if scale.type != Type.F32 or len(tensor.shape) < 2 or scale.shape != (prod(tensor.shape[:-2]),):
            return None
        by_matrix = read_raw_rows(scale, range(1)).view(np.float32)[0]
        return np.float32(by_matrix[rows.start // tensor.shape[-2]])


def _are_near(misses: Array, source: Array, bits: float, *, has_feedback: bool) -> Array:
    """Whether each quantised row is near enough to its source, given the differences between them."""
    tolerance = next(each for least, each in _ROW_TOLERANCES.items() if bits >= least)
    energies = _dot_by_row(source, source)
    errors, lengths = np.sqrt(_dot_by_row(misses, misses)), np.sqrt(energies)
    slack = _SMALLEST_QUANTISED * source.shape[1] ** 0.5
    is_near: Array = errors <= tolerance * lengths + slack
    if not has_feedback or bits >= 8 or is_near.all():
        return is_near
    allowed = _FEEDBACK_FACTOR * tolerance * np.maximum(lengths, np.sqrt(energies.mean())) + slack
    is_within = (errors <= allowed) | (bits < _LEAST_BITS_FOR_ROWS)
    runs = np.arange(len(source)) * max(1, len(source) // _RUN_OF_ROWS) // len(source)
    whole = np.bincount(runs, energies)
    held = whole + np.bincount(runs, _dot_by_row(misses, source))
    is_near |= is_within & (held > _LEAST_SHARE_OF_SOURCE * whole)[runs]
    return is_near


def _dot_by_row(left: Array, right: Array) -> Array:
    products: Array = np.einsum("ij,ij->i", left, right)
    return products


def _place(tensor: GgufTensor, row: int) -> str:
    if len(tensor.shape) < 3:
        return f"row {row}"
    matrix, row = divmod(row, tensor.shape[-2])
    return f"row {row} of {'expert' if '_exps' in tensor.name else 'matrix'} {matrix}"
