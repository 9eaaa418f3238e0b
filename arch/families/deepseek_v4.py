"""DeepSeek V4: compressed attention and four residual streams. In its first layers, a table chooses the experts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from arch.component import Part
from arch.config import (
    Count,
    Experts,
    Heads,
    Layers,
    Positions,
    Positive,
    RopeSection,
    VocabularySize,
    Width,
    aliased,
    unsupported,
)
from arch.errors import ArchError
from arch.family import Family, MtpLayout
from arch.output import Metadata, Output, Remark, Role
from arch.parts.compressed_attention import CompressedAttention, CompressedAttentionConfig
from arch.parts.decoder import Decoder
from arch.parts.experts import NUMBERED_NAMES, RoutedExperts, Routing, numbered_expert_names
from arch.parts.layers import leading_count
from arch.parts.mlp import SharedExperts, swiglu_clamp
from arch.parts.rope import PartialRope, rope_section
from arch.parts.rope_keys import hidden_keys, outer_remarks, overruled, section_remarks, stray_keys
from arch.parts.stream_mtp import SinkhornMtp
from arch.parts.streams import SinkhornConfig, SinkhornStreams
from arch.runtime import Runtime
from arch.scope import Scope, merge

_SQRT_SOFTPLUS = 4  # llama.cpp's gating function, which ExpertGatingFuncType lacks in gguf 0.19


class DeepseekV4Config(CompressedAttentionConfig, SinkhornConfig):
    vocab_size: VocabularySize = 129280
    num_hidden_layers: Layers = 43
    num_attention_heads: Heads = 64
    max_position_embeddings: Positions = 1048576
    moe_intermediate_size: Width = aliased(2048, "intermediate_size", "moe_intermediate_size")
    n_routed_experts: Experts = aliased(256, "num_local_experts", "n_routed_experts")
    num_experts_per_tok: Experts = 6
    routed_scaling_factor: Positive = 1.5
    swiglu_limit: float = 10.0
    compress_rope_theta: Positive = 160000.0
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    num_hash_layers: Count = 3  # the publisher's form of mlp_layer_types

    @property
    def hash_layers(self) -> int:
        if self.mlp_layer_types is None:
            return min(self.num_hash_layers, self.num_hidden_layers)
        kinds = self.per_layer("mlp_layer_types", self.mlp_layer_types)
        return leading_count([kind == "hash_moe" for kind in kinds], "mlp_layer_types", kinds, "hash_moe")

    @property
    def rotary_fraction(self) -> float:
        is_given = "qk_rope_head_dim" in self.model_fields_set
        return self.partial_rotary_factor or (self.qk_rope_head_dim / self.head_dim if is_given else 1 / 8)

    def rope_of(self, kind: Literal["main", "compress"]) -> tuple[str, RopeSection]:
        """transformers saves a section of each kind. The publisher's one section scales only the compressed layers."""
        key, section = rope_section(self)
        if section.main and section.compress:
            own: RopeSection = getattr(section, kind)
            if not (own.partial_rotary_factor or self.partial_rotary_factor):
                raise ArchError(f"config.json: {key}.{kind}.partial_rotary_factor is missing. Add it.")
            return f"{key}.{kind}", own
        if kind == "main":
            return key, RopeSection()
        fixed = {"rope_theta": self.compress_rope_theta, "partial_rotary_factor": None}
        return key, RopeSection.parse({"attention_factor": 1.0, **section.model_dump(exclude_unset=True), **fixed})


class CompressedRope(PartialRope):
    """Layers with compression have a base of their own, and only they are scaled."""

    def __init__(self, config: DeepseekV4Config) -> None:
        super().__init__(config, section=config.rope_of("compress"))
        self.main = PartialRope(config, kinds=(), section=config.rope_of("main"))
        if self.main.dimensions != self.dimensions:
            reason = "llama.cpp rotates as many dimensions in every layer"
            raise unsupported(f"{self.key}.partial_rotary_factor", self.rotary_fraction, reason)
        if not math.isclose(self.magnitude, 1):
            reason = "llama.cpp's deepseek4 runs only with 1"
            raise unsupported(f"{self.key}.attention_factor", self.section.attention_factor, reason)

    def key_remarks(self) -> Iterator[Remark]:
        config, main = self.config, self.main
        key, section = rope_section(config)
        yield from hidden_keys(config, {"rope_theta": main.theta, "partial_rotary_factor": self.rotary_fraction})
        yield from stray_keys(config)
        if section.main and section.compress:
            yield from outer_remarks(key, section, ("main", "compress"))
            for name, rope in (("rope_theta", main), ("compress_rope_theta", self)):
                yield from overruled(config, name, rope.key, rope.theta)
                yield from section_remarks(rope.key, rope.section)
            yield from overruled(config, "partial_rotary_factor", self.key, self.rotary_fraction)
            return
        yield from section_remarks(key, section)
        if section.rope_theta not in (None, main.theta, self.theta):
            yield Remark(f"{key}.rope_theta is ignored: this model reads rope_theta and compress_rope_theta beside it")
        if section.partial_rotary_factor not in (None, self.rotary_fraction):
            yield Remark(f"{key}.partial_rotary_factor is ignored: this model reads it only beside {key}")

    def metadata(self) -> Metadata:
        metadata = super().metadata()
        metadata.pop("rope.scaling.attn_factor", None)  # the runtime derives its own
        return metadata | {"rope.freq_base": self.main.theta, "attention.compress_rope_freq_base": self.theta}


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
        config, rope = self.config, CompressedRope(self.config)
        hidden, width = config.hidden_size, config.moe_intermediate_size
        experts = RoutedExperts(hidden, width, config.n_routed_experts, config.num_experts_per_tok)
        return (
            Decoder(config, needs_head=True),
            self._streams(),
            rope,
            CompressedAttention(config, rope.dimensions),
            experts,
            Routing(experts, _SQRT_SOFTPLUS, normalise=True, scale=config.routed_scaling_factor),
            HashRouting(config),
            SharedExperts(hidden, width),
            swiglu_clamp(config.swiglu_limit),
        )

    def _streams(self) -> SinkhornStreams:
        return SinkhornStreams(self.config, has_head=True, in_mtp=True)

    def mtp_layout(self) -> MtpLayout:
        ratios, index = self.config.compress_ratios or [], self.config.num_hidden_layers
        if any(ratios[index : index + 1]):
            reason = "llama.cpp's multi-token prediction compresses nothing"
            raise unsupported(f"compress_ratios[{index}]", ratios[index], reason)
        return MtpLayout(("mtp.0.",), "", SinkhornMtp.replacements, SinkhornMtp(self._streams()))

    def metadata(self) -> Metadata:
        return {"feed_forward_length": self.config.moe_intermediate_size, "expert_shared_count": 1}

    def ignored(self) -> Mapping[str, str]:
        hashed = "|".join(map(str, range(self.config.hash_layers)))
        return {
            r"model\.(vision\.|aligner\.|image_).*|.*\.gate\.bias_vl": "vision and other non-text parts",
            rf"model\.layers\.({hashed})\.ffn\.gate\.bias": "biases of layers that choose experts by a table",
        }


FAMILIES = (DeepseekV4,)
