"""ERNIE 4.5 MoE: softmax routing with a bias on the choice of experts."""

from collections.abc import Iterator, Sequence

from arch.base.component import Part
from arch.base.config import (
    Count,
    DecoderConfig,
    Experts,
    Heads,
    Layers,
    NonNegative,
    Positions,
    Positive,
    VocabularySize,
    Width,
    aliased,
)
from arch.base.family import Family
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope
from arch.families import listed
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.layers import layers_from, leading_count
from arch.parts.mlp import DenseMlp, SharedExperts
from arch.parts.moe import ALL_EXPERTS_USED, RoutedExperts
from arch.parts.rope import Rope

# The runtime's own floor under the sum of a token's expert weights.
_RUNTIME_NORM_MIN = 2.0**-14


class Ernie45MoeConfig(DecoderConfig):
    vocab_size: VocabularySize = 103424
    hidden_size: Width = 2560
    intermediate_size: Width = 12288
    moe_intermediate_size: Width = 1536
    num_hidden_layers: Layers = 28
    num_attention_heads: Heads = 20
    num_key_value_heads: Heads | None = 4
    max_position_embeddings: Positions = 131072
    rms_norm_eps: NonNegative = 1e-5
    tie_word_embeddings: bool = True
    rope_theta: Positive = 500000.0
    moe_num_experts: Experts = aliased(64, "num_experts", "moe_num_experts")
    moe_k: Experts = aliased(6, "num_experts_per_tok", "moe_k")
    moe_num_shared_experts: Count = 2
    moe_layer_start_index: Count = 1
    moe_layer_end_index: int = -1
    moe_layer_interval: Layers = 1
    moe_norm_min: NonNegative = 1e-12

    ignores_rotary_fraction = True

    @property
    def dense_count(self) -> int:
        last = self.num_hidden_layers if self.moe_layer_end_index == -1 else self.moe_layer_end_index
        is_dense = []
        for index in range(self.num_hidden_layers):
            is_in_range = self.moe_layer_start_index <= index <= last
            ends_interval = (index + 1) % self.moe_layer_interval == 0
            is_dense.append(not (is_in_range and ends_interval))
        key = "moe_layer_interval" if self.moe_layer_interval > 1 else "moe_layer_end_index"
        return leading_count(is_dense, key, getattr(self, key))


class BiasedExperts(RoutedExperts):
    replacements = {
        **RoutedExperts.replacements,
        "exp_probs_b.bias": ("mlp.moe_statics.e_score_correction_bias", "mlp.gate.moe_statics.e_score_correction_bias"),
    }

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield from super().layer_tensors(layer, index)
        if index in self.layers:
            bias = layer.source("exp_probs_b.bias", 1, self.count)
            yield layer.output("exp_probs_b.bias", Role.BIAS, bias.reshape(self.count))


@listed
class Ernie45Moe(Family[Ernie45MoeConfig]):
    runtime = Runtime(in_b9222=True, in_ollama="proven", adapters="with_head", unread_keys=("expert_shared_count",))
    config_type = Ernie45MoeConfig
    required_settings = {"use_bias": False}
    unread_settings = {"moe_gate_act": "softmax", "moe_use_aux_free": True, "attention_bias": False}

    def parts(self) -> Sequence[Part]:
        config = self.config
        hidden, width = config.hidden_size, config.moe_intermediate_size
        sparse = layers_from(config.dense_count)
        with_shared = sparse if config.moe_num_shared_experts else ()
        return (
            Decoder(config),
            Rope(config),
            GroupedAttention(config),  # the checkpoint rotates adjacent pairs, as the runtime does
            DenseMlp(hidden, config.intermediate_size, range(config.dense_count)),
            BiasedExperts(hidden, width, config.moe_num_experts, config.moe_k, sparse),
            SharedExperts(hidden, width * config.moe_num_shared_experts, with_shared),
        )

    def metadata(self) -> Metadata:
        config = self.config
        return {
            "leading_dense_block_count": config.dense_count,
            "interleave_moe_layer_step": 1,
            "expert_shared_count": config.moe_num_shared_experts,
            "expert_shared_feed_forward_length": config.moe_intermediate_size * config.moe_num_shared_experts,
        }

    def remarks(self) -> Iterator[Remark]:
        config = self.config
        if config.moe_norm_min <= _RUNTIME_NORM_MIN:
            return
        setting = f"moe_norm_min is {config.moe_norm_min:g}"
        if config.moe_k == config.moe_num_experts and config.moe_norm_min <= 1:
            yield Remark(f"{setting}, which changes nothing: {ALL_EXPERTS_USED}", is_warning=False)
        else:
            yield Remark(
                f"{setting}, but llama.cpp uses {_RUNTIME_NORM_MIN:.2g}: "
                "tokens whose expert weights sum to less than the former differ"
            )
