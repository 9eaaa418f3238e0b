"""Attention over depth by plain queries: each sublayer's input is a mix of the outputs of earlier blocks of layers."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from arch.base.component import Part
from arch.base.output import Metadata, Output, Role
from arch.base.scope import Inventory, Scope
from arch.repack import Repacker, Source

_PUBLISHED = re.compile(r"model\.attn_res\.(attn|mlp)_queries\.(\d{1,9})")


@dataclass(frozen=True)
class DepthQueries(Part):
    hidden: int
    block_size: int
    slides: Sequence[bool]  # the other layers mix the inputs of queries, keys and values apart

    replacements = {
        "attn_res_query.weight": "attention_input.query",
        "ffn_res_query.weight": "mlp_input.query",
        "output_res_query.weight": ("model.final_input.query", "model.attn_res.output_query"),
    }

    def metadata(self) -> Metadata:
        return {"attn_res.block_size": self.block_size}

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        yield model.copy("output_res_query.weight", Role.CONSTANT, self.hidden)

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index > 0:
            shape = (self.hidden,) if self.slides[index] else (3, self.hidden)
            yield layer.copy("attn_res_query.weight", Role.CONSTANT, *shape)
        yield layer.copy("ffn_res_query.weight", Role.CONSTANT, self.hidden)


def queries_in_layers(inventory: Inventory) -> dict[str, Repacker]:
    """The publisher lists them outside the layers. The list of attention begins with the second layer."""
    restored: dict[str, Repacker] = {}
    for match in filter(None, map(_PUBLISHED.fullmatch, inventory)):
        name, number = match[0], int(match[2])
        if match[1] == "attn":
            in_layer = f"model.layers.{number + 1}.attention_input.query"
        else:
            in_layer = f"model.layers.{number}.mlp_input.query"
        restored[in_layer] = Source(name, inventory[name])
    return restored
