"""Maple. In llama.cpp, see `maple.cpp`."""

from functools import partial

from torch import nn

from arch.families.maple import SWIGLU_LIMIT, MapleConfig
from arch.modeling.common import CausalModel, GgufKeys
from arch.modeling.moe import SCORING_FUNCTIONS, Experts, Moe, Router, clamped_swiglu
from arch.modeling.prenorm import Gqa, PreNormDecoder
from arch.parts.rope import PartialRope


def build(config: MapleConfig, keys: GgufKeys) -> CausalModel:
    layers = ((_attention(config, slides), _moe(config)) for slides in config.window_pattern)
    return CausalModel(PreNormDecoder(config, layers))


def _attention(config: MapleConfig, slides: bool) -> nn.Module:
    return Gqa(config, PartialRope(config), config.window) if slides else Gqa(config, None)


def _moe(config: MapleConfig) -> nn.Module:
    """The checkpoint has no bias for the router, so the layer pass fills that with zeros."""
    hidden, count = config.hidden_size, config.num_experts
    router = Router(hidden, count, config.num_experts_per_tok, SCORING_FUNCTIONS["softmax"], normalise=True, scale=1.0)
    return Moe(router, Experts(count, hidden, config.moe_intermediate_size, partial(clamped_swiglu, SWIGLU_LIMIT)))
