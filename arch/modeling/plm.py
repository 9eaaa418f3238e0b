"""PLM. In llama.cpp, see `plm.cpp`."""

from torch import Tensor, nn

from arch.families.plm import PlmConfig
from arch.modeling.common import CausalModel, GgufKeys, linear
from arch.modeling.mla import LatentAttention
from arch.modeling.prenorm import PreNormDecoder
from arch.modeling.rope import Rotary
from arch.parts.mla import MlaRope


def build(config: PlmConfig, keys: GgufKeys) -> CausalModel:
    rotary = Rotary(MlaRope(config))
    layers = ((LatentAttention(config, rotary=rotary), SquaredReluMlp(config)) for _ in range(config.num_hidden_layers))
    return CausalModel(PreNormDecoder(config, layers), is_tied=True)


class SquaredReluMlp(nn.Module):
    def __init__(self, config: PlmConfig) -> None:
        super().__init__()
        self.up_proj = linear(config.hidden_size, config.intermediate_size)
        self.down_proj = linear(config.intermediate_size, config.hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        result: Tensor = self.down_proj(self.up_proj(hidden).relu().square())
        return result
