"""gpt-oss: attention sinks, alternating windows, and biases everywhere."""

from collections.abc import Iterator, Sequence

from pydantic import Field

from arch.config import (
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
from arch.family import Family, Part
from arch.output import Output, Role
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.experts import RoutedExperts
from arch.parts.rope import Rope
from arch.parts.window import AlternatingWindow, MixedWindowConfig
from arch.repack import Repacker, zeros
from arch.scope import Scope


def _published_yarn() -> RopeSection:
    return RopeSection(rope_type="yarn", factor=32, original_max_position_embeddings=4096, truncate=False)


class GptOssConfig(MixedWindowConfig):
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


class SinkAttention(GroupedAttention):
    replacements = {**GroupedAttention.replacements, "attn_sinks.weight": "self_attn.sinks"}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield from super().layer_tensors(layer, index)
        yield layer.copy("attn_sinks.weight", Role.BIAS, self.config.num_attention_heads)
        if not self.output_bias:  # the runtime insists on one
            yield layer.output("attn_output.bias", Role.BIAS, zeros(self.config.hidden_size))


class InterleavedExperts(RoutedExperts):
    """Gate and up alternate row by row. MXFP4 matrices are [out, in], and unquantised ones [in, out]."""

    replacements = {
        "ffn_gate_inp": "mlp.router",
        "gate_up.weight": "mlp.experts.gate_up_proj",
        "gate_up.blocks": "mlp.experts.gate_up_proj_blocks",
        "gate_up.bias": "mlp.experts.gate_up_proj_bias",
        "down.weight": "mlp.experts.down_proj",
        "down.blocks": "mlp.experts.down_proj_blocks",
        "down.bias": "mlp.experts.down_proj_bias",
    }

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield from layer.linear("ffn_gate_inp", Role.ROUTER, self.count, self.hidden, bias=True)
        rows = 2 * self.width
        weight = self._matrices(layer, "gate_up", rows, self.hidden)
        bias = layer.source("gate_up.bias", self.count, rows)
        for first, projection in enumerate(("gate", "up")):
            yield layer.output(f"ffn_{projection}_exps.weight", Role.EXPERT, weight.slice(1, first, rows, 2))
            yield layer.output(f"ffn_{projection}_exps.bias", Role.BIAS, bias.slice(1, first, rows, 2))
        down = self._matrices(layer, "down", self.hidden, self.width)
        yield layer.output("ffn_down_exps.weight", Role.EXPERT_DOWN, down)
        yield layer.output("ffn_down_exps.bias", Role.BIAS, layer.source("down.bias", self.count, self.hidden))

    def _matrices(self, layer: Scope, module: str, rows: int, columns: int) -> Repacker:
        if layer.has(f"{module}.blocks"):
            return layer.source(f"{module}.blocks", self.count, rows, columns)
        return layer.source(f"{module}.weight", self.count, columns, rows).transpose()


class GptOss(Family[GptOssConfig]):
    architectures = ["GptOssForCausalLM"]
    model_types = ["gpt_oss"]
    gguf_architecture = "gpt-oss"
    config_type = GptOssConfig
    required_settings = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}

    def parts(self) -> Sequence[Part]:
        config = self.config
        count, used = config.num_local_experts, config.num_experts_per_tok
        return (
            Decoder(config, ffn_norm="post_attention_norm", needs_head=True),
            Rope(config),
            SinkAttention(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias),
            AlternatingWindow(config),
            InterleavedExperts(config.hidden_size, config.intermediate_size, count, used),
        )


FAMILIES = (GptOss,)
