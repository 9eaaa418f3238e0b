"""Attention residuals (AttnRes): each sublayer reads a softmax mix of the outputs of earlier blocks of layers.

In llama.cpp, see `attn_res_block_size`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from arch.base.component import Part
from arch.base.output import Metadata, Output, Role
from arch.base.scope import Scope

_MODULES = {"attn": "self_attention_res", "ffn": "mlp_res", "output": "model.output_attn_res"}


@dataclass(frozen=True)
class AttnRes(Part):
    hidden: int
    block_size: int | None  # in layers; None gives the usual residual stream

    def metadata(self) -> Metadata:
        return {"attn_res.block_size": self.block_size or 0}


class NormedAttnRes(AttnRes):
    """Kimi K3's, in which each query has a norm."""

    replacements = {
        f"{place}_res_{kind}": f"{module}_{kind}" for place, module in _MODULES.items() for kind in ("norm", "proj")
    }

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        if self.block_size:
            yield self._score(model, "output")

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if self.block_size:
            yield from (self._score(layer, place) for place in ("attn", "ffn"))

    def _score(self, scope: Scope, place: str) -> Output:
        """The runtime takes the norm's weight and the query as one vector."""
        query = scope.source(f"{place}_res_proj.weight", 1, self.hidden).reshape(self.hidden)
        norm = scope.source(f"{place}_res_norm.weight", self.hidden)
        return scope.output(f"{place}_res_score.weight", Role.NORM, query.times(norm))


@dataclass(frozen=True)
class PlainAttnRes(AttnRes):
    """Inkling's, whose queries are stored as llama.cpp takes them."""

    slides: Sequence[bool]  # the other layers mix the inputs of queries, keys and values apart

    replacements = {
        "attn_res_query.weight": "attention_input.query",
        "ffn_res_query.weight": "mlp_input.query",
        "output_res_query.weight": ("model.final_input.query", "model.attn_res.output_query"),
    }

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        yield model.copy("output_res_query.weight", Role.CONSTANT, self.hidden)

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index > 0:
            shape = (self.hidden,) if self.slides[index] else (3, self.hidden)
            yield layer.copy("attn_res_query.weight", Role.CONSTANT, *shape)
        yield layer.copy("ffn_res_query.weight", Role.CONSTANT, self.hidden)
