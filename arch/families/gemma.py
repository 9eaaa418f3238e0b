"""Gemma 4. Its mixture runs routed experts beside the dense MLP of each layer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from arch.base.component import Part
from arch.base.config import Count, Experts, Layers, Positions, Positive, VocabularySize, Width, aliased, unsupported
from arch.base.family import Family
from arch.base.output import Metadata, Output, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope
from arch.parts.decoder import Decoder, Norms
from arch.parts.experts import FusedExperts, expert_names
from arch.parts.gemma_attention import GemmaAttention, GemmaAttentionConfig
from arch.parts.gemma_rope import GemmaRope
from arch.parts.layers import layers_from
from arch.parts.mlp import DenseMlp


class Gemma4Config(GemmaAttentionConfig):
    vocab_size: VocabularySize = 262144
    hidden_size: Width = 2304
    intermediate_size: Width = 9216
    num_hidden_layers: Layers = 30
    hidden_act: str = aliased("gelu_pytorch_tanh", "hidden_activation")
    max_position_embeddings: Positions = 131072
    tie_word_embeddings: bool = True
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: Literal["all", "vision"] | None = None
    use_double_wide_mlp: bool = False  # in the layers that share keys
    hidden_size_per_layer_input: Count = 256
    vocab_size_per_layer_input: Count = 262144
    enable_moe_block: bool = False
    num_experts: Experts | None = None
    top_k_experts: Experts | None = None
    moe_intermediate_size: Width | None = None


class ScaledExperts(FusedExperts):
    """The router scales its input by channel, and each expert's output."""

    scaled = ()  # those names hold the scales below
    replacements = {
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        **expert_names(""),
    }

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield from super().layer_tensors(layer, index)
        yield layer.copy("ffn_gate_inp.scale", Role.CONSTANT, self.hidden)
        yield layer.copy("ffn_down_exps.scale", Role.CONSTANT, self.count)


@dataclass(frozen=True)
class LayerInputs(Part):
    """A small embedding of the token for each layer."""

    config: Gemma4Config

    adapted = ("inp_gate", "proj")
    replacements = {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    }

    def __post_init__(self) -> None:
        if (rows := self.config.vocab_size_per_layer_input) < self.config.vocab_size:
            raise unsupported("vocab_size_per_layer_input", rows, "llama.cpp needs a row for every token")

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        config = self.config
        name = "per_layer_token_embd.weight"
        width = config.num_hidden_layers * config.hidden_size_per_layer_input
        table = model.source(name, config.vocab_size_per_layer_input, width)
        yield model.output(name, Role.EMBEDDING, table.slice(0, 0, config.vocab_size))
        yield model.copy("per_layer_model_proj.weight", Role.MLP, width, config.hidden_size)
        yield model.copy("per_layer_proj_norm.weight", Role.NORM, config.hidden_size_per_layer_input)

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        hidden, width = self.config.hidden_size, self.config.hidden_size_per_layer_input
        yield layer.copy("inp_gate.weight", Role.MLP, width, hidden)
        yield layer.copy("proj.weight", Role.MLP, hidden, width)
        yield layer.copy("post_norm.weight", Role.NORM, hidden)


class LayerScale(Part):
    replacements = {"layer_output_scale.weight": "layer_scalar"}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield layer.copy("layer_output_scale.weight", Role.CONSTANT, 1)


class Gemma4(Family[Gemma4Config]):
    architectures = ["Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"]
    model_types = ["gemma4", "gemma4_text"]
    gguf_architecture = "gemma4"
    runtime = Runtime(
        in_b9222=True,
        adapters="with_head",
        values_from_keys=True,
        own_scales=("ffn_gate_inp.scale", "ffn_down_exps.scale"),
        has_f16_activation=True,
    )
    config_type = Gemma4Config
    required_settings = {"attention_bias": False}

    replacements = {
        # By its whole name, or the decoder's entry would stand in for a missing tensor.
        "ffn_norm.weight": "pre_feedforward_layernorm.weight",
        "post_ffw_norm": "post_feedforward_layernorm",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    }

    def parts(self) -> Sequence[Part]:
        config, hidden = self.config, self.config.hidden_size
        if config.use_bidirectional_attention == "all":
            raise unsupported("use_bidirectional_attention", "all", "llama.cpp's gemma4 is causal over text")
        return (
            Decoder(config, activations=("gelu_pytorch_tanh", "gelu_new")),
            Norms(hidden, ("post_attention_norm", "post_ffw_norm")),
            LayerScale(),
            GemmaRope(config),
            GemmaAttention(config),
            DenseMlp(hidden, config.intermediate_size, range(config.layers_with_keys)),
            DenseMlp(hidden, self._late_width, layers_from(config.layers_with_keys)),
            *self.optional_parts(),
        )

    def optional_parts(self) -> Sequence[Part]:
        config = self.config
        return (
            *(self._mixture() if config.enable_moe_block else ()),
            *([LayerInputs(config)] if config.hidden_size_per_layer_input else ()),
        )

    @property
    def _late_width(self) -> int:
        return self.config.intermediate_size * (2 if self.config.use_double_wide_mlp else 1)

    def _mixture(self) -> Sequence[Part]:
        config = self.config
        width, count, used = config.moe_intermediate_size, config.num_experts, config.top_k_experts
        if not (width and count and used and used <= count):
            reason = "it needs moe_intermediate_size, num_experts, and a top_k_experts no larger than that"
            raise unsupported("enable_moe_block", True, reason)
        return (
            ScaledExperts(config.hidden_size, width, count, used),
            Norms(config.hidden_size, ("post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2")),
        )

    def metadata(self) -> Metadata:
        config = self.config
        widths = [config.intermediate_size] * config.layers_with_keys + [self._late_width] * config.num_kv_shared_layers
        return {
            "feed_forward_length": widths if len(set(widths)) > 1 else widths[0],
            "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
            "final_logit_softcapping": config.final_logit_softcapping or 0.0,  # left out, the runtime would take 30
        }

    def ignored(self) -> Mapping[str, str]:
        sharing = "|".join(map(str, range(self.config.layers_with_keys, self.config.num_hidden_layers)))
        return {rf"model\.layers\.({sharing})\.self_attn\.[kv]_(proj|norm)\..*": "keys of layers that share another's"}


class Gemma4UnifiedConfig(Gemma4Config):
    max_position_embeddings: Positions = 262144
    sliding_window: Positions = 1024
    use_bidirectional_attention: Literal["all", "vision"] | None = "vision"
    hidden_size_per_layer_input: Count = 0


class Gemma4Unified(Gemma4):
    """Gemma 4 12B, whose class has neither experts nor an embedding for each layer."""

    architectures = ["Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration"]
    model_types = ["gemma4_unified", "gemma4_unified_text"]
    config_type = Gemma4UnifiedConfig
    unread_settings = {"enable_moe_block": False, "hidden_size_per_layer_input": 0}

    def optional_parts(self) -> Sequence[Part]:
        return ()

    def metadata(self) -> Metadata:
        return super().metadata() | {"embedding_length_per_layer_input": 0}


FAMILIES = (Gemma4, Gemma4Unified)
