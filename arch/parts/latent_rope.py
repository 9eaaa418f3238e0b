"""RoPE beside latent attention, where a scaling also changes the softmax scale of the whole head.

Each GGUF architecture derives that scale in its own way. What its keys cannot express is folded into the queries.
"""

import math
from collections.abc import Iterator
from typing import ClassVar

from arch.base.output import Metadata, Output, Role
from arch.base.scope import Scope
from arch.parts.mla import LatentConfig
from arch.parts.rope import COMMON_KINDS, Rope


class LatentRope(Rope):
    """For an architecture whose softmax scale ignores RoPE."""

    own_keys: ClassVar[tuple[str, ...]] = ("mscale_all_dim",)

    def __init__(self, config: LatentConfig, kinds: tuple[str, ...] = COMMON_KINDS) -> None:
        super().__init__(config, config.qk_rope_head_dim, kinds)

    @property
    def softmax_gain(self) -> float:
        """transformers multiplies attention scores by the square of this."""
        return self.gain(self.section.mscale_all_dim or 0)

    @property
    def runtime_gain(self) -> float:
        """llama.cpp multiplies them by the square of this."""
        return 1.0

    @property
    def query_scale(self) -> float:
        scale = (self.softmax_gain / self.runtime_gain) ** 2
        return 1.0 if math.isclose(scale, 1) else scale


class LearntRope(LatentRope):
    """Each frequency is multiplied by the exponential of a learnt value. The runtime takes divisors."""

    replacements = {"rope_freqs.weight": ("model.rotary_emb.alpha", "model.lerope.alpha")}

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        exponents = model.source("rope_freqs.weight", self.dimensions // 2)
        yield model.output("rope_freqs.weight", Role.CONSTANT, exponents.scale(-1).exp())


class GlmDsaRope(LatentRope):
    @property
    def runtime_gain(self) -> float:
        return self.gain() if self.kind == "linear" else self.magnitude


class Deepseek2Rope(GlmDsaRope):
    """The runtime multiplies its gain by 1 + yarn_log_multiplier * ln(factor)."""

    @property
    def log_multiplier(self) -> float:
        if self.kind != "yarn" or self.factor == 1:
            return 0.0
        multiplier = (self.softmax_gain / self.magnitude - 1) / math.log(self.factor)
        return multiplier if abs(multiplier) > 1e-9 else 0.0

    @property
    def runtime_gain(self) -> float:
        return self.softmax_gain if self.log_multiplier else super().runtime_gain

    @property
    def attn_factor(self) -> float:
        """Given a multiplier, the runtime no longer multiplies the magnitude by gain()."""
        return self.magnitude

    def metadata(self) -> Metadata:
        metadata = super().metadata()
        if self.log_multiplier:
            metadata["rope.scaling.attn_factor"] = self.attn_factor
            metadata["rope.scaling.yarn_log_multiplier"] = self.log_multiplier
        return metadata


class Deepseek32Rope(Deepseek2Rope):
    @property
    def attn_factor(self) -> float:
        """Given a multiplier m, the runtime multiplies the magnitude by gain() / (1 + m * ln(factor))."""
        return self.softmax_gain / self.gain()
