"""Attention over depth: each sublayer reads a softmax mix of the outputs of earlier blocks of layers."""

from collections.abc import Iterator
from dataclasses import dataclass

from arch.base.component import Part
from arch.base.output import Metadata, Output, Role
from arch.base.scope import Scope

_MODULES = {"attn": "self_attention_res", "ffn": "mlp_res", "output": "model.output_attn_res"}


@dataclass(frozen=True)
class AttentionResiduals(Part):
    hidden: int
    block_size: int | None  # in layers; None gives the usual residual stream

    replacements = {
        f"{place}_res_{kind}": f"{module}_{kind}" for place, module in _MODULES.items() for kind in ("norm", "proj")
    }

    def metadata(self) -> Metadata:
        return {"attn_res.block_size": self.block_size or 0}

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
