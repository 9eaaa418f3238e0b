"""Feedback between rows, as in YAQA (Tseng et al., 2025): errors are steered out of the costliest directions.

The covariance of the gradient at a matrix's output is taken as I + V Vᵀ, where the columns of V are those directions.
Rows are then rounded block by block, and each block also makes up for what the earlier ones have left along V.
"""

from dataclasses import dataclass
from math import ceil

import torch

from convert.kernels.blocks.tile import LANES

MOST_ROWS = 8192  # with more, a few directions say too little to be worth their room
_MOST_DIRECTIONS, _POWER_ITERATIONS = 256, 2
_CLIPPED_ABOVE = 0.95  # a quantile of the gradients' norms. Those of attention sinks can be thousands of times the rest
_LEAST_EXCESS = 0.1  # of a direction's cost over that of the ordinary ones
_DAMPING = 0.3  # as a share of the mean cost
_BLOCKS = 16


@dataclass(frozen=True)
class RowBlock:
    rows: torch.Tensor  # their numbers
    directions: torch.Tensor  # their rows of V
    shares: torch.Tensor  # [rows, directions]: how much of what is left along each direction is added to each row


def costly_directions(gradients: torch.Tensor) -> torch.Tensor:
    """V, from gradients of [tokens, rows].

    The directions are the leading eigenvectors of their covariance, by subspace iteration. Their costs are measured on
    held-out tokens, so that noise drops out.
    """
    gradients = gradients.float()
    norms = gradients.norm(dim=1, keepdim=True)
    clipping = (norms.quantile(_CLIPPED_ABOVE) / norms).nan_to_num().clamp(max=1)
    gradients = gradients * clipping / norms.median().clamp(min=1e-30)
    fitted, held_out = gradients.tensor_split([len(gradients) * 3 // 4])
    rows = gradients.shape[1]
    count = min(_MOST_DIRECTIONS, rows // 2, len(fitted))
    step = max(1, len(fitted) // max(1, count))
    basis = fitted[::step][:count].T
    for _ in range(_POWER_ITERATIONS):
        basis = torch.linalg.qr(fitted.T @ (fitted @ basis)).Q
    along = fitted @ basis
    basis = basis @ torch.linalg.eigh(along.T @ along).eigenvectors
    costs = (held_out @ basis).square().sum(dim=0)
    total = held_out.square().sum()
    ordinary = (total - costs.sum()) / (rows - count)
    excess = (costs - ordinary) / (ordinary + _DAMPING * total / rows)
    is_costly = (excess > _LEAST_EXCESS) & excess.isfinite()
    directions: torch.Tensor = basis[:, is_costly] * excess[is_costly].sqrt()
    return directions


def row_blocks(directions: torch.Tensor) -> list[RowBlock]:
    """In the order of rounding, the costliest rows first. `directions` are the rows of V that are rounded together."""
    order = directions.square().sum(dim=1).argsort(descending=True, stable=True)
    height = ceil(len(order) / (_BLOCKS * LANES)) * LANES
    gram = torch.eye(directions.shape[1], device=directions.device)  # I + VᵀV over the rows yet to be rounded
    blocks = []
    for rows in reversed(order.split(height)):
        own = directions[rows]
        gram = gram + own.T @ own
        blocks.append(RowBlock(rows, own, torch.linalg.solve(gram, own.T).T.contiguous()))
    return blocks[::-1]


def row_gain(blocks: list[RowBlock]) -> float:
    """The share of the cost that is left, if all rows have errors of one size."""
    before = after = 0.0
    for block in blocks:
        own = torch.eye(len(block.rows), device=block.rows.device)
        before += len(own) + float(block.directions.square().sum())
        after += float(torch.linalg.inv(own - block.shares @ block.directions.T).trace())
    return after / before
