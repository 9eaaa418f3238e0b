"""ZAYA's attention: two convolutions over queries and keys, and a value head that lags one token behind."""

from collections.abc import Iterator
from dataclasses import dataclass

from arch.base.component import Part
from arch.base.config import DecoderConfig, Width, unsupported
from arch.base.output import Metadata, Output, Role
from arch.base.scope import Scope
from arch.repack import Concat, Repacker, zeros

_KERNEL = 2
_KV_HEADS = 2


class ConvolvedAttentionConfig(DecoderConfig):
    cca_time0: Width = 2
    cca_time1: Width = 2


@dataclass(frozen=True)
class ConvolvedAttention(Part):
    config: ConvolvedAttentionConfig

    adapted = ("attn_q", "attn_k", "attn_output")  # attn_v joins two modules, which cannot have factors of their own
    replacements = {
        "attn_q": "self_attn.qkv_proj.q_proj",
        "attn_k": "self_attn.qkv_proj.k_proj",
        "attn_v": "self_attn.qkv_proj.v_proj_current",
        "attn_v_delayed": "self_attn.qkv_proj.v_proj_delayed",
        "attn_output": "self_attn.o_proj",
        "ssm_conv1d": "self_attn.qkv_proj.conv_qk_depthwise",
        "cca_conv_grp": "self_attn.qkv_proj.conv_qk_grouped",
        "cca_temp.weight": "self_attn.qk_norm.temp",
    }

    def __post_init__(self) -> None:
        config = self.config
        if config.kv_heads != _KV_HEADS:
            raise unsupported("num_key_value_heads", config.kv_heads, f"llama.cpp runs only with {_KV_HEADS}")
        if config.num_attention_heads % _KV_HEADS:
            raise unsupported("num_attention_heads", config.num_attention_heads, "num_key_value_heads must divide it")
        for key in ("cca_time0", "cca_time1"):
            if getattr(config, key) > _KERNEL:
                raise unsupported(key, getattr(config, key), f"llama.cpp's kernels span {_KERNEL} tokens")

    def metadata(self) -> Metadata:
        return {
            "attention.head_count": self.config.num_attention_heads,
            "attention.head_count_kv": _KV_HEADS,
            "attention.key_length": self.config.head_size,
            "attention.value_length": self.config.head_size,
            "ssm.conv_kernel": _KERNEL,
        }

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        hidden, heads, size = self.config.hidden_size, self.config.num_attention_heads, self.config.head_size
        yield layer.copy("attn_q.weight", Role.ATTENTION, heads * size, hidden)
        yield layer.copy("attn_k.weight", Role.ATTENTION, _KV_HEADS * size, hidden)
        values = tuple(layer.source(f"{module}.weight", size, hidden) for module in ("attn_v", "attn_v_delayed"))
        yield layer.output("attn_v.weight", Role.ATTENTION_VALUE, Concat(values))
        yield layer.copy("attn_output.weight", Role.ATTENTION_OUTPUT, hidden, heads * size)
        yield layer.copy("cca_temp.weight", Role.CONSTANT, _KV_HEADS)
        yield from self._convolutions(layer, heads + _KV_HEADS, size)

    def _convolutions(self, layer: Scope, groups: int, size: int) -> Iterator[Output]:
        config = self.config
        channels = groups * size
        depthwise = _taps(layer.source("ssm_conv1d.weight", channels, 1, config.cca_time0))
        yield layer.output("ssm_conv1d.weight", Role.CONSTANT, depthwise)
        yield layer.copy("ssm_conv1d.bias", Role.BIAS, channels)
        grouped = _taps(layer.source("cca_conv_grp.weight", channels, size, config.cca_time1)).transpose()
        yield layer.output("cca_conv_grp.weight", Role.CONSTANT, grouped.reshape(_KERNEL, groups, size, size))
        yield layer.copy("cca_conv_grp.bias", Role.BIAS, channels)


def _taps(kernel: Repacker) -> Repacker:
    """A row of taps for each pair of channels. A kernel that is too short gives no weight to earlier tokens."""
    outputs, inputs, length = kernel.shape
    rows = kernel.reshape(outputs * inputs, length)
    return rows if length == _KERNEL else Concat((zeros(outputs * inputs, _KERNEL - length), rows), axis=1)
