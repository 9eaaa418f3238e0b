"""Ling 2: GQA with one matrix for queries, keys and values, before DeepSeek V3's experts. Sarvam 30B has its graph."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from gguf import ExpertGatingFuncType as Gating

from arch.base.component import Keys, Part
from arch.base.config import Count, Experts, Heads, Layers, Positions, Positive, VocabularySize, Width, aliased
from arch.base.family import Family
from arch.base.output import Output, Remark, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope
from arch.families import listed
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.moe import SIGMOID_ROUTING, DeepseekMoeConfig, deepseek_moe
from arch.parts.rope import PartialRope, rope_section
from arch.repack import Concat, Repacker

# What the routers of these models behave by, without reading the keys.
LING_ROUTING = {**SIGMOID_ROUTING, "score_function": "sigmoid", "moe_router_enable_expert_bias": True}


class Bailing2Config(DeepseekMoeConfig):
    num_key_value_heads: Heads = 4
    attention_bias: bool = aliased(False, "use_qkv_bias", "attention_bias")
    use_qk_norm: bool = True
    n_shared_experts: Count | None = aliased(1, "num_shared_experts", "n_shared_experts")


ConfigT = TypeVar("ConfigT", bound=Bailing2Config, covariant=True)


class FusedQkvAttention(GroupedAttention):
    """Queries, keys and values are written as one matrix, whether they are stored as one or as three."""

    adapted = scaled = ("attn_qkv", "attn_output")

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        outputs = {output.module: output for output in super().layer_tensors(layer, index)}
        fused: Repacker = Concat(tuple(outputs.pop(module).repacker for module in ("attn_q", "attn_k", "attn_v")))
        if not layer.has("attn_q.weight"):
            fused = layer.source("attn_qkv.weight", *fused.shape)
        yield layer.output("attn_qkv.weight", Role.ATTENTION_VALUE, fused)
        yield from outputs.values()


class Bailing2Family(Family[ConfigT]):
    """The decoder that Ling 2 and Sarvam 30B share."""

    gguf_architecture = "bailingmoe2"  # which `runtime` describes, whatever a subclass is written as
    runtime = Runtime(
        in_b9222=True,
        in_ollama="proven",
        adapters="with_head",
        reads_gating=True,
        needed_keys=("expert_feed_forward_length", "expert_shared_count", "expert_gating_func"),
    )
    required_settings = {"attention_bias": False, "use_bias": False, "use_qk_norm": True}
    unread_settings = LING_ROUTING
    replacements = {
        "token_embd": "model.word_embeddings",
        "attn_qkv": "attention.query_key_value",
        "attn_output": "attention.dense",
        "attn_q_norm": "attention.query_layernorm",
        "attn_k_norm": "attention.key_layernorm",
        "exp_probs_b.bias": "mlp.gate.expert_bias",
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            Decoder(config, needs_head=True),
            PartialRope(config),
            FusedQkvAttention(config, qk_norm="per_head", square=True),
            *deepseek_moe(config, Gating.SIGMOID),
            # Here that is the width of one shared expert. Ollama does not load a file without it.
            Keys({"expert_shared_feed_forward_length": config.moe_intermediate_size}),
        )


class Ling2Config(Bailing2Config):
    """The defaults are those of the publisher's config class."""

    vocab_size: VocabularySize = 157184
    hidden_size: Width = 2048
    intermediate_size: Width = 5120
    moe_intermediate_size: Width = 512
    num_hidden_layers: Layers = 20
    num_attention_heads: Heads = 16
    head_dim: Width | None = 128
    max_position_embeddings: Positions = 32768
    rope_theta: Positive = 6e5
    rotary_dim: Width | None = None
    n_routed_experts: Experts = aliased(256, "num_experts")
    n_group: Count | None = 8
    topk_group: Count | None = 4

    @property
    def normalises(self) -> bool:
        return self.num_experts_per_tok > 1

    @property
    def rotary_fraction(self) -> float:
        return self.partial_rotary_factor or (self.rotary_dim or self.head_size) / self.head_size


@listed
class Ling2(Bailing2Family[Ling2Config]):
    config_type = Ling2Config
    own_model = "arch.modeling.ling2:build"

    def remarks(self) -> Iterator[Remark]:
        config = self.config
        if "norm_topk_prob" in config.model_fields_set and bool(config.norm_topk_prob) != config.normalises:
            yield Remark(
                f"norm_topk_prob is {config.norm_topk_prob}, but the publisher's code normalises whenever "
                "num_experts_per_tok exceeds 1, and so does the file"
            )
        rotated = PartialRope(config).dimensions
        has_fraction = config.partial_rotary_factor or rope_section(config)[1].partial_rotary_factor
        if config.rotary_dim not in (None, rotated):
            yield Remark(
                f"rotary_dim is {config.rotary_dim}, but the publisher's code goes by partial_rotary_factor, and so "
                f"does the file: they rotate {rotated} dimensions. Make the two agree."
            )
        elif rotated != config.head_size and not has_fraction:
            yield Remark(
                f"rotary_dim is {rotated}, which the file follows, but the publisher's code for transformers rotates "
                "whole heads where there is no partial_rotary_factor. Add that key to choose."
            )
