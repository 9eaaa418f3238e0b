"""Tensors with a row for each query and a column for each key, computed only for a few queries at a time.

Indexers, position biases and the masks made from them form such tensors outside the attention function. Here an
operation that would begin one returns a `Deferred`, which only knows how to compute some of its rows. Operations that
treat each query by itself give another. The chain ends at a top-k or in our attention, which go through it in blocks.
Any other operation computes all rows, so an unforeseen one costs memory and leaves the result as it is.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from types import EllipsisType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

SCORES_AT_ONCE = {"cpu": 2**22}
_SCORES_AT_ONCE_ON_ACCELERATORS = 2**28
_MOST_QUERIES_ON_A_CPU = 128  # smaller blocks skip more of the keys that lie ahead, and stay in the cache
_LEAST_QUERIES = 16  # with fewer at once, reading the keys would take most of the time

# The operations that can be deferred, by torch's names.
_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "truediv", "relu", "clamp", "where", "masked_fill", "zeros_like"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "invert"),
}
_VIEWS = {"getitem", "unsqueeze", "squeeze", "unflatten", "expand", "contiguous", "to", "float"}  # or may be
# These work along one axis, which must not be that of the queries. The number is the place of the argument `dim`.
_ALONG = {
    **dict.fromkeys(("sum", "amax", "cat", "gather", "scatter", "squeeze", "unflatten"), 1),
    **dict.fromkeys(("topk", "repeat_interleave"), 2),
}

Rows = Callable[[slice], torch.Tensor]


def blocks_of_queries(length: int, row_size: int, device: torch.device) -> list[slice]:
    """`row_size` is the number of values that one query needs."""
    height = max(_LEAST_QUERIES, SCORES_AT_ONCE.get(device.type, _SCORES_AT_ONCE_ON_ACCELERATORS) // row_size)
    if device.type == "cpu":
        height = min(height, _MOST_QUERIES_ON_A_CPU)
    return [slice(start, min(start + height, length)) for start in range(0, length, height)]


class Deferred(torch.Tensor):
    rows: Rows
    axis: int  # that of the queries, counted from the end, as broadcasting does
    row_size: int  # of the largest tensor on the way to this one
    whole: torch.Tensor | None = None  # once an operation has needed it
    is_aliased = False  # it is a view or has one, which would not see a change in place

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, rows: Rows, shape: Any, dtype: torch.dtype, device: Any, axis: int = -2, row_size: int = 1
    ) -> "Deferred":
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor.rows, tensor.axis, tensor.row_size = rows, axis, max(row_size, prod(shape) // shape[axis])
        return tensor

    def computed(self) -> torch.Tensor:
        if self.whole is None:
            self.whole = torch.empty(self.shape, dtype=self.dtype, device=self.device)
            for queries in blocks_of_queries(self.shape[self.axis], self.row_size, self.device):
                _cut(self.whole, self.axis, queries).copy_(self.rows(queries))
        return self.whole

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable and getattr(args[0], "is_aliased", False):
            raise RuntimeError(f"{func} changes a view of a tensor over all queries and keys")
        args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs or {}))
        return func(*args, **kwargs)


def rows_of(tensor: torch.Tensor, axis: int, length: int) -> Rows:
    """Of any tensor. One that lacks `length` queries along the axis is the same for all queries."""
    if isinstance(tensor, Deferred):
        if tensor.whole is None and tensor.axis == axis:
            return tensor.rows
        tensor = tensor.computed()
    version = tensor._version

    def rows(queries: slice) -> torch.Tensor:
        if tensor._version != version:
            raise RuntimeError("what a tensor over all queries and keys is made from was changed in place")
        return _cut(tensor, axis, queries) if _size(tensor, axis) == length else tensor

    return rows


class Deferring(TorchFunctionMode):
    """For chunks of `length` tokens."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__.removeprefix("__").removesuffix("__")
        result = None
        if name == "zeros" and kwargs.get("dtype") is torch.bool and args[-2:-1] == (self._length,):
            result = Deferred(partial(_zeros, args, kwargs), args, torch.bool, kwargs.get("device"))
        elif name == "scatter_" and _is_pending(args[0]) and not args[0].is_aliased:
            changed = self.__torch_function__(torch.scatter, types, args, kwargs)
            args[0].rows, result = rows_of(changed, args[0].axis, self._length), args[0]
        elif axis := self._axis_of_queries(name, args, kwargs):
            result = _defer(func, (args, kwargs), axis, self._length)
            if name in _VIEWS and isinstance(result, Deferred):
                args[0].is_aliased = result.is_aliased = True
        return func(*args, **kwargs) if result is None else result

    def _axis_of_queries(self, name: str, args: Any, kwargs: Any) -> int | None:
        """If the operation is to be deferred."""
        is_known = name in _ELEMENTWISE or name in _VIEWS or name in _ALONG or name in ("matmul", "pad")
        if not is_known or "out" in kwargs or kwargs.get("inplace"):
            return None
        tensors = _tensors_in((args, kwargs))
        first = next(filter(_is_pending, tensors), None)
        if not isinstance(first, Deferred):
            return self._axis_of_new_square(name, *tensors) if len(tensors) == 2 else None
        if name in _ALONG:
            dim = args[_ALONG[name]] if len(args) > _ALONG[name] else kwargs.get("dim")
            is_by_query = isinstance(dim, int) and (dim - first.axis) % first.ndim != 0
        elif name == "matmul":
            is_by_query = first.axis < -2
        elif name == "pad":
            is_by_query = len(args[1]) == 2
        elif name == "getitem":
            parts = args[1] if isinstance(args[1], tuple) else args[1:]
            is_by_query = all(isinstance(each, slice | EllipsisType | None) for each in parts)
        else:
            is_by_query = True
        return first.axis if is_by_query else None

    def _axis_of_new_square(self, name: str, left: torch.Tensor, right: torch.Tensor) -> int | None:
        if name == "matmul":  # of queries with keys that all heads share. A product with weights must be seen once.
            are_keys = right.ndim == 4 and right.shape[1] == 1 and right.shape[2] < min(right.shape[3], self._length)
            if are_keys and not isinstance(right if right._base is None else right._base, torch.nn.Parameter):
                return next((axis for axis in (-3, -2) if _size(left, axis) == self._length), None)
        elif name in _ELEMENTWISE and not left.is_floating_point():  # of a column of positions with a row of them
            for column, row in ((left, right), (right, left)):
                if column.shape[-2:] == (self._length, 1) and _size(row, -2) == 1 and _size(row, -1) > 1:
                    return -2
        return None


def _defer(func: Any, arguments: Any, axis: int, length: int) -> Any:
    """The result of the call, or None if its shape shows that it does not go query by query."""
    tensors = _tensors_in(arguments)
    try:
        blank, shorter = (
            _call(func, tree_map_only(torch.Tensor, partial(_blank, axis, length, height), arguments))
            for height in (length, length - 1)
        )
    except (RuntimeError, IndexError):
        return None
    shape, shorter_shape = _tensors_in(blank)[0].shape, _tensors_in(shorter)[0].shape
    changed = [each for each in range(-len(shape), 0) if shape[each] != shorter_shape[each]]
    if len(changed) != 1 or shape[changed[0]] != length or any(_size(each, axis) > length for each in tensors):
        return None
    new_axis, device = changed[0], max(tensors, key=torch.numel).device
    row_size = max(getattr(each, "row_size", 1) for each in tensors)
    operands = tree_map_only(torch.Tensor, lambda each: partial(rows_of(each, axis, length)), arguments)

    def rows(queries: slice) -> Any:
        return _call(func, tree_map_only(partial, lambda operand: operand(queries), operands))

    if isinstance(blank, tuple):  # a top-k's values and indices
        results = [torch.empty_like(each, device=device) for each in blank]
        for queries in blocks_of_queries(length, row_size, device):
            for result, part in zip(results, rows(queries), strict=True):
                _cut(result, new_axis, queries).copy_(part)
        return type(blank)(results)
    deferred = Deferred(rows, shape, blank.dtype, device, new_axis, row_size)
    is_no_square = any(each.numel() >= blank.numel() for each in tensors if not _is_pending(each))
    return deferred.computed() if is_no_square else deferred


def _call(func: Any, arguments: Any) -> Any:
    return func(*arguments[0], **arguments[1])


def _zeros(shape: tuple[int, ...], settings: Any, queries: slice) -> torch.Tensor:
    return torch.zeros(*shape[:-2], queries.stop - queries.start, shape[-1], **settings)


def _blank(axis: int, length: int, height: int, tensor: torch.Tensor) -> torch.Tensor:
    """Without values, and with `height` queries in place of `length`."""
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return _cut(blank, axis, slice(0, height)) if _size(blank, axis) == length else blank


def _cut(tensor: torch.Tensor, axis: int, queries: slice) -> torch.Tensor:
    return tensor.narrow(axis, queries.start, queries.stop - queries.start)


def _size(tensor: torch.Tensor, axis: int) -> int:
    return tensor.shape[axis] if tensor.ndim >= -axis else 1


def _is_pending(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Deferred) and tensor.whole is None


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]
