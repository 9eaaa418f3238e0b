"""The covariance of a matrix's inputs, and the Hessian that GPTQ takes from it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import ceil

import torch

from convert.kernels.blocks.tile import SUPER_BLOCK
from convert.layerwise.device import padded_count, product

# Wider matrices are cut into bands of columns, which feed no errors to each other. That bounds the memory.
WIDEST_BAND = 8192
_MOST_PENDING = 4096  # tokens
_HELD_OUT_SHARE, _MOST_HELD_OUT = 16, 256  # one token in so many is kept from the fit, up to this number

_ENOUGH_TOKENS = 64  # for each column. More would cost time, and gain under a hundredth

# H's diagonal grows by this share of itself, times the root of the columns for each token. Less would fit one text's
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


def thinned(inputs: torch.Tensor, text_length: int) -> torch.Tensor:
    """Of [matrices, tokens, columns] from a text that has more tokens than are of use, an even share."""
    step = text_length // (_ENOUGH_TOKENS * inputs.shape[2])
    return inputs[:, :: max(1, (step - 1) | 1)]  # an even step would meet the first token of every chunk


@dataclass
class Covariance:
    """Of the inputs of a stack of matrices. Tokens stay as they are while that takes less room than their sum."""

    columns: int
    count: int = 0  # of the tokens that the fit may use
    held_out: list[torch.Tensor] = field(default_factory=list)  # each is [matrices, tokens, columns]
    pending: list[torch.Tensor] = field(default_factory=list)  # likewise
    sums: list[torch.Tensor] = field(default_factory=list)  # XᵀX for each band: [matrices, columns, columns]

    def add(self, inputs: torch.Tensor, weights: torch.Tensor | None = None) -> None:
        """`inputs` are [matrices, tokens, columns], and `weights` [tokens, 1]."""
        inputs = inputs.clone() if weights is None else inputs * weights.to(inputs.dtype)  # a layer may change its own
        held = min(inputs.shape[1] // _HELD_OUT_SHARE, _MOST_HELD_OUT - _tokens_in(self.held_out))
        used = inputs.shape[1] - held
        self.held_out += [inputs[:, used:].clone()] if held else []
        self.pending.append(inputs[:, :used])
        self.count += used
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
        return cls(Covariance(len(directions), _ENOUGH_TOKENS * len(directions), held_out=[tokens], pending=[tokens]))

    def held_out(self) -> torch.Tensor | None:
        """[tokens, columns]. An expert without any of its own takes the layer's."""
        tokens = self.own.held_out or (self.prior.held_out if self.prior else [])
        return torch.cat(tokens, dim=1)[0].float() if tokens else None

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
            damping = _DAMPING * (width / count) ** 0.5
            damping *= (_DAMPING_OF_EXPERTS if self.is_expert else 1) * (_DAMPING_OF_DOWN if self.is_down else 1)
            variances = hessian.diagonal()  # their mean is 1
            floor = (_FLOOR * damping + _FLOOR_TOKENS / count) * variances.median() + _LEAST_FLOOR
            variances.mul_(1 + damping).add_(floor + _LOOKUP_SHARE * self.is_looked_up)
            yield hessian


def _tokens_in(tensors: list[torch.Tensor]) -> int:
    return sum(each.shape[1] for each in tensors)
