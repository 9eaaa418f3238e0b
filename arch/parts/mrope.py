"""Multimodal RoPE (M-RoPE): the frequencies are shared among time, height and width. For text, all are the position.

In llama.cpp, see `ggml_rope_multi`.
"""

from collections.abc import Iterator

from arch.base.config import unsupported
from arch.base.output import Metadata, Remark
from arch.parts.rope import PartialRope, Rope

_NEGLIGIBLE_FREQUENCY = 1e-5  # in radians for each row or column of an image


class InterleavedMrope(Rope):
    """Frequencies take turns among the three axes (`LLAMA_ROPE_TYPE_IMROPE`)."""

    default_sections = [24, 20, 20]

    def metadata(self) -> Metadata:
        sections = self.section.mrope_section or []
        # The runtime does not rotate a frequency whose axis has run out of turns, where transformers does.
        if not sum(sections) or sections != _interleaved_sections(sum(sections)):
            sections = _interleaved_sections(self.dimensions // 2)
        return super().metadata() | {"rope.dimension_sections": [*sections, 0]}

    def image_remarks(self) -> Iterator[Remark]:
        """transformers gives to time the frequencies that height and width have no turns left for."""
        sections = self.section.mrope_section or self.default_sections
        count = self.dimensions // 2
        # The first frequency of height, and of width, that comes after its last turn.
        past_turns = [3 * turns + axis for axis, turns in enumerate(sections[1:3], start=1)]
        spare = [frequency for frequency in past_turns if frequency < count]
        if spare and self.theta ** (-min(spare) / count) > _NEGLIGIBLE_FREQUENCY:
            yield Remark(
                f"{self.key}.mrope_section is {sections!s:.60}, but llama.cpp shares the frequencies evenly, so it "
                "places an image's tokens otherwise"
            )


class PartialInterleavedMrope(InterleavedMrope, PartialRope):
    default_sections = [11, 11, 10]


class Mrope(PartialRope):
    """Each axis has a run of frequencies (`LLAMA_ROPE_TYPE_MROPE`)."""

    default_sections = [8, 12, 12]

    def metadata(self) -> Metadata:
        sections = self.section.mrope_section or self.default_sections
        count = self.dimensions // 2
        if len(sections) != 3 or not all(sections) or sum(sections) != count:
            raise unsupported(f"{self.key}.mrope_section", sections, f"three runs must make up {count} frequencies")
        return super().metadata() | {"rope.dimension_sections": [*sections, 0]}


def _interleaved_sections(frequencies: int) -> list[int]:
    """How many frequencies each of the three axes gets when they take turns."""
    return [len(range(axis, frequencies, 3)) for axis in range(3)]
