"""Gemma 4's RoPE, which has a section of the config for each kind of layer."""

from collections.abc import Iterator
from dataclasses import dataclass

from arch.base.component import Part
from arch.base.config import RopeSection, missing, unsupported
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.scope import Scope
from arch.parts.gemma_attention import GemmaAttentionConfig
from arch.parts.rope import rope_section
from arch.parts.rope_keys import hidden_keys, outer_remarks, overruled, section_remarks, stray_keys
from arch.repack import Constant

_STANDSTILL = 1e30  # a divisor that stops a frequency
_KINDS = ("sliding_attention", "full_attention")


@dataclass(frozen=True)
class GemmaRope(Part):
    """The runtime divides the frequencies of the full layers by a tensor, and leaves those of the others alone."""

    config: GemmaAttentionConfig

    def _section(self, kind: str, *rope_types: str) -> RopeSection:
        key, sections = rope_section(self.config)
        section: RopeSection | None = getattr(sections, kind)
        if section is None or section.rope_theta is None:
            raise missing(f"{key}.{kind}.rope_theta")
        if section.kind not in rope_types:
            if section.scales_nothing and (section.partial_rotary_factor or self.config.rotary_fraction) == 1:
                return RopeSection(rope_theta=section.rope_theta)
            raise unsupported(f"{key}.{kind}.rope_type", section.kind, f"llama.cpp runs {', '.join(rope_types)} here")
        return section

    @property
    def _full(self) -> RopeSection:
        return self._section("full_attention", "default", "linear", "proportional")

    def metadata(self) -> Metadata:
        sliding = self._section("sliding_attention", "default")
        self._divisors()  # refuses before any weight is fetched
        return {"rope.freq_base": self._full.rope_theta or 0.0, "rope.freq_base_swa": sliding.rope_theta or 0.0}

    def remarks(self) -> Iterator[Remark]:
        config = self.config
        key, sections = rope_section(config)
        own: dict[str, RopeSection] = {kind: getattr(sections, kind) for kind in _KINDS}
        yield from hidden_keys(config, {})
        yield from stray_keys(config)
        yield from outer_remarks(key, sections, _KINDS)
        if all(section.rope_theta != config.rope_theta for section in own.values()):
            yield from overruled(config, "rope_theta", f"{key}.full_attention", self._full.rope_theta or 0.0)
        for kind, section in own.items():
            yield from section_remarks(f"{key}.{kind}", section)
            if section.scales_nothing:
                yield Remark(f"{key}.{kind}.factor is 1, so its scaling changes nothing", is_warning=False)
            if section.kind == "default" and section.partial_rotary_factor not in (None, 1):
                yield Remark(f"{key}.{kind}.partial_rotary_factor has no effect on the default type", is_warning=False)

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        yield model.output("rope_freqs.weight", Role.CONSTANT, Constant(self._divisors()))

    def _divisors(self) -> tuple[float, ...]:
        section, size = self._full, self.config.head_size_of(sliding=False)
        if section.kind == "default":
            return (1.0,) * (size // 2)
        fraction = section.partial_rotary_factor or self.config.rotary_fraction
        if fraction > 1 or (fraction < 1 and section.kind == "linear"):
            key = "rope_parameters.full_attention.partial_rotary_factor"
            raise unsupported(key, fraction, "only proportional RoPE rotates a part of each head")
        rotated = int(fraction * size // 2)
        return (section.factor or 1.0,) * rotated + (_STANDSTILL,) * (size // 2 - rotated)
