"""MiniMax-Text-01 and M1: lightning attention in most layers, and residuals that are taken after the norms.

The publisher's code and transformers' class have the same tensors, but other config keys. Only the first rotates a
part of each head.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from arch.base.component import Part, UnreadKeys
from arch.base.config import (
    Count,
    Experts,
    Heads,
    NonNegative,
    Positions,
    Positive,
    Width,
    aliased,
    unsupported,
)
from arch.base.family import Family
from arch.base.memory import BATCH, F32, Memory
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope
from arch.families import listed
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.layers import layers_except, layers_of
from arch.parts.mla import LARGEST_HARMLESS_EPSILON
from arch.parts.moe import MIXTRAL_NAMES, RoutedExperts
from arch.parts.rope import PartialRope, Rope
from arch.parts.swa import LostSwa, SwaConfig

LIGHTNING_EPSILON = 1e-6  # of the norm inside lightning attention
_ALPHAS = ("linear_attn_alpha_factor", "full_attn_alpha_factor", "mlp_alpha_factor")
# transformers' keys -> the publisher's.
_PUBLISHED_KEYS = {
    "linear_attn_alpha_factor": "layernorm_linear_attention_alpha",
    "linear_attn_beta_factor": "layernorm_linear_attention_beta",
    "full_attn_alpha_factor": "layernorm_full_attention_alpha",
    "full_attn_beta_factor": "layernorm_full_attention_beta",
    "mlp_alpha_factor": "layernorm_mlp_alpha",
    "mlp_beta_factor": "layernorm_mlp_beta",
}


class MiniMaxConfig(SwaConfig):
    """A block gives alpha times its normalised input, plus beta times its own output."""

    intermediate_size: Width = 14336
    num_key_value_heads: Heads | None = 8
    max_position_embeddings: Positions = 131072
    rms_norm_eps: NonNegative = 1e-5
    rope_theta: Positive = 1e6
    rotary_dim: Width | None = None
    sliding_window: Positions | None = None
    num_local_experts: Experts = aliased(8, "num_experts", "num_local_experts")
    num_experts_per_tok: Experts = 2
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    linear_attn_alpha_factor: Positive = 1.0
    linear_attn_beta_factor: Positive = 1.0
    full_attn_alpha_factor: Positive = 1.0
    full_attn_beta_factor: Positive = 1.0
    mlp_alpha_factor: Positive = 1.0
    mlp_beta_factor: Positive = 1.0

    layers_key: ClassVar[str] = "layer_types"  # to blame for the kinds of layers

    @property
    def lightning_layers(self) -> Sequence[int]:
        if self.layer_types is None:
            return range(1, self.num_hidden_layers, 2)
        return layers_of("linear_attention", self.per_layer("layer_types", self.layer_types))

    @property
    def rotary_size(self) -> int:
        return self.rotary_dim or self.head_size

    def attention_beta(self, layer: int) -> float:
        return self.linear_attn_beta_factor if layer in self.lightning_layers else self.full_attn_beta_factor


def _published_factor(key: str) -> float:
    factor: float = aliased(1.0, _PUBLISHED_KEYS[key], key)
    return factor


class MiniMaxText01Config(MiniMaxConfig):
    attn_type_list: list[Literal[0, 1]]  # 0 is lightning attention
    postnorm: bool = False
    shared_intermediate_size: Count | list[Count] = 0
    linear_attn_alpha_factor: Positive = _published_factor("linear_attn_alpha_factor")
    linear_attn_beta_factor: Positive = _published_factor("linear_attn_beta_factor")
    full_attn_alpha_factor: Positive = _published_factor("full_attn_alpha_factor")
    full_attn_beta_factor: Positive = _published_factor("full_attn_beta_factor")
    mlp_alpha_factor: Positive = _published_factor("mlp_alpha_factor")
    mlp_beta_factor: Positive = _published_factor("mlp_beta_factor")

    layers_key = "attn_type_list"

    @property
    def lightning_layers(self) -> Sequence[int]:
        kinds = self.per_layer("attn_type_list", self.attn_type_list)
        return [index for index, kind in enumerate(kinds) if kind == 0]

    def why_no_effect(self, key: str) -> str | None:
        widths = self.shared_intermediate_size
        is_all_zero = key == "shared_intermediate_size" and isinstance(widths, list) and not any(widths)
        return "no layer has a shared expert" if is_all_zero else None


@dataclass(frozen=True)
class LightningAttention(Part):
    """A linear attention whose state decays at a fixed rate, which follows from the numbers of the head and the layer.

    In llama.cpp, see `llm_graph_input_la`.
    """

    config: MiniMaxConfig

    adapted = ("attn_qkv", "attn_gate", "attn_output")
    replacements = {
        "attn_qkv": "self_attn.qkv_proj",
        "attn_gate": "self_attn.output_gate",
        "attn_norm_2": "self_attn.norm",
        "attn_output": "self_attn.out_proj",
    }

    def __post_init__(self) -> None:
        config = self.config
        if not 0 < len(config.lightning_layers) < config.num_hidden_layers:
            reason = f"llama.cpp needs both kinds of attention within num_hidden_layers ({config.num_hidden_layers})"
            raise unsupported(config.layers_key, getattr(config, config.layers_key), reason)

    def metadata(self) -> Metadata:
        lightning, layers = self.config.lightning_layers, range(self.config.num_hidden_layers)
        return {"attention.recurrent_layers": [index in lightning for index in layers]}

    def remarks(self) -> Iterator[Remark]:
        if (epsilon := self.config.rms_norm_eps) > LARGEST_HARMLESS_EPSILON:
            yield Remark(
                f"rms_norm_eps is {epsilon:g}: llama.cpp also applies it inside lightning attention, where the model "
                f"has {LIGHTNING_EPSILON:g}"
            )

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        config = self.config
        if index in config.lightning_layers:
            hidden, width = config.hidden_size, config.num_attention_heads * config.head_size
            yield layer.copy("attn_qkv.weight", Role.ATTENTION, 3 * width, hidden)
            yield layer.copy("attn_gate.weight", Role.ATTENTION, width, hidden)
            yield layer.copy("attn_norm_2.weight", Role.NORM, width)
            yield layer.copy("attn_output.weight", Role.ATTENTION_OUTPUT, hidden, width)


class LightningMemory(Memory):
    def state(self, layer: int) -> int:
        return F32 * self.heads(layer) * self.head_length("key", layer) ** 2 if self.is_recurrent(layer) else 0

    def activations(self, layer: int) -> int:
        """Each head has decays and scores between all tokens of a batch."""
        lightning = self.heads(layer) * (2 * BATCH + 8 * self.head_length("key", layer))
        return max(super().activations(layer), lightning) + self.heads(layer) * BATCH


class PublishedRope(PartialRope):
    """RoPE over the first `rotary_dim` of each head."""

    config: MiniMaxConfig

    def _dimensions(self, available: int) -> int:
        size = self.config.rotary_size
        if size > available:
            raise unsupported("rotary_dim", size, f"a head has only {available} dimensions")
        if self.rotary_fraction not in (1, size / available):
            reason = f"this model goes by rotary_dim, and rotates {size} of {available} dimensions"
            raise unsupported("partial_rotary_factor", self.rotary_fraction, reason)
        return size

    def remarks(self) -> Iterator[Remark]:
        yield from super().remarks()
        if self.kind != "default":
            yield Remark(
                f"the file follows {self.key}, but the publisher's code never scales RoPE. If in doubt, remove it."
            )


class _MiniMax01(Family[MiniMaxConfig]):
    runtime = Runtime(memory=LightningMemory, in_b9222=False, adapters="with_head", needed_keys=("residual_scale",))
    replacements = MIXTRAL_NAMES
    rope_type: ClassVar[type[Rope]] = Rope

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            Decoder(config),
            self.rope_type(config),
            GroupedAttention(config, layers=layers_except(config.lightning_layers)),
            LightningAttention(config),
            LostSwa(config),
            RoutedExperts(
                config.hidden_size, config.intermediate_size, config.num_local_experts, config.num_experts_per_tok
            ),
        )

    def metadata(self) -> Metadata:
        alphas = [getattr(self.config, key) for key in _ALPHAS]
        if len(set(alphas)) > 1:
            keys = ", ".join(map(self.config.spellings, _ALPHAS))
            raise unsupported(keys, alphas, "llama.cpp has one factor for all residuals")
        return {"residual_scale": alphas[0]}

    def repack(self, output: Output) -> Output:
        """llama.cpp has no beta factors, so each is folded into the last matrix of its block."""
        if output.role is Role.ATTENTION_OUTPUT:
            layer = int(output.name.split(".")[1])
            return output.scaled(self.config.attention_beta(layer))
        return output.scaled(self.config.mlp_beta_factor) if output.role is Role.EXPERT_DOWN else output

    def ignored(self) -> Mapping[str, str]:
        return {r".*\.self_attn\.(slope_rate|(query|key|diagonal)_decay)": "decays that llama.cpp computes itself"}


@listed
class MiniMaxText01(_MiniMax01):
    config_type = MiniMaxText01Config
    own_model = "arch.modeling.minimax_01:build"
    required_settings = {"postnorm": True, "shared_intermediate_size": 0}
    rope_type = PublishedRope

    def parts(self) -> Sequence[Part]:
        heads = self.config.num_attention_heads
        if heads.bit_count() != 1:
            reason = "llama.cpp has the publisher's rates of decay only if it is a power of two"
            raise unsupported("num_attention_heads", heads, reason)
        return super().parts()


@listed
class MiniMax(_MiniMax01):
    config_type = MiniMaxConfig
    unread_settings = {"postnorm": True, "shared_intermediate_size": 0}

    def remarks(self) -> Iterator[Remark]:
        config = self.config
        kinds = [int(index not in config.lightning_layers) for index in range(config.num_hidden_layers)]
        factors = {published: (getattr(config, key), key) for key, published in _PUBLISHED_KEYS.items()}
        yield from UnreadKeys(config, {"attn_type_list": (kinds, "layer_types"), **factors}).remarks()

    def variant(self) -> _MiniMax01:
        """The published weights were trained with `rotary_dim`, whichever class their config names."""
        config = self.config
        if config.rotary_size == config.head_size:
            return self
        family = MiniMaxText01(config)
        warning = Remark(
            f"rotary_dim is {config.rotary_dim}, which the file and the publisher's code follow, but transformers "
            "rotates whole heads. If the model was trained in transformers' class, remove rotary_dim."
        )
        family.config_remarks += (warning, *self.remarks())
        return family
