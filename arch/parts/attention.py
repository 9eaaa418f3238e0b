"""Multi-head and grouped-query attention."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from arch.config import DecoderConfig, unsupported
from arch.family import Part
from arch.output import Metadata, Output, Role
from arch.parts.rope import interleaved_order
from arch.scope import Scope


@dataclass(frozen=True)
class GroupedAttention(Part):
    config: DecoderConfig
    # Whether the GGUF architecture rotates adjacent pairs, where transformers rotates halves.
    interleave: bool

    replacements = {
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
    }

    def __post_init__(self) -> None:
        if self.config.num_attention_heads % self.config.kv_heads:
            raise unsupported("num_key_value_heads", self.config.kv_heads, "it must divide num_attention_heads")

    def metadata(self) -> Metadata:
        return {
            "attention.head_count": self.config.num_attention_heads,
            "attention.head_count_kv": self.config.kv_heads,
            "attention.key_length": self.config.head_size,
            "attention.value_length": self.config.head_size,
        }

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        config = self.config
        hidden, bias = config.hidden_size, config.attention_bias
        queries, keys = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size
        yield from map(self._rotated, layer.linear("attn_q", Role.ATTENTION, queries, hidden, bias=bias))
        yield from map(self._rotated, layer.linear("attn_k", Role.ATTENTION, keys, hidden, bias=bias))
        yield from layer.linear("attn_v", Role.ATTENTION_VALUE, keys, hidden, bias=bias)
        yield from layer.linear("attn_output", Role.ATTENTION_OUTPUT, hidden, queries, bias=bias)

    def _rotated(self, output: Output) -> Output:
        if not self.interleave:
            return output
        size = self.config.head_size
        rows, *columns = shape = output.repacker.shape
        heads = output.repacker.reshape(rows // size, size, *columns)
        return replace(output, repacker=heads.take(1, interleaved_order(size)).reshape(*shape))
