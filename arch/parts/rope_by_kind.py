"""RoPE that differs between the full and the sliding layers."""

from collections.abc import Iterable, Iterator
from typing import ClassVar

from arch.base.component import Part
from arch.base.config import RopeSection, missing, unsupported
from arch.base.output import Metadata, Output, Remark
from arch.base.scope import Scope
from arch.parts.rope import COMMON_KINDS, PartialRope, Rope, rope_section
from arch.parts.rope_keys import hidden_keys, outer_remarks, overruled, section_remarks, stray_keys
from arch.parts.window import MixedWindowConfig

FULL, SLIDING = KINDS = ("full_attention", "sliding_attention")


class RopeByKindConfig(MixedWindowConfig):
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


class RopeByKind(Part):
    """Each kind of layer has its own base and width."""

    rope_type: ClassVar[type[Rope]] = PartialRope
    # The scalings that each kind of layer can run. A kind that is absent has no RoPE.
    scalings: ClassVar[dict[str, tuple[str, ...]]] = {FULL: COMMON_KINDS, SLIDING: ("dynamic",)}
    # Whether YaRN's attention_factor, beyond its default, reaches the sliding layers too.
    shares_magnitude: ClassVar[bool] = False

    def __init__(self, config: RopeByKindConfig) -> None:
        self.config = config
        self.key, self.sections = config.rope_sections()
        self.ropes = {kind: self._rope(kind) for kind in self.scalings if kind in config.kinds}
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

    @property
    def main(self) -> Rope:
        """The one that the file's unqualified keys describe."""
        return next(iter(self.ropes.values()))

    def metadata(self) -> Metadata:
        metadata = self.main.metadata()
        if sliding := self.ropes.get(SLIDING):
            metadata |= {"rope.freq_base_swa": sliding.theta, "rope.dimension_count_swa": sliding.dimensions}
        return metadata

    def remarks(self) -> Iterator[Remark]:
        config = self.config
        ropes = self.ropes.values()
        yield from self.key_remarks()
        if all(rope.theta != config.rope_theta for rope in ropes):
            yield from overruled(config, "rope_theta", self.main.key, self.main.theta)
        if all(rope.rotary_fraction != config.partial_rotary_factor for rope in ropes):
            yield from overruled(config, "partial_rotary_factor", self.main.key, self.main.rotary_fraction)
        for rope in ropes:
            yield from section_remarks(*self.as_written(rope))
            yield from rope.scaling_remarks()

    def as_written(self, rope: Rope) -> tuple[str, RopeSection]:
        """The key and the section from which this RoPE comes."""
        return rope.key, rope.section

    def key_remarks(self) -> Iterator[Remark]:
        yield from hidden_keys(self.config, {})
        yield from stray_keys(self.config)
        yield from outer_remarks(self.key, self.sections, KINDS)

    def model_tensors(self, model: Scope) -> Iterable[Output]:
        return self.main.model_tensors(model)
