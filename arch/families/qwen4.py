"""Qwen4 MoE: Qwen3.5 with several residual streams, sparse attention and an n-gram embedding."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from arch.base.component import Part
from arch.base.config import Experts, Heads, Positive, Width, unsupported
from arch.base.family import MtpLayout
from arch.base.mtp import OWN_MODULE
from arch.base.runtime import Runtime
from arch.families.qwen_hybrid import Qwen35Moe, Qwen35MoeConfig
from arch.parts.block_indexer import BlockIndexer, BlockIndexerConfig
from arch.parts.decoder import Decoder
from arch.parts.image_rope import PartialInterleavedRope
from arch.parts.layers import layers_except
from arch.parts.ngrams import NgramConfig, NgramEmbedding
from arch.parts.stream_mtp import GatedMtp
from arch.parts.streams import GatedStreams


class Qwen4MoeConfig(Qwen35MoeConfig, BlockIndexerConfig, NgramConfig):
    num_experts: Experts = 512
    num_experts_per_tok: Experts = 10
    partial_rotary_factor: Positive | None = None
    output_gate_type: str | None = None  # which means hidden_act
    hc_count: Annotated[Heads, Field(gt=1)] = 4
    hc_lowrank: Width = 320


class Qwen4Moe(Qwen35Moe):
    architectures = [
        "Qwen4MoeForCausalLM",
        "Qwen4MoeForConditionalGeneration",
        "Qwen4ExpForCausalLM",
        "Qwen4ExpForConditionalGeneration",
    ]
    model_types = ["qwen4_moe", "qwen4_moe_text", "qwen4_exp", "qwen4_exp_text"]
    gguf_architecture = "qwen4exp"
    runtime = Runtime(in_b9222=False, adapters="with_head", lacks_norms=True, varying_tensors=("ple_",))
    config_type = Qwen4MoeConfig
    config: Qwen4MoeConfig
    required_settings = {"attention_bias": False, "norm_topk_prob": True, "output_gate_type": "sigmoid"}

    def decoder(self) -> Part:
        return Decoder(self.config, has_norms=False)

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            *super().parts(),
            self._streams(),
            BlockIndexer(config, PartialInterleavedRope(config).dimensions, layers_except(config.linear_layers)),
            *self._ngram_embeddings(),
        )

    def _streams(self) -> GatedStreams:
        return GatedStreams(self.config.hidden_size, self.config.hc_count, self.config.hc_lowrank)

    def _ngram_embeddings(self) -> list[Part]:
        config = self.config
        layers = {number - 1 for number in config.ple_layer_ids or ()}
        if len(layers) > 1 or not layers.issubset(config.linear_layers):
            reason = "llama.cpp runs one n-gram embedding, in a layer with linear attention"
            raise unsupported("ple_layer_ids", config.ple_layer_ids, reason)
        return [NgramEmbedding(config, layer, config.hc_count) for layer in layers]

    def mtp_layout(self) -> MtpLayout:
        around = GatedMtp(self.config, self._streams(), PartialInterleavedRope(self.config).theta)
        return replace(OWN_MODULE, replacements=around.replacements, around=around)


FAMILIES = (Qwen4Moe,)
