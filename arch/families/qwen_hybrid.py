"""Qwen3-Next and Qwen3.5 MoE: gated delta nets, with gated attention in every few layers."""

from collections.abc import Sequence
from dataclasses import replace

from arch.config import Count, Experts, Heads, Layers, Positive, VocabularySize, Width
from arch.families.qwen import ALL_SPARSE, SHARED_EXPERT_NAMES, QwenMoeConfig, gated_shared_expert, qwen_experts
from arch.family import Family, MtpLayout, Part
from arch.mtp import OWN_MODULE
from arch.output import Metadata, Output, Role
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.delta_net import DeltaNetConfig, FusedDeltaNet, TiledDeltaNet
from arch.parts.layers import layers_except
from arch.parts.rope import PartialRope


class Qwen3NextConfig(QwenMoeConfig, DeltaNetConfig):
    num_hidden_layers: Layers = 48
    num_key_value_heads: Heads | None = 2
    head_dim: Width = 256
    partial_rotary_factor: Positive | None = 0.25
    moe_intermediate_size: Width = 512
    shared_expert_intermediate_size: Count = 512
    num_experts: Experts = 512
    num_experts_per_tok: Experts = 10
    norm_topk_prob: bool = True


class Qwen3Next(Family[Qwen3NextConfig]):
    architectures = ["Qwen3NextForCausalLM"]
    model_types = ["qwen3_next"]
    gguf_architecture = "qwen3next"
    config_type = Qwen3NextConfig
    replacements = SHARED_EXPERT_NAMES
    required_settings = {**ALL_SPARSE, "norm_topk_prob": True, "attention_bias": False}

    def decoder(self) -> Part:
        return Decoder(self.config, ffn_norm="post_attention_norm")

    def rope(self) -> Part:
        return PartialRope(self.config)

    def delta_net(self) -> Part:
        return FusedDeltaNet(self.config)

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            self.decoder(),
            self.rope(),
            self.delta_net(),
            GroupedAttention(config, qk_norm="per_head", gated=True, layers=layers_except(config.linear_layers)),
            qwen_experts(config),
            *gated_shared_expert(config),
        )

    def repack(self, output: Output) -> Output:
        # Norms are stored as their distance from one, except that of the delta net.
        if output.role is Role.NORM and not output.name.endswith(".ssm_norm.weight"):
            return replace(output, repacker=output.repacker.add(1))
        return output

    def mtp_layout(self) -> MtpLayout | None:
        return OWN_MODULE


class Qwen35MoeConfig(Qwen3NextConfig):
    vocab_size: VocabularySize = 248320
    num_hidden_layers: Layers = 40
    num_experts: Experts = 256
    num_experts_per_tok: Experts = 8


class SectionedRope(PartialRope):
    """Frequencies take turns among time, height and width, which for text are all the position."""

    def metadata(self) -> Metadata:
        sections = self.section.mrope_section or []
        # The runtime does not rotate a frequency whose axis has run out of turns, where transformers does.
        if not sum(sections) or sections != _in_turns(sum(sections)):
            sections = _in_turns(self.dimensions // 2)
        return super().metadata() | {"rope.dimension_sections": [*sections, 0]}


def _in_turns(frequencies: int) -> list[int]:
    return [len(range(axis, frequencies, 3)) for axis in range(3)]


class Qwen35Moe(Qwen3Next):
    architectures = ["Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"]
    model_types = ["qwen3_5_moe", "qwen3_5_moe_text"]
    gguf_architecture = "qwen35moe"
    config_type = Qwen35MoeConfig
    required_settings = {"attention_bias": False}
    unread_settings = {**ALL_SPARSE, "norm_topk_prob": True, "attn_output_gate": True}

    def rope(self) -> Part:
        return SectionedRope(self.config)

    def delta_net(self) -> Part:
        return TiledDeltaNet(self.config)

    def metadata(self) -> Metadata:
        return {"feed_forward_length": self.config.moe_intermediate_size}  # the config has no dense width


FAMILIES = (Qwen3Next, Qwen35Moe)
