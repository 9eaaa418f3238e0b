"""GPTQ (Frantar et al., 2022): each column's rounding error is made up for by the columns that are rounded later.

For a row's errors e, the squared error of its outputs is e H eᵀ, where H is the covariance of its inputs. With the
columns in their turns, H = M D Mᵀ for a diagonal D and an upper triangle M with ones on its diagonal. So that error is
the sum of D[k] (e[k] + Σ e[j] M[j, k])² over the columns k, where j runs over the earlier ones. Each column is rounded
so as to keep its own term small.

A slab is the 256 columns of one super-block. The device carries errors from slab to slab, and the type's kernel feeds
them within one, since it also has to choose the scales (`convert/kernels/blocks/feedback.py`).
"""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from convert.arrays import F32, Array, Scratch
from convert.kernels.blocks.encoder import encode_slab
from convert.kernels.blocks.feedback import GROUPS, Feedback
from convert.kernels.blocks.tile import SUPER_BLOCK
from convert.layerwise.device import product
from convert.tensor_types import row_size


@dataclass(frozen=True)
class Slab:
    columns: slice
    carry: torch.Tensor  # [columns of the earlier slabs, its own]: how much of each error is added to each weight
    importances: Array  # D
    feedback: Feedback


def turns_of(variances: Array) -> Array:
    """The columns whose errors cost most go first, while most others can make up for them. Groups stay together."""
    columns, keys = np.arange(len(variances)), []
    for size in (*GROUPS, 1):
        groups = columns // size
        keys += [-np.bincount(groups, variances)[groups], groups]
    return np.lexsort(keys[::-1])


def slabs_of(hessian: torch.Tensor) -> list[Slab] | None:
    """In their turns. None if H is not positive definite."""
    order = turns_of(hessian.diagonal().cpu().numpy())
    backwards = torch.tensor(order[::-1].copy(), device=hessian.device)  # Cholesky's triangle is the lower one
    triangle, failure = torch.linalg.cholesky_ex(hessian[backwards[:, None], backwards])
    if failure:
        return None
    triangle = triangle.flip(0, 1)
    importances = triangle.diagonal().square().cpu().numpy()
    triangle /= triangle.diagonal().clone()

    slabs, earlier = [], np.empty(0, int)  # the turn of each column of the earlier slabs
    for number, columns in groupby(order // SUPER_BLOCK):
        width, first = len(list(columns)), int(number) * SUPER_BLOCK
        turns = slice(len(earlier), len(earlier) + width)
        own_order = order[turns] - first
        by_column = np.argsort(own_order)
        # The inverse says how the columns that are yet to be rounded best make up for an error.
        identity = torch.eye(width, device=hessian.device)
        inverse = torch.linalg.solve_triangular(triangle[turns, turns], identity, upper=True)
        carry = product(triangle[earlier, turns], inverse[:, by_column])
        missing = SUPER_BLOCK - width  # a row's last slab may be short, and is then filled up with zeros
        shares = np.pad(-inverse.T.cpu().numpy(), (0, missing))
        feedback = Feedback(np.append(own_order, np.arange(width, SUPER_BLOCK)), np.ascontiguousarray(shares, F32))
        slabs.append(
            Slab(slice(first, first + width), carry, np.pad(importances[turns][by_column], (0, missing)), feedback)
        )
        earlier = np.append(earlier, turns.start + by_column)
    return slabs


def round_rows(rows: torch.Tensor, slabs: list[Slab], type_: Type, scratch: Scratch) -> tuple[Array, torch.Tensor]:
    """Their bytes, and their errors. Raise UnwritableValueError if the type cannot hold them."""
    blocks = np.empty((len(rows), row_size(type_, rows.shape[1])), np.uint8)
    errors, errors_in_turn = torch.empty_like(rows), torch.empty_like(rows)
    for slab in slabs:
        earlier, weights = len(slab.carry), rows[:, slab.columns]
        wanted = weights + product(errors_in_turn[:, :earlier], slab.carry)
        scratch.release()
        own, decoded = encode_slab(wanted.cpu().numpy(), type_, slab.importances, slab.feedback, scratch)
        blocks[:, row_size(type_, slab.columns.start) : row_size(type_, slab.columns.stop)] = own
        errors[:, slab.columns] = weights - torch.from_numpy(decoded).to(rows.device)
        errors_in_turn[:, earlier : earlier + weights.shape[1]] = errors[:, slab.columns]
    return blocks, errors
