"""dots1: Qwen3's attention before DeepSeek V3's experts."""

from collections.abc import Sequence

from gguf import ExpertGatingFuncType as Gating

from arch.base.component import Part
from arch.base.config import Count, Experts, Heads, Layers, VocabularySize, Width, aliased
from arch.base.family import Family
from arch.base.runtime import Runtime
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.mixture import EXPERT_COUNT_KEYS, MixtureConfig, mixture
from arch.parts.rope import Rope
from arch.parts.window import LostWindow, MixedWindowConfig


class Dots1Config(MixtureConfig, MixedWindowConfig):
    vocab_size: VocabularySize = 152064
    hidden_size: Width = 4608
    intermediate_size: Width = 10944
    num_hidden_layers: Layers = 62
    num_key_value_heads: Heads | None = 32
    n_routed_experts: Experts = aliased(..., *EXPERT_COUNT_KEYS)
    n_shared_experts: Count | None = None
    num_experts_per_tok: Experts
    norm_topk_prob: bool | None = False
    first_k_dense_replace: Count = 0
    max_window_layers: Count = 62


class Dots1(Family[Dots1Config]):
    architectures = ["Dots1ForCausalLM"]
    model_types = ["dots1"]
    gguf_architecture = "dots1"
    runtime = Runtime(in_b9222=True, in_ollama="proven", adapters="with_head", reads_gating=True)
    config_type = Dots1Config
    required_settings = {"attention_bias": False}
    unread_settings = {"moe_layer_freq": 1}

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            Decoder(config, needs_head=True),
            Rope(config),
            GroupedAttention(config, qk_norm="per_head", ungrouped=True),
            LostWindow(config),
            *mixture(config, Gating.SIGMOID),
        )


FAMILIES = (Dots1,)
