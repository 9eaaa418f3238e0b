"""Ling 2. In llama.cpp, see `bailingmoe2.cpp`."""

from torch import nn

from arch.families.ling2 import Ling2Config
from arch.modeling.common import CausalModel, GgufKeys, Mlp, swiglu
from arch.modeling.prenorm import Gqa, PreNormDecoder, sigmoid_moe
from arch.parts.rope import PartialRope


def build(config: Ling2Config, keys: GgufKeys) -> CausalModel:
    rope = PartialRope(config)
    layers = ((Gqa(config, rope), _mlp(config, index)) for index in range(config.num_hidden_layers))
    return CausalModel(PreNormDecoder(config, layers))


def _mlp(config: Ling2Config, index: int) -> nn.Module:
    return Mlp(config.hidden_size, config.dense_width, swiglu) if index in config.dense_layers else sigmoid_moe(config)
