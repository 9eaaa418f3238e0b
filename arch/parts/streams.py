"""Hyper-connections: several residual streams, which each attention and MLP reads a mix of and writes back to."""

from collections.abc import Iterator
from dataclasses import dataclass

from arch.base.component import Part
from arch.base.config import Count, DecoderConfig, NonNegative, Width, unsupported
from arch.base.output import Metadata, Output, Role
from arch.base.scope import Scope

_SITES = ("attn", "ffn")
_PARAMETERS = ("fn", "base", "scale")
_RUNTIME_STREAMS = 4


class SinkhornConfig(DecoderConfig):
    hc_mult: Count = 4
    hc_sinkhorn_iters: Width = 20
    hc_eps: NonNegative = 1e-6


@dataclass(frozen=True)
class SinkhornStreams(Part):
    """DeepSeek's streams, where a doubly stochastic matrix also mixes the streams with each other."""

    config: SinkhornConfig
    has_head: bool  # whether learnt weights join the streams at the end, or their mean does
    in_mtp: bool = False  # whether a multi-token-prediction layer has them too, or one stream

    replacements = {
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
            yield from self._mixer(model, "output_hc", [self.config.hc_mult])

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        streams = self.config.hc_mult
        if index < self.config.num_hidden_layers or self.in_mtp:
            for site in _SITES:
                yield from self._mixer(layer, f"hc_{site}", [streams, streams, streams * streams])

    def _mixer(self, scope: Scope, module: str, sizes: list[int]) -> Iterator[Output]:
        """It computes one set of weights of each size: for reading, for writing and for mixing."""
        yield scope.copy(f"{module}_fn.weight", Role.ROUTER, sum(sizes), self.config.hc_mult * self.config.hidden_size)
        yield scope.copy(f"{module}_base.weight", Role.BIAS, sum(sizes))
        yield scope.copy(f"{module}_scale.weight", Role.CONSTANT, len(sizes))


_GATED_MODULES = {
    "hc_attn": "attn_hyper_connection",
    "hc_ffn": "mlp_hyper_connection",
    "output_hc": "model.hyper_connection_mixer",
}
_GATED_PARAMETERS = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}


@dataclass(frozen=True)
class GatedStreams(Part):
    """Qwen's streams, where a gate of low rank weighs each channel. They take the place of the decoder's norms."""

    hidden: int
    count: int
    rank: int

    adapted = tuple(f"{module}_{name}" for module in _GATED_MODULES for name in ("down", "up", "inject"))
    replacements = {
        f"{module}_{name}": f"{stored_module}.{stored_name}"
        for module, stored_module in _GATED_MODULES.items()
        for name, stored_name in _GATED_PARAMETERS.items()
    }

    def metadata(self) -> Metadata:
        return {"hyper_connection.count": self.count, "hyper_connection.low_rank": self.rank}

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        return self.gate(model, "output_hc")

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        for site in _SITES:
            yield from self.gate(layer, f"hc_{site}")
            yield layer.copy(f"hc_{site}_inject.weight", Role.ROUTER, self.count, self.count * self.hidden)

    def gate(self, scope: Scope, module: str) -> Iterator[Output]:
        width = self.count * self.hidden
        yield scope.copy(f"{module}_norm.weight", Role.NORM, width)
        yield scope.copy(f"{module}_down.weight", Role.MLP, self.rank, width)
        yield scope.copy(f"{module}_up.weight", Role.MLP, width, self.rank)
