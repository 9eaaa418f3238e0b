"""Ling 2. In llama.cpp, see `bailingmoe2.cpp`."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from arch.families.ling2 import Ling2Config
from arch.modeling.common import CausalModel, Experts, GgufKeys, Mlp, Router
from arch.modeling.prenorm import Moe, NormedGqa, PreNormDecoder
from arch.parts.rope import PartialRope


def build(config: Ling2Config, keys: GgufKeys) -> CausalModel:
    rope = PartialRope(config)
    layers = ((NormedGqa(config, rope), _mlp(config, index)) for index in range(config.num_hidden_layers))
    return CausalModel(PreNormDecoder(config, layers))


def _mlp(config: Ling2Config, index: int) -> nn.Module:
    hidden, routed = config.hidden_size, config.routed_experts()
    if index in config.dense_layers:
        return Mlp(hidden, config.dense_width, _swiglu)
    router = Router(
        hidden,
        routed.count,
        routed.used,
        torch.sigmoid,
        normalise=config.normalises,
        scale=config.routed_scaling_factor,
        groups=config.groups,
    )
    shared = Mlp(hidden, config.shared_width, _swiglu) if config.shared_width else None
    return Moe(router, Experts(routed.count, hidden, routed.width, _swiglu), shared)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up
