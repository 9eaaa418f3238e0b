"""gpt-oss: attention sinks, alternating windows, and biases everywhere."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pydantic import Field

from arch.base.component import Part
from arch.base.config import (
    Experts,
    Heads,
    Layers,
    NonNegative,
    Positions,
    Positive,
    RopeSection,
    VocabularySize,
    Width,
    aliased,
)
from arch.base.family import Family
from arch.base.memory import Memory
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope
from arch.families import listed
from arch.parts.attention import AttentionSinks, GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.mlp import PROJECTIONS
from arch.parts.moe import RoutedExperts, expert_names, has_linear_layers
from arch.parts.rope import Rope
from arch.parts.swa import MixedSwaConfig, SwaConfig
from arch.repack import Repacker, zeros


def _published_yarn() -> RopeSection:
    return RopeSection(rope_type="yarn", factor=32, original_max_position_embeddings=4096, truncate=False)


class GptOssConfig(MixedSwaConfig):
    vocab_size: VocabularySize = 201088
    hidden_size: Width = 2880
    intermediate_size: Width = 2880
    num_hidden_layers: Layers = 36
    num_attention_heads: Heads = 64
    num_key_value_heads: Heads | None = 8
    head_dim: Width | None = 64
    max_position_embeddings: Positions = 131072
    rms_norm_eps: NonNegative = 1e-5
    attention_bias: bool = True
    rope_theta: Positive = 150000.0
    rope_parameters: RopeSection = Field(default_factory=_published_yarn)
    sliding_window: Positions | None = 128
    num_local_experts: Experts = aliased(128, "num_experts", "num_local_experts")
    num_experts_per_tok: Experts = 4

    def sliding_by_default(self) -> Sequence[int]:
        return range(0, self.num_hidden_layers, 2)


@dataclass(frozen=True)
class AlternatingSwa(Part):
    """A window that the runtime applies to the even layers, unless the file lists others."""

    config: SwaConfig

    @property
    def _needs_list(self) -> bool:
        return list(self.config.sliding_layers) not in ([], list(range(0, self.config.num_hidden_layers, 2)))

    def metadata(self) -> Metadata:
        config = self.config
        # The runtime needs a window in some layer. One as long as the context hides nothing.
        window = config.sliding_window if config.sliding_layers else None
        metadata: Metadata = {"attention.sliding_window": window or config.max_position_embeddings}
        if self._needs_list:
            metadata["attention.sliding_window_pattern"] = config.window_pattern
        return metadata

    def remarks(self) -> Iterator[Remark]:
        if self._needs_list:
            yield Remark(
                "layer_types does not alternate from a sliding layer: llama.cpp b9222 and older assume that it does",
                is_warning=False,
            )


@dataclass(frozen=True)
class ZeroOutputBias(Part):
    """The runtime insists on a bias after attention, even where the model has none."""

    config: GptOssConfig

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if not self.config.attention_bias:
            yield layer.output("attn_output.bias", Role.BIAS, zeros(self.config.hidden_size))


class InterleavedExperts(RoutedExperts):
    """Where gate and up are one matrix, they alternate row by row.

    Matrices are [out, in], except the unquantised ones of transformers.
    """

    replacements = {
        "ffn_gate_inp": ("mlp.router", "mlp.router.linear"),
        "gate_up.weight": "mlp.experts.gate_up_proj",
        "gate_up.blocks": "mlp.experts.gate_up_proj_blocks",
        "gate_up.bias": "mlp.experts.gate_up_proj_bias",
        "down.weight": "mlp.experts.down_proj",
        "down.blocks": "mlp.experts.down_proj_blocks",
        "down.bias": "mlp.experts.down_proj_bias",
        **{name: templates for name, templates in expert_names("mlp").items() if name.endswith("_exp")},
        # mlx-lm's.
        **{f"ffn_{projection}_exps": f"mlp.experts.{projection}_proj" for projection in PROJECTIONS},
    }

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield from layer.linear("ffn_gate_inp", Role.ROUTER, self.count, self.hidden, bias=True)
        for projection in PROJECTIONS:
            weight, bias = self._weight_and_bias(layer, projection)
            role = Role.EXPERT_DOWN if projection == "down" else Role.EXPERT
            yield layer.output(f"ffn_{projection}_exps.weight", role, weight)
            yield layer.output(f"ffn_{projection}_exps.bias", Role.BIAS, bias)

    def _weight_and_bias(self, layer: Scope, projection: str) -> tuple[Repacker, Repacker]:
        rows, columns = (self.hidden, self.width) if projection == "down" else (self.width, self.hidden)
        if layer.has("ffn_gate_exps.weight") or layer.has("ffn_up_exps.weight"):
            weight = layer.source(f"ffn_{projection}_exps.weight", self.count, rows, columns)
            return weight, layer.source(f"ffn_{projection}_exps.bias", self.count, rows)
        if projection == "down" or has_linear_layers(layer, "gate", "up"):
            return self._stacked(layer, projection, rows, columns)
        weights, biases = self._stacked(layer, "gate_up", 2 * rows, columns)
        first = 0 if projection == "gate" else 1
        return weights.slice(1, first, 2 * rows, 2), biases.slice(1, first, 2 * rows, 2)

    def _stacked(self, layer: Scope, module: str, rows: int, columns: int) -> tuple[Repacker, Repacker]:
        if has_linear_layers(layer, *PROJECTIONS, "gate_up"):
            weights = self._one_by_one(layer, f"ffn_{module}_exp.weight", rows, columns)
            return weights, self._one_by_one(layer, f"ffn_{module}_exp.bias", rows)
        bias = layer.source(f"{module}.bias", self.count, rows)
        if layer.has(f"{module}.blocks"):
            return layer.source(f"{module}.blocks", self.count, rows, columns), bias
        return layer.source(f"{module}.weight", self.count, columns, rows).transpose(), bias


class GptOssMemory(Memory):
    window_period = 2


@listed
class GptOss(Family[GptOssConfig]):
    runtime = Runtime(
        memory=GptOssMemory,
        in_b9222=True,
        b9222_window_period=2,
        adapters="with_head",
        needed_keys=("attention.sliding_window", "expert_feed_forward_length"),
        unread_keys=("rope.scaling.yarn_truncate",),
    )
    config_type = GptOssConfig
    required_settings = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}
    unread_settings = {"hidden_act": "silu"}
    untransposed_names = ("mlp.experts.gate_up_proj_blocks", "mlp.experts.down_proj_blocks")

    def parts(self) -> Sequence[Part]:
        config = self.config
        count, used = config.num_local_experts, config.num_experts_per_tok
        return (
            Decoder(config, activations=(config.hidden_act,), ffn_norm="post_attention_norm", needs_head=True),
            Rope(config),
            GroupedAttention(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias),
            AttentionSinks(config.num_attention_heads),
            ZeroOutputBias(config),
            AlternatingSwa(config),
            InterleavedExperts(config.hidden_size, config.intermediate_size, count, used),
        )
