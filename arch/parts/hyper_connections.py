"""Hyper-connections (mHC and iHC): several residual streams, which each sublayer reads a mix of and writes back to.

In llama.cpp, see `build_hc_pre` and `build_hc_post`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import log
from typing import ClassVar

from arch.base.component import Part
from arch.base.config import Count, DecoderConfig, NonNegative, Width, unsupported
from arch.base.output import Feed, Metadata, Output, Role
from arch.base.scope import Replacements, Scope
from arch.repack import Constant, zeros

_SITES = ("attn", "ffn")
_PARAMETERS = ("fn", "base", "scale")
_RUNTIME_STREAMS = 4


class MhcConfig(DecoderConfig):
    hc_mult: Count = 4
    hc_sinkhorn_iters: Width = 20
    hc_eps: NonNegative = 1e-6


@dataclass(frozen=True)
class Mhc(Part):
    """Manifold-constrained hyper-connections (mHC): a doubly stochastic matrix also mixes the streams."""

    config: MhcConfig
    has_head: bool  # whether learnt weights join the streams at the end, or their mean does
    in_mtp: bool = False  # whether a multi-token-prediction layer has them too, or one stream

    replacements: ClassVar[Replacements] = {
        **{
            f"hc_{site}_{name}.weight": (f"hc_{site}_{name}", f"{site}_hc.{name}")
            for site in _SITES
            for name in _PARAMETERS
        },
        **{f"output_hc_{name}.weight": (f"model.hc_head_{name}", f"model.hc_head.hc_{name}") for name in _PARAMETERS},
    }

    def __post_init__(self) -> None:
        if self.config.hc_mult != _RUNTIME_STREAMS:
            raise unsupported("hc_mult", self.config.hc_mult, f"llama.cpp always mixes {_RUNTIME_STREAMS} streams")

    def metadata(self) -> Metadata:
        return {
            "hyper_connection.count": self.config.hc_mult,
            "hyper_connection.sinkhorn_iterations": self.config.hc_sinkhorn_iters,
            "hyper_connection.epsilon": self.config.hc_eps,
        }

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        if self.has_head:
            yield from _mixer(self.config, model, "output_hc", [self.config.hc_mult])

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        streams = self.config.hc_mult
        if index < self.config.num_hidden_layers or self.in_mtp:
            for site in _SITES:
                yield from _mixer(self.config, layer, f"hc_{site}", [streams, streams, streams * streams])

    def mtp_fillers(self, layer: Scope) -> Iterator[Output]:
        """Equal streams then act as one: a sublayer reads their mean, and its result is added to each."""
        streams = self.config.hc_mult
        reading = (-log(streams - 1),) * streams  # whose sigmoid is 1 / streams
        for output in self.layer_tensors(layer, 0):
            shape = output.repacker.shape
            if output.role is Role.BIAS:
                yield replace(output, repacker=Constant(reading + (0.0,) * (shape[0] - streams)))
            else:
                yield replace(output, repacker=zeros(*shape))


def _ihc_names(name: str) -> dict[str, tuple[str, ...]]:
    """The publisher's name, the one in memory, and the one that transformers saves, with `hc_pre` misplaced."""
    in_layers = {
        f"hc_{site}_{name}.weight": (f"{module}.hc_pre.hc_{name}", f"{site}_hc.{name}", f"hc_pre.{module}.hc_{name}")
        for site, module in (("attn", "hc_attn_layer"), ("ffn", "hc_mlp_layer"))
    }
    head = (f"hc_head.hc_head_{name}", f"hc_head.hc_{name}", f"hc_pre.hc_head.hc_head_{name}")
    return in_layers | {f"output_hc_{name}.weight": tuple(f"model.{each}" for each in head)}


class IhcConfig(DecoderConfig):
    hc_mult: Width = 4
    hc_magnitude: NonNegative = 2.0
    hc_eps: NonNegative = 1e-6


@dataclass(frozen=True)
class Ihc(Part):
    """Independent hyper-connections (iHC): the streams meet only in what the sublayers read and write."""

    config: IhcConfig

    replacements = {key: names for name in _PARAMETERS for key, names in _ihc_names(name).items()}

    def metadata(self) -> Metadata:
        return {
            "hyper_connection.count": self.config.hc_mult,
            "hyper_connection.epsilon": self.config.hc_eps,
            "hyper_connection.magnitude": self.config.hc_magnitude,
        }

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        return self._mixer(model, "output_hc", sets=1)

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        for site in _SITES:
            yield from self._mixer(layer, f"hc_{site}", sets=2)

    def _mixer(self, scope: Scope, module: str, sets: int) -> Iterator[Output]:
        mixing, *others = _mixer(self.config, scope, module, [self.config.hc_mult] * sets)
        yield replace(mixing, feed=Feed.NORMALISED)
        yield from others


def _mixer(config: MhcConfig | IhcConfig, scope: Scope, module: str, sizes: list[int]) -> Iterator[Output]:
    """It computes one set of weights of each size: for reading the streams, for writing to them and for mixing them."""
    yield scope.copy(f"{module}_fn.weight", Role.ROUTER, sum(sizes), config.hc_mult * config.hidden_size)
    yield scope.copy(f"{module}_base.weight", Role.BIAS, sum(sizes))
    yield scope.copy(f"{module}_scale.weight", Role.CONSTANT, len(sizes))
