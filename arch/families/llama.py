"""Llama 1 to 3, and the many models that share its class."""

from collections.abc import Sequence

from arch.config import DecoderConfig
from arch.family import Family, Part
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.mlp import DenseMlp
from arch.parts.rope import Rope

LLAMA_ROPE_KINDS = ("linear", "dynamic", "yarn", "llama3")


class LlamaConfig(DecoderConfig):
    mlp_bias: bool = False


class Llama(Family[LlamaConfig]):
    architectures = ["LlamaForCausalLM", "LLaMAForCausalLM"]
    model_types = ["llama"]
    gguf_architecture = "llama"
    config_type = LlamaConfig

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            Decoder(config),
            Rope(config, config.head_size, LLAMA_ROPE_KINDS),
            GroupedAttention(config, interleave=True),
            DenseMlp(config.hidden_size, config.intermediate_size, bias=config.mlp_bias),
        )
