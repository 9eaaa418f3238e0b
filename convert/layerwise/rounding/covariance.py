"""The covariance of a matrix's inputs, and the Hessian that GPTQ takes from it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import ceil, sqrt

import numpy as np
import torch

from convert.arrays import Array
from convert.kernels.blocks.tile import SUPER_BLOCK
from convert.layerwise.device import padded_count, product, return_freed_memory

# Wider matrices are cut into bands of columns, which feed no errors to each other. That bounds the memory.
WIDEST_BAND = 8192
_MOST_PENDING = 4096  # tokens
_LEAST_COLUMNS_TO_TRIM = 4096  # adding to so wide a sum is the peak of a layer's memory
_ENOUGH_TOKENS = 64  # for each column. More would cost time, and gain under a hundredth

# Held-out tokens are left out of the covariance, and show whether error feedback helps.
_HELD_OUT_SHARE = 16  # one token in so many
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 8, 256
_LONGEST_RUN, _FEWEST_RUNS = 32, 128  # they are taken in runs, since neighbours are much alike

# H's diagonal grows by this share of itself, times √(x + x²) for x columns to a token. Less would overfit the text.
_DAMPING = 0.6
_DAMPING_OF_EXPERTS = 2.0  # a further factor, since an expert's tokens are much alike
_DAMPING_OF_DOWN = 3.5  # likewise, since the inputs of a down projection are sparse
# Columns that the text hardly used get a share of the median column: with the damping, and as if of a few more tokens.
_FLOOR, _FLOOR_TOKENS, _LEAST_FLOOR = 0.1, 8, 1e-6
_PRIOR_TOKENS = 0.5  # for each column: what the layer's covariance counts for beside an expert's own
_LOOKUP_SHARE = 0.1  # what a tied head's use as the embedding costs, beside its use as the head


def bands_of(columns: int) -> list[slice]:
    """Cut the columns into bands of whole super-blocks, which are about equally wide."""
    count = ceil(columns / WIDEST_BAND)
    width = ceil(columns / count / SUPER_BLOCK) * SUPER_BLOCK
    return [slice(start, min(start + width, columns)) for start in range(0, columns, width)]


@dataclass
class Covariance:
    """XᵀX for the inputs of a stack of matrices. Tokens stay pending while they take less room than that sum."""

    columns: int
    text_length: int  # in tokens
    seen: int = 0  # tokens so far, unless they come with their places
    count: int = 0  # of the tokens that the fit may use
    held_out: list[torch.Tensor] = field(default_factory=list)  # each is [matrices, tokens, columns]
    pending: list[torch.Tensor] = field(default_factory=list)  # likewise
    sums: list[torch.Tensor] = field(default_factory=list)  # XᵀX for each band: [matrices, columns, columns]

    def add(self, inputs: torch.Tensor, places: Array | None = None) -> None:
        """`inputs` are [matrices, tokens, columns]. By default they are the text's next, and else at these `places`."""
        step = 1
        if places is None:
            places = self.seen + np.arange(inputs.shape[1])
            self.seen += len(places)
            # A long text is thinned by an odd step. An even one would meet the first token of every chunk.
            surplus = self.text_length // (_ENOUGH_TOKENS * self.columns)
            step = max(1, surplus if surplus % 2 else surplus - 1)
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
        if tokens[0].is_cpu and self.columns >= _LEAST_COLUMNS_TO_TRIM:
            return_freed_memory()
        for number, band in enumerate(bands_of(self.columns)):
            inputs = torch.cat([each[..., band] for each in tokens], dim=1).float()
            squares = inputs.mT @ inputs if len(inputs) > 1 else product(inputs[0].T, inputs[0])[None]
            if number < len(self.sums):
                self.sums[number] += squares
            else:
                self.sums.append(squares)
            del inputs, squares  # before the next band's are made

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(each.nbytes for each in (*self.held_out, *self.pending, *self.sums))

    @property
    def matrix_count(self) -> int:
        """0 until it holds a token."""
        tensors = self.pending or self.sums or self.held_out
        return len(tensors[0]) if tensors else 0

    def of_matrix(self, matrix: int, place: torch.device) -> "Covariance":
        """That of one matrix of the stack, on `place`. It does not keep the others' memory alive."""

        def cut(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            return [each[matrix : matrix + 1].to(place, copy=len(each) > 1) for each in tensors]

        return replace(self, held_out=cut(self.held_out), pending=cut(self.pending), sums=cut(self.sums))


@dataclass
class InputStatistics:
    """What one matrix's Hessian is made from: its covariance, a prior, and what decides the damping."""

    own: Covariance
    prior: Covariance | None = None  # for an expert's gate and up, that of the whole layer. It is folded
    is_expert: bool = False
    is_down: bool = False
    is_tied_head: bool = False  # as the embedding, none of its columns can make up for another

    @classmethod
    def of_directions(cls, directions: torch.Tensor) -> "InputStatistics":
        """For the embedding, whose errors cost as if each costly direction and each column were one token."""
        columns = len(directions)
        tokens = torch.cat([directions.T, torch.eye(columns, device=directions.device)])[None]
        count = _ENOUGH_TOKENS * columns  # they are no sample, so they need the least damping
        return cls(Covariance(columns, text_length=0, count=count, held_out=[tokens], pending=[tokens]))

    def held_out(self) -> torch.Tensor | None:
        """[tokens, columns], or None if they are too few to judge by. An expert with too few takes the layer's."""
        for each in (self.own, self.prior):
            if each and each.count and _tokens_in(each.held_out) >= _FEWEST_HELD_OUT:
                return torch.cat(each.held_out, dim=1)[0].float()
        return None

    def hessians(self) -> Iterator[torch.Tensor]:
        """The damped Hessian of each band. This empties the covariance, to free its memory."""
        self.own.fold()
        for number, band in enumerate(bands_of(self.own.columns)):
            width, count = band.stop - band.start, self.own.count
            parts = [(self.own.sums.pop(0)[0], count)] if count else []
            if self.prior:
                prior_tokens = min(_PRIOR_TOKENS * width, self.prior.count)
                parts.append((self.prior.sums[number][0], prior_tokens))
                count += prior_tokens
            hessian = parts[0][0].new_zeros(width, width)
            for sums, tokens in parts:
                hessian.addcmul_(sums, tokens / count / sums.diagonal().mean().clamp(min=1e-30))
            del parts, sums
            self._damp(hessian.diagonal(), count)
            yield hessian

    def _damp(self, variances: torch.Tensor, tokens: float) -> None:
        """Raise H's diagonal, whose mean is 1, in place. The fewer tokens there are for each column, the more."""
        ratio = len(variances) / tokens
        damping = _DAMPING * sqrt(ratio * (1 + ratio))
        damping *= (_DAMPING_OF_EXPERTS if self.is_expert else 1) * (_DAMPING_OF_DOWN if self.is_down else 1)
        floor = (_FLOOR * damping + _FLOOR_TOKENS / tokens) * variances.median() + _LEAST_FLOOR
        if self.is_tied_head:
            floor += _LOOKUP_SHARE
        variances.mul_(1 + damping).add_(floor)


def _tokens_in(tensors: list[torch.Tensor]) -> int:
    return sum(each.shape[1] for each in tensors)
