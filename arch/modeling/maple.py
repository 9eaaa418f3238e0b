"""Maple. In llama.cpp, see `maple.cpp`."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from arch.families.maple import SWIGLU_LIMIT, MapleConfig
from arch.modeling.common import CausalModel, Experts, GgufKeys, Router
from arch.modeling.prenorm import Gqa, Moe, PreNormDecoder
from arch.parts.rope import PartialRope


def build(config: MapleConfig, keys: GgufKeys) -> CausalModel:
    layers = ((_attention(config, slides), _moe(config)) for slides in config.window_pattern)
    return CausalModel(PreNormDecoder(config, layers))


def _attention(config: MapleConfig, slides: bool) -> nn.Module:
    return Gqa(config, PartialRope(config), config.window) if slides else Gqa(config, None)


def _moe(config: MapleConfig) -> nn.Module:
    """The checkpoint has no bias for the router, so the layer pass fills that with zeros."""
    hidden, count, softmax = config.hidden_size, config.num_experts, partial(torch.softmax, dim=-1)
    router = Router(hidden, count, config.num_experts_per_tok, softmax, normalise=True, scale=1.0)
    return Moe(router, Experts(count, hidden, config.moe_intermediate_size, _clamped_swiglu))


def _clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate.clamp(max=SWIGLU_LIMIT)) * up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
