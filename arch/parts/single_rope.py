"""A RoPE section for each of ZAYA's kinds of layer, where llama.cpp has one RoPE for all."""

from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import Field

from arch.base.config import Positions, RopeSection, missing, unsupported
from arch.base.output import Remark
from arch.parts.layers import layers_of
from arch.parts.rope import PartialRope
from arch.parts.rope_keys import outer_remarks
from arch.parts.window import WindowConfig

_FULL = "hybrid"
_SLIDING = "hybrid_sliding"


class _Sections(RopeSection):
    hybrid: RopeSection | None = None
    hybrid_sliding: RopeSection | None = None


def _default_sections() -> _Sections:
    full, sliding = (RopeSection(rope_theta=theta, partial_rotary_factor=0.5) for theta in (5e6, 1e4))
    return _Sections(hybrid=full, hybrid_sliding=sliding)


class SingleRopeConfig(WindowConfig):
    sliding_window: Positions | None = None
    layer_types: list[Literal["hybrid", "hybrid_sliding"]] | None = None
    rope_parameters: _Sections = Field(default_factory=_default_sections)

    @property
    def kinds(self) -> Sequence[str]:
        """The kind of each layer."""
        return self.per_layer("layer_types", self.layer_types or [_FULL] * self.num_hidden_layers)

    @property
    def sliding_layers(self) -> Sequence[int]:
        return layers_of(_SLIDING, self.kinds)


class SingleRope(PartialRope):
    config: SingleRopeConfig

    def __init__(self, config: SingleRopeConfig) -> None:
        if config.rope_scaling and config.rope_scaling.model_fields_set:
            raise unsupported("rope_scaling", config.rope_scaling.kind, "it belongs in rope_parameters.hybrid")
        kind, *others = dict.fromkeys(config.kinds)
        key, section = f"rope_parameters.{kind}", getattr(config.rope_parameters, kind)
        if not (section and section.rope_theta):
            raise missing(f"{key}.rope_theta")
        if not section.partial_rotary_factor and config.rotary_fraction != 1:
            raise unsupported("partial_rotary_factor", config.rotary_fraction, f"it belongs in {key}")
        if any(getattr(config.rope_parameters, other) != section for other in others):
            reason = "llama.cpp has no sliding layers here, and these have rope_parameters of their own"
            raise unsupported("layer_types", config.layer_types, reason)
        super().__init__(config, section=(key, section))
        # transformers reads this from the section alone.
        self.original_length = section.original_max_position_embeddings or config.max_position_embeddings

    def key_remarks(self) -> Iterator[Remark]:
        yield from super().key_remarks()
        yield from outer_remarks("rope_parameters", self.config.rope_parameters, (_FULL, _SLIDING))
