"""GPTQ (Frantar et al., 2022): each column's rounding error is made up for by the columns that are rounded later.

For a row's errors e, the squared error of its outputs is e H eᵀ, where H is the covariance of its inputs. With the
columns in the order of rounding, H = M D Mᵀ for a diagonal D and a unit upper triangular M. So that error is the
sum of D[k] (e[k] + Σ e[j] M[j, k])² over the columns k, where j runs over the earlier ones. Each column is rounded
so as to keep its own term small.

A slab is the 256 columns of one super-block. H is factorised slab by slab, and the device carries errors from one to
the next. The type's kernel feeds them within a slab, since it also chooses the scales (`kernels/blocks/feedback.py`).
"""

from dataclasses import dataclass

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from convert.arrays import Array, Scratch
from convert.kernels.blocks.encoder import encode_slab
from convert.kernels.blocks.feedback import GROUPS, Feedback
from convert.kernels.blocks.tile import SUPER_BLOCK
from convert.layerwise.device import fast_dtype, product
from convert.tensor_types import row_size


@dataclass(frozen=True)
class Slab:
    columns: slice
    carry: torch.Tensor  # [columns of the earlier slabs, its own]: how much of each error is added to each weight
    importances: Array  # D
    feedback: Feedback


def _column_order(variances: Array) -> Array:
    """GPTQ's act-order: the costliest columns go first, while most others can make up for them.

    The columns of a super-block, and of each sub-block, stay together.
    """
    columns, keys = np.arange(len(variances)), []
    for size in (*GROUPS, 1):
        groups = columns // size
        keys += [-np.bincount(groups, variances)[groups], groups]
    return np.lexsort(keys[::-1])


def slabs_of(hessian: torch.Tensor) -> list[Slab] | None:
    """The factorisation of H, with the slabs in the order of rounding. None if H is not positive definite."""
    order = _column_order(hessian.diagonal().cpu().numpy())
    by_slab = np.split(order, np.flatnonzero(np.diff(order // SUPER_BLOCK)) + 1)
    columns = torch.tensor(np.concatenate([np.sort(each) for each in by_slab]), device=hessian.device)
    factor = torch.empty_like(hessian)  # M √D above the slabs' own squares, filled from the last slab back
    slabs, end = [], len(order)
    for own_order in reversed(by_slab):
        start, first = end - len(own_order), int(own_order.min())
        own_columns = slice(first, first + len(own_order))
        # What is left of H's columns for this slab, once the later slabs have made up for all that they can.
        panel = hessian[:, own_columns].index_select(0, columns[:end])
        panel -= product(factor[:end, end:], factor[start:end, end:].contiguous().T)
        backwards = torch.tensor(own_order[::-1] - first, device=hessian.device)  # Cholesky's triangle is the lower one
        triangle, failure = torch.linalg.cholesky_ex(panel[start:][backwards][:, backwards])
        if failure:
            return None
        identity = torch.eye(len(triangle), device=hessian.device)
        inverse = torch.linalg.solve_triangular(triangle, identity, upper=False)
        by_column = inverse[:, backwards.argsort()]
        factor[:start, start:end] = product(panel[:start], by_column.T)
        carry = product(factor[:start, start:end], by_column).to(fast_dtype(hessian))
        slabs.append(_slab(own_columns, own_order - first, carry, inverse.flip(0, 1).cpu().numpy()))
        end = start
    return slabs[::-1]


def _slab(columns: slice, order: Array, carry: torch.Tensor, inverse: Array) -> Slab:
    """`inverse` is that of M √D for the slab, which says how later columns best make up for an error."""
    missing = SUPER_BLOCK - len(order)  # a row's last slab may be short, and is then filled up with zeros
    importances = np.pad(inverse.diagonal()[np.argsort(order)] ** -2, (0, missing))
    shares = np.pad(-inverse.T / inverse.diagonal(), (0, missing))
    order = np.append(order, np.arange(len(order), SUPER_BLOCK))
    return Slab(columns, carry, importances, Feedback(order, np.ascontiguousarray(shares)))


def round_rows(rows: torch.Tensor, slabs: list[Slab], type_: Type, scratch: Scratch) -> tuple[Array, torch.Tensor]:
    """Return the rows' bytes, and each weight's error. Raise UnwritableValueError if the type cannot hold them."""
    blocks = np.empty((len(rows), row_size(type_, rows.shape[1])), np.uint8)
    errors = torch.empty_like(rows)
    ordered_errors = torch.empty_like(rows, dtype=slabs[0].carry.dtype)  # with the slabs in the order of rounding
    for slab in slabs:
        weights = rows[:, slab.columns]
        earlier = len(slab.carry)  # columns
        wanted = weights + product(ordered_errors[:, :earlier], slab.carry)
        scratch.release()
        own, decoded = encode_slab(wanted.cpu().numpy(), type_, slab.importances, slab.feedback, scratch)
        blocks[:, row_size(type_, slab.columns.start) : row_size(type_, slab.columns.stop)] = own
        errors[:, slab.columns] = weights - torch.from_numpy(decoded).to(rows.device)
        ordered_errors[:, earlier : earlier + weights.shape[1]] = errors[:, slab.columns]
    return blocks, errors
