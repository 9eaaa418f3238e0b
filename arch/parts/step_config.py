"""Step's config, whose publisher lists RoPE, heads and clamps layer by layer. transformers saves it otherwise."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from pydantic import ConfigDict, model_validator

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
from arch.base.output import Remark
from arch.parts.clamps import Limits
from arch.parts.expert_layers import ExpertLayersConfig
from arch.parts.rope_by_kind import FULL, SLIDING, RopeByKindConfig


class _LayerHeads(Section):
    model_config = ConfigDict(extra="forbid")

    num_attention_heads: Heads | None = None
    num_key_value_heads: Heads | None = None


class _SlidingSettings(Section):
    model_config = ConfigDict(extra="allow")

    num_attention_heads: Heads | None = None


class StepConfig(RopeByKindConfig, ExpertLayersConfig):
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
        """Without sections, the first layer of each kind speaks for all, and the full ones are scaled."""
        listed, kinds = self.listed_ropes(), self.kinds
        sections = {}
        for kind in set(kinds):
            values: dict[str, Any] = {"rope_theta": 1e4 if self.has_sections else self.rope_theta}
            if self.has_sections:
                values |= getattr(self.rope_parameters, kind).model_dump(exclude_unset=True)
            else:
                values |= {key.removesuffix("s"): each[kinds.index(kind)] for key, each in listed.items()}
                if kind == FULL and self.rope_scaling:
                    values |= {"rope_type": "default", **self.rope_scaling.model_dump(exclude_unset=True)}
            sections[kind] = values
        return "rope_parameters" if self.has_sections else "rope_scaling", RopeSection.parse(sections)

    def fills_sections(self) -> bool:
        return True
