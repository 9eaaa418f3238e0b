"""The frame of a decoder whose embedding has more rows than there are tokens, and a norm of its own."""

from collections.abc import Iterator
from dataclasses import dataclass

from arch.base.config import unsupported
from arch.base.output import Metadata, Output, Role
from arch.base.scope import Inventory, Scope
from arch.parts.decoder import Decoder
from arch.repack import Concat, Repacker, Source, zeros

_HEADS = ("lm_head.weight", "model.unembed.weight")


@dataclass(frozen=True)
class PaddedDecoder(Decoder):
    """Its head is never tied, and the norms before attention are left to the attention."""

    replacements = {
        "token_embd": ("model.embed_tokens", "model.embed"),
        "token_embd_norm": ("model.embed_tokens.embed_norm", "model.embed_norm"),
        "output_norm": "model.norm",
        "output.weight": _HEADS,
        "ffn_norm": ("post_attention_layernorm", "mlp_norm"),
    }

    def __post_init__(self) -> None:
        config = self.config
        if config.token_count > config.vocab_size:
            raise unsupported("unpadded_vocab_size", config.token_count, f"vocab_size is only {config.vocab_size}")

    def metadata(self) -> Metadata:
        return super().metadata() | {"vocab_size_unpadded": self.config.token_count}

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        rows, tokens, hidden = self.config.vocab_size, self.config.token_count, self.config.hidden_size
        yield model.copy("token_embd.weight", Role.EMBEDDING, rows, hidden)
        yield model.copy("token_embd_norm.weight", Role.NORM, hidden)
        yield model.copy("output_norm.weight", Role.NORM, hidden)
        head = model.source("output.weight", tokens, hidden)
        padded = Concat((head, zeros(rows - tokens, hidden))) if rows > tokens else head
        yield model.output("output.weight", Role.OUTPUT, padded)

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield layer.copy("ffn_norm.weight", Role.NORM, self.config.hidden_size)


def unpadded_head(tokens: int, inventory: Inventory) -> dict[str, Repacker]:
    """transformers drops the head's padding as it loads, so adapters do not have it."""
    padded = [name for name in _HEADS if len(inventory.get(name, ())) == 2 and inventory[name][0] > tokens]
    return {name: Source(name, inventory[name]).slice(0, 0, tokens) for name in padded}
