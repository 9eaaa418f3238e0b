"""Multi-head latent attention (MLA), in the form that expands the latent into each head's keys and values."""

import torch
from torch import Tensor, nn

from arch.modeling.attention import Attend, causal_mask, contiguous_by_head, query_blocks
from arch.modeling.common import as_mask, linear
from arch.parts.mla import INNER_EPSILON, MlaConfig


class LatentAttention(nn.Module):
    """`rotary` gives positions to the end of each query, and to the end of the keys, which the heads share."""

    def __init__(
        self,
        config: MlaConfig,
        *,
        rotary: nn.Module | None = None,
        score_scale: float = 1.0,  # beyond the usual one over the root of the head's size
        indexer: nn.Module | None = None,
        is_gated: bool = False,
    ) -> None:
        super().__init__()
        self._config = config
        self._score_scale = score_scale
        hidden, heads, latent = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
        query_width = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
        if rank := config.q_lora_rank:
            self.q_a_proj = linear(hidden, rank)
            self.q_a_layernorm = nn.RMSNorm(rank, INNER_EPSILON)
            self.q_b_proj = linear(rank, query_width)
        else:
            self.q_proj = linear(hidden, query_width)
        self.kv_a_proj_with_mqa = linear(hidden, latent + config.qk_rope_head_dim)
        self.kv_a_layernorm = nn.RMSNorm(latent, INNER_EPSILON)
        self.kv_b_proj = linear(latent, heads * (config.qk_nope_head_dim + config.value_size))
        self.rotary = rotary or nn.Identity()
        self.indexer = indexer
        self.attend = Attend()
        self.g_proj = linear(hidden, heads * config.value_size) if is_gated else None
        self.o_proj = linear(heads * config.value_size, hidden)

    def forward(self, hidden: Tensor) -> Tensor:
        config, length = self._config, hidden.shape[1]
        query_inputs = self.q_a_layernorm(self.q_a_proj(hidden)) if config.q_lora_rank else hidden
        queries = self.q_b_proj(query_inputs) if config.q_lora_rank else self.q_proj(query_inputs)
        queries = self.rotary(queries.unflatten(-1, (config.num_attention_heads, -1)))
        keys, values = self._keys_and_values(hidden)
        chosen = None if self.indexer is None else self.indexer(hidden, query_inputs)
        attended = values.new_empty(values.shape)
        for block in query_blocks(length):
            is_visible = causal_mask(block, block.stop, hidden)[None]
            if chosen is not None:
                is_visible = is_visible & as_mask(chosen[:, block], length)[..., : block.stop]
            scaled = queries[:, block] * self._score_scale
            earlier = slice(block.stop)
            attended[:, block] = self.attend(scaled, keys[:, earlier], values[:, earlier], is_visible)
        attended = attended.flatten(-2)
        result: Tensor = self.o_proj(attended if self.g_proj is None else attended * self.g_proj(hidden).sigmoid())
        return result

    def _keys_and_values(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        config, heads = self._config, self._config.num_attention_heads
        latents, shared = self.kv_a_proj_with_mqa(hidden).split([config.kv_lora_rank, config.qk_rope_head_dim], dim=-1)
        expanded = self.kv_b_proj(self.kv_a_layernorm(latents)).unflatten(-1, (heads, -1))
        own, values = expanded.split([config.qk_nope_head_dim, config.value_size], dim=-1)
        keys = torch.cat([own, self.rotary(shared[:, :, None]).expand(-1, -1, heads, -1)], dim=-1)
        return contiguous_by_head(keys), contiguous_by_head(values)
