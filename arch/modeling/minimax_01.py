"""MiniMax-Text-01 and M1. In llama.cpp, see `minimax-01.cpp`."""

from math import inf

import torch
from torch import Tensor, nn
from torch.nn import functional

from arch.families.minimax_01 import LIGHTNING_EPSILON, MiniMaxConfig, PublishedRope
from arch.modeling.attention import positions, query_blocks
from arch.modeling.common import CausalModel, Constant, Decoder, GgufKeys, linear
from arch.modeling.moe import Experts, swiglu
from arch.modeling.prenorm import Gqa


def build(config: MiniMaxConfig, keys: GgufKeys) -> CausalModel:
    decoder = Decoder(config, (Layer(config, index) for index in range(config.num_hidden_layers)))
    return CausalModel(decoder, is_tied=config.tie_word_embeddings)


class Layer(nn.Module):
    def __init__(self, config: MiniMaxConfig, index: int) -> None:
        super().__init__()
        self._alpha = config.mlp_alpha_factor  # the family accepts only equal ones
        self._attention_beta, self._mlp_beta = config.attention_beta(index), config.mlp_beta_factor
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = (
            LightningAttention(config, index)
            if index in config.lightning_layers
            else Gqa(config, PublishedRope(config), config.sliding_window, has_norms=False)
        )
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.block_sparse_moe = Moe(config)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = self.input_layernorm(hidden)
        hidden = self.post_attention_layernorm(self._alpha * hidden + self._attention_beta * self.self_attn(hidden))
        result: Tensor = self._alpha * hidden + self._mlp_beta * self.block_sparse_moe(hidden)
        return result


class Moe(nn.Module):
    def __init__(self, config: MiniMaxConfig) -> None:
        super().__init__()
        self._used = config.num_experts_per_tok
        count = config.num_local_experts
        self.gate = linear(config.hidden_size, count)
        self.experts = Experts(count, config.hidden_size, config.intermediate_size, swiglu)

    def forward(self, hidden: Tensor) -> Tensor:
        best = self.gate(hidden).topk(self._used)
        result: Tensor = self.experts(hidden, best.indices, best.values.softmax(-1))
        return result


class LightningAttention(nn.Module):
    def __init__(self, config: MiniMaxConfig, index: int) -> None:
        super().__init__()
        hidden, heads = config.hidden_size, config.num_attention_heads
        width = heads * config.head_size
        self._heads = heads
        self.qkv_proj = linear(hidden, 3 * width)
        self.output_gate = linear(hidden, width)
        self.norm = nn.RMSNorm(width, LIGHTNING_EPSILON)
        self.out_proj = linear(width, hidden)
        # The heads decay at ALiBi's slopes, and more slowly in later layers.
        of_layer = 1 - index / (config.num_hidden_layers - 1) + 1e-5
        self.rates = Constant([of_layer * 2 ** (-8 * (head + 1) / heads) for head in range(heads)], torch.float32)

    def forward(self, hidden: Tensor) -> Tensor:
        by_head = functional.silu(self.qkv_proj(hidden)).unflatten(-1, (self._heads, -1)).transpose(1, 2)
        read = self._read(*by_head.chunk(3, dim=-1)).transpose(1, 2).flatten(-2)
        result: Tensor = self.out_proj(self.norm(read) * self.output_gate(hidden).sigmoid())
        return result

    def _read(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """All are [chunks, heads, tokens, size]. A block attends to itself, and to the state that the earlier left."""
        chunks, heads, length, size = queries.shape
        rates = self.rates.values[:, None, None]
        state = queries.new_zeros(chunks, heads, size, size)
        read = values.new_empty(values.shape)
        for block in query_blocks(length):
            query, key, value = (each[:, :, block] for each in (queries, keys, values))
            count = block.stop - block.start
            steps = positions(slice(1, count + 1), queries)[:, None]
            decays = (-rates * (steps - steps.T)).masked_fill(steps < steps.T, -inf).exp()
            within_block = (query @ key.mT * decays) @ value
            from_state = (query * (-rates * steps).exp()) @ state
            read[:, :, block] = within_block + from_state
            state = state * (-rates * count).exp() + (key * (-rates * (count - steps)).exp()).mT @ value
        return read
