"""Residual connections that weigh the stream and the sublayer's output, element by element."""

from collections.abc import Iterator
from dataclasses import dataclass

from arch.base.component import Part
from arch.base.output import Output, Role
from arch.base.scope import Scope
from arch.repack import Map, Repacker

_SUBLAYERS = ("attn", "ffn")
_LEAST_SQUARE = 1e-3


def _sigmoid(of: Repacker) -> Repacker:
    return Map(of.scale(-1).exp().add(1), "reciprocal")


@dataclass(frozen=True)
class GatedResiduals(Part):
    """One gate gives both weights, whose squares sum to 1: beta for the output, and alpha for the stream."""

    hidden: int
    temperature: float

    replacements = {
        "attn_resid_beta.weight": "post_attention_residual_gate.gate",
        "ffn_resid_beta.weight": "post_feedforward_residual_gate.gate",
    }

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        for sublayer in _SUBLAYERS:
            gate = layer.source(f"{sublayer}_resid_beta.weight", self.hidden).scale(1 / self.temperature)
            beta = _sigmoid(gate)
            # This is 1 - beta^2, without the loss of digits where beta is near 1.
            square = _sigmoid(gate.scale(-1)).times(beta.add(1))
            alpha = Map(Map(square, "maximum", _LEAST_SQUARE), "sqrt")
            yield layer.output(f"{sublayer}_resid_alpha.weight", Role.CONSTANT, alpha)
            yield layer.output(f"{sublayer}_resid_beta.weight", Role.CONSTANT, beta)


@dataclass(frozen=True)
class AffineResiduals(Part):
    """The embedding, the stream and each output get a bias and then a scale. llama.cpp adds one bias, at the end."""

    hidden: int

    replacements = {
        "res_scale_in.weight": "model.input_hidden_states_scale",
        "res_scale_in.bias": "model.input_hidden_states_bias",
        **{
            f"{sublayer}_{name}.{parameter}": f"post_{module}_residual_scale.{term}_{suffix}"
            for sublayer, module in zip(_SUBLAYERS, ("attention", "mlp"), strict=True)
            for name, term in (("res_scale_hs", "hidden_states"), ("resid_scale", "residual"))
            for parameter, suffix in (("weight", "scale"), ("bias", "bias"))
        },
    }

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        yield model.copy("res_scale_in.weight", Role.CONSTANT, self.hidden)
        yield model.copy("res_scale_in.bias", Role.BIAS, self.hidden)

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        for sublayer in _SUBLAYERS:
            output, stream = f"{sublayer}_res_scale_hs", f"{sublayer}_resid_scale"
            yield layer.copy(f"{output}.weight", Role.CONSTANT, self.hidden)
            yield layer.copy(f"{stream}.weight", Role.CONSTANT, self.hidden)
            bias = self._scaled_bias(layer, output).plus(self._scaled_bias(layer, stream))
            yield layer.output(f"{stream}.bias", Role.BIAS, bias)

    def _scaled_bias(self, layer: Scope, module: str) -> Repacker:
        return layer.source(f"{module}.bias", self.hidden).times(layer.source(f"{module}.weight", self.hidden))
