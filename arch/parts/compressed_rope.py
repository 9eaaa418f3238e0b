"""RoPE in DeepSeek V4 and V4.1, where layers that compress tokens rotate otherwise than the rest."""

import math
from collections.abc import Iterator
from typing import Literal

from arch.base.config import Positive, RopeSection, missing, unsupported
from arch.base.output import Metadata, Remark
from arch.parts.compressed_attention import SharedHeadConfig
from arch.parts.rope import PartialRope, rope_section
from arch.parts.rope_keys import hidden_keys, outer_remarks, overruled, section_remarks, stray_keys


class CompressedRopeConfig(SharedHeadConfig):
    compress_rope_theta: Positive = 160000.0

    @property
    def rotary_fraction(self) -> float:
        is_given = "qk_rope_head_dim" in self.model_fields_set
        return self.partial_rotary_factor or (self.qk_rope_head_dim / self.head_dim if is_given else 1 / 8)

    def rope_of(self, kind: Literal["main", "compress"]) -> tuple[str, RopeSection]:
        """transformers saves a section of each kind. The publisher's one section scales only the compressed layers."""
        key, section = rope_section(self)
        if section.main and section.compress:
            own: RopeSection = getattr(section, kind)
            if not (own.partial_rotary_factor or self.partial_rotary_factor):
                raise missing(f"{key}.{kind}.partial_rotary_factor")
            return f"{key}.{kind}", own
        if kind == "main":
            return key, RopeSection()
        fixed = {"rope_theta": self.compress_rope_theta, "partial_rotary_factor": None}
        return key, RopeSection.parse({"attention_factor": 1.0, **section.model_dump(exclude_unset=True), **fixed})


class CompressedRope(PartialRope):
    """Layers with compression have a base of their own, and only they are scaled."""

    def __init__(self, config: CompressedRopeConfig) -> None:
        super().__init__(config, section=config.rope_of("compress"))
        self.main = PartialRope(config, kinds=(), section=config.rope_of("main"))
        if self.main.dimensions != self.dimensions:
            reason = "llama.cpp rotates as many dimensions in every layer"
            raise unsupported(f"{self.key}.partial_rotary_factor", self.rotary_fraction, reason)
        if not math.isclose(self.magnitude, 1):
            reason = "llama.cpp runs this model only with 1"
            raise unsupported(f"{self.key}.attention_factor", self.section.attention_factor, reason)

    def key_remarks(self) -> Iterator[Remark]:
        config, main = self.config, self.main
        key, section = rope_section(config)
        yield from hidden_keys(config, {"rope_theta": main.theta, "partial_rotary_factor": self.rotary_fraction})
        yield from stray_keys(config)
        if section.main and section.compress:
            yield from outer_remarks(key, section, ("main", "compress"))
            for name, rope in (("rope_theta", main), ("compress_rope_theta", self)):
                yield from overruled(config, name, rope.key, rope.theta)
                yield from section_remarks(rope.key, rope.section)
            yield from overruled(config, "partial_rotary_factor", self.key, self.rotary_fraction)
            return
        yield from section_remarks(key, section)
        if section.rope_theta not in (None, main.theta, self.theta):
            yield Remark(f"{key}.rope_theta is ignored: this model reads rope_theta and compress_rope_theta beside it")
        if section.partial_rotary_factor not in (None, self.rotary_fraction):
            yield Remark(f"{key}.partial_rotary_factor is ignored: this model reads it only beside {key}")

    def metadata(self) -> Metadata:
        metadata = super().metadata()
        metadata.pop("rope.scaling.attn_factor", None)  # the runtime derives its own
        return metadata | {"rope.freq_base": self.main.theta, "attention.compress_rope_freq_base": self.theta}
