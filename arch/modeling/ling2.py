"""Ling 2. In llama.cpp, see `bailingmoe2.cpp`."""

from arch.families.ling2 import Ling2Config
from arch.modeling.common import CausalModel, GgufKeys
from arch.modeling.moe import deepseek_ffn
from arch.modeling.prenorm import Gqa, PreNormDecoder
from arch.parts.rope import PartialRope


def build(config: Ling2Config, keys: GgufKeys) -> CausalModel:
    rope = PartialRope(config)
    layers = ((Gqa(config, rope), deepseek_ffn(config, index)) for index in range(config.num_hidden_layers))
    return CausalModel(PreNormDecoder(config, layers))
