"""Qwen2 and Qwen3, dense and with experts. Qwen1.5 and Qwen2.5 use the Qwen2 classes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from arch.base.component import Keys, Part
from arch.base.config import Count, DecoderConfig, Experts, Heads, Layers, Positions, VocabularySize, Width, aliased
from arch.base.family import Family
from arch.base.output import Output, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope
from arch.families import listed
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.mlp import DenseMlp, mlp_names
from arch.parts.moe import ALL_EXPERTS_USED, RoutedExperts, shared_experts
from arch.parts.rope import Rope
from arch.parts.swa import LostSwa, MixedSwaConfig, SwaConfig

SHARED_EXPERT_NAMES = mlp_names("mlp.shared_expert", "_shexp")
# None of the runtime's Qwen architectures mixes dense and sparse layers.
ALL_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": []}


class Qwen2Config(MixedSwaConfig):
    vocab_size: VocabularySize = 151936
    intermediate_size: Width = 22016
    num_key_value_heads: Heads | None = 32
    max_position_embeddings: Positions = 32768
    use_sliding_window: bool = False


@listed
class Qwen2(Family[Qwen2Config]):
    runtime = Runtime(in_b9222=True, in_ollama="proven", adapters="with_head", layers_of_70b=80)
    config_type: ClassVar[type[Qwen2Config]] = Qwen2Config

    def attention(self) -> GroupedAttention:
        return GroupedAttention(self.config, qkv_bias=True, square=True)

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            Decoder(config),
            Rope(config),
            self.attention(),
            LostSwa(config, config.use_sliding_window),
            DenseMlp(config.hidden_size, config.intermediate_size),
        )


class Qwen3Config(Qwen2Config):
    head_dim: Width = 128


@listed
class Qwen3(Qwen2):
    runtime = Runtime(in_b9222=True, in_ollama="proven", adapters="with_head")
    config_type = Qwen3Config
    required_settings = {"attention_bias": False}

    def attention(self) -> GroupedAttention:
        return GroupedAttention(self.config, qk_norm="per_head")


class QwenMoeConfig(DecoderConfig):
    """The keys that all of Qwen's MoE models share, with Qwen2 MoE's defaults."""

    vocab_size: VocabularySize = 151936
    hidden_size: Width = 2048
    intermediate_size: Width = 5632
    num_hidden_layers: Layers = 24
    num_attention_heads: Heads = 16
    num_key_value_heads: Heads | None = 16
    max_position_embeddings: Positions = 32768
    moe_intermediate_size: Width = 1408
    shared_expert_intermediate_size: Count = 5632
    num_experts: Experts = 60
    num_experts_per_tok: Experts = 4
    norm_topk_prob: bool = False

    def why_no_effect(self, key: str) -> str | None:
        if key == "norm_topk_prob" and self.num_experts_per_tok == self.num_experts:
            return ALL_EXPERTS_USED
        if key == "mlp_only_layers" and isinstance(dense := getattr(self, key), list):
            is_used = any(index in dense for index in range(self.num_hidden_layers))
            return None if is_used else f"there are only {self.num_hidden_layers} layers"
        return None


def qwen_experts(config: QwenMoeConfig) -> RoutedExperts:
    return RoutedExperts(
        config.hidden_size, config.moe_intermediate_size, config.num_experts, config.num_experts_per_tok
    )


@dataclass(frozen=True)
class SharedExpertGate(Part):
    """The sigmoid gate that Qwen puts on its shared expert."""

    hidden: int

    adapted = ("ffn_gate_inp_shexp",)
    replacements = {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        name = "ffn_gate_inp_shexp.weight"
        yield layer.output(name, Role.ROUTER, layer.source(name, 1, self.hidden).reshape(self.hidden))


def qwen_moe(config: QwenMoeConfig) -> Sequence[Part]:
    """Routed experts in every layer, beside a shared one with a gate."""
    experts = qwen_experts(config)
    shared = shared_experts(experts, config.shared_expert_intermediate_size)
    return experts, shared, SharedExpertGate(shared.hidden), Keys({"expert_shared_feed_forward_length": shared.width})


class Qwen2MoeConfig(QwenMoeConfig, MixedSwaConfig):
    qkv_bias: bool = True
    use_sliding_window: bool = False

    def sliding_by_default(self) -> Sequence[int]:
        return range(0, min(self.max_window_layers, self.num_hidden_layers), 2)


@listed
class Qwen2Moe(Family[Qwen2MoeConfig]):
    runtime = Runtime(in_b9222=True, in_ollama="proven", adapters="with_head")
    config_type = Qwen2MoeConfig
    replacements = SHARED_EXPERT_NAMES
    required_settings = {**ALL_SPARSE, "norm_topk_prob": False}

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            Decoder(config, needs_head=True),
            Rope(config),
            GroupedAttention(config, qkv_bias=config.qkv_bias, square=True),
            LostSwa(config, config.use_sliding_window),
            *qwen_moe(config),
        )


class Qwen3MoeConfig(QwenMoeConfig, SwaConfig):
    intermediate_size: Width = 6144
    num_attention_heads: Heads = 32
    num_key_value_heads: Heads | None = 4
    moe_intermediate_size: Width = 768
    num_experts: Experts = aliased(128, "num_local_experts", "num_experts")
    num_experts_per_tok: Experts = 8
    use_sliding_window: bool = False


@listed
class Qwen3Moe(Family[Qwen3MoeConfig]):
    runtime = Runtime(in_b9222=True, in_ollama="proven", adapters="with_head")
    config_type = Qwen3MoeConfig
    required_settings = {**ALL_SPARSE, "norm_topk_prob": True, "attention_bias": False}

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            Decoder(config),
            Rope(config),
            GroupedAttention(config, qk_norm="per_head"),
            LostSwa(config, config.use_sliding_window),
            qwen_experts(config),
        )
