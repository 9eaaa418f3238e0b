"""What a target can change in a model, and the two targets that are llama.cpp itself."""

from collections.abc import Collection, Mapping
from typing import Any

from gguf import GGMLQuantizationType as Type
from gguf import Keys

from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.base.runtime import Description, Runtime
from arch.matching.binding import Mtp
from arch.runtimes.architectures import runtime_of
from convert.errors import InputError, UsageError
from convert.remarks import Remarks
from convert.sources.weights import Weight, WrappedWeight
from convert.specs import Request, SplitSpec
from convert.tensor_types import F8_E4M3, Q2_0
from tokenizer.split_rules import LACKING_IN_B9222


class Target:
    """A current llama.cpp, which takes a model as its family describes it."""

    name = "llama.cpp"
    loads_mtp = True
    loads_splits = True

    def check(self, request: Request) -> None:
        if not self.loads_mtp and request.model.mtp is not Mtp.OMIT:
            raise UsageError(
                f"--target {self.name} cannot load multi-token prediction. Leave out --keep-mtp and --mtp."
            )
        if not self.loads_splits and request.split != SplitSpec():
            raise UsageError(f"--target {self.name} cannot import split files. Leave out the options that split.")

    def check_projector(self, remarks: Remarks) -> None:
        pass

    def family_for(self, family: Family[DecoderConfig]) -> Family[DecoderConfig]:
        return family

    def adapt(self, family: Family[DecoderConfig], description: Description, remarks: Remarks) -> Description:
        return description

    def adapt_weights(self, weights: Mapping[str, Weight]) -> Mapping[str, Weight]:
        return weights

    def modelfile_settings(self, description: Description, remarks: Remarks) -> str | None:
        return None


class Compat(Target):
    """llama.cpp b9222."""

    name = "compat"
    loads_mtp = False
    lacking_split_rules: Mapping[str, str] = LACKING_IN_B9222

    def check_projector(self, remarks: Remarks) -> None:
        remarks.warn(f"--target {self.name}: projectors are known to compute correctly only in a current llama.cpp")

    def family_for(self, family: Family[DecoderConfig]) -> Family[DecoderConfig]:
        runtime = runtime_of(family.gguf_architecture)
        if runtime.older_family:
            return self.family_for(runtime.older_family(family))
        if self._lacks(runtime):
            raise InputError(
                f"--target {self.name} cannot run {family.gguf_architecture} models. Leave out --target, and use a "
                "current llama.cpp."
            )
        return family

    def adapt(self, family: Family[DecoderConfig], description: Description, remarks: Remarks) -> Description:
        architecture = description.architecture
        runtime = runtime_of(architecture)
        if _has_uneven_experts(architecture, description.keys):
            raise InputError(
                f"--target {self.name} cannot run a model whose experts differ from layer to layer. Leave out "
                "--target, and use a current llama.cpp."
            )
        if period := _broken_swa_period(architecture, description.keys):
            remarks.warn(
                f"layer_types do not repeat {period - 1} sliding and 1 full, as --target {self.name} assumes; a "
                "current llama.cpp computes this file correctly"
            )
        pre = str(description.tokenizer.get(Keys.Tokenizer.PRE))
        if nearest := self.lacking_split_rules.get(pre):
            raise InputError(
                f"--target {self.name} lacks the split rules `{pre}`. Give --tokenizer-pre {nearest} for the nearest "
                "that it has, or leave out --target and use a current llama.cpp."
            )
        self._report_if_unproven(architecture, runtime, remarks)
        return description

    def adapt_weights(self, weights: Mapping[str, Weight]) -> Mapping[str, Weight]:
        """NVFP4 is decoded, since this runtime ignores some of its second scales."""
        return {
            name: WrappedWeight(weight.stored, weight) if weight.exact_type == Type.NVFP4 else weight
            for name, weight in weights.items()
        }

    def _lacks(self, runtime: Runtime) -> bool:
        return runtime.in_b9222 is False

    def _report_if_unproven(self, architecture: str, runtime: Runtime, remarks: Remarks) -> None:
        if runtime.in_b9222 is None:
            remarks.note(f"--target compat: {architecture} is not known to run in llama.cpp b9222; check its answers")


def runs_in_b9222(keys: Mapping[str, Any], types: Collection[Type]) -> bool:
    """Whether that build is known to compute a model's file as a current one does."""
    architecture = str(keys.get(Keys.General.ARCHITECTURE))
    runtime = runtime_of(architecture)
    obstacles = (
        runtime.older_family,
        _broken_swa_period(architecture, keys),
        _has_uneven_experts(architecture, keys),
        keys.get(f"{architecture}.nextn_predict_layers"),
        keys.get(Keys.Tokenizer.PRE) in LACKING_IN_B9222,
        {Type.NVFP4, Q2_0, F8_E4M3} & set(types),
    )
    return bool(runtime.in_b9222) and not any(obstacles)


def _has_uneven_experts(architecture: str, keys: Mapping[str, Any]) -> bool:
    """b9222 reads only a single number there."""
    return isinstance(keys.get(f"{architecture}.expert_used_count"), list)


def _broken_swa_period(architecture: str, keys: Mapping[str, Any]) -> int | None:
    """The period of sliding-window (SWA) layers that b9222 assumes, if these keys have another pattern."""
    period = runtime_of(architecture).b9222_window_period
    pattern = keys.get(f"{architecture}.attention.sliding_window_pattern")
    if not period or not isinstance(pattern, list):
        return None
    repeats = all(sliding == ((index + 1) % period != 0) for index, sliding in enumerate(pattern))
    return None if repeats else period
