"""Step's RoPE, which scales only the full layers."""

from collections.abc import Iterator

from arch.base.config import RopeSection
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.scope import Scope
from arch.parts.rope import COMMON_KINDS, Rope
from arch.parts.rope_by_kind import FULL, SLIDING, RopeByKind
from arch.parts.rope_keys import stray_keys
from arch.parts.step_config import StepConfig
from arch.repack import Constant


class StepRope(RopeByKind):
    config: StepConfig
    scalings = {FULL: (*COMMON_KINDS, "llama3"), SLIDING: ("dynamic",)}
    shares_magnitude = True

    def metadata(self) -> Metadata:
        # The runtime halves this for the full layers.
        return super().metadata() | {"rope.dimension_count": 2 * self.main.dimensions}

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        if divisors := self.main.frequency_divisors():
            # As long as the widest RoPE needs, though only the full layers read it.
            padding = (max(rope.dimensions for rope in self.ropes.values()) - self.main.dimensions) // 2
            yield model.output("rope_freqs.weight", Role.CONSTANT, Constant((*divisors, *[1.0] * padding)))

    def as_written(self, rope: Rope) -> tuple[str, RopeSection]:
        if self.config.rope_scaling and not self.config.has_sections and rope is self.ropes.get(FULL):
            return "rope_scaling", self.config.rope_scaling
        return super().as_written(rope)

    def key_remarks(self) -> Iterator[Remark]:
        config = self.config
        yield from stray_keys(config)
        ignored = "rope_scaling" if config.has_sections else "rope_parameters"
        if (section := getattr(config, ignored)) and section.model_fields_set:
            yield Remark(
                f"{ignored} is passed over, so transformers and the file lose its "
                f"{', '.join(sorted(section.model_fields_set - {'rope_type'})):.200}. Give either rope_parameters "
                "with a section for each kind of layer, or rope_theta and rope_scaling."
            )
        ropes = [self.ropes[kind] for kind in config.kinds]
        used = {
            "rope_theta": [rope.theta for rope in ropes],
            "partial_rotary_factors": [rope.rotary_fraction for rope in ropes],
        }
        for key, values in config.listed_ropes().items():
            if values != used[key]:
                yield Remark(f"{key} is not followed: transformers and the file have one RoPE for each kind of layer")
        if self.main.kind != "default" and config.yarn_only_types not in (None, [FULL]):
            yield Remark("yarn_only_types is ignored: transformers and the file scale the full layers alone")
