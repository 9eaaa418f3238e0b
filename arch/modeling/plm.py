"""PLM. In llama.cpp, see `plm.cpp`."""

import torch
from torch import Tensor, nn

from arch.families.plm import PlmConfig
from arch.modeling.common import CausalModel, GgufKeys, linear
from arch.modeling.deepseek_v41 import Rotary
from arch.modeling.prenorm import CausalAttend, PreNormDecoder
from arch.parts.mla import INNER_EPSILON, MlaRope


def build(config: PlmConfig, keys: GgufKeys) -> CausalModel:
    layers = ((LatentAttention(config), SquaredReluMlp(config)) for _ in range(config.num_hidden_layers))
    model = CausalModel(PreNormDecoder(config, layers))
    model.lm_head.weight = model.get_input_embeddings().weight
    return model


class LatentAttention(nn.Module):
    def __init__(self, config: PlmConfig) -> None:
        super().__init__()
        hidden, heads, latent = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
        self._heads, self._latent, self._unrotated = heads, latent, config.qk_nope_head_dim
        self.q_proj = linear(hidden, heads * (config.qk_nope_head_dim + config.qk_rope_head_dim))
        self.kv_a_proj_with_mqa = linear(hidden, latent + config.qk_rope_head_dim)
        self.kv_a_layernorm = nn.RMSNorm(latent, INNER_EPSILON)
        self.kv_b_proj = linear(latent, heads * (config.qk_nope_head_dim + config.value_size))
        self.rotary, self.attend = Rotary(MlaRope(config)), CausalAttend()
        self.o_proj = linear(heads * config.value_size, hidden)

    def forward(self, hidden: Tensor) -> Tensor:
        queries = self.rotary(self.q_proj(hidden).unflatten(-1, (self._heads, -1)))
        latents, shared = self.kv_a_proj_with_mqa(hidden).tensor_split([self._latent], dim=-1)
        expanded = self.kv_b_proj(self.kv_a_layernorm(latents)).unflatten(-1, (self._heads, -1))
        own, values = expanded.tensor_split([self._unrotated], dim=-1)
        keys = torch.cat([own, self.rotary(shared[:, :, None]).expand(-1, -1, self._heads, -1)], dim=-1)
        result: Tensor = self.o_proj(self.attend(queries, keys, values))
        return result


class SquaredReluMlp(nn.Module):
    def __init__(self, config: PlmConfig) -> None:
        super().__init__()
        self.up_proj = linear(config.hidden_size, config.intermediate_size)
        self.down_proj = linear(config.intermediate_size, config.hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        result: Tensor = self.down_proj(self.up_proj(hidden).relu().square())
        return result
