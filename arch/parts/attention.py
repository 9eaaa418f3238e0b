"""Multi-head attention (MHA) and grouped-query attention (GQA), in which several query heads share a key and value
head.

llama.cpp runs both with `build_attn`. Attention sinks and output gates, which any attention may have, are here too.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, Literal

from arch.base.component import Part
from arch.base.config import DecoderConfig, unsupported
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.scope import Scope
from arch.parts.layers import EVERY_LAYER
from arch.repack import interleaved_order, reorder_heads


@dataclass(frozen=True)
class GroupedAttention(Part):
    config: DecoderConfig
    _: KW_ONLY
    # What the checkpoint has.
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["per_head", "whole"] | None = None
    gated: bool = False  # each head of q_proj is followed by its output gate
    value_size: int | None = None  # if that is not the head size
    layers: Container[int] = EVERY_LAYER
    # What the GGUF architecture demands.
    interleave: bool = False  # it rotates adjacent pairs, where the checkpoint rotates halves
    square: bool = False  # all heads together are as wide as the model
    ungrouped: bool = False  # every query head has its own key and value head

    adapted: ClassVar[Sequence[str]] = ("attn_q", "attn_k", "attn_v", "attn_output")
    scaled = adapted
    replacements = {
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
    }

    def __post_init__(self) -> None:
        config = self.config
        if config.num_attention_heads % config.kv_heads:
            raise unsupported("num_key_value_heads", config.kv_heads, "it must divide num_attention_heads")
        if self.square and config.num_attention_heads * config.head_size != config.hidden_size:
            raise unsupported("head_dim", config.head_size, "llama.cpp needs hidden_size / num_attention_heads here")

    @property
    def _copies(self) -> int:
        """How often each key and value head is written."""
        return self.config.num_attention_heads // self.config.kv_heads if self.ungrouped else 1

    def metadata(self) -> Metadata:
        return {
            "attention.head_count": self.config.num_attention_heads,
            "attention.head_count_kv": self.config.kv_heads * self._copies,
            "attention.key_length": self.config.head_size,
            "attention.value_length": self.value_size or self.config.head_size,
        }

    def remarks(self) -> Iterator[Remark]:
        if self._copies > 1:
            yield Remark(
                f"num_key_value_heads is {self.config.kv_heads}, but llama.cpp has no grouped queries for this model: "
                f"each head is written {self._copies} times, which is exact and enlarges the KV cache",
                is_warning=False,
            )

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index not in self.layers:
            return
        config = self.config
        hidden, size, bias = config.hidden_size, config.head_size, self.qkv_bias
        width, kv_width = config.num_attention_heads * size, config.kv_heads * size
        queries = layer.linear("attn_q", Role.ATTENTION, width * (2 if self.gated else 1), hidden, bias=bias)
        keys = layer.linear("attn_k", Role.ATTENTION, kv_width, hidden, bias=bias)
        if self.qk_norm:
            is_whole = self.qk_norm == "whole"
            queries.append(layer.copy("attn_q_norm.weight", Role.NORM, width if is_whole else size))
            keys.append(layer.copy("attn_k_norm.weight", Role.NORM, kv_width if is_whole else size))
        yield from map(self._rotated, queries)
        yield from map(self._repeated, map(self._rotated, keys))
        value_size = self.value_size or size
        values = layer.linear("attn_v", Role.ATTENTION_VALUE, config.kv_heads * value_size, hidden, bias=bias)
        yield from map(self._repeated, values)
        columns = config.num_attention_heads * value_size
        yield from layer.linear("attn_output", Role.ATTENTION_OUTPUT, hidden, columns, bias=self.output_bias)

    def _rotated(self, output: Output) -> Output:
        if not self.interleave:
            return output
        order = interleaved_order(self.config.head_size)
        return replace(output, repacker=reorder_heads(output.repacker, order))

    def _repeated(self, output: Output) -> Output:
        if self._copies == 1 or (output.role is Role.NORM and self.qk_norm == "per_head"):
            return output
        owners = [head // self._copies for head in range(self.config.num_attention_heads)]
        return replace(output, repacker=output.repacker.take_blocks(0, self.config.head_size, owners))


@dataclass(frozen=True)
class AttentionSinks(Part):
    """Attention sinks: a logit for each head, which takes part in the softmax and brings no value.

    In llama.cpp, see `ggml_soft_max_add_sinks`.
    """

    heads: int
    layers: Container[int] = EVERY_LAYER

    replacements = {"attn_sinks.weight": "self_attn.sinks"}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index in self.layers:
            yield layer.copy("attn_sinks.weight", Role.BIAS, self.heads)


@dataclass(frozen=True)
class AttentionGate(Part):
    """A gate on the heads' outputs. `width` is the number of heads, or of all their elements."""

    hidden: int
    width: int
    layers: Container[int] = EVERY_LAYER
    _: KW_ONLY
    biases: int = 0  # how many it has

    adapted: ClassVar[Sequence[str]] = ("attn_gate",)
    replacements = {"attn_gate": ("self_attn.gate_proj", "self_attn.g_proj")}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index not in self.layers:
            return
        yield layer.copy("attn_gate.weight", Role.ATTENTION, self.width, self.hidden)
        if self.biases:
            yield layer.copy("attn_gate.bias", Role.BIAS, self.biases)


@dataclass(frozen=True)
class LayerwiseAttention(Part):
    """Grouped attention whose numbers of heads differ from layer to layer."""

    attention: GroupedAttention  # what all layers have in common
    heads: Sequence[int]
    kv_heads: Sequence[int]
    key: str  # of config.json, to blame for the numbers
    gates_per_head: int = 0

    adapted = (*GroupedAttention.adapted, *AttentionGate.adapted)
    scaled = GroupedAttention.scaled
    replacements = {**GroupedAttention.replacements, **AttentionGate.replacements}

    def __post_init__(self) -> None:
        for heads, kv_heads in zip(self.heads, self.kv_heads, strict=True):
            if heads % kv_heads:
                raise unsupported(self.key, (heads, kv_heads), "each layer's KV heads must divide its heads")

    def metadata(self) -> Metadata:
        counts: Metadata = {"attention.head_count": self.heads, "attention.head_count_kv": self.kv_heads}
        return self.attention.metadata() | counts

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        heads, config = self.heads[index], self.attention.config
        counts = {"num_attention_heads": heads, "num_key_value_heads": self.kv_heads[index]}
        yield from replace(self.attention, config=config.model_copy(update=counts)).layer_tensors(layer, index)
        if self.gates_per_head:
            yield from AttentionGate(config.hidden_size, heads * self.gates_per_head).layer_tensors(layer, index)
