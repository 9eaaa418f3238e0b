"""The frame of a pre-norm decoder: embedding, norms and output head."""

from collections.abc import Container, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from arch.base.component import Part
from arch.base.config import DecoderConfig, unsupported
from arch.base.output import Metadata, Output, Role
from arch.base.scope import Replacements, Scope
from arch.parts.layers import EVERY_LAYER


@dataclass(frozen=True)
class Decoder(Part):
    config: DecoderConfig
    _: KW_ONLY
    activations: tuple[str, ...] = ("silu", "swish")  # the names of the one that the runtime applies
    # Or "post_attention_norm", as the GGUF architecture has it. None where the MLP works beside attention.
    ffn_norm: str | None = "ffn_norm"
    needs_head: bool = False  # whether a tied head must be written as a copy of the embedding
    has_norms: bool = True

    adapted = ("token_embd", "output")
    replacements: ClassVar[Replacements] = {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
        "attn_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "post_attention_norm": "post_attention_layernorm",
    }

    def __post_init__(self) -> None:
        if self.config.hidden_act not in self.activations:
            reason = f"llama.cpp always applies {self.activations[0]}"
            raise unsupported(self.config.spellings("hidden_act"), self.config.hidden_act, reason)

    def metadata(self) -> Metadata:
        config = self.config
        return {
            "block_count": config.num_hidden_layers,
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "vocab_size": config.vocab_size,
            "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        }

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        shape = (self.config.vocab_size, self.config.hidden_size)
        tied = self.config.tie_word_embeddings
        has_head = model.has("output.weight")
        # Of a tied pair, savers keep either one. Where both are stored, transformers uses both.
        only_head = tied and has_head and not model.has("token_embd.weight")
        embedding = model.source("output.weight" if only_head else "token_embd.weight", *shape)
        yield model.output("token_embd.weight", Role.EMBEDDING, embedding)
        if self.has_norms:
            yield model.copy("output_norm.weight", Role.NORM, self.config.hidden_size)
        if not tied or (has_head and not only_head):
            yield model.copy("output.weight", Role.OUTPUT, *shape)
        elif self.needs_head:
            yield model.output("output.weight", Role.OUTPUT, embedding)

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if self.has_norms:
            modules = ("attn_norm", self.ffn_norm) if self.ffn_norm else ("attn_norm",)
            yield from Norms(self.config.hidden_size, modules).layer_tensors(layer, index)


@dataclass(frozen=True)
class Norms(Part):
    """Norms over the hidden state or a latent one, by their GGUF names."""

    hidden: int
    modules: tuple[str, ...]
    layers: Container[int] = EVERY_LAYER

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index in self.layers:
            yield from (layer.copy(f"{module}.weight", Role.NORM, self.hidden) for module in self.modules)


class SandwichDecoder(Decoder):
    """The outputs of attention and the MLP have norms too.

    Publishers give one name to different norms, so the family names `post_attention_norm`, `ffn_norm` and
    `post_ffw_norm`.
    """

    replacements = {name: Decoder.replacements[name] for name in ("token_embd", "output_norm", "output", "attn_norm")}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        modules = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
        return Norms(self.config.hidden_size, modules).layer_tensors(layer, index)
