"""Rounding rows with error feedback, unless tokens that the fit did not use show that plain rounding is as good."""

from collections.abc import Sequence
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from convert.arrays import Array, Scratch
from convert.containers.gguf_decoding import decode
from convert.errors import UnwritableValueError
from convert.kernels.encode import encode
from convert.layerwise.device import product
from convert.layerwise.rounding.covariance import InputStatistics, bands_of
from convert.layerwise.rounding.directions import RowBlock
from convert.layerwise.rounding.gptq import Slab, round_rows, slabs_of

CHECKED_ROWS = 32  # all rows have the same inputs, so a few speak for the rest
_STANDARD_ERRORS = 1.5  # by which error feedback must win, since few tokens can favour either rounding by chance


class SquaredErrors(NamedTuple):
    """On the held-out tokens: the sum of the squares of some rows' outputs, and of their errors under each rounding."""

    outputs: float = 0.0
    nearest: float = 0.0
    feedback: float = 0.0
    expected: float = 0.0  # of plain rounding if the columns were independent, as an imatrix takes them to be


class Fit(NamedTuple):
    """The factorised Hessian of one input, which rounds all the matrices that have that input."""

    bands: list[list[Slab]]
    variances: Array  # of the columns
    held_out: torch.Tensor  # [tokens, columns]

    @classmethod
    def of(cls, statistics: InputStatistics) -> "Fit | None":
        """None if there are too few tokens to go by, or if their values are of no use."""
        if (held_out := statistics.held_out()) is None:
            return None
        bands, variances = [], []
        for hessian in statistics.hessians():
            if not (slabs := slabs_of(hessian)):
                return None
            bands.append(slabs)
            variances.append(hessian.diagonal().cpu().numpy().copy())
        return cls(bands, np.concatenate(variances), held_out)

    def rounded(
        self,
        rows: Array,
        type_: Type,
        importances: Array | None,
        scratch: Scratch,
        blocks: Sequence[RowBlock] = (),
        row_gain: float = 1,
    ) -> tuple[Array | None, SquaredErrors]:
        """Their bytes, or None where plain rounding, which goes by `importances`, is to be taken.

        With `blocks`, errors are fed between rows too, which leaves the share `row_gain` of their cost.
        """
        weights = torch.from_numpy(rows).to(self.held_out.device)
        # Only the first block of rows shows what feedback within a row does.
        checked = blocks[0].rows.cpu().numpy() if blocks else np.arange(len(rows))
        checked = checked[:: ceil(len(checked) / CHECKED_ROWS)]
        try:
            if blocks:
                encoded, errors = self._round_in_blocks(weights, type_, scratch, blocks)
            else:
                encoded, errors = self._round(weights, type_, scratch)
            plain = encode(rows[checked], type_, scratch, importances).reshape(len(checked), -1)
        except UnwritableValueError:  # plain rounding may hold them, or else it names the tensor
            return None, SquaredErrors()
        plain_errors = weights[checked] - torch.from_numpy(decode(plain, type_)).to(weights)
        squares = self._squared_errors(weights[checked], plain_errors, errors[checked])
        margin = _STANDARD_ERRORS / sqrt(len(checked) * len(self.held_out))
        if squares.feedback * row_gain < squares.nearest * (1 - margin):
            return encoded, squares
        return None, squares._replace(feedback=squares.nearest)

    def _squared_errors(self, weights: torch.Tensor, plain_errors: torch.Tensor, errors: torch.Tensor) -> SquaredErrors:
        products = torch.stack([weights, plain_errors, errors]) @ self.held_out.T
        expected = plain_errors.square().sum(dim=0) @ self.held_out.square().sum(dim=0)
        outputs, nearest, feedback = products.square().sum(dim=(1, 2)).tolist()
        return SquaredErrors(outputs, nearest, feedback, float(expected))

    def _round(self, weights: torch.Tensor, type_: Type, scratch: Scratch) -> tuple[Array, torch.Tensor]:
        """The rows' bytes, and the error of each weight."""
        bands = zip(bands_of(weights.shape[1]), self.bands, strict=True)
        results = [round_rows(weights[:, band], slabs, type_, scratch) for band, slabs in bands]
        if len(results) == 1:
            return results[0]
        encoded, errors = zip(*results, strict=True)
        return np.hstack(encoded), torch.hstack(errors)

    def _round_in_blocks(
        self, weights: torch.Tensor, type_: Type, scratch: Scratch, blocks: Sequence[RowBlock]
    ) -> tuple[Array, torch.Tensor]:
        """The same, with each block of rows making up for the errors of the earlier ones."""
        errors = torch.empty_like(weights)
        parts = []
        left = weights.new_zeros(blocks[0].directions.shape[1], weights.shape[1])  # the error along each direction
        for block in blocks:
            correction = product(block.shares, left)
            encoded, block_errors = self._round(weights[block.rows] + correction, type_, scratch)
            block_errors = block_errors - correction
            errors[block.rows] = block_errors
            left += product(block.directions.T, block_errors)
            parts.append(encoded)
        order = torch.cat([block.rows for block in blocks]).argsort()
        return np.concatenate(parts)[order.cpu().numpy()], errors
