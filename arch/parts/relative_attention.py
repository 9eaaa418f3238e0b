"""Inkling's attention: a learned bias for each distance in place of RoPE, clipped heads, and short convolutions."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field

from arch.base.component import Part
from arch.base.config import Count, DecoderConfig, Heads, NonNegative, Positions, Positive, Width, aliased, unsupported
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.scope import Scope

_FULL_EVERY = 6


class RelativeAttentionConfig(DecoderConfig):
    """The defaults are Inkling 2's."""

    num_attention_heads: Heads = 48
    num_key_value_heads: Heads = 8
    head_dim: Width = 128
    swa_num_attention_heads: Heads = 48
    swa_num_key_value_heads: Heads = 8
    swa_head_dim: Width = 128
    layer_types: list[Literal["hybrid", "hybrid_sliding"]] | None = None
    local_layer_ids: list[Count] | None = None
    sliding_window_size: Width = aliased(1024, "sliding_window", "sliding_window_size")
    d_rel: Width = 16
    rel_extent: Width = 1024
    log_scaling_n_floor: Positions = 128000
    log_scaling_alpha: NonNegative = 0.1
    qk_l2_clip_threshold: Positive = 22.627416997969522
    rel_l2_clip_threshold: Positive = 8.0
    # llama.cpp runs no others.
    conv_kernel_size: Annotated[int, Field(ge=2, le=64)] = aliased(4, "sconv_kernel_size", "conv_kernel_size")


@dataclass(frozen=True)
class RelativeAttention(Part):
    """Attention, with the norms before it and the convolutions after it and after the MLP."""

    config: RelativeAttentionConfig

    adapted = (
        *("attn_q", "attn_k", "attn_v", "attn_output", "attn_gate"),
        *("attn_sink_proj", "attn_rel", "attn_k_conv_proj", "attn_v_conv_proj"),
    )
    # transformers' name, and then the publisher's.
    replacements = {
        "attn_norm": ("input_layernorm", "attn_norm"),
        "attn_q_inp_norm": ("q_input_layernorm", "q_input_norm"),
        "attn_k_inp_norm": ("k_input_layernorm", "k_input_norm"),
        "attn_v_inp_norm": ("v_input_layernorm", "v_input_norm"),
        "attn_q": ("self_attn.q_proj.linear", "attn.wq_du"),
        "attn_k": ("self_attn.k_proj.linear", "attn.wk_dv"),
        "attn_v": ("self_attn.v_proj.linear", "attn.wv_dv"),
        "attn_output": ("self_attn.o_proj.linear", "attn.wo_ud"),
        "attn_gate": ("self_attn.o_proj.gate_proj", "attn.gate_attn"),
        "attn_sink_proj": ("self_attn.sink_proj", "attn.attn_sink_proj"),
        "attn_q_clip.weight": ("self_attn.q_proj.norm.scale", "attn.q_l2_clip.scale"),
        "attn_rel": ("self_attn.relative_position_bias.linear", "attn.wr_du"),
        "attn_rel_clip.weight": ("self_attn.relative_position_bias.norm.scale", "attn.rel_l2_clip.scale"),
        "attn_rel_bias.weight": ("self_attn.relative_position_bias.proj", "attn.rel_logits_proj.proj"),
        "attn_k_conv": ("self_attn.k_proj.sconv.conv1d", "attn.k_sconv"),
        "attn_v_conv": ("self_attn.v_proj.sconv.conv1d", "attn.v_sconv"),
        "attn_k_taps.weight": ("self_attn.k_proj.sconv.static_weight", "attn.k_sconv.static_w"),
        "attn_v_taps.weight": ("self_attn.v_proj.sconv.static_weight", "attn.v_sconv.static_w"),
        "attn_k_conv_proj.weight": ("self_attn.k_proj.sconv.weight_proj.weight", "attn.k_sconv.weight_proj"),
        "attn_v_conv_proj.weight": ("self_attn.v_proj.sconv.weight_proj.weight", "attn.v_sconv.weight_proj"),
        "attn_post_conv": ("post_attention_convolution.conv1d", "attn_sconv"),
        "ffn_post_conv": ("post_mlp_convolution.conv1d", "mlp_sconv"),
    }

    def __post_init__(self) -> None:
        if not self.config.rms_norm_eps:
            raise unsupported("rms_norm_eps", self.config.rms_norm_eps, "llama.cpp needs it above 0")
        if all(self.slides):
            reason = "llama.cpp needs a full layer, and by default only every sixth is one"
            raise unsupported("layer_types", self.config.layer_types, reason)
        for slides in set(self.slides):
            heads, kv_heads, size = self._heads(slides)
            prefix = "swa_" if slides else ""
            if size == 1:
                raise unsupported(f"{prefix}head_dim", size, "llama.cpp needs at least 2")
            if heads % kv_heads:
                reason = f"it must divide {prefix}num_attention_heads"
                raise unsupported(f"{prefix}num_key_value_heads", kv_heads, reason)

    @cached_property
    def slides(self) -> list[bool]:
        """For each layer, whether it has a window."""
        config = self.config
        if config.layer_types is None:
            return [(index + 1) % _FULL_EVERY > 0 for index in range(config.num_hidden_layers)]
        return [kind == "hybrid_sliding" for kind in config.per_layer("layer_types", config.layer_types)]

    def _heads(self, slides: bool) -> tuple[int, int, int]:
        """The number of query heads, that of key heads, and their size."""
        config = self.config
        if slides:
            return config.swa_num_attention_heads, config.swa_num_key_value_heads, config.swa_head_dim
        return config.num_attention_heads, config.num_key_value_heads, config.head_dim

    def metadata(self) -> Metadata:
        config = self.config
        heads = [self._heads(slides) for slides in self.slides]
        return {
            "attention.head_count": [count for count, _, _ in heads],
            "attention.head_count_kv": [count for _, count, _ in heads],
            "attention.key_length": config.head_dim,
            "attention.value_length": config.head_dim,
            "attention.key_length_swa": config.swa_head_dim,
            "attention.value_length_swa": config.swa_head_dim,
            "attention.sliding_window": config.sliding_window_size,
            "attention.sliding_window_pattern": self.slides,
            "attention.relative_length": config.d_rel,
            "attention.relative_extent": config.rel_extent,
            "attention.relative_clip": config.rel_l2_clip_threshold,
            "attention.qk_clip": config.qk_l2_clip_threshold,
            "attention.log_scale_floor": config.log_scaling_n_floor,
            "attention.log_scale_alpha": config.log_scaling_alpha,
            "rope.dimension_count": 0,
            "shortconv.l_cache": config.conv_kernel_size,
        }

    def remarks(self) -> Iterator[Remark]:
        listed = self.config.local_layer_ids
        if listed is not None and [index in listed for index in range(len(self.slides))] != self.slides:
            yield Remark(
                f"local_layer_ids is {listed!r:.60}, but transformers and the file go by layer_types, in which every "
                "sixth layer is full by default. Give layer_types that agree with it."
            )

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        config = self.config
        slides = self.slides[index]
        hidden = config.hidden_size
        heads, kv_heads, size = self._heads(slides)
        norms = ("attn_norm",) if slides else ("attn_q_inp_norm", "attn_k_inp_norm", "attn_v_inp_norm")
        for norm in norms:
            yield layer.copy(f"{norm}.weight", Role.NORM, hidden)
        yield layer.copy("attn_q.weight", Role.ATTENTION, heads * size, hidden)
        yield layer.copy("attn_q_clip.weight", Role.CONSTANT, heads, size)
        for module, role in (("attn_k", Role.ATTENTION), ("attn_v", Role.ATTENTION_VALUE)):
            yield layer.copy(f"{module}.weight", role, kv_heads * size, hidden)
            if slides:
                yield layer.convolution(f"{module}_conv.weight", kv_heads * size, config.conv_kernel_size)
            else:
                yield from self._dynamic_convolution(layer, module)
        yield from self._position_bias(layer, heads, config.sliding_window_size if slides else config.rel_extent)
        yield layer.copy("attn_sink_proj.weight", Role.ATTENTION, heads, hidden)
        yield layer.copy("attn_gate.weight", Role.ATTENTION, heads * size, hidden)
        yield layer.copy("attn_output.weight", Role.ATTENTION_OUTPUT, hidden, heads * size)
        yield layer.convolution("attn_post_conv.weight", hidden, config.conv_kernel_size)
        yield layer.convolution("ffn_post_conv.weight", hidden, config.conv_kernel_size)

    def _position_bias(self, layer: Scope, heads: int, distances: int) -> Iterator[Output]:
        size = self.config.d_rel
        yield layer.copy("attn_rel.weight", Role.ATTENTION, heads * size, self.config.hidden_size)
        yield layer.copy("attn_rel_clip.weight", Role.CONSTANT, heads, size)
        table = layer.source("attn_rel_bias.weight", size, distances)
        yield layer.output("attn_rel_bias.weight", Role.CONSTANT, table.transpose())

    def _dynamic_convolution(self, layer: Scope, module: str) -> Iterator[Output]:
        """Its fixed taps are stored as rows, the newest token's first. A projection of the input adds to them."""
        config, kernel = self.config, self.config.conv_kernel_size
        taps = layer.source(f"{module}_taps.weight", kernel, config.kv_heads * config.head_dim)
        yield layer.output(f"{module}_conv.weight", Role.CONSTANT, taps.take(0, range(kernel)[::-1]).transpose())
        yield layer.copy(f"{module}_conv_proj.weight", Role.ATTENTION, config.kv_heads * kernel, config.hidden_size)
