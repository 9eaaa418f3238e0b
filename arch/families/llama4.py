"""Llama 4: attention in chunks, and experts that are weighted before they compute."""

from collections.abc import Collection, Mapping, Sequence

from arch.base.component import Keys, Part
from arch.base.config import (
    Count,
    Experts,
    Heads,
    Layers,
    NonNegative,
    Positions,
    Positive,
    VocabularySize,
    Width,
    aliased,
    unsupported,
)
from arch.base.family import Family
from arch.base.runtime import Runtime
from arch.base.scope import Inventory
from arch.parts.attention import GroupedAttention
from arch.parts.chunks import ChunkConfig, Chunks
from arch.parts.decoder import Decoder
from arch.parts.expert_layers import ExpertLayersConfig, expert_layers
from arch.parts.experts import expert_names
from arch.parts.layers import all_but_every
from arch.parts.mlp import mlp_names
from arch.parts.rope import COMMON_KINDS, Rope
from arch.repack import Repacker, Source


class Llama4Config(ChunkConfig, ExpertLayersConfig):
    vocab_size: VocabularySize = 202048
    hidden_size: Width = 5120
    intermediate_size: Width = 8192
    intermediate_size_mlp: Width = 16384
    num_hidden_layers: Layers = 48
    num_attention_heads: Heads = 40
    num_key_value_heads: Heads | None = 8
    head_dim: Width | None = 128
    max_position_embeddings: Positions = 131072
    rms_norm_eps: NonNegative = 1e-5
    rope_theta: Positive = 500000.0
    use_qk_norm: bool = True
    num_experts: Experts = aliased(16, "num_local_experts")
    num_experts_per_tok: Experts = 1
    moe_layers: list[Count] | None = None
    interleave_moe_layer_step: Layers = 1

    @property
    def moe_step(self) -> int:
        if self.moe_layers is None:
            return self.interleave_moe_layer_step
        sparse = sorted({index for index in self.moe_layers if index < self.num_hidden_layers})
        step = min(sparse, default=self.num_hidden_layers) + 1
        if sparse != list(range(step - 1, self.num_hidden_layers, step)):
            raise unsupported("moe_layers", self.moe_layers, "llama.cpp needs experts in every so many layers")
        return step

    @property
    def dense_layers(self) -> Collection[int]:
        return all_but_every(self.moe_step, self.num_hidden_layers)

    @property
    def dense_width(self) -> int:
        return self.intermediate_size_mlp

    @property
    def expert_width(self) -> int:
        return self.intermediate_size


class Llama4(Family[Llama4Config]):
    architectures = ["Llama4ForConditionalGeneration", "Llama4ForCausalLM"]
    model_types = ["llama4", "llama4_text"]
    gguf_architecture = "llama4"
    runtime = Runtime(
        in_b9222=True, in_ollama="absent", adapters="with_head", needed_keys=("interleave_moe_layer_step",)
    )
    config_type = Llama4Config
    required_settings = {"attention_bias": False}
    holds_experts_transposed = True
    replacements = {
        "ffn_gate_inp": "feed_forward.router",
        **mlp_names("feed_forward"),
        **mlp_names("feed_forward.shared_expert", "_shexp"),
        **expert_names("feed_forward"),
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        runtime_has_norm = config.num_experts != 128
        if config.use_qk_norm != runtime_has_norm:
            reason = "llama.cpp has that norm unless num_local_experts is 128"
            raise unsupported("use_qk_norm", config.use_qk_norm, reason)
        return (
            Decoder(config),
            Rope(config, kinds=(*COMMON_KINDS, "llama3")),
            GroupedAttention(config),
            Chunks(config),
            *expert_layers(
                config, normalise=False, has_bias=False, shared_width=config.expert_width, dense_first=False
            ),
            Keys({"interleave_moe_layer_step": config.moe_step}),
        )

    def restore(self, inventory: Inventory) -> Mapping[str, Repacker]:
        fused = (".experts.gate_up_proj", ".experts.down_proj")
        return {
            name: Source(name, shape).transpose()
            for name, shape in inventory.items()
            if name.endswith(fused) and len(shape) == 3
        }


FAMILIES = (Llama4,)
