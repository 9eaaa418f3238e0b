"""Rounding rows with error feedback, unless tokens that the fit did not use show that plain rounding is as good."""

from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from convert.arrays import Array, Scratch
from convert.containers.gguf_decoding import decode
from convert.errors import UnwritableValueError
from convert.kernels.encode import encode
from convert.layerwise.device import product
from convert.layerwise.rounding.covariance import Evidence, bands_of
from convert.layerwise.rounding.directions import RowBlock
from convert.layerwise.rounding.gptq import Slab, round_rows, slabs_of

CHECKED_ROWS = 32  # all rows have the same inputs, so a few speak for the rest
_CAUTION = 1.5


class Errors(NamedTuple):
    """Sums of the squares of a matrix's outputs, and of their errors."""

    outputs: float = 0.0
    nearest: float = 0.0
    feedback: float = 0.0
    expected: float = 0.0  # of plain rounding if the columns were independent, as an imatrix takes them to be


class Fit(NamedTuple):
    """For the matrices of one input."""

    bands: list[list[Slab]]
    variances: Array  # of the columns
    held_out: torch.Tensor  # [tokens, columns]

    @classmethod
    def of(cls, evidence: Evidence) -> "Fit | None":
        """None if there are too few tokens to go by, or if their values are of no use."""
        if (held_out := evidence.held_out()) is None:
            return None
        bands, variances = [], []
        for hessian in evidence.hessians():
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
    ) -> tuple[Array | None, Errors]:
        """Their bytes, or None where plain rounding, which goes by `importances`, is to be taken."""
        weights = torch.from_numpy(rows).to(self.held_out.device)
        # Only the first block of rows shows what feedback within a row does.
        checked = blocks[0].rows.cpu().numpy() if blocks else np.arange(len(rows))
        checked = checked[:: -(-len(checked) // CHECKED_ROWS)]
        try:
            encoded, misses = (
                self._by_blocks(weights, type_, scratch, blocks) if blocks else self._round(weights, type_, scratch)
            )
            plain = encode(rows[checked], type_, scratch, importances).reshape(len(checked), -1)
        except UnwritableValueError:  # plain rounding may hold them, or else it names the tensor
            return None, Errors()
        plain_misses = weights[checked] - torch.from_numpy(decode(plain, type_)).to(weights)
        outputs = torch.stack([weights[checked], plain_misses, misses[checked]]) @ self.held_out.T
        expected = plain_misses.square().sum(dim=0) @ self.held_out.square().sum(dim=0)
        errors = Errors._make([*outputs.square().sum(dim=(1, 2)).tolist(), float(expected)])
        # Few tokens can favour either by chance.
        if errors.feedback * row_gain < errors.nearest * (1 - _CAUTION / sqrt(outputs[0].numel())):
            return encoded, errors
        return None, errors._replace(feedback=errors.nearest)

    def _round(self, weights: torch.Tensor, type_: Type, scratch: Scratch) -> tuple[Array, torch.Tensor]:
        bands = zip(bands_of(weights.shape[1]), self.bands, strict=True)
        encoded, misses = zip(
            *(round_rows(weights[:, band], slabs, type_, scratch) for band, slabs in bands), strict=True
        )
        return (np.hstack(encoded), torch.hstack(misses)) if len(misses) > 1 else (encoded[0], misses[0])

    def _by_blocks(
        self, weights: torch.Tensor, type_: Type, scratch: Scratch, blocks: Sequence[RowBlock]
    ) -> tuple[Array, torch.Tensor]:
        misses, parts = torch.empty_like(weights), []
        left = weights.new_zeros(blocks[0].directions.shape[1], weights.shape[1])  # the error along each direction
        for block in blocks:
            made_up = product(block.shares, left)
            encoded, own = self._round(weights[block.rows] + made_up, type_, scratch)
            misses[block.rows] = own = own - made_up
            left += product(block.directions.T, own)
            parts.append(encoded)
        order = torch.cat([block.rows for block in blocks]).argsort()
        return np.concatenate(parts)[order.cpu().numpy()], misses
