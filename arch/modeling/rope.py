"""RoPE, in its two layouts."""

import torch
from torch import Tensor, nn

from arch.modeling.attention import positions
from arch.modeling.common import Constant
from arch.parts.rope import Rope


class Rotary(nn.Module):
    """RoPE on adjacent pairs at the end of each head."""

    def __init__(self, rope: Rope) -> None:
        super().__init__()
        self.frequencies = Constant(rope.frequencies(), torch.float32)

    def forward(self, heads: Tensor, step: int = 1) -> Tensor:
        """`heads` are [chunks, tokens, heads, size], and each token lies `step` positions after the last."""
        frequencies = self.frequencies.values
        angles = (positions(slice(0, heads.shape[1]), heads) * step)[:, None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        unrotated = heads.shape[-1] - 2 * len(frequencies)
        even, odd = heads[..., unrotated::2], heads[..., unrotated + 1 :: 2]
        rotated = torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1)
        return torch.cat([heads[..., :unrotated], rotated.flatten(-2)], dim=-1)


class HalvesRotary(nn.Module):
    """RoPE on the two halves of the start of each head."""

    def __init__(self, rope: Rope) -> None:
        super().__init__()
        self.frequencies = Constant(rope.frequencies(), torch.float32)
        self._magnitude = rope.magnitude

    def forward(self, heads: Tensor) -> Tensor:
        """`heads` are [chunks, tokens, heads, size]."""
        angles = positions(slice(0, heads.shape[1]), heads)[:, None, None] * self.frequencies.values
        cos, sin = angles.cos() * self._magnitude, angles.sin() * self._magnitude
        pairs = angles.shape[-1]
        first, second, rest = heads.tensor_split([pairs, 2 * pairs], dim=-1)
        return torch.cat([first * cos - second * sin, first * sin + second * cos, rest], dim=-1)
