"""Rotary position embeddings and their scalings."""

import math
from collections.abc import Iterator
from typing import TypeVar

from arch.config import DecoderConfig, RopeSection, unsupported
from arch.errors import ArchError
from arch.family import Part
from arch.output import Metadata, Output, Remark, Role
from arch.repack import Constant
from arch.scope import Scope

T = TypeVar("T")

_RUNTIME_BETAS = (32.0, 1.0)


def interleaved_order(size: int) -> list[int]:
    """The order that turns rotated halves (i, i + size/2) into adjacent pairs."""
    return [index for pair in range(size // 2) for index in (pair, pair + size // 2)]


class Rope(Part):
    """RoPE over `dimensions` of each head. `kinds` are the scalings that the GGUF architecture can run."""

    def __init__(
        self, config: DecoderConfig, dimensions: int, kinds: tuple[str, ...] = ("linear", "dynamic", "yarn")
    ) -> None:
        self.config = config
        self.dimensions = dimensions
        # As in transformers, the older key wins if it holds anything.
        legacy = config.rope_scaling is not None and bool(config.rope_scaling.model_fields_set)
        self.key = "rope_scaling" if legacy else "rope_parameters"
        self.section = (config.rope_scaling if legacy else config.rope_parameters) or RopeSection()
        self.kind = self.section.rope_type or self.section.type
        self.theta = self.section.rope_theta or config.rope_theta
        self.original_length = (
            config.original_max_position_embeddings
            or self.section.original_max_position_embeddings
            or config.max_position_embeddings
        )
        if self.kind not in ("default", *kinds):
            raise unsupported(f"{self.key}.rope_type", self.kind, f"llama.cpp runs {', '.join(kinds)} for this model")
        if self.factor < 1:
            raise unsupported(f"{self.key}.factor", self.factor, "a scaling factor is at least 1")
        if dimensions < 2 or dimensions % 2:
            raise ArchError(f"config.json implies {dimensions} rotary dimensions (head_dim); an even number is needed.")
        self._check_rotary_fraction()

    def _check_rotary_fraction(self) -> None:
        if self.rotary_fraction != 1:
            raise unsupported("partial_rotary_factor", self.rotary_fraction, "this model rotates whole heads")

    @property
    def rotary_fraction(self) -> float:
        return self.section.partial_rotary_factor or self.config.partial_rotary_factor

    @property
    def factor(self) -> float:
        if self.kind == "default":
            return 1.0
        if self.kind == "yarn" and self.section.factor is None:
            return self.config.max_position_embeddings / self.original_length
        return self._required("factor", self.section.factor)

    def gain(self, mscale: float = 1.0) -> float:
        """YaRN's correction of magnitudes."""
        return 1 + 0.1 * mscale * math.log(self.factor)

    @property
    def magnitude(self) -> float:
        """What transformers multiplies the sines and cosines by."""
        section = self.section
        if self.kind != "yarn":
            return 1.0
        if section.attention_factor is not None:
            return section.attention_factor
        if section.mscale and section.mscale_all_dim:
            return self.gain(section.mscale) / self.gain(section.mscale_all_dim)
        return self.gain()

    @property
    def betas(self) -> tuple[float, float]:
        return self.section.beta_fast or _RUNTIME_BETAS[0], self.section.beta_slow or _RUNTIME_BETAS[1]

    def metadata(self) -> Metadata:
        metadata: Metadata = {"rope.dimension_count": self.dimensions, "rope.freq_base": self.theta}
        if self.kind in ("linear", "yarn"):
            metadata |= {"rope.scaling.type": self.kind, "rope.scaling.factor": self.factor}
        if self.kind == "yarn":
            metadata |= {
                "rope.scaling.original_context_length": self.original_length,
                "rope.scaling.yarn_beta_fast": self.betas[0],
                "rope.scaling.yarn_beta_slow": self.betas[1],
                # The runtime multiplies by gain() itself.
                "rope.scaling.attn_factor": self.magnitude / self.gain(),
            }
        return metadata

    def remarks(self) -> Iterator[Remark]:
        if self.kind == "dynamic":
            yield Remark(
                f"{self.key}.rope_type is dynamic, which llama.cpp lacks: the file is exact only up to "
                f"max_position_embeddings ({self.config.max_position_embeddings} tokens)"
            )
        if self.kind != "yarn" or self.factor == 1:
            return
        if self.betas != _RUNTIME_BETAS:
            fast, slow = self.betas
            yield Remark(
                f"{self.key}.beta_fast and beta_slow are {fast:g} and {slow:g}, but llama.cpp uses 32 and 1 "
                f"whatever the file says: run it with --yarn-beta-fast {fast:g} --yarn-beta-slow {slow:g}"
            )
        if not self.section.truncate:
            yield Remark(f"{self.key}.truncate is false, but llama.cpp rounds YaRN's ramp: logits differ slightly")

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        if self.kind == "llama3":
            yield model.output("rope_freqs.weight", Role.CONSTANT, Constant(tuple(self._llama3_divisors())))

    def _llama3_divisors(self) -> Iterator[float]:
        """Slow frequencies are divided by the factor, fast ones kept, and those between blended."""
        low = self._required("low_freq_factor", self.section.low_freq_factor)
        high = self._required("high_freq_factor", self.section.high_freq_factor)
        for pair in range(self.dimensions // 2):
            turns = self.original_length / (2 * math.pi * self.theta ** (2 * pair / self.dimensions))
            kept = 0.0 if turns <= low else 1.0 if turns >= high else (turns - low) / (high - low)
            yield 1 / (kept + (1 - kept) / self.factor)

    def _required(self, key: str, value: T | None) -> T:
        if value is None:
            raise ArchError(f"config.json: {self.key}.{key} is missing, and {self.kind} scaling needs it. Add it.")
        return value


class LatentRope(Rope):
    """RoPE beside MLA, where the scaling also changes the softmax scale of the whole head."""

    @property
    def _softmax_gain(self) -> float:
        """transformers multiplies attention scores by the square of this."""
        return self.gain(self.section.mscale_all_dim or 0)

    @property
    def _log_multiplier(self) -> float:
        """The runtime's softmax gain is magnitude * (1 + this * ln factor); 0 where that cannot help."""
        if self.kind != "yarn" or self.factor == 1:
            return 0.0
        multiplier = (self._softmax_gain / self.magnitude - 1) / math.log(self.factor)
        return multiplier if abs(multiplier) > 1e-9 else 0.0

    @property
    def query_scale(self) -> float:
        """What to fold into the queries so that the runtime's attention scores equal transformers'."""
        if self.kind == "yarn":
            return 1.0 if self.factor > 1 else self.magnitude**-2
        runtime_gain = self.gain() if self.kind == "linear" else 1.0
        return (self._softmax_gain / runtime_gain) ** 2

    def metadata(self) -> Metadata:
        metadata = super().metadata()
        if self._log_multiplier:
            # Given a multiplier, the runtime no longer multiplies by gain().
            metadata["rope.scaling.attn_factor"] = self.magnitude
            metadata["rope.scaling.yarn_log_multiplier"] = self._log_multiplier
        return metadata
