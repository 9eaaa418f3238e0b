"""Gated DeltaNet (GDN): linear attention by the delta rule, in the layers between those with full attention.

In llama.cpp, see `llm_build_delta_net_base` and `ggml_gated_delta_net`.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

from arch.base.component import Part
from arch.base.config import DecoderConfig, Heads, Layers, Width, unsupported
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.scope import Scope
from arch.parts.layers import all_but_every, layers_of
from arch.parts.mla import LARGEST_HARMLESS_EPSILON
from arch.repack import Repacker

# Publishers and transformers each have their own name for attention behind an indexer.
_LayerType = Literal[
    "linear_attention", "full_attention", "indexed_attention", "deepseek_sparse_attention", "qwen_sparse_attention"
]


class HybridConfig(DecoderConfig):
    """Which layers of a hybrid model have linear attention."""

    layer_types: list[_LayerType] | None = None
    linear_conv_kernel_dim: Width = 4

    pattern_key: ClassVar[str]  # what linear_by_default() reads
    full_layer_type: ClassVar[_LayerType] = "full_attention"  # as transformers calls the other layers by default

    @cached_property
    def linear_layers(self) -> Sequence[int]:
        if self.layer_types is None:
            key, linear = self.pattern_key, self.linear_by_default()
        else:
            key, linear = "layer_types", layers_of("linear_attention", self.per_layer("layer_types", self.layer_types))
        if len(set(linear)) in (0, self.num_hidden_layers):
            reason = (
                f"llama.cpp needs both linear and full attention within num_hidden_layers ({self.num_hidden_layers})"
            )
            raise unsupported(key, getattr(self, key), reason)
        return linear

    @abstractmethod
    def linear_by_default(self) -> Sequence[int]: ...

    def layer_types_with_mtp(self) -> list[str]:
        """`layer_types` with one more entry for the MTP layer, which has full attention."""
        layers = range(self.num_hidden_layers + 1)
        full = next((kind for kind in self.layer_types or () if kind != "linear_attention"), self.full_layer_type)
        return ["linear_attention" if index in self.linear_layers else full for index in layers]

    def linear_between(self, interval: int) -> list[int]:
        """All layers but the last of each `interval`."""
        return all_but_every(interval, self.num_hidden_layers)


class GdnConfig(HybridConfig):
    full_attention_interval: Layers = 4
    linear_key_head_dim: Width = 128
    linear_value_head_dim: Width = 128
    linear_num_key_heads: Heads = 16
    linear_num_value_heads: Heads = 32

    pattern_key = "full_attention_interval"

    def linear_by_default(self) -> Sequence[int]:
        return self.linear_between(self.full_attention_interval)


def l2_norm_remarks(config: DecoderConfig) -> Iterator[Remark]:
    """A warning on the L2 norms' epsilon. They follow a SiLU, so no scale of the weights can make up for it."""
    if config.rms_norm_eps > LARGEST_HARMLESS_EPSILON:
        yield Remark(
            f"rms_norm_eps is {config.rms_norm_eps:g}; llama.cpp applies it to linear attention's queries and keys "
            "too, where transformers uses 1e-6: logits differ slightly"
        )


@dataclass(frozen=True)
class Gdn(Part):
    config: GdnConfig

    adapted = ("attn_qkv", "attn_gate", "ssm_ba", "ssm_beta", "ssm_alpha", "ssm_out")
    replacements = {
        "attn_qkvz": "linear_attn.in_proj_qkvz",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_ba": "linear_attn.in_proj_ba",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    }

    def __post_init__(self) -> None:
        config = self.config
        if config.linear_key_head_dim != self._size:
            raise unsupported("linear_value_head_dim", self._size, "llama.cpp needs it to equal linear_key_head_dim")
        if config.linear_num_value_heads % config.linear_num_key_heads:
            reason = "it must divide linear_num_value_heads"
            raise unsupported("linear_num_key_heads", config.linear_num_key_heads, reason)

    @property
    def _size(self) -> int:
        return self.config.linear_value_head_dim

    @property
    def _heads(self) -> tuple[int, int]:
        """The number of key heads, and that of value heads."""
        return self.config.linear_num_key_heads, self.config.linear_num_value_heads

    @property
    def _interval(self) -> int | None:
        """The period of full attention, if it is regular. Every runtime reads that; only newer ones read a list."""
        linear = list(self.config.linear_layers)
        first_full = next(index for index in range(len(linear) + 1) if index not in linear)
        return first_full + 1 if linear == self.config.linear_between(first_full + 1) else None

    def _pattern(self, layers: int) -> Metadata:
        if interval := self._interval:
            return {"full_attention_interval": interval}
        return {"attention.recurrent_layers": [index in self.config.linear_layers for index in range(layers)]}

    def metadata(self) -> Metadata:
        key_heads, value_heads = self._heads
        return {
            "ssm.conv_kernel": self.config.linear_conv_kernel_dim,
            "ssm.state_size": self._size,
            "ssm.group_count": key_heads,
            "ssm.time_step_rank": value_heads,
            "ssm.inner_size": value_heads * self._size,
            **self._pattern(self.config.num_hidden_layers),
        }

    def mtp_settings(self) -> Mapping[str, object]:
        return {"layer_types": self.config.layer_types_with_mtp()}

    def mtp_metadata(self) -> Metadata:
        return self._pattern(self.config.num_hidden_layers + 1)

    def remarks(self) -> Iterator[Remark]:
        return l2_norm_remarks(self.config)

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index not in self.config.linear_layers:
            return
        key_heads, heads = self._heads
        size, kernel = self._size, self.config.linear_conv_kernel_dim
        channels = (2 * key_heads + heads) * size
        yield from self._projections(layer)
        convolution = layer.source("ssm_conv1d.weight", channels, 1, kernel).reshape(channels, kernel)
        yield layer.output("ssm_conv1d.weight", Role.CONSTANT, self._ordered(convolution, 0, size))
        yield layer.output("ssm_a", Role.CONSTANT, self._ordered(layer.source("ssm_a", heads), 0, 1).exp().scale(-1))
        yield layer.output("ssm_dt.bias", Role.BIAS, self._ordered(layer.source("ssm_dt.bias", heads), 0, 1))
        yield layer.copy("ssm_norm.weight", Role.NORM, size)
        output = layer.source("ssm_out.weight", self.config.hidden_size, heads * size)
        yield layer.output("ssm_out.weight", Role.ATTENTION_OUTPUT, self._ordered(output, 1, size))

    @abstractmethod
    def _projections(self, layer: Scope) -> Iterator[Output]: ...

    def _ordered(self, tensor: Repacker, axis: int, size: int) -> Repacker:
        """Put the value heads, which end the axis with `size` positions each, in the runtime's order."""
        return tensor


class FusedGdn(Gdn):
    """In Qwen3-Next, one projection gives each key head its query, key, values and gates."""

    def _projections(self, layer: Scope) -> Iterator[Output]:
        key_heads, heads = self._heads
        hidden = self.config.hidden_size
        values_per_key = heads // key_heads
        stride = 2 + 2 * values_per_key
        fused = layer.source("attn_qkvz.weight", key_heads * stride * self._size, hidden)

        def blocks(start: int, count: int) -> list[int]:
            return [head * stride + start + offset for head in range(key_heads) for offset in range(count)]

        qkv = blocks(0, 1) + blocks(1, 1) + blocks(2, values_per_key)
        yield layer.output("attn_qkv.weight", Role.ATTENTION, fused.take_blocks(0, self._size, qkv))
        gates = fused.take_blocks(0, self._size, blocks(2 + values_per_key, values_per_key))
        yield layer.output("attn_gate.weight", Role.ATTENTION, gates)
        yield layer.copy("ssm_ba.weight", Role.ATTENTION, 2 * heads, hidden)


class TiledGdn(Gdn):
    """Qwen3.5's GDN, whose value heads must be reordered.

    The checkpoint keeps those of one key head together, but the runtime gives value head i the key head i % count.
    """

    def _projections(self, layer: Scope) -> Iterator[Output]:
        key_heads, heads = self._heads
        blocks_and_sizes = {
            "attn_qkv.weight": (2 * key_heads + heads, self._size),
            "attn_gate.weight": (heads, self._size),
            "ssm_beta.weight": (heads, 1),
            "ssm_alpha.weight": (heads, 1),
        }
        for name, (blocks, size) in blocks_and_sizes.items():
            source = layer.source(name, blocks * size, self.config.hidden_size)
            yield layer.output(name, Role.ATTENTION, self._ordered(source, 0, size))

    def _ordered(self, tensor: Repacker, axis: int, size: int) -> Repacker:
        key_heads, heads = self._heads
        values_per_key = heads // key_heads
        if values_per_key == 1:
            return tensor
        first = tensor.shape[axis] // size - heads  # the blocks of queries and keys stay where they are
        tiled = (
            first + key_head * values_per_key + offset
            for offset in range(values_per_key)
            for key_head in range(key_heads)
        )
        return tensor.take_blocks(axis, size, [*range(first), *tiled])
