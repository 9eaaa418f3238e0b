"""Rotary position embedding (RoPE) and its scalings: linear, dynamic NTK, YaRN, LongRoPE and Llama 3's.

In llama.cpp, see `ggml_rope_ext`. `NoRope` is for attention without positions (NoPE).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from gguf import RopeScalingType

from arch.base.component import Part
from arch.base.config import DecoderConfig, RopeSection, unsupported
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.scope import Scope
from arch.errors import ArchError
from arch.parts.rope_keys import hidden_keys, overruled, section_remarks, stray_keys
from arch.repack import Constant

T = TypeVar("T")

_RUNTIME_BETAS = (32.0, 1.0)
COMMON_KINDS = ("linear", "dynamic", "yarn")


def rope_section(config: DecoderConfig) -> tuple[str, RopeSection]:
    """The key that describes RoPE, and its contents. As in transformers, the older wins if it holds anything."""
    if config.rope_scaling is not None and config.rope_scaling.model_fields_set:
        return "rope_scaling", config.rope_scaling
    return "rope_parameters", config.rope_parameters or RopeSection()


class Rope(Part):
    """RoPE over `dimensions` of each head, or all. `kinds` are the scalings that the GGUF architecture can run."""

    own_keys: ClassVar[tuple[str, ...]] = ()  # of the section, which only this model reads
    reads_betas: ClassVar[bool] = False  # whether the GGUF architecture takes YaRN's betas from the file

    def __init__(
        self,
        config: DecoderConfig,
        dimensions: int | None = None,
        kinds: tuple[str, ...] = COMMON_KINDS,
        section: tuple[str, RopeSection] | None = None,  # with its key, where the config has several
    ) -> None:
        self.config = config
        self.key, self.section = section or rope_section(config)
        self.dimensions = self._dimensions(dimensions or config.head_size)
        self.kind = self.section.kind
        # Of several sections, transformers reads `truncate` in none.
        self.rounds_ramp = section is not None or bool(self.section.truncate)
        self.loads_divisors = "llama3" in kinds  # that scaling is nothing but the tensor rope_freqs
        if self.kind not in kinds and self.section.scales_nothing:
            self.kind = "default"
        self.theta = self._given_theta
        self.original_length = (
            config.original_max_position_embeddings
            or self.section.original_max_position_embeddings
            or config.max_position_embeddings
        )
        if self.kind not in ("default", *kinds):
            reason = f"llama.cpp runs {', '.join(kinds) or 'no scaling'} here"
            raise unsupported(f"{self.key}.rope_type", self.kind, reason)
        if self.kind != "longrope" and self.factor < 1:
            raise unsupported(f"{self.key}.factor", self.factor, "a scaling factor is at least 1")
        if self.dimensions < 2 or self.dimensions % 2:
            raise ArchError(
                f"config.json implies {self.dimensions} rotary dimensions (head_dim, qk_rope_head_dim, "
                "partial_rotary_factor); an even number is needed."
            )

    def _dimensions(self, available: int) -> int:
        if self.rotary_fraction != 1 and not self._ignores_fraction:
            raise unsupported("partial_rotary_factor", self.rotary_fraction, "this model rotates whole heads")
        return available

    @property
    def _ignores_fraction(self) -> bool:
        return self.config.ignores_rotary_fraction and self.section.kind == "default"

    @property
    def _given_theta(self) -> float:
        return self.section.rope_theta or self.config.rope_theta

    @property
    def rotary_fraction(self) -> float:
        return self.section.partial_rotary_factor or self.config.rotary_fraction

    @property
    def basics(self) -> dict[str, float]:
        """The values in force of the keys that may stand in the section or beside it."""
        return {"rope_theta": self._given_theta, "partial_rotary_factor": self.rotary_fraction}

    @property
    def factor(self) -> float:
        if self.kind == "default":
            return 1.0
        if self.kind in ("yarn", "longrope") and self.section.factor is None:
            return self.config.max_position_embeddings / self.original_length
        return self._required("factor", self.section.factor)

    def gain(self, mscale: float = 1.0) -> float:
        """YaRN's correction of magnitudes."""
        return 1 + 0.1 * mscale * math.log(max(self.factor, 1))

    @property
    def magnitude(self) -> float:
        """What transformers multiplies the sines and cosines by."""
        section = self.section
        if self.kind not in ("yarn", "longrope"):
            return 1.0
        if section.attention_factor is not None:
            return section.attention_factor
        if self.kind == "longrope":
            return math.sqrt(1 + math.log(max(self.factor, 1), max(self.original_length, 2)))
        if section.mscale and section.mscale_all_dim:
            return self.gain(section.mscale) / self.gain(section.mscale_all_dim)
        return self.gain()

    @property
    def betas(self) -> tuple[float, float]:
        return self.section.beta_fast or _RUNTIME_BETAS[0], self.section.beta_slow or _RUNTIME_BETAS[1]

    @property
    def corrects_ramp(self) -> bool:
        """Whether rope_freqs turns the runtime's YaRN, with its own betas and rounded ramp, into this model's."""
        return self.kind == "yarn" and self.factor != 1 and self.loads_divisors and self._has_other_ramp

    @property
    def _own_ramp(self) -> tuple[float, float]:
        return self._ramp(*self.betas, rounded=self.rounds_ramp)

    @property
    def _has_other_ramp(self) -> bool:
        return self._own_ramp != self._ramp(*_RUNTIME_BETAS)

    def metadata(self) -> Metadata:
        metadata: Metadata = {"rope.dimension_count": self.dimensions, "rope.freq_base": self.theta}
        if self.kind in ("linear", "yarn"):
            metadata |= {"rope.scaling.type": RopeScalingType(self.kind).value, "rope.scaling.factor": self.factor}
        if self.kind == "yarn":
            fast, slow = _RUNTIME_BETAS if self.corrects_ramp else self.betas
            if not self.rounds_ramp and not self.corrects_ramp:
                metadata["rope.scaling.yarn_truncate"] = False  # as llama.cpp's converter does, for a later build
            metadata |= {
                "rope.scaling.original_context_length": self.original_length,
                "rope.scaling.yarn_beta_fast": fast,
                "rope.scaling.yarn_beta_slow": slow,
                # The runtime multiplies by gain() itself.
                "rope.scaling.attn_factor": self.magnitude / self.gain(),
            }
        if self.kind == "longrope":
            metadata |= {
                "rope.scaling.type": RopeScalingType.LONGROPE.value,
                "rope.scaling.original_context_length": self.original_length,
                "rope.scaling.attn_factor": self.magnitude,
            }
        return metadata

    def remarks(self) -> Iterator[Remark]:
        yield from self.key_remarks()
        yield from self.scaling_remarks()

    def key_remarks(self) -> Iterator[Remark]:
        """Remarks on the keys that change nothing."""
        config, section, used = self.config, self.section, self.basics
        yield from hidden_keys(config, used | {"original_max_position_embeddings": self.original_length})
        for name, value in used.items():
            yield from overruled(config, name, self.key, value)
        yield from section_remarks(self.key, section, self.own_keys)
        yield from stray_keys(config)
        if self.rotary_fraction != 1 and self._ignores_fraction:
            yield Remark(
                f"partial_rotary_factor is {self.rotary_fraction:g}, but transformers rotates this model's whole "
                "heads, and so does the file",
                is_warning=bool(config.auto_map),
            )
        if section.original_max_position_embeddings not in (None, self.original_length):
            yield Remark(
                f"original_max_position_embeddings is {self.original_length}, and overrules that of {self.key}",
                is_warning=False,
            )

    def scaling_remarks(self) -> Iterator[Remark]:
        if self.section.scales_nothing:
            yield Remark(f"{self.key}.factor is 1, so {self.section.kind} scaling changes nothing", is_warning=False)
        if self.kind == "dynamic":
            yield Remark(
                f"{self.key}.rope_type is dynamic, which llama.cpp lacks: the file is exact only up to "
                f"max_position_embeddings ({self.config.max_position_embeddings} tokens)"
            )
        is_extended = self.config.max_position_embeddings > self.original_length
        if self.kind == "longrope" and is_extended and self._divisors("short") != self._divisors("long"):
            yield Remark(
                f"{self.key}.rope_type is longrope: transformers takes long_factor once a text exceeds "
                f"{self.original_length} tokens, llama.cpp whenever its context does: for shorter texts, run it with "
                f"--ctx-size {self.original_length}",
                run_flags=("--ctx-size", str(self.original_length)),
            )
        if self.kind == "yarn" and self.factor != 1:
            yield from self._yarn_remarks()

    def _yarn_remarks(self) -> Iterator[Remark]:
        stretched, context = round(self.factor * self.original_length), self.config.max_position_embeddings
        if stretched > context:
            yield Remark(
                f"{self.key}.factor stretches the context to {stretched} tokens, but max_position_embeddings is "
                f"{context}, and llama-server allows no more than that. Raise it to use them.",
                is_warning=False,
            )
        if self.rounds_ramp and not self.section.truncate:
            yield Remark(f"{self.key}.truncate is false, but transformers ignores it there, and so does the file")
        if self.corrects_ramp:
            return
        if self.betas != _RUNTIME_BETAS and not self.reads_betas:
            fast, slow = self.betas
            betas = f"{self.key}.beta_fast and beta_slow are {fast:g} and {slow:g}"
            if not self._has_other_ramp:
                yield Remark(f"{betas}, which give the same ramp as llama.cpp's 32 and 1", is_warning=False)
            else:
                yield Remark(
                    f"{betas}, but llama.cpp uses 32 and 1 whatever the file says: run it with "
                    f"--yarn-beta-fast {fast:g} --yarn-beta-slow {slow:g}",
                    run_flags=("--yarn-beta-fast", f"{fast:g}", "--yarn-beta-slow", f"{slow:g}"),
                )
        if not self.rounds_ramp:
            yield Remark(f"{self.key}.truncate is false, but llama.cpp rounds YaRN's ramp: logits differ slightly")

    def _ramp(self, fast: float, slow: float, *, rounded: bool = True) -> tuple[float, float]:
        """The pairs between which YaRN blends: those that turn `fast` and `slow` times in the original context."""
        per_pair = 2 * math.log(self.theta) / self.dimensions or 1.0  # with a base of 1, all turn alike
        first, last = (math.log(self.original_length / (2 * math.pi * turns)) / per_pair for turns in (fast, slow))
        if rounded:
            first, last = math.floor(first), math.ceil(last)
        return max(first, 0), min(last, self.dimensions - 1)

    def _yarn_multiplier(self, pair: int, ramp: tuple[float, float]) -> float:
        """What YaRN multiplies this pair's frequency by."""
        first, last = ramp
        stretched = min(max((pair - first) / (last - first or 0.001), 0), 1)
        return 1 - stretched + stretched / self.factor

    def frequencies(self) -> list[float]:
        """Each pair's frequency, in radians per position. Of the scalings, this knows only `COMMON_KINDS`."""
        plain = [self.theta ** (-2 * pair / self.dimensions) for pair in range(self.dimensions // 2)]
        if self.kind == "yarn":
            return [each * self._yarn_multiplier(pair, self._own_ramp) for pair, each in enumerate(plain)]
        return [each / self.factor for each in plain] if self.kind == "linear" else plain

    def frequency_divisors(self) -> tuple[float, ...]:
        """The tensor rope_freqs, or nothing if the keys say it all."""
        if self.kind == "llama3":
            return tuple(self._llama3_divisors())
        if not self.corrects_ramp:
            return ()
        own_ramp, runtime_ramp = self._own_ramp, self._ramp(*_RUNTIME_BETAS)
        pairs = range(self.dimensions // 2)
        return tuple(
            self._yarn_multiplier(pair, runtime_ramp) / self._yarn_multiplier(pair, own_ramp) for pair in pairs
        )

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        if divisors := self.frequency_divisors():
            yield model.output("rope_freqs.weight", Role.CONSTANT, Constant(divisors))
        if self.kind == "longrope":
            for length in ("long", "short"):
                yield model.output(f"rope_factors_{length}.weight", Role.CONSTANT, Constant(self._divisors(length)))

    def _divisors(self, length: str) -> tuple[float, ...]:
        key = f"{length}_factor"
        divisors = tuple(self._required(key, getattr(self.section, key)))
        if len(divisors) != self.dimensions // 2:
            raise unsupported(f"{self.key}.{key}", divisors, f"{self.dimensions // 2} values are needed")
        return divisors

    def _llama3_divisors(self) -> Iterator[float]:
        """Slow frequencies are divided by the factor, fast ones kept, and those between blended."""
        low = self._required("low_freq_factor", self.section.low_freq_factor)
        high = self._required("high_freq_factor", self.section.high_freq_factor)
        for pair in range(self.dimensions // 2):
            turns = self.original_length / (2 * math.pi * self.theta ** (2 * pair / self.dimensions))
            if turns <= low:
                kept = 0.0
            elif turns >= high:
                kept = 1.0
            else:
                kept = (turns - low) / (high - low)
            yield 1 / (kept + (1 - kept) / self.factor)

    def _required(self, key: str, value: T | None) -> T:
        if value is None:
            raise ArchError(f"config.json: {self.key}.{key} is missing, and {self.kind} scaling needs it. Add it.")
        return value


class PartialRope(Rope):
    """RoPE over the first `partial_rotary_factor` of each head."""

    @property
    def _ignores_fraction(self) -> bool:
        return False

    def _dimensions(self, available: int) -> int:
        if self.rotary_fraction > 1:
            raise unsupported("partial_rotary_factor", self.rotary_fraction, "it cannot exceed 1")
        return int(available * self.rotary_fraction)


@dataclass(frozen=True)
class NoRope(Part):
    """For a model whose attention has no positions."""

    config: DecoderConfig

    def remarks(self) -> Iterator[Remark]:
        key, section = rope_section(self.config)
        if section.kind != "default":
            yield Remark(f"{key} has no effect: this model has no RoPE to scale", is_warning=False)
