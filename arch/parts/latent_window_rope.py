"""dots3's RoPE, which has one base for the sliding layers and another for those with an indexer."""

from collections.abc import Iterator

from arch.base.component import Part
from arch.base.config import RopeSection, missing, unsupported
from arch.base.output import Metadata, Remark
from arch.parts.latent_window import INDEXED, SLIDING, LatentWindowConfig
from arch.parts.rope import Rope, rope_section
from arch.parts.rope_keys import outer_remarks


class _KindRope(Rope):
    @property
    def rotary_fraction(self) -> float:
        """transformers overwrites it with what the sizes imply."""
        return 1.0


class WindowedLatentRope(Part):
    """The runtime has a base for each kind of layer, and one scaling for both."""

    def __init__(self, config: LatentWindowConfig, dimensions: int) -> None:
        self._config, self._dimensions = config, dimensions
        self._key, self._section = rope_section(config)
        self._is_nested = bool({SLIDING, INDEXED} & self._section.model_fields_set)
        self._indexed = self._of_kind(INDEXED)
        self._sliding = self._of_kind(SLIDING) if config.sliding_layers else self._indexed
        if _scaling(self._indexed) != _scaling(self._sliding):
            raise unsupported(self._key, _scaling(self._sliding), "llama.cpp scales both kinds of layer alike")

    def _of_kind(self, kind: str) -> Rope:
        config, key, section = self._config, self._key, self._section
        if self._is_nested:
            if (values := getattr(section, kind, None)) is None:
                raise missing(f"{key}.{kind}")
            key, section = f"{key}.{kind}", RopeSection.parse(values)
        elif not section.model_fields_set and kind == SLIDING:
            section = RopeSection(rope_theta=config.swa_rope_theta)
        if kind == SLIDING and section.rope_theta:  # beside it, rope_theta is meant for the other layers
            config = config.model_copy(update={"rope_theta": section.rope_theta})
        return _KindRope(config, self._dimensions, section=(key, section))

    def metadata(self) -> Metadata:
        return self._indexed.metadata() | {"rope.freq_base_swa": self._sliding.theta}

    def remarks(self) -> Iterator[Remark]:
        config, theta = self._config, self._sliding.theta
        yield from dict.fromkeys((*self._indexed.remarks(), *self._sliding.remarks()))
        if self._is_nested:
            yield from outer_remarks(self._key, self._section, (INDEXED, SLIDING))
        if config.sliding_layers and "swa_rope_theta" in config.model_fields_set and config.swa_rope_theta != theta:
            yield Remark(
                f"swa_rope_theta is {config.swa_rope_theta:g}, but beside {self._key}, transformers and the file take "
                f"{theta:g}. Set it in rope_parameters.{SLIDING}."
            )


def _scaling(rope: Rope) -> Metadata:
    return {key: value for key, value in rope.metadata().items() if key.startswith("rope.scaling.")}
