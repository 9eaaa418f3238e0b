"""RoPE by kind of layer: `rope_parameters` has a section for each kind, such as the full and the sliding layers.

In llama.cpp, see `get_rope_freq_base` and `rope_freq_base_train_swa`.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import ClassVar

from arch.base.component import Part
from arch.base.config import DecoderConfig, RopeSection, missing, unsupported
from arch.base.output import Metadata, Output, Remark
from arch.base.scope import Scope
from arch.parts.rope import COMMON_KINDS, PartialRope, Rope, rope_section
from arch.parts.rope_keys import hidden_keys, outer_remarks, overruled, section_remarks, stray_keys
from arch.parts.swa import MixedSwaConfig

FULL = "full_attention"
SLIDING = "sliding_attention"


class RopeByKind(Part):
    """One `Rope` for each of `kinds`. A subclass says how transformers finds the settings of one."""

    section_names: ClassVar[tuple[str, ...]] = (FULL, SLIDING)
    # Keys of the config itself, which the sections overrule.
    outer_keys: ClassVar[tuple[str, ...]] = ("rope_theta", "partial_rotary_factor")

    def __init__(
        self, config: DecoderConfig, kinds: Sequence[str], sections: tuple[str, RopeSection] | None = None
    ) -> None:
        self.config = config
        self.key, self.sections = sections or rope_section(config)
        self._kinds = kinds

    @cached_property
    def ropes(self) -> dict[str, Rope]:
        return {kind: self._rope(kind) for kind in self._kinds}

    @property
    def primary(self) -> Rope:
        """The one that the file's unqualified keys describe."""
        return self.ropes.get(FULL) or next(iter(self.ropes.values()))

    @abstractmethod
    def _rope(self, kind: str) -> Rope: ...

    def metadata(self) -> Metadata:
        sliding = self.ropes.get(SLIDING)
        return self.primary.metadata() | ({"rope.freq_base_swa": sliding.theta} if sliding else {})

    def model_tensors(self, model: Scope) -> Iterable[Output]:
        return self.primary.model_tensors(model)

    def remarks(self) -> Iterator[Remark]:
        config, ropes = self.config, self.ropes.values()
        yield from self.key_remarks()
        for name in self.outer_keys:
            if all(rope.basics[name] != getattr(config, name) for rope in ropes):
                yield from overruled(config, name, self.primary.key, self.primary.basics[name])
        for rope in ropes:
            yield from section_remarks(*self.as_written(rope))
            yield from rope.scaling_remarks()

    def key_remarks(self) -> Iterator[Remark]:
        """Remarks on the keys outside the sections."""
        yield from hidden_keys(self.config, {})
        yield from stray_keys(self.config)
        yield from outer_remarks(self.key, self.sections, self.section_names)

    def as_written(self, rope: Rope) -> tuple[str, RopeSection]:
        """The key and the section from which this RoPE comes."""
        return rope.key, rope.section


class SwaRopeConfig(MixedSwaConfig):
    """`rope_parameters` has a section for each kind of layer."""

    default_ropes: ClassVar[dict[str, dict[str, float]]]
    unscaled_fraction: ClassVar[float] = 1.0  # of a section without scaling and without partial_rotary_factor
    ignores_rotary_fraction = False

    @property
    def kinds(self) -> list[str]:
        """The kind of each layer."""
        return [SLIDING if slides else FULL for slides in self.window_pattern]

    def rope_sections(self) -> tuple[str, RopeSection]:
        key, sections = rope_section(self)
        is_absent = key == "rope_parameters" and self.rope_parameters is None
        return key, RopeSection.parse(self.default_ropes) if is_absent else sections

    def fills_sections(self) -> bool:
        """Whether the config's own RoPE keys stand in for a section's. transformers does that as it sets up scaling."""
        sections = (getattr(self.rope_sections()[1], kind) for kind in set(self.kinds))
        return any(section and section.kind != "default" for section in sections)


class SwaRope(RopeByKind):
    """The usual case: the full and the sliding layers each have their own base and width."""

    config: SwaRopeConfig
    rope_type: ClassVar[type[Rope]] = PartialRope
    # The scalings that each kind of layer can run. A kind that is absent has no RoPE.
    scalings: ClassVar[dict[str, tuple[str, ...]]] = {FULL: COMMON_KINDS, SLIDING: ("dynamic",)}
    # Whether YaRN's attention_factor, beyond its default, reaches the sliding layers too.
    shares_magnitude: ClassVar[bool] = False

    def __init__(self, config: SwaRopeConfig) -> None:
        super().__init__(config, [kind for kind in self.scalings if kind in config.kinds], config.rope_sections())
        for kind in set(config.kinds) - self.ropes.keys():
            if getattr(self.sections, kind):
                raise unsupported(f"{self.key}.{kind}", "a section", "llama.cpp has no RoPE in these layers")
        full = self.ropes.get(FULL)
        if self.shares_magnitude and full and SLIDING in self.ropes:
            default_magnitude = full.gain() if full.kind == "yarn" else 1.0
            if abs(full.magnitude - default_magnitude) > 1e-6:
                reason = "llama.cpp would scale the sliding layers too, unless attention_factor is YaRN's default"
                raise unsupported(f"{full.key}.attention_factor", full.magnitude, reason)

    def _rope(self, kind: str) -> Rope:
        config = self.config
        key = f"{self.key}.{kind}"
        section: RopeSection | None = getattr(self.sections, kind)
        fills = config.fills_sections()
        if section is None or not (section.rope_theta or (fills and "rope_theta" in config.model_fields_set)):
            raise missing(f"{key}.rope_theta")
        fraction = config.partial_rotary_factor if fills else None
        # What a section lacks comes from this copy, in which nothing else contradicts the section.
        fallbacks = {
            "partial_rotary_factor": fraction or (config.unscaled_fraction if section.kind == "default" else 1.0),
            "original_max_position_embeddings": None,
        }
        return self.rope_type(config.model_copy(update=fallbacks), kinds=self.scalings[kind], section=(key, section))

    def metadata(self) -> Metadata:
        sliding = self.ropes.get(SLIDING)
        return super().metadata() | ({"rope.dimension_count_swa": sliding.dimensions} if sliding else {})
