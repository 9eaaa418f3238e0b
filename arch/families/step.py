"""Step 3.5 and 3.7: gated attention, with more heads in the sliding layers, and clamps in some MLPs."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from pydantic import ConfigDict, model_validator

from arch.base.component import Part
from arch.base.config import (
    Count,
    Experts,
    Heads,
    Layers,
    NonNegative,
    Positions,
    Positive,
    RopeSection,
    Section,
    VocabularySize,
    Width,
    aliased,
    differing_settings,
)
from arch.base.family import Family
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope
from arch.families import listed
from arch.parts.attention import GroupedAttention, LayerwiseAttention
from arch.parts.decoder import Decoder
from arch.parts.layers import EVERY_LAYER
from arch.parts.mlp import PROJECTIONS, LayerClamps, Limits, mlp_names
from arch.parts.moe import MoeConfig, expert_names, moe_block
from arch.parts.rope import COMMON_KINDS, Rope
from arch.parts.rope_by_kind import FULL, SLIDING, SwaRope, SwaRopeConfig
from arch.parts.rope_keys import stray_keys
from arch.parts.swa import SWA_KEYS, Swa
from arch.repack import Constant


class _LayerHeads(Section):
    model_config = ConfigDict(extra="forbid")

    num_attention_heads: Heads | None = None
    num_key_value_heads: Heads | None = None


class _SlidingSettings(Section):
    model_config = ConfigDict(extra="allow")

    num_attention_heads: Heads | None = None


class StepConfig(SwaRopeConfig, MoeConfig):
    """The publisher lists RoPE, heads and clamps layer by layer. transformers saves them otherwise."""

    vocab_size: VocabularySize = 128815
    intermediate_size: Width = 11264
    num_hidden_layers: Layers = 45
    num_attention_heads: Heads = 64
    num_key_value_heads: Heads = aliased(8, "num_attention_groups", "num_key_value_heads")
    head_dim: Width = 128
    max_position_embeddings: Positions = 128000
    rms_norm_eps: NonNegative = 1e-5
    sliding_window: Positions | None = None
    query_pre_attn_scalar: Positive | None = None
    moe_intermediate_size: Width = 1280
    num_experts: Experts = aliased(288, "moe_num_experts", "n_routed_experts")
    num_experts_per_tok: Experts = aliased(8, "moe_top_k", "num_experts_per_tok")
    share_expert_dim: Count = aliased(1280, "share_expert_dims", "share_expert_dim")
    moe_router_scaling_factor: Positive = 1.0
    swiglu_limits: Limits | None = None
    swiglu_limits_shared: Limits | None = None
    # Each of these outranks the next.
    per_layer_config: dict[int, _LayerHeads] | None = None
    num_sliding_attention_heads: Heads | None = None
    attention_other_setting: _SlidingSettings | None = None
    # The publisher's forms of mlp_layer_types and rope_parameters.
    moe_layers_enum: list[Count] | None = None
    moe_layer_freq: list[Count] | None = None
    rope_thetas: list[Positive] | None = None
    partial_rotary_factors: list[Positive] | None = None
    yarn_only_types: list[str] | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_lists(cls, values: Any) -> Any:
        values = dict(values)
        if isinstance(values.get("rope_theta"), list):
            values["rope_thetas"] = values.pop("rope_theta")
        if isinstance(numbers := values.get("moe_layers_enum"), str):
            values["moe_layers_enum"] = [number for number in numbers.split(",") if number.strip()]
        return values

    def sliding_by_default(self) -> Sequence[int]:
        return ()

    def dense_by_default(self) -> Collection[int]:
        if self.moe_layers_enum is not None:
            return sorted(set(range(self.num_hidden_layers)).difference(self.moe_layers_enum))
        if self.moe_layer_freq is not None:
            flags = self.per_layer("moe_layer_freq", self.moe_layer_freq)
            return [index for index, has_experts in enumerate(flags) if not has_experts]
        return range(3)

    def head_counts(self) -> tuple[list[int], list[int]]:
        """Each layer's heads, and its KV heads."""
        own = self.per_layer_config or {}
        if "per_layer_config" not in self.model_fields_set:
            sliding = self.attention_other_setting or _SlidingSettings()
            heads = self.num_sliding_attention_heads or sliding.num_attention_heads
            own = dict.fromkeys(self.sliding_layers, _LayerHeads(num_attention_heads=heads))
        layers = [own.get(index, _LayerHeads()) for index in range(self.num_hidden_layers)]
        return (
            [layer.num_attention_heads or self.num_attention_heads for layer in layers],
            [layer.num_key_value_heads or self.kv_heads for layer in layers],
        )

    def sliding_head_remarks(self) -> Iterator[Remark]:
        used = {
            "attention_type": SLIDING,
            "num_attention_groups": self.kv_heads,
            "head_dim": self.head_dim,
            "true_head_dim": self.head_dim,
        }
        for key, given in differing_settings(self.attention_other_setting, used):
            yield Remark(
                f"attention_other_setting.{key} is {given!r:.60}, but transformers and the file take {used[key]}"
            )

    @property
    def has_sections(self) -> bool:
        return all(getattr(self.rope_parameters, kind, None) for kind in set(self.kinds))

    def listed_ropes(self) -> dict[str, Sequence[float]]:
        """The values of each layer, by the publisher's key."""
        lists = {"rope_theta": self.rope_thetas, "partial_rotary_factors": self.partial_rotary_factors}
        return {key: self.per_layer(key, values) for key, values in lists.items() if values}

    def rope_sections(self) -> tuple[str, RopeSection]:
        sections = {kind: self._rope_values(kind) for kind in set(self.kinds)}
        key = "rope_parameters" if self.has_sections else "rope_scaling"
        return key, RopeSection.parse(sections)

    def _rope_values(self, kind: str) -> dict[str, Any]:
        if self.has_sections:
            section: RopeSection = getattr(self.rope_parameters, kind)
            return {"rope_theta": 1e4, **section.model_dump(exclude_unset=True)}
        # The first layer of each kind speaks for all, and only the full ones are scaled.
        values: dict[str, Any] = {"rope_theta": self.rope_theta}
        for key, by_layer in self.listed_ropes().items():
            values[key.removesuffix("s")] = by_layer[self.kinds.index(kind)]
        if kind == FULL and self.rope_scaling:
            values |= {"rope_type": "default", **self.rope_scaling.model_dump(exclude_unset=True)}
        return values

    def fills_sections(self) -> bool:
        return True


class StepRope(SwaRope):
    """Only the full layers are scaled."""

    config: StepConfig
    scalings = {FULL: (*COMMON_KINDS, "llama3"), SLIDING: ("dynamic",)}
    shares_magnitude = True

    def metadata(self) -> Metadata:
        # The runtime halves this for the full layers.
        return super().metadata() | {"rope.dimension_count": 2 * self.primary.dimensions}

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        if divisors := self.primary.frequency_divisors():
            # As long as the widest RoPE needs, though only the full layers read it.
            padding = (max(rope.dimensions for rope in self.ropes.values()) - self.primary.dimensions) // 2
            yield model.output("rope_freqs.weight", Role.CONSTANT, Constant((*divisors, *[1.0] * padding)))

    def as_written(self, rope: Rope) -> tuple[str, RopeSection]:
        if self.config.rope_scaling and not self.config.has_sections and rope is self.ropes.get(FULL):
            return "rope_scaling", self.config.rope_scaling
        return super().as_written(rope)

    def key_remarks(self) -> Iterator[Remark]:
        config = self.config
        yield from stray_keys(config)
        ignored = "rope_scaling" if config.has_sections else "rope_parameters"
        if (section := getattr(config, ignored)) and section.model_fields_set:
            yield Remark(
                f"{ignored} is passed over, so transformers and the file lose its "
                f"{', '.join(sorted(section.model_fields_set - {'rope_type'})):.200}. Give either rope_parameters "
                "with a section for each kind of layer, or rope_theta and rope_scaling."
            )
        ropes = [self.ropes[kind] for kind in config.kinds]
        used = {
            "rope_theta": [rope.theta for rope in ropes],
            "partial_rotary_factors": [rope.rotary_fraction for rope in ropes],
        }
        for key, values in config.listed_ropes().items():
            if values != used[key]:
                yield Remark(f"{key} is not followed: transformers and the file have one RoPE for each kind of layer")
        if self.primary.kind != "default" and config.yarn_only_types not in (None, [FULL]):
            yield Remark("yarn_only_types is ignored: transformers and the file scale the full layers alone")


@listed
class Step(Family[StepConfig]):
    runtime = Runtime(in_b9222=True, in_ollama="absent", adapters="with_head", needed_keys=SWA_KEYS)
    config_type = StepConfig
    required_settings = {"attention_bias": False, "mlp_bias": False}
    unread_settings = {
        **dict.fromkeys(("use_moe", "use_moe_router_bias", "norm_expert_weight"), True),
        **dict.fromkeys(("use_qk_norm", "use_head_wise_attn_gate", "zero_centered"), True),
        "hidden_act": "silu",
        "moe_router_activation": "sigmoid",
        "att_impl_type": "GQA",
        "sink": False,
        "use_rope_layers": [],
    }
    replacements = {
        "ffn_gate_inp": "moe.gate",
        "exp_probs_b.bias": "moe.router_bias",
        **expert_names("moe"),
        **{f"ffn_{projection}_exps.weight": f"moe.{projection}_proj.weight" for projection in PROJECTIONS},
        **mlp_names("share_expert", "_shexp"),
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        key = "attention_other_setting / num_sliding_attention_heads / per_layer_config"
        heads, kv_heads = config.head_counts()
        return (
            Decoder(config, activations=(config.hidden_act,), needs_head=True),
            StepRope(config),
            LayerwiseAttention(GroupedAttention(config, qk_norm="per_head"), heads, kv_heads, key, gates_per_head=1),
            Swa(config),
            *moe_block(
                config, scale=config.moe_router_scaling_factor, shared_width=config.share_expert_dim, dense_first=False
            ),
            LayerClamps(config.num_hidden_layers, config.swiglu_limits, config.swiglu_limits_shared, EVERY_LAYER),
        )

    def repack(self, output: Output) -> Output:
        if output.role is not Role.NORM:
            return output
        norm = output.plus_one()
        if output.module != "attn_q_norm":
            return norm
        # The runtime scales scores by the head size.
        config = self.config
        query_scale = (config.head_dim / (config.query_pre_attn_scalar or config.head_dim)) ** 0.5
        return norm.scaled(query_scale)

    def remarks(self) -> Iterator[Remark]:
        return self.config.sliding_head_remarks()
