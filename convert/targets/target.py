"""What a target can change in a model, and the two targets that are llama.cpp itself."""

from collections.abc import Mapping
from dataclasses import dataclass

from gguf import GGMLQuantizationType as Type

from arch.binding import Mtp
from arch.config import DecoderConfig
from arch.family import Family
from arch.output import Metadata
from convert.errors import InputError, UsageError
from convert.remarks import Remarks
from convert.sources.derived import WrappedWeight
from convert.sources.weights import Weight
from convert.specs import Request, SplitSpec

PRE = "tokenizer.ggml.pre"
_WITH_INDEXER = ("deepseek32", "glm-dsa")


@dataclass(frozen=True)
class Description:
    """What is known of a model before its weights are read."""

    architecture: str
    keys: Metadata  # the architecture's, with their prefix
    tokenizer: Metadata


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
    lacking: tuple[str, ...] = ("deepseek4", "qwen4exp", "glm5-next")
    lacking_split_rules: tuple[str, ...] = ("tekken-num3",)

    def family_for(self, family: Family[DecoderConfig]) -> Family[DecoderConfig]:
        if family.gguf_architecture in self.lacking:
            raise InputError(
                f"--target {self.name} cannot run {family.gguf_architecture} models. Leave out --target, and use a "
                "current llama.cpp."
            )
        if family.gguf_architecture in _WITH_INDEXER:
            from arch.dense_attention import without_indexer

            return without_indexer(family)
        return family

    def adapt(self, family: Family[DecoderConfig], description: Description, remarks: Remarks) -> Description:
        pattern = description.keys.get("gpt-oss.attention.sliding_window_pattern")
        if isinstance(pattern, list) and any(sliding == bool(index % 2) for index, sliding in enumerate(pattern)):
            remarks.warn(
                f"layer_types do not alternate from a sliding layer, as --target {self.name} assumes that they do"
            )
        if (pre := description.tokenizer.get(PRE)) in self.lacking_split_rules:
            raise InputError(
                f"--target {self.name} lacks the split rules `{pre}`. Name the nearest with --tokenizer-pre."
            )
        return description

    def adapt_weights(self, weights: Mapping[str, Weight]) -> Mapping[str, Weight]:
        """NVFP4 is decoded, since this runtime ignores some of its second scales."""
        return {
            name: WrappedWeight(weight.stored, weight) if weight.exact_type == Type.NVFP4 else weight
            for name, weight in weights.items()
        }
