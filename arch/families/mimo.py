"""MiMo-V2-Flash and V2.5: short windows with sinks, and values that are narrower than keys."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from arch.base.component import Keys, Part, UnreadKeys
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
from arch.base.output import Output, Remark, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope
from arch.errors import ArchError
from arch.families import listed
from arch.parts.attention import AttentionSinks, GroupedAttention, LayerwiseAttention
from arch.parts.decoder import Decoder
from arch.parts.layers import all_but_every
from arch.parts.moe import MoeConfig, moe_block
from arch.parts.rope import PartialRope
from arch.parts.rope_by_kind import FULL, SLIDING, SwaRope, SwaRopeConfig
from arch.parts.swa import SWA_KEYS, Swa


class MimoConfig(SwaRopeConfig, MoeConfig):
    vocab_size: VocabularySize = 152576
    intermediate_size: Width = 16384
    num_hidden_layers: Layers = 48
    num_attention_heads: Heads = 64
    num_key_value_heads: Heads = 4
    head_dim: Width = 192
    v_head_dim: Width = 128
    max_position_embeddings: Positions = 131072
    rms_norm_eps: NonNegative = 1e-5
    sliding_window: Positions = 129
    sliding_window_size: Count | None = None
    attention_value_scale: Positive | None = 0.707
    moe_intermediate_size: Width = 2048
    num_experts: Experts = aliased(256, "num_local_experts", "n_routed_experts")
    routed_scaling_factor: Positive = 1.0
    n_group: Experts = 1
    topk_group: Experts = 1
    norm_topk_prob: bool = True

    default_ropes = {FULL: {"rope_theta": 5e6}, SLIDING: {"rope_theta": 1e4}}
    unscaled_fraction = 0.334

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.sliding_window_size is None else self.sliding_window_size + 1

    def sliding_by_default(self) -> Sequence[int]:
        return all_but_every(6, self.num_hidden_layers)[1:]


class MimoRope(SwaRope):
    shares_magnitude = True


def _decoder(
    config: MimoConfig, rope: Part, attention: GroupedAttention, sliding_kv_heads: int, sinks: Container[int]
) -> Sequence[Part]:
    window = Swa(config)
    heads = [config.num_attention_heads] * config.num_hidden_layers
    kv_heads = [sliding_kv_heads if slides else config.kv_heads for slides in config.window_pattern]
    return (
        Decoder(config, needs_head=True),
        rope,
        LayerwiseAttention(attention, heads, kv_heads, "num_attention_heads / num_key_value_heads"),
        window,
        AttentionSinks(config.num_attention_heads, sinks),
        *moe_block(config, groups=(config.n_group, config.topk_group), dense_first=False),
        Keys({"attention.value_scale": config.attention_value_scale or 1.0}),
    )


@listed
class Mimo(Family[MimoConfig]):
    runtime = Runtime(
        in_b9222=True,
        in_ollama="absent",
        adapters="with_head",
        needed_keys=SWA_KEYS,
        varying_tensors=("attn_sinks",),
    )
    config_type: ClassVar[type[MimoConfig]] = MimoConfig
    required_settings: ClassVar[Mapping[str, object]] = {"attention_bias": False, "norm_topk_prob": True}
    unread_settings = {
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "n_shared_experts": 0,
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
    }
    replacements = {"attn_sinks.weight": "self_attn.attention_sink_bias"}

    def parts(self) -> Sequence[Part]:
        config = self.config
        rope = MimoRope(config)
        attention = GroupedAttention(config, value_size=config.v_head_dim)
        decoder = _decoder(config, rope, attention, 2 * config.kv_heads, sinks=config.sliding_layers)
        return *decoder, _publishers_keys(config, rope)

    def repack(self, output: Output) -> Output:
        if output.role is Role.ATTENTION_OUTPUT:  # The runtime scales the values only after this matrix.
            return replace(output, feed_scale=1 / (self.config.attention_value_scale or 1.0))
        # The runtime reads no expert_weights_scale here.
        return output.scaled(self.config.routed_scaling_factor) if output.role is Role.EXPERT_DOWN else output

    def remarks(self) -> Iterator[Remark]:
        if (size := self.config.sliding_window_size) is not None:
            yield Remark(
                f"sliding_window_size is {size}: transformers and the file attend to {size + 1} tokens, llama.cpp's "
                f"converter to {size}, and which matches training is not known. To choose, remove it and set "
                "sliding_window."
            )


def _publishers_keys(config: MimoConfig, rope: SwaRope) -> Part:
    is_sparse = [index not in config.dense_layers for index in range(config.num_hidden_layers)]
    keys = {
        "layernorm_epsilon": (config.rms_norm_eps, "rms_norm_eps"),
        "hybrid_layer_pattern": (list(map(int, config.window_pattern)), "layer_types"),
        "moe_layer_freq": (list(map(int, is_sparse)), "mlp_layer_types"),
        "swa_rope_theta": (rope.ropes[SLIDING].theta, "rope_parameters"),
        "swa_num_attention_heads": (config.num_attention_heads, "num_attention_heads"),
        "swa_num_key_value_heads": (2 * config.kv_heads, "twice num_key_value_heads"),
        "swa_head_dim": (config.head_dim, "head_dim"),
        "swa_v_head_dim": (config.v_head_dim, "v_head_dim"),
    }
    return UnreadKeys(config, keys)


class MimoV2Config(MimoConfig):
    """The keys of the publisher's code, with its defaults. It reads no list of transformers' layer types."""

    vocab_size: VocabularySize = 151936
    intermediate_size: Width = 22016
    num_hidden_layers: Layers = 32
    num_attention_heads: Heads = 32
    num_key_value_heads: Heads = 32
    max_position_embeddings: Positions = 32768
    rms_norm_eps: NonNegative = aliased(1e-6, "layernorm_epsilon")
    sliding_window: Positions = aliased(..., "sliding_window", "sliding_window_size")
    attention_value_scale: Positive | None = None
    swa_rope_theta: Positive | None = None
    swa_num_key_value_heads: Heads | None = None
    add_swa_attention_sink_bias: bool = False
    add_full_attention_sink_bias: bool = False
    hybrid_layer_pattern: list[Literal[0, 1]] | None = None
    hybrid_block_size: Layers | None = None
    moe_layer_freq: list[bool] | Count = 0
    attention_projection_layout: Literal["split", "fused_qkv"] = "split"
    tp_size: Heads | None = None  # how many shards a fused qkv_proj is made of
    quantization_config: dict[str, Any] = {}

    @property
    def window(self) -> int:
        return self.sliding_window

    @property
    def sliding_layers(self) -> Sequence[int]:
        if self.hybrid_layer_pattern is None:
            return all_but_every(self.hybrid_block_size or 1, self.num_hidden_layers)
        pattern = self.per_layer("hybrid_layer_pattern", self.hybrid_layer_pattern)
        return [index for index, slides in enumerate(pattern) if slides]

    @property
    def is_fused(self) -> bool:
        return self.attention_projection_layout == "fused_qkv"

    @property
    def sliding_kv_heads(self) -> int:
        return self.swa_num_key_value_heads or self.kv_heads

    @property
    def sliding_theta(self) -> float:
        return self.swa_rope_theta or self.rope_theta

    @property
    def sink_layers(self) -> list[int]:
        has_sinks = {SLIDING: self.add_swa_attention_sink_bias, FULL: self.add_full_attention_sink_bias}
        return [index for index, kind in enumerate(self.kinds) if has_sinks[kind]]

    @property
    def dense_layers(self) -> Sequence[int]:
        sparse = self.moe_layer_freq
        if isinstance(sparse, int):  # a period
            return [index for index in range(self.num_hidden_layers) if not sparse or index % sparse]
        return [index for index, is_sparse in enumerate(self.per_layer("moe_layer_freq", sparse)) if not is_sparse]


@dataclass(frozen=True, kw_only=True)
class ShardedQkv(GroupedAttention):
    """Attention whose `qkv_proj`, if it has one, holds the queries, keys and values of one shard after another."""

    shards: int
    is_fused: bool

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        outputs = {output.module: output for output in super().layer_tensors(layer, index)}
        if self.is_fused and not layer.has("attn_q.weight"):  # transformers holds them apart
            if self.config.kv_heads % self.shards:
                reason = f"the shards of qkv_proj must divide layer {index}'s {self.config.kv_heads} KV heads"
                raise unsupported("tp_size / num_key_value_heads", self.shards, reason)
            heights = {module: outputs[module].repacker.shape[0] for module in ("attn_q", "attn_k", "attn_v")}
            fused = layer.source("attn_qkv.weight", sum(heights.values()), self.config.hidden_size)
            shard_starts = range(0, fused.shape[0], fused.shape[0] // self.shards)
            start = 0  # within a shard
            for module, height in heights.items():
                stop = start + height // self.shards
                rows = [first + row for first in shard_starts for row in range(start, stop)]
                outputs[module] = replace(outputs[module], repacker=fused.take(0, rows))
                start = stop
        yield from outputs.values()


@listed
class MimoV2(Mimo):
    config: MimoV2Config
    config_type = MimoV2Config
    required_settings = {**Mimo.required_settings, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    unread_settings = {"n_shared_experts": 0}
    replacements = {**Mimo.replacements, "attn_qkv": "self_attn.qkv_proj"}

    def parts(self) -> Sequence[Part]:
        config = self.config
        for key in ("num_attention_heads", "head_dim", "v_head_dim"):
            value = getattr(config, f"swa_{key}", None)
            if value not in (None, getattr(config, key)):
                raise unsupported(f"swa_{key}", value, f"it must equal {key}")
        if not config.sliding_layers:
            raise unsupported("hybrid_layer_pattern", config.hybrid_layer_pattern, "llama.cpp needs a sliding layer")
        if config.num_experts_per_tok == 1:
            raise unsupported("num_experts_per_tok", 1, "llama.cpp normalises its weight, and the model does not")
        rope = self._rope()
        shards = config.tp_size or config.kv_heads
        attention = ShardedQkv(config, value_size=config.v_head_dim, shards=shards, is_fused=config.is_fused)
        return (
            *_decoder(config, rope, attention, config.sliding_kv_heads, config.sink_layers),
            Keys({"rope.freq_base_swa": config.sliding_theta, "rope.dimension_count_swa": rope.dimensions}),
        )

    def _rope(self) -> PartialRope:
        """No scaling is accepted, since the model would apply it in the sliding layers too, and llama.cpp not."""
        return PartialRope(self.config, kinds=())

    def remarks(self) -> Iterator[Remark]:
        config = self.config
        is_as_published = config.quantization_config.get("quant_method") == "fp8"
        if config.is_fused and not (config.tp_size or is_as_published):
            yield Remark(
                f"attention_projection_layout is fused_qkv, so qkv_proj is read as {config.kv_heads} shards, as in the "
                "published FP8 weights. The publisher's code for transformers reads it as one: all queries, then keys, "
                f'then values. To choose, add "tp_size": {config.kv_heads} or "tp_size": 1 to config.json.'
            )

    def transformers_settings(self) -> Mapping[str, object]:
        config, rope = self.config, self._rope()
        if config.sink_layers != list(config.sliding_layers) or config.sliding_kv_heads % 2:
            raise ArchError(
                f"{self.architectures[0]} cannot be run here with this config: transformers' layers need "
                "add_swa_attention_sink_bias, no add_full_attention_sink_bias, and an even swa_num_key_value_heads. "
                "Convert the model and use llama.cpp's tools on the GGUF file."
            )
        same_keys = {
            *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings"),
            *("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim", "rms_norm_eps"),
            *("sliding_window", "attention_value_scale", "moe_intermediate_size", "num_experts_per_tok"),
            *("routed_scaling_factor", "n_group", "topk_group"),
        }
        section = {"rope_type": "default", "partial_rotary_factor": rope.rotary_fraction}
        thetas = {FULL: rope.theta, SLIDING: config.sliding_theta}
        dense = config.dense_layers
        halved = {"num_key_value_heads": config.sliding_kv_heads // 2}  # a sliding layer doubles it
        return config.model_dump(include=same_keys) | {
            "architectures": Mimo.architectures,
            "n_routed_experts": config.num_experts,
            "layer_types": config.kinds,
            "mlp_layer_types": ["dense" if index in dense else "sparse" for index in range(config.num_hidden_layers)],
            "rope_parameters": {kind: {**section, "rope_theta": theta} for kind, theta in thetas.items()},
            "per_layer_config": dict.fromkeys(config.sliding_layers, halved),
        }
