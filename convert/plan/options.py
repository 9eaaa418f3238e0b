"""The choices that shape a plan."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self, TypedDict

from arch.binding import Mtp
from convert.errors import UsageError
from convert.fileio import user_path
from convert.lora.adapter import WeightedPath, parse_weighted
from convert.plan.choice import TypeChoice, parse_outtype, parse_patterns, parse_type
from convert.plan.splits import SplitLimits
from convert.plan.targets import TARGETS
from convert.units import parse_size


class ConversionOptions(TypedDict, total=False):
    """The keywords that `hf2gguf` and `release` share. They are named as the options of the commands are."""

    fp8_as_q8: bool
    imatrix: str | Path | None
    recipe: str | None
    pure: bool
    tensor_type: str | Iterable[str] | Mapping[str, str]  # "PATTERN=TYPE" strings, or types by pattern
    output_tensor_type: str | None
    token_embedding_type: str | None
    mtp: Literal["omit", "keep", "only"]  # "keep" is --keep-mtp, and "only" is --mtp
    lora: Iterable[WeightedPath]  # folders, "FOLDER=SCALE" strings or (folder, scale) pairs
    tensor_parallel: bool
    mistral_format: bool
    remote: bool
    revision: str | None
    target: str
    scheduler: str | None
    strict: bool
    model_name: str | None
    metadata: str | Path | None
    tokenizer_pre: str | None
    chat_template: str | Path | None
    split_max_size: int | str
    split_max_tensors: int
    no_tensor_first_split: bool


@dataclass(frozen=True)
class Options:
    outfile: str | Path | None = None
    folder: Path | None = None  # for the default name, in place of the checkpoint's
    target: str = "llama.cpp"
    types: TypeChoice = field(default_factory=TypeChoice)
    imatrix: Path | None = None
    vocab_only: bool = False
    model_name: str | None = None
    metadata: Path | None = None
    tokenizer_pre: str | None = None
    chat_template: Path | None = None
    strict: bool = False
    mtp: Mtp = Mtp.OMIT
    adapters: tuple[tuple[Path, float], ...] = ()
    tensor_parallel: bool = False
    split: SplitLimits = field(default_factory=SplitLimits)

    @classmethod
    def parse(cls, given: ConversionOptions, outfile: str | Path | None, outtype: str, *, vocab_only: bool) -> Self:
        if unknown := given.keys() - ConversionOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        if (mtp := given.get("mtp", "omit")) not in ("omit", "keep", "only"):
            raise UsageError(f"mtp cannot be {mtp!r}. Choose from omit, keep and only.")
        if given.get("scheduler") and given.get("remote"):
            raise UsageError("--scheduler needs the checkpoint on shared storage. Leave out --remote.")
        adapters = given.get("lora", ())
        return cls(
            outfile=outfile,
            target=_target(given),
            types=_type_choice(given, outtype),
            imatrix=_existing_file(given.get("imatrix"), "--imatrix"),
            vocab_only=vocab_only,
            model_name=_text(given.get("model_name"), "--model-name"),
            metadata=_existing_file(given.get("metadata"), "--metadata"),
            tokenizer_pre=_text(given.get("tokenizer_pre"), "--tokenizer-pre"),
            chat_template=_existing_file(given.get("chat_template"), "--chat-template"),
            strict=given.get("strict", False),
            mtp=Mtp(mtp),
            adapters=tuple(
                parse_weighted(each, "--lora")
                for each in ([adapters] if isinstance(adapters, str | Path) else adapters)
            ),
            tensor_parallel=given.get("tensor_parallel", False),
            split=_split_limits(given),
        )


def _target(given: ConversionOptions) -> str:
    target = given.get("target", "llama.cpp")
    if target not in TARGETS:
        raise UsageError(f"--target {target} is not known. Choose from {', '.join(TARGETS)}.")
    if target != "llama.cpp" and given.get("mtp", "omit") != "omit":
        raise UsageError(f"--target {target} cannot load multi-token prediction. Leave out --keep-mtp and --mtp.")
    if target == "ollama" and _split_limits(given) != SplitLimits():
        raise UsageError("--target ollama cannot import split files. Leave out the options that split.")
    return target


def _type_choice(given: ConversionOptions, outtype: str) -> TypeChoice:
    recipe, head, embedding = given.get("recipe"), given.get("output_tensor_type"), given.get("token_embedding_type")
    return TypeChoice(
        outtype=parse_outtype(outtype),
        fp8_as_q8=given.get("fp8_as_q8", False),
        keeps_nvfp4=given.get("target", "llama.cpp") == "llama.cpp",
        recipe=recipe and recipe.lower(),
        pure=given.get("pure", False),
        patterns=parse_patterns(given.get("tensor_type", ())),
        output_type=parse_type(head, "--output-tensor-type") if head else None,
        embedding_type=parse_type(embedding, "--token-embedding-type") if embedding else None,
    )


def _split_limits(given: ConversionOptions) -> SplitLimits:
    if (max_tensors := given.get("split_max_tensors", 0)) < 0:
        raise UsageError("--split-max-tensors cannot be negative. Give 0 for no limit.")
    max_size = parse_size(given.get("split_max_size", 0), "--split-max-size")
    return SplitLimits(max_size, max_tensors, given.get("no_tensor_first_split", False))


def _existing_file(given: str | Path | None, option: str) -> Path | None:
    if given and not user_path(given).is_file():
        raise UsageError(f"{option} {given}: no such file. Check the path.")
    return user_path(given) if given else None


def _text(given: str | None, option: str) -> str | None:
    if given and given.encode(errors="replace").decode() != given:
        raise UsageError(
            f"{option} {given} is not UTF-8, as GGUF needs it. Type it in a terminal that is set to UTF-8."
        )
    return given
