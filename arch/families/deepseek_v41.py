"""DeepSeek V4.1: V4 with compressed keys that layers share, and Engram tables in place of routing by table."""

from collections.abc import Mapping, Sequence

from arch.base.component import Keys, Part
from arch.base.config import (
    Experts,
    Heads,
    Layers,
    NonNegative,
    Positions,
    Positive,
    VocabularySize,
    Width,
    unsupported,
)
from arch.base.family import Family
from arch.base.output import Output
from arch.base.runtime import Runtime
from arch.families.deepseek_v4 import SQRT_SOFTPLUS, VISION, DeepseekV4
from arch.parts.clamps import swiglu_clamp
from arch.parts.compressed_rope import CompressedRope, CompressedRopeConfig
from arch.parts.decoder import Decoder
from arch.parts.engram import Engram, EngramConfig
from arch.parts.experts import RoutedExperts
from arch.parts.mlp import SharedExperts
from arch.parts.routing import Routing
from arch.parts.shared_compression import SharedCompression, SharedCompressionConfig
from arch.parts.streams import SinkhornConfig, SinkhornStreams


class DeepseekV41Config(SharedCompressionConfig, CompressedRopeConfig, SinkhornConfig, EngramConfig):
    """transformers has no class for it, so the defaults are V4.1-Flash's."""

    vocab_size: VocabularySize = 129280
    hidden_size: Width = 5120
    num_hidden_layers: Layers = 40
    num_attention_heads: Heads = 64
    max_position_embeddings: Positions = 1048576
    moe_intermediate_size: Width = 2304
    n_routed_experts: Experts = 384
    q_lora_rank: Width = 1280
    index_n_heads: Heads = 32
    rms_norm_eps: NonNegative = 1e-20
    norm_topk_prob: bool = True
    gate_temp: Positive = 1.0
    # No tensor would show a wrong guess at these, and the publisher's code has other defaults than its model.
    num_experts_per_tok: Experts
    routed_scaling_factor: Positive
    swiglu_limit: NonNegative
    compress_rope_theta: Positive
    qk_rope_head_dim: Width
    index_topk: Positions


class DeepseekV41(Family[DeepseekV41Config]):
    architectures = ["DeepseekV41ForCausalLM"]
    model_types = ["deepseek_v41", "deepseek_v41_text"]
    gguf_architecture = "deepseek41"
    runtime = Runtime(in_b9222=False, adapters="without_head", varying_tensors=("indexer", "compressor", "engram"))
    config_type = DeepseekV41Config
    replacements = DeepseekV4.replacements
    required_settings = {
        "scoring_func": "sqrtsoftplus",
        "topk_method": "noaux_tc",
        "n_shared_experts": 1,
        "num_hash_layers": 0,
        "attention_bias": False,
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        rope = CompressedRope(config)
        hidden, width = config.hidden_size, config.moe_intermediate_size
        if rope.dimensions != config.qk_rope_head_dim:
            reason = f"head_dim and partial_rotary_factor give {rope.dimensions}"
            raise unsupported("qk_rope_head_dim", config.qk_rope_head_dim, reason)
        experts = RoutedExperts(hidden, width, config.n_routed_experts, config.num_experts_per_tok)
        has_engram = any(layer < config.num_hidden_layers for layer in config.engram_layer_ids)
        return (
            Decoder(config, needs_head=True),
            SinkhornStreams(config, has_head=False),
            rope,
            SharedCompression(config, rope.dimensions),
            *([Engram(config, config.hc_mult)] if has_engram else []),
            experts,
            Routing(
                experts,
                SQRT_SOFTPLUS,
                normalise=config.norm_topk_prob,
                scale=config.routed_scaling_factor,
                has_bias=True,
            ),
            SharedExperts(hidden, width),
            swiglu_clamp(config.swiglu_limit) if config.swiglu_limit else Keys({"swiglu_clamp_exp": 0.0}),
            Keys({"feed_forward_length": width, "expert_shared_count": 1, "hash_layer_count": 0}),
        )

    def repack(self, output: Output) -> Output:
        if output.module == "ffn_gate_inp":
            return output.scaled(1 / self.config.gate_temp)
        return output

    def ignored(self) -> Mapping[str, str]:
        return VISION


FAMILIES = (DeepseekV41,)
