"""Llama 1 to 3, and the many models that share its class."""

from collections.abc import Sequence

from arch.base.component import Part
from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.base.runtime import Runtime
from arch.families import listed
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.mlp import DenseMlp
from arch.parts.rope import COMMON_KINDS, Rope

LLAMA_KINDS = (*COMMON_KINDS, "llama3", "longrope")


def llama_attention(config: DecoderConfig, bias: bool = False) -> tuple[Part, ...]:
    """The decoder of `llama` and of the architectures derived from it, up to its MLPs."""
    return (
        Decoder(config),
        Rope(config, kinds=LLAMA_KINDS),
        GroupedAttention(config, interleave=True, qkv_bias=bias, output_bias=bias),
    )


class LlamaConfig(DecoderConfig):
    mlp_bias: bool = False

    ignores_rotary_fraction = True


@listed
class Llama(Family[LlamaConfig]):
    runtime = Runtime(
        in_b9222=True, in_ollama="proven", adapters="with_head", layers_of_70b=80, is_70b_only_if_grouped=True
    )
    config_type = LlamaConfig

    def parts(self) -> Sequence[Part]:
        config = self.config
        mlp = DenseMlp(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        return *llama_attention(config, config.attention_bias), mlp
