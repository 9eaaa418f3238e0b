"""PLM: MLA in a small dense model, with squared ReLU in MLPs that have no gate."""

from collections.abc import Iterator, Mapping, Sequence

from arch.base.component import Part
from arch.base.config import Count, Heads, Positions, Positive, VocabularySize, Width, unsupported
from arch.base.family import Family
from arch.base.memory import F32, Memory
from arch.base.output import Output, Remark, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope
from arch.families import listed
from arch.parts.decoder import Decoder
from arch.parts.mla import MlaConfig, MlaRope, UnabsorbedMla
from arch.parts.mlp import UngatedMlp
from arch.parts.rope import rope_section


class PlmConfig(MlaConfig):
    vocab_size: VocabularySize = 151936
    hidden_size: Width = 2048
    intermediate_size: Width = 8192
    num_attention_heads: Heads = 16
    hidden_act: str = "relu2"
    max_position_embeddings: Positions = 4096
    tie_word_embeddings: bool = True
    rope_theta: Positive = 1e5
    q_lora_rank: Count | None = None


class TiedDecoder(Decoder):
    """For a GGUF architecture that always takes the embedding for its head, and fails on a file that has another."""

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        return (output for output in super().model_tensors(model) if output.role is not Role.OUTPUT)


class PlmMemory(Memory):
    def scores(self, layer: int) -> int:
        """Without flash attention, each head has its scores."""
        return super().scores(layer) + F32 * (self.heads(layer) + 1)


@listed
class Plm(Family[PlmConfig]):
    runtime = Runtime(
        in_b9222=True,
        adapters="with_head",
        memory=PlmMemory,
        lacks_gates=True,
        needed_keys=("attention.kv_lora_rank",),
    )
    config_type = PlmConfig
    own_model = "arch.modeling.plm:build"
    required_settings = {"tie_word_embeddings": True, "q_lora_rank": None}
    unread_settings = {"rope_interleave": True}

    def parts(self) -> Sequence[Part]:
        config = self.config
        key, section = rope_section(config)
        if section.kind != "default" and not section.scales_nothing:
            raise unsupported(f"{key}.rope_type", section.kind, "the publisher's code has no scaled RoPE")
        return (
            TiedDecoder(config, activations=("relu2",)),
            MlaRope(config),
            UnabsorbedMla(config),
            UngatedMlp(config.hidden_size, config.intermediate_size),
        )

    def remarks(self) -> Iterator[Remark]:
        text = "llama.cpp aborts on this model with flash attention, which is its default: run it with --flash-attn off"
        yield Remark(text, is_warning=False, run_flags=("--flash-attn", "off"))

    def ignored(self) -> Mapping[str, str]:
        return {r"lm_head\.weight": "a head that tie_word_embeddings replaces with the embedding"}
