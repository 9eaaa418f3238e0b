"""Multi-token prediction over several residual streams: the tensors around the module's decoder layer."""

from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import Field

from arch.base.component import Part
from arch.base.config import DecoderConfig, Positive, Section, unsupported
from arch.base.output import Output, Remark, Role
from arch.base.scope import Scope
from arch.errors import ArchError
from arch.parts.streams import GatedStreams, SinkhornStreams
from arch.repack import Concat


def _inputs(module: Scope, hidden: int, state_norm_width: int) -> Iterator[Output]:
    """The sum of two projections is one projection of both inputs, which is what llama.cpp runs."""
    halves = tuple(module.source(f"{name}.weight", hidden, hidden) for name in ("e_proj", "h_proj"))
    yield module.output("eh_proj.weight", Role.MLP, Concat(halves, axis=1))
    yield module.copy("enorm.weight", Role.NORM, hidden)
    yield module.copy("hnorm.weight", Role.NORM, state_norm_width)


@dataclass(frozen=True)
class SinkhornMtp(Part):
    """DeepSeek V4's module. llama.cpp looks for the weights that join its streams under the name of the model's."""

    streams: SinkhornStreams

    replacements = {
        **{name: name for name in ("e_proj", "h_proj", "enorm", "hnorm", "main_proj")},
        **{f"output_hc_{name}.weight": f"hc_head_{name}" for name in ("fn", "base", "scale")},
        "shared_head_norm": "norm",
    }

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        return self.streams.model_tensors(model)

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if layer.has("main_proj.weight"):
            raise ArchError(
                f"{layer.source_name('main_proj.weight')} belongs to a DSpark draft model, which cannot be written as "
                "multi-token prediction. Convert without --keep-mtp or --mtp."
            )
        hidden = self.streams.config.hidden_size
        yield from _inputs(layer, hidden, hidden)
        yield layer.copy("shared_head_norm.weight", Role.NORM, hidden)


class _MtpSection(Section):
    layer_types: list[str] | None = None
    rope_theta: Positive | None = None
    mtp_use_hidden_state_from_layer: int | None = None


class _MtpKeys(Section):
    """The keys of the config that are read only when the module is written."""

    mtp: _MtpSection = Field(default_factory=_MtpSection)
    mtp_layer_types: list[str] | None = None
    mtp_use_dedicated_embeddings: bool = False


@dataclass(frozen=True)
class GatedMtp(Part):
    """Qwen4's module, whose own gate joins the streams, in place of a final norm."""

    config: DecoderConfig
    streams: GatedStreams
    theta: float  # of the model's RoPE

    replacements = {
        "e_proj": "fc_embedding",
        "h_proj": "fc_hidden",
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "hc_head_norm": "hyper_connection_mixer.hc_norm",
        "hc_head_down": "hyper_connection_mixer.input_mix_weight_down",
        "hc_head_up": "hyper_connection_mixer.input_mix_weight_up",
    }

    def __post_init__(self) -> None:
        kinds = self._keys.mtp_layer_types or self._keys.mtp.layer_types
        if kinds and kinds[0] not in ("full_attention", "indexed_attention"):
            raise unsupported("mtp_layer_types / mtp.layer_types", kinds, "llama.cpp's module has full attention")

    @property
    def _keys(self) -> _MtpKeys:
        return _MtpKeys.parse(self.config.model_extra or {})

    def remarks(self) -> Iterator[Remark]:
        section = self._keys.mtp
        unread = {
            "mtp.rope_theta": section.rope_theta not in (None, self.theta),
            "mtp.mtp_use_hidden_state_from_layer": section.mtp_use_hidden_state_from_layer is not None,
            "mtp_use_dedicated_embeddings": self._keys.mtp_use_dedicated_embeddings,
        }
        for key in filter(unread.get, unread):
            yield Remark(f"{key} is ignored by transformers and by the file, so fewer drafted tokens may be accepted")

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield from _inputs(layer, self.streams.hidden, self.streams.count * self.streams.hidden)
        yield from self.streams.gate(layer, "hc_head")
