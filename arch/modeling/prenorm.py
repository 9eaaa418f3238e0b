"""The usual pre-norm decoder, and its GQA with RoPE and perhaps a window."""

from collections.abc import Iterable

from torch import Tensor, nn

from arch.base.config import DecoderConfig
from arch.modeling.attention import Attend, contiguous_by_head, query_blocks, window_mask
from arch.modeling.common import Decoder, linear
from arch.modeling.rope import HalvesRotary
from arch.parts.rope import Rope


class PreNormDecoder(Decoder):
    def __init__(self, config: DecoderConfig, attentions_and_mlps: Iterable[tuple[nn.Module, nn.Module]]) -> None:
        super().__init__(config, (PreNormLayer(config, *each) for each in attentions_and_mlps))


class PreNormLayer(nn.Module):
    def __init__(self, config: DecoderConfig, attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention
        self.mlp = mlp

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden))
        result: Tensor = hidden + self.mlp(self.post_attention_layernorm(hidden))
        return result


class CausalAttend(nn.Module):
    """With a `window`, a query sees that many tokens, with its own."""

    def __init__(self, window: int | None = None) -> None:
        super().__init__()
        self.attend = Attend()
        self._window = window

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """All are [chunks, tokens, heads, size]. In the result, the heads lie side by side."""
        length = queries.shape[1]
        window = self._window or length
        attended = values.new_empty(*queries.shape[:-1], values.shape[-1])
        keys, values = contiguous_by_head(keys), contiguous_by_head(values)
        for block in query_blocks(length):
            seen, is_visible = window_mask(block, window, queries)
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
        self.k_proj = linear(hidden, config.kv_heads * size)
        self.v_proj = linear(hidden, config.kv_heads * size)
        self.q_norm = nn.RMSNorm(size, config.rms_norm_eps) if has_norms else nn.Identity()
        self.k_norm = nn.RMSNorm(size, config.rms_norm_eps) if has_norms else nn.Identity()
        self.rotary = HalvesRotary(rope) if rope else nn.Identity()
        self.attend = CausalAttend(window)
        self.o_proj = linear(config.num_attention_heads * size, hidden)

    def forward(self, hidden: Tensor) -> Tensor:
        projections = (self.q_proj, self.k_proj, self.v_proj)
        queries, keys, values = (each(hidden).unflatten(-1, self._head_shape) for each in projections)
        attended = self.attend(self.rotary(self.q_norm(queries)), self.rotary(self.k_norm(keys)), values)
        result: Tensor = self.o_proj(attended)
        return result
