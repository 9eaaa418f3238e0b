"""Nemotron-H and Nemotron 3: each layer is only one of Mamba-2, attention and an MLP or experts without a gate.

In a Puzzle model, such as Nemotron 3.5 Bolt, each MoE layer has its own number and width of experts.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from gguf import ExpertGatingFuncType as Gating
from pydantic import ConfigDict, Field, model_validator

from arch.base.component import Keys, Part
from arch.base.config import (
    MAX_LAYERS,
    Count,
    Experts,
    Heads,
    NonNegative,
    Positions,
    Section,
    VocabularySize,
    Width,
    aliased,
    unsupported,
)
from arch.base.family import Family
from arch.base.memory import Memory
from arch.base.output import Metadata, Output, Role
from arch.base.runtime import Runtime
from arch.base.scope import Inventory, Scope, merge
from arch.families import listed
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.layers import layers_of
from arch.parts.mlp import SharedExperts, UngatedMlp, mlp_names
from arch.parts.moe import DeepseekMoeConfig, LatentProjections, RoutedExperts, Routing, expert_names
from arch.parts.rope import NoRope
from arch.parts.ssm import AttendingLayers, KernelSize, Mamba2, Mamba2Config, StepLimits, mamba_names
from arch.repack import Repacker, Source

_NEMO_STACKS = {"gate_and_up_projs": "up_proj", "down_projs": "down_proj"}
_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "moe": "E", "mlp": "-"}
_Kind = Literal["mamba", "linear_attention", "attention", "full_attention", "moe", "mlp"]
_Kinds = Annotated[list[_Kind], Field(min_length=1, max_length=MAX_LAYERS)]


class UngatedSharedExperts(UngatedMlp, SharedExperts):
    pass


class UngatedExperts(RoutedExperts):
    """Experts that have only an up and a down projection."""

    def _gate_and_up(self, layer: Scope) -> Iterator[Output]:
        yield layer.output("ffn_up_exps.weight", Role.EXPERT, self._projection(layer, "up"))


class NemotronHConfig(Mamba2Config, DeepseekMoeConfig):
    vocab_size: VocabularySize = 131072
    intermediate_size: Width = 21504
    num_key_value_heads: Heads | None = 8
    head_dim: Width = 128
    hidden_act: str = aliased("relu2", "mlp_hidden_act")
    max_position_embeddings: Positions = 4096
    rms_norm_eps: NonNegative = aliased(1e-5, "layer_norm_epsilon")
    layers_block_type: _Kinds | None = aliased(None, "layer_types", "layers_block_type")
    hybrid_override_pattern: str = Field("ME*-", pattern=r"^[ME*-]+$", max_length=MAX_LAYERS)

    mamba_n_heads: Heads = aliased(128, "mamba_num_heads")
    mamba_head_dim: Width = 64
    mamba_n_groups: Heads = aliased(8, "mamba_n_groups", "n_groups")
    mamba_d_state: Width = aliased(128, "ssm_state_size")
    mamba_d_conv: KernelSize = aliased(4, "mamba_d_conv", "conv_kernel")
    mamba_conv_bias: bool = aliased(True, "mamba_conv_bias", "use_conv_bias")
    mamba_hidden_act: str = "silu"
    time_step_limit: StepLimits = aliased((0.0, math.inf), "mamba_dt_limit", "time_step_limit")

    n_routed_experts: Experts = aliased(8, "num_local_experts", "n_routed_experts")
    num_experts_per_tok: Experts = 2
    moe_intermediate_size: Width = 7688
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Width | None = None

    @model_validator(mode="after")
    def _count_layers(self) -> Self:
        """As in transformers, the kinds of layers overrule num_hidden_layers."""
        vars(self)["num_hidden_layers"] = len(self.pattern)
        return self

    @property
    def pattern_key(self) -> str:
        return "layers_block_type" if self.layers_block_type else "hybrid_override_pattern"

    @property
    def pattern(self) -> str:
        return "".join(_LETTERS[kind] for kind in self.layers_block_type or ()) or self.hybrid_override_pattern

    @property
    def inner_size(self) -> int:
        return self.mamba_n_heads * self.mamba_head_dim

    def experts_in(self, layers: Sequence[int]) -> UngatedExperts:
        count, used = self.n_routed_experts, self.num_experts_per_tok
        return UngatedExperts(
            self.hidden_size, self.moe_intermediate_size, count, used, layers, latent=self.moe_latent_size
        )

    def expert_parts(self) -> list[UngatedExperts]:
        """The routed experts. Here one part serves all MoE layers, and in a Puzzle model each has its own."""
        return [self.experts_in(layers_of("E", self.pattern))]

    def why_no_effect(self, key: str) -> str | None:
        return "that is SiLU too" if (key, self.mamba_hidden_act) == ("mamba_hidden_act", "swish") else None


class OneNormDecoder(Decoder):
    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield layer.copy("attn_norm.weight", Role.NORM, self.config.hidden_size)


class NemotronMemory(Memory):
    def is_recurrent(self, layer: int) -> bool:
        """A layer without heads may be an MLP."""
        return super().is_recurrent(layer) and not self.number("feed_forward_length", layer)


@listed
class NemotronH(Family[NemotronHConfig]):
    runtime = Runtime(
        memory=NemotronMemory,
        in_b9222=True,
        in_ollama="absent",
        adapters="with_head",
        needed_keys=("attention.layer_norm_epsilon", "ssm.inner_size"),
        unread_keys=("expert_gating_func",),
        has_one_mixer=True,
        lacks_gates=True,
    )
    config_type: ClassVar[type[NemotronHConfig]] = NemotronHConfig
    required_settings = {"mamba_hidden_act": "silu", "use_bias": False, "mlp_bias": False}
    unread_settings = {"attention_bias": False, "mamba_proj_bias": False, "sliding_window": None, "n_shared_experts": 1}

    replacements = merge(
        {
            "token_embd": ("model.embeddings", "model.embedding"),
            "output_norm": "model.norm_f",
            "attn_norm": "norm",
            "attn_output": "mixer.o_proj",
            "ffn_gate_inp": "mixer.gate",
            "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
            "ffn_latent_down": "mixer.fc1_latent_proj",
            "ffn_latent_up": "mixer.fc2_latent_proj",
        },
        {f"attn_{each}": f"mixer.{each}_proj" for each in "qkv"},
        mamba_names("mixer"),
        mlp_names("mixer"),
        mlp_names("mixer.shared_experts", "_shexp"),
        expert_names("mixer"),
    )

    def parts(self) -> Sequence[Part]:
        config = self.config
        mamba, attending = layers_of("M", config.pattern), layers_of("*", config.pattern)
        dense = UngatedMlp(config.hidden_size, config.intermediate_size, layers_of("-", config.pattern))
        return (
            OneNormDecoder(config, activations=("relu2",)),
            NoRope(config),
            Mamba2(config, mamba),
            GroupedAttention(config, layers=attending),
            AttendingLayers(config, attending, mamba, config.pattern_key),
            *(self._moe() if "E" in config.pattern else [dense]),
        )

    def _moe(self) -> Sequence[Part]:
        config = self.config
        layers = layers_of("E", config.pattern)
        if "-" in config.pattern:
            raise unsupported(config.pattern_key, config.pattern, "llama.cpp runs dense MLPs or experts, but not both")
        scale = config.routed_scaling_factor
        parts: list[Part] = []
        for experts in config.expert_parts():
            parts += (
                experts,
                LatentProjections(experts, "moe_latent_size", "ffn_latent_down", "ffn_latent_up"),
                Routing(experts, Gating.SIGMOID, normalise=config.normalises, scale=scale, groups=config.groups),
            )
        shared_width = config.moe_shared_expert_intermediate_size or config.intermediate_size
        return (
            *parts,
            UngatedSharedExperts(config.hidden_size, shared_width, layers),
            Keys({"expert_shared_count": 1, "expert_shared_feed_forward_length": shared_width}),
        )

    def metadata(self) -> Metadata:
        config = self.config
        widths = {"-": config.intermediate_size, "E": config.moe_intermediate_size}
        return {
            "feed_forward_length": [widths.get(letter, 0) for letter in config.pattern],
            "attention.layer_norm_epsilon": config.rms_norm_eps,
        }

    def restore(self, inventory: Inventory) -> Mapping[str, Repacker]:
        """NeMo stacks experts as [in, out], under names of its own."""
        restored: dict[str, Repacker] = {}
        for name, shape in inventory.items():
            block, _, stack = name.rpartition(".")
            if stack in _NEMO_STACKS and len(shape) == 3:
                restored[f"{block}.{_NEMO_STACKS[stack]}"] = Source(name, shape).transpose()
        return restored


class Block(Section):
    """One layer of a Puzzle model. Its keys overrule the model's."""

    model_config = ConfigDict(extra="allow")

    block_type: _Kind
    n_routed_experts: Experts | None = None
    num_experts_per_tok: Experts | None = None
    moe_intermediate_size: Width | None = None

    def __repr__(self) -> str:
        """A refusal that quotes block_configs shows the kinds of the layers."""
        return repr(self.block_type)

    @property
    def expert_sizes(self) -> dict[str, int]:
        return self.model_dump(include=set(Block.model_fields) - {"block_type"}, exclude_none=True)


# What else a block may set, which llama.cpp reads once for all the layers of that kind.
_SHARED_BY_BLOCKS = {
    "mamba": ("ssm_state_size",),
    "mlp": ("intermediate_size",),
    "moe": (
        *("moe_shared_expert_intermediate_size", "moe_latent_size"),
        *("routed_scaling_factor", "norm_topk_prob", "n_group", "topk_group"),
    ),
}


class PuzzleConfig(NemotronHConfig):
    block_configs: Annotated[list[Block], Field(min_length=1, max_length=MAX_LAYERS)]
    # Published configs keep the num_local_experts of the model that they were pruned from.
    n_routed_experts: Experts = 8
    chunk_size: Width = 128

    @model_validator(mode="before")
    @classmethod
    def _lift_shared_keys(cls, values: Any) -> Any:
        """A value that all blocks of a kind agree on becomes the model's."""
        blocks = values.get("block_configs")
        if not (isinstance(blocks, list) and all(isinstance(block, Mapping) for block in blocks)):
            return values
        lifted = dict(values)
        for kind, keys in _SHARED_BY_BLOCKS.items():
            alike = [block for block in blocks if block.get("block_type") == kind]
            if not alike:
                continue
            for key in keys:
                given = [values.get(key) if block.get(key) is None else block[key] for block in alike]
                if any(other != given[0] for other in given[1:]):
                    raise unsupported(f"block_configs.{key}", given, "llama.cpp needs the same in every layer")
                if given[0] is not None:
                    lifted[key] = given[0]
        return lifted

    @model_validator(mode="after")
    def _refuse_other_keys(self) -> Self:
        for index, block in enumerate(self.block_configs):
            for key, value in (block.model_extra or {}).items():
                if key not in _SHARED_BY_BLOCKS.get(block.block_type, ()):
                    raise unsupported(f"block_configs.{index}.{key}", value, "llama.cpp has no such setting in a layer")
        return self

    @property
    def pattern_key(self) -> str:
        return "block_configs"

    @property
    def pattern(self) -> str:
        return "".join(_LETTERS[block.block_type] for block in self.block_configs)

    def expert_parts(self) -> list[UngatedExperts]:
        parts = []
        for index in layers_of("E", self.pattern):
            of_layer = self.model_copy(update=self.block_configs[index].expert_sizes)
            parts.append(of_layer.experts_in([index]))
        return parts


@listed
class NemotronPuzzle(NemotronH):
    config: PuzzleConfig
    config_type = PuzzleConfig

    def metadata(self) -> Metadata:
        config = self.config
        parts = config.expert_parts()
        if not parts:
            return super().metadata()
        by_layer = dict(zip(layers_of("E", config.pattern), parts, strict=True))
        layers = [by_layer.get(index) for index in range(config.num_hidden_layers)]
        widths = [each.width if each else 0 for each in layers]
        keys: Metadata = {**super().metadata(), "feed_forward_length": widths}
        if len({(each.count, each.used, each.width) for each in parts}) == 1:
            return keys
        return keys | {
            "expert_count": max(each.count for each in parts),  # a layer's own is told by its router
            "expert_used_count": [each.used if each else 0 for each in layers],
            "expert_feed_forward_length": widths,
        }

    def transformers_settings(self) -> Mapping[str, object]:
        config = self.config
        same_keys = {
            *("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"),
            *("num_attention_heads", "head_dim", "mamba_head_dim", "mamba_n_groups", "mamba_d_conv", "mamba_conv_bias"),
            *("chunk_size", "time_step_limit", "n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"),
            *("moe_shared_expert_intermediate_size", "moe_latent_size", "routed_scaling_factor"),
        }
        return config.model_dump(include=same_keys) | {
            "architectures": NemotronH.architectures,
            "hybrid_override_pattern": config.pattern,
            "layer_norm_epsilon": config.rms_norm_eps,
            "num_key_value_heads": config.kv_heads,
            "mamba_num_heads": config.mamba_n_heads,
            "ssm_state_size": config.mamba_d_state,
            "norm_topk_prob": config.normalises,
            "n_group": config.groups[0],
            "topk_group": config.groups[1],
            "per_layer_config": {index: block.expert_sizes for index, block in enumerate(config.block_configs)},
        }
