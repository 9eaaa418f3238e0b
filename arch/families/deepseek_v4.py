"""DeepSeek V4: compressed attention and four residual streams. In its first layers, a table chooses the experts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from arch.base.component import Part
from arch.base.config import (
    Count,
    Experts,
    Heads,
    Layers,
    Positions,
    Positive,
    VocabularySize,
    Width,
    aliased,
    unsupported,
)
from arch.base.family import Family, MtpLayout
from arch.base.output import Metadata, Output, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope, merge
from arch.parts.clamps import swiglu_clamp
from arch.parts.compressed_attention import CompressedAttention, CompressedAttentionConfig
from arch.parts.compressed_rope import CompressedRope, CompressedRopeConfig
from arch.parts.decoder import Decoder
from arch.parts.experts import NUMBERED_NAMES, RoutedExperts, numbered_expert_names
from arch.parts.layers import leading_count
from arch.parts.mlp import SharedExperts
from arch.parts.routing import Routing
from arch.parts.stream_mtp import SinkhornMtp
from arch.parts.streams import SinkhornConfig, SinkhornStreams

SQRT_SOFTPLUS = 4  # llama.cpp's gating function, which ExpertGatingFuncType lacks in gguf 0.19
VISION = {r"model\.(vision\.|aligner\.|image_).*|.*\.gate\.bias_vl": "vision and other non-text parts"}


class DeepseekV4Config(CompressedAttentionConfig, CompressedRopeConfig, SinkhornConfig):
    vocab_size: VocabularySize = 129280
    num_hidden_layers: Layers = 43
    num_attention_heads: Heads = 64
    max_position_embeddings: Positions = 1048576
    moe_intermediate_size: Width = aliased(2048, "intermediate_size", "moe_intermediate_size")
    n_routed_experts: Experts = aliased(256, "num_local_experts", "n_routed_experts")
    num_experts_per_tok: Experts = 6
    routed_scaling_factor: Positive = 1.5
    swiglu_limit: float = 10.0
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    num_hash_layers: Count = 3  # the publisher's form of mlp_layer_types

    @property
    def hash_layers(self) -> int:
        if self.mlp_layer_types is None:
            return min(self.num_hash_layers, self.num_hidden_layers)
        kinds = self.per_layer("mlp_layer_types", self.mlp_layer_types)
        return leading_count([kind == "hash_moe" for kind in kinds], "mlp_layer_types", kinds, "hash_moe")


@dataclass(frozen=True)
class HashRouting(Part):
    """The first layers look up a token's experts by its id. The others choose by score, with a bias."""

    config: DeepseekV4Config

    replacements = {"ffn_gate_tid2eid.weight": ("ffn.gate.tid2eid", "mlp.gate.tid2eid")}

    def metadata(self) -> Metadata:
        return {"hash_layer_count": self.config.hash_layers}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        config = self.config
        if index < config.hash_layers:
            yield layer.copy("ffn_gate_tid2eid.weight", Role.INDEX, config.vocab_size, config.num_experts_per_tok)
        else:
            yield layer.copy("exp_probs_b.bias", Role.BIAS, config.n_routed_experts)


class DeepseekV4(Family[DeepseekV4Config]):
    architectures = ["DeepseekV4ForCausalLM"]
    model_types = ["deepseek_v4"]
    gguf_architecture = "deepseek4"
    runtime = Runtime(in_b9222=False, adapters="without_head", varying_tensors=("indexer", "compressor"))
    config_type = DeepseekV4Config
    required_settings = {"scoring_func": "sqrtsoftplus", "mlp_bias": False}
    unread_settings = {
        "norm_topk_prob": True,
        "n_shared_experts": 1,
        "topk_method": "noaux_tc",
        "num_key_value_heads": 1,
        "attention_bias": False,
    }

    replacements = merge(
        {
            "token_embd": "model.embed",
            "output": ("model.head", "head"),
            "attn_norm": "attn_norm",
            "ffn_norm": "ffn_norm",
            "ffn_gate_inp": "ffn.gate",
            "exp_probs_b.bias": "ffn.gate.bias",
        },
        {f"ffn_{projection}_shexp": f"ffn.shared_experts.{name}" for projection, name in NUMBERED_NAMES.items()},
        numbered_expert_names("ffn"),
    )

    def parts(self) -> Sequence[Part]:
        config = self.config
        rope = CompressedRope(config)
        hidden, width = config.hidden_size, config.moe_intermediate_size
        experts = RoutedExperts(hidden, width, config.n_routed_experts, config.num_experts_per_tok)
        return (
            Decoder(config, needs_head=True),
            self._streams(),
            rope,
            CompressedAttention(config, rope.dimensions),
            experts,
            Routing(experts, SQRT_SOFTPLUS, normalise=True, scale=config.routed_scaling_factor),
            HashRouting(config),
            SharedExperts(hidden, width),
            swiglu_clamp(config.swiglu_limit),
        )

    def _streams(self) -> SinkhornStreams:
        return SinkhornStreams(self.config, has_head=True, in_mtp=True)

    def mtp_layout(self) -> MtpLayout:
        ratios = self.config.compress_ratios or []
        index = self.config.num_hidden_layers
        if index < len(ratios) and ratios[index]:
            reason = "llama.cpp's multi-token prediction compresses nothing"
            raise unsupported(f"compress_ratios[{index}]", ratios[index], reason)
        around = SinkhornMtp(self._streams())
        return MtpLayout(prefixes=("mtp.0.",), layer="", replacements=around.replacements, around=around)

    def metadata(self) -> Metadata:
        return {"feed_forward_length": self.config.moe_intermediate_size, "expert_shared_count": 1}

    def ignored(self) -> Mapping[str, str]:
        hashed = "|".join(map(str, range(self.config.hash_layers)))
        return {
            **VISION,
            rf"model\.layers\.({hashed})\.ffn\.gate\.bias": "biases of layers that choose experts by a table",
        }


FAMILIES = (DeepseekV4,)
