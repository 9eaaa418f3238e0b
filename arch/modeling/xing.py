"""Xing 4.0, with the publisher's clamp and Sinkhorn iteration. In llama.cpp, see `xing4-0.cpp`."""

from math import inf

import torch
from torch import Tensor, nn
from torch.nn import functional

from arch.families.xing import XingConfig
from arch.modeling.common import CausalModel, Decoder, GgufKeys, parameter
from arch.modeling.mla import LatentAttention
from arch.modeling.moe import deepseek_ffn
from arch.modeling.rope import Rotary
from arch.parts.mla import MlaRope


def build(config: XingConfig, keys: GgufKeys) -> CausalModel:
    return CausalModel(XingDecoder(config), is_tied=config.tie_word_embeddings)


class XingDecoder(Decoder):
    def __init__(self, config: XingConfig) -> None:
        super().__init__(config, (Layer(config, index) for index in range(config.num_hidden_layers)))
        self._streams = config.hc_mult

    def forward(self, ids: Tensor) -> Tensor:
        streams = self.embed_tokens(ids)[:, :, None].expand(-1, -1, self._streams, -1)
        for layer in self.layers:
            streams = layer(streams)
        result: Tensor = self.norm(streams.mean(dim=2))
        return result


class Layer(nn.Module):
    def __init__(self, config: XingConfig, index: int) -> None:
        super().__init__()
        hidden = config.hidden_size
        rope = MlaRope(config)
        self.attn_hc, self.ffn_hc = HyperConnection(config), HyperConnection(config)
        self.input_layernorm = nn.RMSNorm(hidden, config.rms_norm_eps)
        self.self_attn = LatentAttention(config, rotary=ScaledRotary(config, rope), score_scale=rope.softmax_gain**2)
        self.post_attention_layernorm = nn.RMSNorm(hidden, config.rms_norm_eps)
        self.mlp = deepseek_ffn(config, index)

    def forward(self, streams: Tensor) -> Tensor:
        """`streams` are [chunks, tokens, streams, hidden]."""
        streams = self.attn_hc(streams, self.input_layernorm, self.self_attn)
        result: Tensor = self.ffn_hc(streams, self.post_attention_layernorm, self.mlp)
        return result


class HyperConnection(nn.Module):
    """It runs a sublayer on a mix of the streams, and adds the output to other mixes of them."""

    def __init__(self, config: XingConfig) -> None:
        super().__init__()
        self._config = config
        count = config.hc_mult
        self.hc_fn = parameter((2 + count) * count, count * config.hidden_size)
        self.hc_base = parameter((2 + count) * count)
        self.hc_scale = parameter(3)  # for reading, writing and mixing

    def forward(self, streams: Tensor, norm: nn.Module, sublayer: nn.Module) -> Tensor:
        count = self._config.hc_mult
        flat = streams.flatten(-2)
        products = functional.rms_norm(flat, [flat.shape[-1]], eps=self._config.rms_norm_eps) @ self.hc_fn.T
        # A row for reading the streams, one for writing to them, and then the mixing matrix, as [to, from].
        scales = torch.cat([self.hc_scale[:2], self.hc_scale[2:].expand(count)])[:, None]
        logits = products.unflatten(-1, (-1, count)) * scales + self.hc_base.view(-1, count)
        reading, writing = logits[..., 0, :, None].sigmoid(), 2 * logits[..., 1, :, None].sigmoid()
        output: Tensor = sublayer(norm((reading * streams).sum(-2)))
        return (self._doubly_stochastic(logits[..., 2:, :]) @ streams).addcmul(writing, output[..., None, :])

    def _doubly_stochastic(self, logits: Tensor) -> Tensor:
        config = self._config
        least, most = config.mhc_h_res_clamp_min, config.mhc_h_res_clamp_max
        logits = logits.clamp(-inf if least is None else least, inf if most is None else most)
        matrix = (logits - logits.amax(-1, keepdim=True)).exp()
        for axis in (-1, -2) * config.hc_sinkhorn_iters:
            matrix = matrix / (matrix.sum(axis, keepdim=True) + config.hc_eps)
        return matrix


class ScaledRotary(nn.Module):
    """RoPE at the end of each head, with YaRN's magnitude. Halves become pairs, in queries and keys alike."""

    def __init__(self, config: XingConfig, rope: MlaRope) -> None:
        super().__init__()
        self.pairs = Rotary(rope)
        self._size = rope.dimensions
        self._magnitude = rope.magnitude
        self._has_pairs = config.rope_interleave

    def forward(self, heads: Tensor) -> Tensor:
        end = heads[..., -self._size :]
        if not self._has_pairs:
            end = torch.stack(end.chunk(2, dim=-1), dim=-1).flatten(-2)
        return torch.cat([heads[..., : -self._size], self.pairs(end) * self._magnitude], dim=-1)
