"""The usual pre-norm decoder, and its GQA with RoPE and perhaps a window."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from arch.base.config import DecoderConfig
from arch.modeling.attention import Attend, positions, query_blocks
from arch.modeling.common import Decoder, Experts, Mlp, Router, linear, swiglu
from arch.modeling.rope import HalvesRotary
from arch.parts.moe import DeepseekMoeConfig
from arch.parts.rope import Rope


class PreNormDecoder(Decoder):
    def __init__(self, config: DecoderConfig, attentions_and_mlps: Iterable[tuple[nn.Module, nn.Module]]) -> None:
        super().__init__(config, (PreNormLayer(config, *each) for each in attentions_and_mlps))


class PreNormLayer(nn.Module):
    def __init__(self, config: DecoderConfig, attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn, self.mlp = attention, mlp

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden))
        result: Tensor = hidden + self.mlp(self.post_attention_layernorm(hidden))
        return result


class CausalAttend(nn.Module):
    """With a `window`, a query sees that many tokens, with its own."""

    def __init__(self, window: int | None = None) -> None:
        super().__init__()
        self.attend, self._window = Attend(), window

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """All are [chunks, tokens, heads, size]. In the result, the heads lie side by side."""
        length = queries.shape[1]
        window = self._window or length
        attended = values.new_empty(*queries.shape[:-1], values.shape[-1])
        # Laid out head by head, so that no block of queries has to copy them.
        keys, values = (each.transpose(1, 2).contiguous().transpose(1, 2) for each in (keys, values))
        for block in query_blocks(length):
            seen = slice(max(block.start + 1 - window, 0), block.stop)
            distances = positions(block, queries)[:, None] - positions(seen, queries)
            is_visible = (distances >= 0) & (distances < window)
            attended[:, block] = self.attend(queries[:, block], keys[:, seen], values[:, seen], is_visible[None])
        return attended.flatten(-2)


class Gqa(nn.Module):
    """By default, each head's query and key has a norm. Without `rope`, nothing is rotated."""

    def __init__(
        self, config: DecoderConfig, rope: Rope | None, window: int | None = None, *, has_norms: bool = True
    ) -> None:
        super().__init__()
        hidden, size = config.hidden_size, config.head_size
        self._head_shape = (-1, size)
        self.q_proj = linear(hidden, config.num_attention_heads * size)
        self.k_proj, self.v_proj = (linear(hidden, config.kv_heads * size) for _ in range(2))
        self.q_norm, self.k_norm = (
            nn.RMSNorm(size, config.rms_norm_eps) if has_norms else nn.Identity() for _ in range(2)
        )
        self.rotary = HalvesRotary(rope) if rope else nn.Identity()
        self.attend = CausalAttend(window)
        self.o_proj = linear(config.num_attention_heads * size, hidden)

    def forward(self, hidden: Tensor) -> Tensor:
        projections = (self.q_proj, self.k_proj, self.v_proj)
        queries, keys, values = (each(hidden).unflatten(-1, self._head_shape) for each in projections)
        attended = self.attend(self.rotary(self.q_norm(queries)), self.rotary(self.k_norm(keys)), values)
        result: Tensor = self.o_proj(attended)
        return result


class Moe(nn.Module):
    def __init__(self, router: nn.Module, experts: nn.Module, shared: nn.Module | None = None) -> None:
        super().__init__()
        self.gate, self.experts, self.shared_experts = router, experts, shared

    def forward(self, hidden: Tensor) -> Tensor:
        result: Tensor = self.experts(hidden, *self.gate(hidden))
        return result if self.shared_experts is None else result + self.shared_experts(hidden)


def sigmoid_moe(config: DeepseekMoeConfig) -> Moe:
    """As in DeepSeek V3."""
    hidden, routed = config.hidden_size, config.routed_experts()
    router = Router(
        hidden,
        routed.count,
        routed.used,
        torch.sigmoid,
        normalise=config.normalises,
        scale=config.routed_scaling_factor,
        groups=config.groups,
    )
    shared = Mlp(hidden, config.shared_width, swiglu) if config.shared_width else None
    return Moe(router, Experts(routed.count, hidden, routed.width, swiglu), shared)
