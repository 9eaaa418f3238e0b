"""K2-Horizon: RMS norms over groups of channels, and a mixture of value experts (MoVA) in attention.

transformers has no class for it, so keys and defaults are those of the publisher's code.
"""

from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from gguf import ExpertGatingFuncType as Gating

from arch.base.component import Keys, Part
from arch.base.config import (
    MAX_EXPERTS,
    Count,
    Experts,
    Heads,
    Layers,
    Positions,
    Positive,
    VocabularySize,
    Width,
    unsupported,
)
from arch.base.family import Family
from arch.base.output import Metadata, Output, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope
from arch.families import listed
from arch.parts.attention import AttentionGate, GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.layers import layers_except
from arch.parts.mlp import DenseMlp
from arch.parts.moe import BaseMoeConfig, RoutedExperts, moe_block
from arch.parts.rope import PartialRope
from arch.parts.swa import LostSwa, SwaConfig
from arch.repack import Source, reorder_heads, stack


class K2HorizonConfig(SwaConfig, BaseMoeConfig):
    vocab_size: VocabularySize = 151936
    hidden_size: Width = 2048
    intermediate_size: Width = 6144
    num_hidden_layers: Layers = 24
    num_key_value_heads: Heads = 4
    head_dim: Width = 128
    rope_head_dim: Width | None = None
    max_position_embeddings: Positions = 32768
    use_sliding_window: bool = False
    layernorm_num_groups: Width = 1
    query_key_norm: bool = True
    attention_gate_func: Literal["softplus", "silu"] | None = None

    # The dense models give 0 for all these counts and widths.
    num_experts: Experts | Literal[0] = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    num_shared_experts: Count = 0
    mova_num_experts: Count = 0
    mova_num_experts_per_tok: Count = 0
    mlp_only_layers: tuple[Count, ...] = ()
    decoder_sparse_step: Layers = 1
    router_score_func: Literal["softmax", "sigmoid"] = "softmax"
    router_scaling_factor: Positive = 1.0
    norm_topk_prob: bool = False
    moe_gate_bias: bool = False

    dense_key = "mlp_only_layers and decoder_sparse_step"

    @property
    def sparse_layers(self) -> list[int]:
        step = self.decoder_sparse_step
        layers = range(step - 1, self.num_hidden_layers, step) if self.num_experts else ()
        return [index for index in layers if index not in self.mlp_only_layers]

    @property
    def dense_layers(self) -> Collection[int]:
        return sorted(set(range(self.num_hidden_layers)).difference(self.sparse_layers))

    @property
    def mova_layers(self) -> list[int]:
        return self.sparse_layers if self.mova_num_experts else []

    @property
    def rotary_size(self) -> int:
        return self.rope_head_dim or self.head_dim

    @property
    def shared_width(self) -> int:
        return self.num_shared_experts * self.moe_intermediate_size

    def routed_experts(self) -> RoutedExperts:
        if not self.moe_intermediate_size:
            raise unsupported("moe_intermediate_size", 0, f"num_experts is {self.num_experts}")
        width, layers = self.moe_intermediate_size, layers_except(self.dense_layers)
        return RoutedExperts(self.hidden_size, width, self.num_experts, self.num_experts_per_tok, layers)


class HorizonRope(PartialRope):
    """Over `rope_head_dim`. The publisher's code scales such a part only if partial_rotary_factor repeats its size."""

    config: K2HorizonConfig
    reads_betas = True

    def _dimensions(self, available: int) -> int:
        size = self.config.rotary_size
        if size > available or size % 2:
            raise unsupported("rope_head_dim", size, f"it must be even, and at most head_dim ({available})")
        return size

    @property
    def rotary_fraction(self) -> float:
        given = super().rotary_fraction
        if given != 1 and int(given * self.config.head_dim) != self.config.rotary_size:
            raise unsupported("partial_rotary_factor", given, f"rope_head_dim is {self.config.rotary_size}")
        return given


@dataclass(frozen=True, kw_only=True)
class HorizonAttention(GroupedAttention):
    """Each head is normalised alone, with weights of its own. llama.cpp takes those as one vector."""

    rotary_size: int
    without_values: Container[int]  # the layers in which MoVA takes the place of attn_v

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        for output in super().layer_tensors(layer, index):
            if output.module != "attn_v" or index not in self.without_values:
                yield output

    def _rotated(self, output: Output) -> Output:
        """The model rotates the start of each half of a head, and llama.cpp the start of the head."""
        size, pairs = self.config.head_size, self.rotary_size // 2
        if self.rotary_size == size:
            return output
        half = size // 2
        order = [*range(pairs), *range(half, half + pairs), *range(pairs, half), *range(half + pairs, size)]
        return replace(output, repacker=reorder_heads(output.repacker, order))


@dataclass(frozen=True)
class Mova(Part):
    """A token's values are the weighted sum of SiLU(W x) over the matrices W that a router picks.

    In llama.cpp, see `build_routed_value`, which routes by the same keys as the MLP's experts do.
    """

    config: K2HorizonConfig

    adapted = ("attn_v_gate", "attn_v_exps")
    replacements = {
        "attn_v_gate": "self_attn.v_router",
        "attn_v_gate.bias": ("self_attn.v_router.bias", "self_attn.v_router.e_score_correction_bias"),
        "attn_v_exp": "self_attn.v_experts.{}",
    }

    def __post_init__(self) -> None:
        config = self.config
        count, used = config.mova_num_experts, config.mova_num_experts_per_tok
        if count > MAX_EXPERTS:
            raise unsupported("mova_num_experts", count, f"llama.cpp runs at most {MAX_EXPERTS}")
        if not 0 < used <= count:
            raise unsupported("mova_num_experts_per_tok", used, f"it must be from 1 to mova_num_experts ({count})")
        if config.norm_topk_prob != (used > 1):
            reason = (
                f"with mova_num_experts_per_tok = {used}, the value experts' weights are "
                f"{'always' if used > 1 else 'never'} normalised, and llama.cpp has one setting for both routers"
            )
            raise unsupported("norm_topk_prob", config.norm_topk_prob, reason)

    def metadata(self) -> Metadata:
        return {
            "attention.value_expert_count": self.config.mova_num_experts,
            "attention.value_expert_used_count": self.config.mova_num_experts_per_tok,
        }

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        config = self.config
        if index not in config.mova_layers:
            return
        count, hidden = config.mova_num_experts, config.hidden_size
        yield from layer.linear("attn_v_gate", Role.ROUTER, count, hidden, bias=config.moe_gate_bias)
        template = layer.source_name("attn_v_exp.weight")
        shape = (config.kv_heads * config.head_dim, hidden)
        experts = stack([Source(template.format(number), shape) for number in range(count)])
        yield layer.output("attn_v_exps.weight", Role.EXPERT, experts)


@listed
class K2Horizon(Family[K2HorizonConfig]):
    runtime = Runtime(in_b9222=False, adapters="with_head")
    config_type = K2HorizonConfig
    own_model = "arch.modeling.k2_horizon:build"
    required_settings = {"attention_bias": False}
    replacements = {
        "exp_probs_b.bias": "mlp.gate.bias",
        "attn_gate": ("self_attn.gate_proj", "self_attn.attn_gate_proj"),
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        groups = config.layernorm_num_groups
        if config.hidden_size % groups:
            raise unsupported("layernorm_num_groups", groups, f"it must divide hidden_size ({config.hidden_size})")
        return (
            Decoder(config),
            Keys({"attention.group_norm_groups": groups}),
            HorizonRope(config),
            LostSwa(config, config.use_sliding_window),
            *self._mlps(),  # before the value experts, since a file's size label counts the first experts
            *self._attention(),
        )

    def _mlps(self) -> Sequence[Part]:
        config = self.config
        if not config.sparse_layers:
            return [DenseMlp(config.hidden_size, config.intermediate_size)]
        return moe_block(
            config,
            Gating[config.router_score_func.upper()],
            normalise=config.norm_topk_prob,
            scale=config.router_scaling_factor,
            has_bias=config.moe_gate_bias,
            shared_width=config.shared_width or None,
        )

    def _attention(self) -> Iterator[Part]:
        config = self.config
        yield HorizonAttention(
            config,
            qk_norm="whole" if config.query_key_norm else None,
            rotary_size=config.rotary_size,
            without_values=config.mova_layers,
        )
        if config.mova_layers:
            yield Mova(config)
        if config.attention_gate_func == "silu":
            raise unsupported("attention_gate_func", "silu", "llama.cpp always gates by softplus")
        if config.attention_gate_func:
            yield AttentionGate(config.hidden_size, config.num_attention_heads * config.head_dim)
