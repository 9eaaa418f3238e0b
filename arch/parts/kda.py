"""Kimi delta attention: linear attention with a forget gate for each channel."""

from collections.abc import Container, Iterator
from dataclasses import dataclass

from arch.family import Part
from arch.output import Metadata, Output, Role
from arch.repack import Repacker
from arch.scope import Scope

_STREAMS = "qkv"


def _in_forget_gate(name: str) -> tuple[str, str]:
    """The publisher's name and transformers'."""
    return f"self_attn.{name}", f"self_attn.forget_gate.{name}"


@dataclass(frozen=True)
class KimiDeltaAttention(Part):
    hidden: int
    heads: int
    head_size: int
    kernel: int
    layers: Container[int]

    replacements = {
        **{f"attn_{stream}": f"self_attn.{stream}_proj" for stream in _STREAMS},
        **{f"ssm_conv1d_{stream}": f"self_attn.{stream}_conv1d" for stream in _STREAMS},
        "ssm_conv1d": "self_attn.conv1d",
        "ssm_f_a": _in_forget_gate("f_a_proj"),
        "ssm_f_b": _in_forget_gate("f_b_proj"),
        "ssm_a": _in_forget_gate("A_log"),
        "ssm_dt.bias": _in_forget_gate("dt_bias"),
        "ssm_beta": "self_attn.b_proj",
        "ssm_g_a": "self_attn.g_a_proj",
        "ssm_g_b": "self_attn.g_b_proj",
        "ssm_norm": "self_attn.o_norm",
        "attn_output": "self_attn.o_proj",
    }

    def metadata(self) -> Metadata:
        return {"ssm.conv_kernel": self.kernel, "kda.head_dim": self.head_size}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index not in self.layers:
            return
        hidden, width = self.hidden, self.heads * self.head_size
        for stream in _STREAMS:
            role = Role.ATTENTION_VALUE if stream == "v" else Role.ATTENTION
            yield layer.copy(f"attn_{stream}.weight", role, width, hidden)
            yield layer.output(f"ssm_conv1d_{stream}.weight", Role.CONSTANT, self._convolution(layer, stream))
        for gate in ("f", "g"):
            yield layer.copy(f"ssm_{gate}_a.weight", Role.ATTENTION, self.head_size, hidden)
            yield layer.copy(f"ssm_{gate}_b.weight", Role.ATTENTION, width, self.head_size)
        decay = layer.source("ssm_a", 1, 1, self.heads, 1).reshape(self.heads, 1)
        yield layer.output("ssm_a", Role.CONSTANT, decay.exp().scale(-1))
        yield layer.copy("ssm_dt.bias", Role.BIAS, width)
        yield layer.copy("ssm_beta.weight", Role.ATTENTION, self.heads, hidden)
        yield layer.copy("ssm_norm.weight", Role.NORM, self.head_size)
        yield layer.copy("attn_output.weight", Role.ATTENTION_OUTPUT, hidden, width)

    def _convolution(self, layer: Scope, stream: str) -> Repacker:
        width = self.heads * self.head_size
        if not layer.has("ssm_conv1d.weight"):
            return layer.source(f"ssm_conv1d_{stream}.weight", width, 1, self.kernel)
        start = _STREAMS.index(stream) * width
        return layer.source("ssm_conv1d.weight", len(_STREAMS) * width, 1, self.kernel).slice(0, start, start + width)
