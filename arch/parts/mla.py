"""Multi-head latent attention (MLA): keys and values come from one low-rank latent, and only that is cached.

llama.cpp runs the absorbed form; see its `is_mla`. The RoPE that goes with MLA is here too.
"""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from arch.base.component import Part
from arch.base.config import Count, DecoderConfig, Width, unsupported
from arch.base.output import Feed, Metadata, Output, Role
from arch.base.scope import Scope
from arch.parts.layers import EVERY_LAYER
from arch.parts.rope import COMMON_KINDS, Rope
from arch.repack import Concat, Repacker, interleaved_order, reorder_heads

INNER_EPSILON = 1e-6  # of the latent norms
# Up to this rms_norm_eps, the difference from that is lost in F32 rounding.
LARGEST_HARMLESS_EPSILON = 1e-5


class MlaConfig(DecoderConfig):
    q_lora_rank: Count | None = 1536
    kv_lora_rank: Width = 512
    qk_nope_head_dim: Width = 128
    qk_rope_head_dim: Width = 64
    v_head_dim: Width | None = 128
    rope_interleave: bool | None = True

    ignores_rotary_fraction = True
    # Whether transformers gives the latent norms rms_norm_eps, as llama.cpp does. Most classes give them 1e-6.
    latent_norms_follow_config: ClassVar[bool] = False

    @property
    def value_size(self) -> int:
        return self.v_head_dim or self.hidden_size // self.num_attention_heads

    @property
    def latent_scale(self) -> float:
        """The factor on the latent norms' inputs that turns llama.cpp's epsilon into transformers'.

        Multiplying an RMS norm's input by c has the effect of dividing its epsilon by c squared.
        """
        if self.latent_norms_follow_config or self.rms_norm_eps <= LARGEST_HARMLESS_EPSILON:
            return 1.0
        return math.sqrt(self.rms_norm_eps / INNER_EPSILON)


@dataclass(frozen=True)
class Mla(Part):
    config: MlaConfig
    # Whether the checkpoint rotates halves, where the GGUF architecture rotates adjacent pairs.
    interleave: bool = False
    query_scale: float = 1.0
    layers: Container[int] = EVERY_LAYER

    adapted: ClassVar[Sequence[str]] = ("attn_output",)
    scaled: ClassVar[Sequence[str]] = ("attn_output",)
    replacements = {
        "attn_q": "self_attn.q_proj",
        "attn_q_a": "self_attn.q_a_proj",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_kv_b": "self_attn.kv_b_proj",
        "attn_output": "self_attn.o_proj",
    }

    def __post_init__(self) -> None:
        if self.config.attention_bias:
            raise unsupported("attention_bias", True, "llama.cpp's latent attention has no biases")

    def metadata(self) -> Metadata:
        config = self.config
        return {
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": config.q_lora_rank or 0,
            "attention.kv_lora_rank": config.kv_lora_rank,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "attention.value_length_mla": config.value_size,
        }

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index not in self.layers:
            return
        config = self.config
        yield from self._queries(layer)
        yield from self._compression(layer)
        yield from self._expansion(layer)
        values = config.num_attention_heads * config.value_size
        yield from layer.linear("attn_output", Role.ATTENTION_OUTPUT, config.hidden_size, values)

    def _queries(self, layer: Scope) -> Iterator[Output]:
        config = self.config
        name, columns = "attn_q.weight", config.hidden_size
        if rank := config.q_lora_rank:
            yield layer.copy("attn_q_a.weight", Role.ATTENTION, rank, config.hidden_size).scaled(config.latent_scale)
            yield layer.copy("attn_q_a_norm.weight", Role.NORM, rank)
            name, columns = "attn_q_b.weight", rank
        rows = config.num_attention_heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
        queries = self._rotated(layer.source(name, rows, columns), unrotated=config.qk_nope_head_dim)
        yield layer.output(name, Role.ATTENTION, queries.scale(self.query_scale))

    def _compression(self, layer: Scope) -> Iterator[Output]:
        config, latent = self.config, self.config.kv_lora_rank
        compress = layer.source("attn_kv_a_mqa.weight", latent + config.qk_rope_head_dim, config.hidden_size)
        rows = self._rotated(compress, unrotated=latent)
        if config.latent_scale != 1:
            rows = Concat((rows.slice(0, 0, latent).scale(config.latent_scale), rows.slice(0, latent, rows.shape[0])))
        yield layer.output("attn_kv_a_mqa.weight", Role.ATTENTION, rows)
        yield layer.copy("attn_kv_a_norm.weight", Role.NORM, latent)

    def _expansion(self, layer: Scope) -> Iterator[Output]:
        """Split kv_b by head into K, transposed so that queries absorb it, and V."""
        config = self.config
        heads, latent, nope = config.num_attention_heads, config.kv_lora_rank, config.qk_nope_head_dim
        per_head = nope + config.value_size
        rows = heads * per_head
        expand: Repacker = layer.source("attn_kv_b.weight", rows, latent)
        if rows != latent and layer.stored_shape("attn_kv_b.weight") == (latent, rows):
            expand = layer.source("attn_kv_b.weight", latent, rows).transpose()
        by_head = expand.reshape(heads, per_head, latent)
        keys = layer.output("attn_k_b.weight", Role.ATTENTION, by_head.slice(1, 0, nope).transpose())
        values = layer.output("attn_v_b.weight", Role.ATTENTION, by_head.slice(1, nope, per_head))
        yield replace(keys, feed=Feed.QUERY_HEADS, feed_scale=self.query_scale)
        yield replace(values, feed=Feed.ATTENDED_LATENT)

    def _rotated(self, weight: Repacker, unrotated: int) -> Repacker:
        """Put the rotary rows, which follow `unrotated` others in each head, in the runtime's order."""
        if not self.interleave:
            return weight
        rotary = interleaved_order(self.config.qk_rope_head_dim)
        order = [*range(unrotated), *(unrotated + index for index in rotary)]
        return reorder_heads(weight, order)


class MlaRope(Rope):
    """RoPE beside MLA, where a scaling such as YaRN also changes the softmax scale of the whole head.

    Each GGUF architecture derives that scale in its own way, and this one ignores RoPE. What its keys cannot express is
    folded into the queries.
    """

    own_keys: ClassVar[tuple[str, ...]] = ("mscale_all_dim",)

    def __init__(self, config: MlaConfig, kinds: tuple[str, ...] = COMMON_KINDS) -> None:
        super().__init__(config, config.qk_rope_head_dim, kinds)

    @property
    def softmax_gain(self) -> float:
        """transformers multiplies attention scores by the square of this."""
        return self.gain(self.section.mscale_all_dim or 0)

    @property
    def runtime_gain(self) -> float:
        """llama.cpp multiplies them by the square of this."""
        return 1.0

    @property
    def query_scale(self) -> float:
        scale = (self.softmax_gain / self.runtime_gain) ** 2
        return 1.0 if math.isclose(scale, 1) else scale


class GlmDsaRope(MlaRope):
    """The runtime takes RoPE's magnitude for its gain, or YaRN's default one under linear scaling."""

    @property
    def runtime_gain(self) -> float:
        return self.gain() if self.kind == "linear" else self.magnitude


class Deepseek2Rope(GlmDsaRope):
    """The runtime multiplies its gain by 1 + yarn_log_multiplier * ln(factor)."""

    @property
    def log_multiplier(self) -> float:
        if self.kind != "yarn" or self.factor == 1:
            return 0.0
        multiplier = (self.softmax_gain / self.magnitude - 1) / math.log(self.factor)
        return multiplier if abs(multiplier) > 1e-9 else 0.0

    @property
    def runtime_gain(self) -> float:
        return self.softmax_gain if self.log_multiplier else super().runtime_gain

    @property
    def attn_factor(self) -> float:
        """Given a multiplier, the runtime no longer multiplies the magnitude by gain()."""
        return self.magnitude

    def metadata(self) -> Metadata:
        metadata = super().metadata()
        if self.log_multiplier:
            metadata["rope.scaling.attn_factor"] = self.attn_factor
            metadata["rope.scaling.yarn_log_multiplier"] = self.log_multiplier
        return metadata


class Deepseek32Rope(Deepseek2Rope):
    @property
    def attn_factor(self) -> float:
        """Given a multiplier m, the runtime multiplies the magnitude by gain() / (1 + m * ln(factor))."""
        return self.softmax_gain / self.gain()


class UnabsorbedMla(Mla):
    """For a GGUF architecture that expands the latent to whole keys and values, and caches those."""

    def metadata(self) -> Metadata:
        metadata = super().metadata()
        for key in ("attention.key_length", "attention.value_length"):
            metadata[key] = metadata.pop(f"{key}_mla")
        return metadata | {"attention.head_count_kv": self.config.num_attention_heads}

    def _expansion(self, layer: Scope) -> Iterator[Output]:
        config = self.config
        rows = config.num_attention_heads * (config.qk_nope_head_dim + config.value_size)
        yield layer.copy("attn_kv_b.weight", Role.ATTENTION, rows, config.kv_lora_rank)
