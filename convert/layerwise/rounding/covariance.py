"""The covariance of a matrix's inputs, and the Hessian that GPTQ takes from it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import ceil, sqrt

import numpy as np
import torch

from convert.arrays import Array
from convert.kernels.blocks.tile import SUPER_BLOCK
from convert.layerwise.device import padded_count, product

# Wider matrices are cut into bands of columns, which feed no errors to each other. That bounds the memory.
WIDEST_BAND = 8192
_MOST_PENDING = 4096  # tokens
_HELD_OUT_SHARE, _MOST_HELD_OUT = 16, 256  # one token in so many is kept from the fit, and this many judge it
_FEWEST_HELD_OUT = 8
_LONGEST_RUN, _FEWEST_RUNS = 32, 128  # they are kept in runs, since neighbours are much alike

_ENOUGH_TOKENS = 64  # for each column. More would cost time, and gain under a hundredth

# H's diagonal grows by this share of itself, times √(x + x²) for x columns to a token. Less would fit one text's
# quirks. An expert's tokens are much alike, and the inputs of a down projection are sparse, so both need more.
_DAMPING, _DAMPING_OF_EXPERTS, _DAMPING_OF_DOWN = 0.6, 2.0, 3.5
# Columns that the text hardly used get a share of the median column: with the damping, and as if of a few more tokens.
_FLOOR, _FLOOR_TOKENS, _LEAST_FLOOR = 0.1, 8, 1e-6
_PRIOR_TOKENS = 0.5  # for each column: what the layer's covariance counts for beside an expert's own
_LOOKUP_SHARE = 0.1  # of the cost of a head that is the embedding too


def bands_of(columns: int) -> list[slice]:
    """Of whole super-blocks, and about equally wide."""
    count = ceil(columns / WIDEST_BAND)
    width = ceil(columns / count / SUPER_BLOCK) * SUPER_BLOCK
    return [slice(start, min(start + width, columns)) for start in range(0, columns, width)]


@dataclass
class Covariance:
    """Of the inputs of a stack of matrices. Tokens stay as they are while that takes less room than their sum."""

    columns: int
    text_length: int  # in tokens
    seen: int = 0
    count: int = 0  # of the tokens that the fit may use
    held_out: list[torch.Tensor] = field(default_factory=list)  # each is [matrices, tokens, columns]
    pending: list[torch.Tensor] = field(default_factory=list)  # likewise
    sums: list[torch.Tensor] = field(default_factory=list)  # XᵀX for each band: [matrices, columns, columns]

    def add(self, inputs: torch.Tensor, places: Array | None = None) -> None:
        """`inputs` are [matrices, tokens, columns]. By default they are the text's next, and else at these `places`."""
        step = 1
        if places is None:
            places, self.seen = self.seen + np.arange(inputs.shape[1]), self.seen + inputs.shape[1]
            # An even step would meet the first token of every chunk.
            step = max(1, (self.text_length // (_ENOUGH_TOKENS * self.columns) - 1) | 1)
        # It goes by the place in the text, so that a layer's covariance lacks all that its experts hold out.
        run = min(max(1, self.text_length // _FEWEST_RUNS), _LONGEST_RUN)
        is_held_out = places // run % _HELD_OUT_SHARE == _HELD_OUT_SHARE - 1
        held = np.flatnonzero(is_held_out)[: _MOST_HELD_OUT - _tokens_in(self.held_out)]
        used = np.flatnonzero(~is_held_out & (places % step == 0))
        for kept, tokens in ((self.held_out, held), (self.pending, used)):
            if len(tokens):
                kept.append(inputs.index_select(1, torch.from_numpy(tokens).to(inputs.device)))
        self.count += len(used)
        if _tokens_in(self.pending) >= min(self.columns, _MOST_PENDING):
            self.fold()

    def fold(self) -> None:
        """Add the pending tokens to the sums."""
        if not self.pending:
            return
        tokens, self.pending = self.pending, []
        count = _tokens_in(tokens)
        tokens.append(tokens[0].new_zeros(len(tokens[0]), padded_count(count) - count, self.columns))
        for number, band in enumerate(bands_of(self.columns)):
            inputs = torch.cat([each[..., band] for each in tokens], dim=1).float()
            squares = inputs.mT @ inputs if len(inputs) > 1 else product(inputs[0].T, inputs[0])[None]
            if number < len(self.sums):
                self.sums[number] += squares
            else:
                self.sums.append(squares)

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(each.nbytes for each in (*self.held_out, *self.pending, *self.sums))

    def of_matrix(self, matrix: int, place: torch.device) -> "Covariance":
        held_out, pending, sums = (
            [each[matrix : matrix + 1].to(place, copy=len(each) > 1) for each in tensors]
            for tensors in (self.held_out, self.pending, self.sums)
        )
        return replace(self, held_out=held_out, pending=pending, sums=sums)


@dataclass
class Evidence:
    """All that is known of one matrix's inputs."""

    own: Covariance
    prior: Covariance | None = None  # for an expert's gate and up, that of the whole layer. It is folded
    is_expert: bool = False
    is_down: bool = False
    is_looked_up: bool = False  # a head that is the embedding too, where no column can make up for another

    @classmethod
    def of_directions(cls, directions: torch.Tensor) -> "Evidence":
        """For the embedding, whose errors cost as if each costly direction and each column were one token."""
        tokens = torch.cat([directions.T, torch.eye(len(directions), device=directions.device)])[None]
        return cls(
            Covariance(len(directions), 0, count=_ENOUGH_TOKENS * len(directions), held_out=[tokens], pending=[tokens])
        )

    def held_out(self) -> torch.Tensor | None:
        """[tokens, columns], or None if they are too few to judge by. An expert with too few takes the layer's."""
        for each in (self.own, self.prior):
            if each and each.count and _tokens_in(each.held_out) >= _FEWEST_HELD_OUT:
                return torch.cat(each.held_out, dim=1)[0].float()
        return None

    def hessians(self) -> Iterator[torch.Tensor]:
        """For each band. The less text there is for each column, the nearer it is to its own diagonal.

        They use the covariance up.
        """
        self.own.fold()
        for number, band in enumerate(bands_of(self.own.columns)):
            width, count = band.stop - band.start, self.own.count
            parts = [(self.own.sums.pop(0)[0], count)] if count else []
            if self.prior:
                worth = min(_PRIOR_TOKENS * width, self.prior.count)
                parts.append((self.prior.sums[number][0], worth))
                count += worth
            hessian = parts[0][0].new_zeros(width, width)
            for sums, tokens in parts:
                hessian.addcmul_(sums, tokens / count / sums.diagonal().mean().clamp(min=1e-30))
            del parts, sums
            damping = _DAMPING * sqrt(width / count * (1 + width / count))
            damping *= (_DAMPING_OF_EXPERTS if self.is_expert else 1) * (_DAMPING_OF_DOWN if self.is_down else 1)
            variances = hessian.diagonal()  # their mean is 1
            floor = (_FLOOR * damping + _FLOOR_TOKENS / count) * variances.median() + _LEAST_FLOOR
            variances.mul_(1 + damping).add_(floor + _LOOKUP_SHARE * self.is_looked_up)
            yield hessian


def _tokens_in(tensors: list[torch.Tensor]) -> int:
    return sum(each.shape[1] for each in tensors)
