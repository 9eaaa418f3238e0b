"""Hy4's hyper-connections: residual streams that meet only in what attention and the MLPs read and write."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from arch.base.component import Part
from arch.base.config import DecoderConfig, NonNegative, Width
from arch.base.output import Feed, Metadata, Output, Role
from arch.base.scope import Scope

_PARAMETERS = ("fn", "base", "scale")


def _names(name: str) -> dict[str, tuple[str, ...]]:
    """The publisher's name, the one in memory, and the one that transformers saves, with `hc_pre` misplaced."""
    in_layers = {
        f"hc_{site}_{name}.weight": (f"{module}.hc_pre.hc_{name}", f"{site}_hc.{name}", f"hc_pre.{module}.hc_{name}")
        for site, module in (("attn", "hc_attn_layer"), ("ffn", "hc_mlp_layer"))
    }
    head = (f"hc_head.hc_head_{name}", f"hc_head.hc_{name}", f"hc_pre.hc_head.hc_head_{name}")
    return in_layers | {f"output_hc_{name}.weight": tuple(f"model.{each}" for each in head)}


class IndependentStreamsConfig(DecoderConfig):
    hc_mult: Width = 4
    hc_magnitude: NonNegative = 2.0
    hc_eps: NonNegative = 1e-6


@dataclass(frozen=True)
class IndependentStreams(Part):
    config: IndependentStreamsConfig

    replacements = {key: names for name in _PARAMETERS for key, names in _names(name).items()}

    def metadata(self) -> Metadata:
        return {
            "hyper_connection.count": self.config.hc_mult,
            "hyper_connection.epsilon": self.config.hc_eps,
            "hyper_connection.magnitude": self.config.hc_magnitude,
        }

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        return self._mixer(model, "output_hc", sets=1)

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield from self._mixer(layer, "hc_attn", sets=2)
        yield from self._mixer(layer, "hc_ffn", sets=2)

    def _mixer(self, scope: Scope, module: str, sets: int) -> Iterator[Output]:
        """One set of weights is for reading the streams, and a second for writing to them."""
        streams = self.config.hc_mult
        mixing = scope.copy(f"{module}_fn.weight", Role.ROUTER, sets * streams, streams * self.config.hidden_size)
        yield replace(mixing, feed=Feed.NORMALISED)
        yield scope.copy(f"{module}_base.weight", Role.BIAS, sets * streams)
        yield scope.copy(f"{module}_scale.weight", Role.CONSTANT, sets)
