"""K2-Horizon. In llama.cpp, see `k2-horizon.cpp`."""

from math import log

import torch
from torch import Tensor, nn
from torch.nn import functional

from arch.families.k2_horizon import HorizonRope, K2HorizonConfig
from arch.modeling.attention import positions
from arch.modeling.common import CausalModel, Constant, Decoder, GgufKeys, linear
from arch.modeling.moe import SCORING_FUNCTIONS, Experts, Mlp, Moe, Router, swiglu
from arch.modeling.prenorm import CausalAttend, PreNormLayer


def build(config: K2HorizonConfig, keys: GgufKeys) -> CausalModel:
    decoder = Decoder(config, (_layer(config, index) for index in range(config.num_hidden_layers)))
    decoder.norm = _hidden_norm(config)
    return CausalModel(decoder, is_tied=config.tie_word_embeddings)


class GroupNorm(nn.RMSNorm):
    """Each of so many equal groups of channels has its own mean square."""

    def __init__(self, config: K2HorizonConfig, width: int, groups: int) -> None:
        super().__init__(width, config.rms_norm_eps)
        self._groups = groups

    def forward(self, x: Tensor) -> Tensor:
        by_group = x.unflatten(-1, (self._groups, -1))
        return functional.rms_norm(by_group, by_group.shape[-1:], eps=self.eps).flatten(-2) * self.weight


def _hidden_norm(config: K2HorizonConfig) -> GroupNorm:
    return GroupNorm(config, config.hidden_size, config.layernorm_num_groups)


def _layer(config: K2HorizonConfig, index: int) -> PreNormLayer:
    is_sparse = index in config.sparse_layers
    mlp = _moe(config) if is_sparse else Mlp(config.hidden_size, config.intermediate_size, swiglu)
    layer = PreNormLayer(config, Attention(config, has_mova=index in config.mova_layers), mlp)
    layer.input_layernorm, layer.post_attention_layernorm = _hidden_norm(config), _hidden_norm(config)
    return layer


def _moe(config: K2HorizonConfig) -> Moe:
    hidden, count = config.hidden_size, config.num_experts
    shared = Mlp(hidden, config.shared_width, swiglu) if config.shared_width else None
    experts = Experts(count, hidden, config.moe_intermediate_size, swiglu)
    return Moe(_router(config, count, config.num_experts_per_tok), experts, shared)


def _router(config: K2HorizonConfig, count: int, used: int) -> Router:
    """The family has made sure that both routers normalise alike."""
    score = SCORING_FUNCTIONS[config.router_score_func]
    scale = config.router_scaling_factor
    return Router(config.hidden_size, count, used, score, normalise=config.norm_topk_prob, scale=scale)


class ValueExperts(nn.ModuleList):
    """MoVA's experts for attention's values, which are loaded with the rest of the layer.

    Each multiplies only its own tokens, as an imatrix must count them.
    """

    def __init__(self, count: int, hidden: int, width: int) -> None:
        super().__init__(linear(hidden, width) for _ in range(count))
        self.width = width

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        inputs = hidden.flatten(0, -2)
        used = chosen.shape[-1]
        chosen, weights = chosen.flatten(), weights.reshape(-1, 1)
        counts = torch.bincount(chosen, minlength=len(self)).tolist()
        values = inputs.new_zeros(len(inputs), self.width)
        for expert, choices in zip(self, chosen.argsort(stable=True).split(counts), strict=True):
            if len(choices):
                tokens = choices // used
                values.index_add_(0, tokens, functional.silu(expert(inputs[tokens])) * weights[choices])
        return values.view(*hidden.shape[:-1], -1)


class Attention(nn.Module):
    def __init__(self, config: K2HorizonConfig, *, has_mova: bool) -> None:
        super().__init__()
        hidden, heads, kv_heads, size = config.hidden_size, config.num_attention_heads, config.kv_heads, config.head_dim
        self._size = size
        self._has_mova = has_mova
        self.q_proj = linear(hidden, heads * size)
        self.k_proj = linear(hidden, kv_heads * size)
        self.q_norm = GroupNorm(config, heads * size, heads) if config.query_key_norm else nn.Identity()
        self.k_norm = GroupNorm(config, kv_heads * size, kv_heads) if config.query_key_norm else nn.Identity()
        if has_mova:
            self.v_router = _router(config, config.mova_num_experts, config.mova_num_experts_per_tok)
            self.v_experts = ValueExperts(config.mova_num_experts, hidden, kv_heads * size)
        else:
            self.v_proj = linear(hidden, kv_heads * size)
        rope = HorizonRope(config)
        self.frequencies = Constant(rope.frequencies(), torch.float32)
        self._magnitude = rope.magnitude
        self.attend = CausalAttend(config.sliding_window if config.use_sliding_window else None)
        self.gate_proj = linear(hidden, heads * size) if config.attention_gate_func else None
        self.o_proj = linear(heads * size, hidden)

    def forward(self, hidden: Tensor) -> Tensor:
        queries = self._rotated(self.q_norm(self.q_proj(hidden)))
        keys = self._rotated(self.k_norm(self.k_proj(hidden)))
        values = self.v_experts(hidden, *self.v_router(hidden)) if self._has_mova else self.v_proj(hidden)
        attended = self.attend(queries, keys, values.unflatten(-1, (-1, self._size)))
        if self.gate_proj is not None:
            attended = attended * functional.softplus(self.gate_proj(hidden), beta=log(2))
        result: Tensor = self.o_proj(attended)
        return result

    def _rotated(self, projected: Tensor) -> Tensor:
        """The heads after RoPE, which pairs the start of a head's first half with the start of its second."""
        angles = positions(slice(0, projected.shape[1]), projected)[:, None, None] * self.frequencies.values
        unrotated = (0, self._size // 2 - angles.shape[-1])
        cos = functional.pad(angles.cos() * self._magnitude, unrotated, value=1)
        sin = functional.pad(angles.sin() * self._magnitude, unrotated)
        first, second = projected.unflatten(-1, (-1, self._size)).chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
