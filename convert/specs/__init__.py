"""The options of the commands and of the Python calls, parsed once into frozen values.

An option is a field of a spec, which gives its flag, help, default and parsing. A call takes the options that its
`Keywords` class lists, and so does its command. Those classes give the types before parsing, which editors and mypy
can only read from source.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import wraps
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypedDict, TypeVar, cast, get_args

from gguf import GGMLQuantizationType as Type

from arch.matching.binding import Mtp
from convert.errors import UsageError
from convert.specs import values
from convert.specs.declaration import Switch, option, options_of, parse_spec
from convert.specs.values import Paths, Scalar, WeightedPath
from convert.tensor_types import OUTTYPES, PRESETS, full_outtype
from convert.units import parse_size

_SHORTEST_CONTEXT = 4
_MOST_GPUS = 16
_MTP_SWITCHES = (
    Switch(
        ("--no-mtp", "--no-nextn"),
        "omit",
        "Leave out multi-token prediction, which a release otherwise writes as a draft.",
    ),
    Switch(("--keep-mtp",), "keep", "Embed the multi-token-prediction layers."),
    Switch(("--mtp",), "only", "Write only those layers, as a draft model."),
)
PROJECTOR_OUTTYPES = ("auto", "f32", "f16", "bf16", "q8_0")

CallT = TypeVar("CallT", bound=Callable[..., Any])


@dataclass(frozen=True)
class SourceSpec:
    """How a checkpoint's files are found and read."""

    heading: ClassVar[str] = "Reading the checkpoint"  # in --help
    remote: bool = option(False, "Read a Hub model by ranges, without storing it.")
    revision: str | None = option(None, "A branch, tag or commit of the Hub model.", str, "REV")
    mistral_format: bool = option(False, "Read Mistral's own files, though those for transformers are there.")
    tensor_parallel: bool = option(False, "Join shards that each hold a slice of a tensor.")


@dataclass(frozen=True)
class GgufSpec:
    """What may be done with the tensors of a GGUF file."""

    heading: ClassVar[str] = "Types"
    allow_requantize: bool = option(False, "Quantise tensors of a GGUF file that are quantised already.")


@dataclass(frozen=True)
class ModelSpec:
    """Which model is made of a checkpoint."""

    heading: ClassVar[str] = "The model"
    lora: tuple[tuple[Path, float], ...] = option(
        (), "Merge a PEFT adapter. Repeatable.", list[str], "DIR[=SCALE]", values.weighted_paths
    )
    mtp: Mtp = option(Mtp.OMIT, parse=values.mtp_choice, switches=_MTP_SWITCHES)
    target: str = option("llama.cpp", "The runtime: llama.cpp, compat or ollama.", str, "NAME")
    tokenizer_pre: str | None = option(None, "llama.cpp's name for the split rules.", str, "NAME", values.text)
    target_model_dir: str | Path | None = option(
        None, "For a draft model: the folder or Hub id of the model that it drafts for.", str, "DIR"
    )
    dspark: bool = option(False, "Write only the DSpark module that the checkpoint holds, as a draft model.")


@dataclass(frozen=True)
class KeySpec:
    """Changes to a model's metadata."""

    heading: ClassVar[str] = "Metadata"
    model_name: str | None = option(None, "The value of general.name.", str, "NAME", values.text)
    metadata: Path | Mapping[str, Any] | None = option(
        None, "A JSON object of general.* keys; in Python also a dict.", Path, "FILE", values.file_or_mapping
    )
    chat_template: Path | None = option(
        None, "A Jinja chat template to use instead.", Path, "FILE", values.existing_file
    )
    override_kv: tuple[tuple[str, Scalar], ...] = option(
        (), "Set a key; TYPE is int, float, bool or str. Repeatable.", list[str], "KEY=TYPE:VALUE", values.key_overrides
    )
    remove_key: tuple[str, ...] = option((), "Remove a key. Repeatable.", list[str], "KEY", values.strings)

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.metadata, self.chat_template) if isinstance(path, Path)]


@dataclass(frozen=True)
class TypeSpec:
    """What refines an output's type."""

    heading: ClassVar[str] = "Types"
    fp8_as_q8: bool = option(False, "Write the weights that are FP8 as Q8_0.")
    imatrix: tuple[Path | values.HubFile, ...] = option(
        (),
        "From `calibrate` or llama-imatrix, here or as hf://OWNER/NAME/FILE. Several are merged.",
        list[str],
        "FILE",
        values.files_here_or_on_hub,
    )
    recipe: str | None = option(
        None, "moe: routed experts at the preset's type, and all else at Q8_0.", str, "NAME", values.recipe
    )
    pure: bool = option(False, "Give every matrix the same type, not the preset's mix.")
    # The first pattern that is found in a name decides.
    tensor_type: tuple[tuple[re.Pattern[str], Type], ...] = option(
        (),
        "The type of tensors that a regular expression finds. Repeatable.",
        list[str],
        "PATTERN=TYPE",
        values.type_patterns,
    )
    tensor_type_file: tuple[values.TypeFile, ...] = option(
        (), "More of those, or a GGUF file whose types are copied. Repeatable.", list[str], "FILE", values.type_files
    )
    output_tensor_type: Type | None = option(None, "The type of output.weight.", str, "TYPE", values.tensor_type)
    token_embedding_type: Type | None = option(None, "The type of token_embd.weight.", str, "TYPE", values.tensor_type)

    @property
    def files(self) -> list[Path]:
        given = (*self.imatrix, *(file.path for file in self.tensor_type_file))
        return [each for each in given if isinstance(each, Path)]

    def __post_init__(self) -> None:
        if self.recipe and self.pure:
            raise UsageError("--recipe and --pure exclude each other. Give one of them.")


@dataclass(frozen=True)
class SizeSpec:
    heading: ClassVar[str] = "Types"
    target_size: values.Size | None = option(
        None, "Make the best file within 24G, 24GiB or 3.5bpw, say.", str, "SIZE", values.target_size
    )


@dataclass(frozen=True)
class MachineSpec:
    """The machine that is to run the model, in place of a size."""

    heading: ClassVar[str] = "The machine"
    vram: tuple[values.Size, ...] = option(
        (), "The memory of its GPU, such as 24GiB. Repeat it for each.", list[str], "SIZE", values.memories
    )
    ram: values.Size | None = option(None, "Its RAM, such as 128GiB.", str, "SIZE", values.memory)
    ctx_size: int | None = option(None, "The tokens of context to leave room for. Default: 8192.", int, "N")
    projector: int = 0  # the bytes that the model's projector takes as it runs

    def __bool__(self) -> bool:
        return bool(self.vram or self.ram)

    def __str__(self) -> str:
        return " ".join(map(str, filter(None, (*self.vram, self.ram))))

    @property
    def label(self) -> str:
        parts = [f"vram{'+'.join(each.label for each in self.vram)}"] if self.vram else []
        parts += [f"ram{self.ram.label}"] if self.ram else []
        return "-".join([*parts, f"ctx{self.ctx_size}"])

    def __post_init__(self) -> None:
        if self.ctx_size is not None and not self:
            raise UsageError("--ctx-size is for fitting a model to a machine. Add --vram, --ram or both.")
        if self.ctx_size is not None and not 0 < self.ctx_size < 2**31:
            raise UsageError(f"--ctx-size {self.ctx_size} is no number of tokens. Give one such as 32768.")
        if len(self.vram) > _MOST_GPUS:
            raise UsageError(f"llama.cpp uses at most {_MOST_GPUS} GPUs. Give --vram less often.")


@dataclass(frozen=True)
class SplitSpec:
    """How an output is divided among files. Zero means no limit."""

    heading: ClassVar[str] = "Splits"
    split_max_size: int = option(
        0, "The largest file, such as 48G or 45GiB; 0 is no limit. A release has 50G.", str, "SIZE", parse_size
    )
    split_max_tensors: int = option(0, "The most tensors in a file; 0 is no limit.", int, "N", values.count)
    no_tensor_first_split: bool = option(False, "Put only metadata in the first file.")


@dataclass(frozen=True)
class RunSpec:
    """How the work is done. None of this decides a byte of the output."""

    heading: ClassVar[str] = "Options"
    scheduler: str | None = option(None, "Run on this Dask cluster.", str, "ADDRESS")
    strict: bool = option(False, "Refuse where there would be a warning.")


@dataclass(frozen=True)
class TextSpec:
    """How a model is run on text."""

    heading: ClassVar[str] = "Running on text"
    context: int = option(512, "The tokens in a chunk of text. Default: 512.", int, "N")
    tokens: int | None = option(None, "Use at most this many tokens. Default: all.", int, "N")
    device: str = option(
        "cpu", "The torch device that runs a checkpoint, such as cuda; auto takes any GPU.", str, "NAME"
    )

    def __post_init__(self) -> None:
        if self.context < _SHORTEST_CONTEXT:
            raise UsageError(f"--context must be at least {_SHORTEST_CONTEXT}.")
        if self.tokens is not None and self.tokens < self.context:
            raise UsageError(
                f"--tokens {self.tokens} is less than one chunk of {self.context}. Raise it, or lower --context."
            )

    def check_context(self, longest: object) -> None:
        if isinstance(longest, int) and self.context > longest:
            raise UsageError(f"--context {self.context} is more than this model's {longest:,} tokens. Lower it.")


@dataclass(frozen=True)
class CalibrationSpec:
    heading: ClassVar[str] = "Running on text"
    calibrate: tuple[values.Text, ...] = option(
        (), "Calibrate on this text first, or on `builtin`. Repeatable.", list[str], "FILE", values.texts
    )
    rounding: str | None = option(
        None, "feedback, the default with --calibrate, cancels errors; nearest is faster.", str, "NAME", values.rounding
    )

    @property
    def has_feedback(self) -> bool:
        return bool(self.calibrate) and self.rounding != "nearest"

    @property
    def files(self) -> list[Path]:
        return values.local_files(self.calibrate)


@dataclass(frozen=True)
class ReleaseSpec:
    heading: ClassVar[str] = "The release"
    config: Path | None = option(None, "A TOML file of named variants.", Path, "FILE", values.existing_file)
    evaluate: tuple[values.Text, ...] = option(
        (), "Measure each type's quality on this text, or on `builtin`. Repeatable.", list[str], "FILE", values.texts
    )
    evaluate_tokens: int | None = option(None, "Evaluate on at most this many tokens. Default: --tokens.", int, "N")
    base_model: str | None = option(None, "The source's id on the Hub, for the card.", str, "ID", values.hub_id)
    repo: str | None = option(None, "The release's own id, for the card's commands.", str, "ID", values.hub_id)
    unset: tuple[str, ...] = option(
        (), "Drop a kept setting, such as recipe. Repeatable.", list[str], "OPTION", values.keywords
    )
    replace_source: bool = option(False, "Make every type again, from other weights or adapters.")
    overwrite: bool = option(False, "Replace files that have an output's name and are not the release's.")


@dataclass(frozen=True)
class GateSpec:
    heading: ClassVar[str] = "Running on text"
    max_kl: float | None = option(None, "Exit with 1 if a file's mean KL divergence is above this.", float, "LIMIT")

    def refuses(self, kl_mean: float) -> bool:
        return self.max_kl is not None and kl_mean > self.max_kl

    def __post_init__(self) -> None:
        if self.max_kl is not None and not self.max_kl >= 0:
            raise UsageError(f"--max-kl {self.max_kl} is no divergence. Give a limit such as 0.05.")


# In the order of --help.
SPECS = (
    *(ReleaseSpec, MachineSpec, SizeSpec, TypeSpec, GgufSpec, ModelSpec, SourceSpec),
    *(RunSpec, KeySpec, SplitSpec, CalibrationSpec, TextSpec, GateSpec),
)


OPTIONS = {keyword: declared for spec in SPECS for keyword, declared in options_of(spec).items()}


@dataclass(frozen=True)
class OutputSpec:
    """One output of a model. A release has several."""

    outtype: str = "auto"  # one of OUTTYPES
    types: TypeSpec = field(default_factory=TypeSpec)
    split: SplitSpec = field(default_factory=SplitSpec)
    outfile: str | Path | None = None  # as the user gives it
    allow_requantize: bool = False
    target_size: values.Size | None = None
    machine: MachineSpec = field(default_factory=MachineSpec)
    chosen_types: Mapping[str, Type] = field(default_factory=dict)  # to meet either, by the tensors' names
    has_feedback: bool = False  # whether weights are rounded with error feedback
    is_for_current_builds: bool = True  # of llama.cpp. Other targets lack the newest types

    @property
    def limit(self) -> values.Size | MachineSpec | None:
        """What the types are chosen to fit."""
        return self.target_size or self.machine or None

    @property
    def limit_flag(self) -> str:
        return str(self.limit).partition(" ")[0]

    @property
    def mix_label(self) -> str | None:
        """What the output is called if its types are chosen one by one."""
        if self.limit:
            return self.limit.label
        return "mixed" if self.outtype == "auto" and self.types.tensor_type_file else None

    @property
    def needs_sensitivities(self) -> bool:
        """To choose its types, or for the directions that feedback takes where it repeats such a choice."""
        return bool(self.limit or (self.mix_label and self.has_feedback))

    def __post_init__(self) -> None:
        deciding = {"--outtype": self.outtype != "auto", "--recipe": self.types.recipe, "--pure": self.types.pure}
        deciding["--vram" if self.machine.vram else "--ram"] = bool(self.target_size and self.machine)
        for flag, is_given in deciding.items():
            if is_given and self.limit:
                raise UsageError(f"{self.limit_flag} chooses the types, so it excludes {flag}. Give one of them.")
        if self.outtype not in OUTTYPES:
            raise UsageError(f"--outtype {self.outtype} is not supported. Choose from {', '.join(OUTTYPES)}.")
        if self.types.recipe and self.outtype not in PRESETS:
            raise UsageError("--recipe needs a type below 8 bits for the experts. Add one, such as --outtype q4_k_m.")


@dataclass(frozen=True)
class Request:
    """The options of one call."""

    source: SourceSpec = field(default_factory=SourceSpec)
    gguf: GgufSpec = field(default_factory=GgufSpec)
    model: ModelSpec = field(default_factory=ModelSpec)
    keys: KeySpec = field(default_factory=KeySpec)
    types: TypeSpec = field(default_factory=TypeSpec)
    size: SizeSpec = field(default_factory=SizeSpec)
    machine: MachineSpec = field(default_factory=MachineSpec)
    split: SplitSpec = field(default_factory=SplitSpec)
    run: RunSpec = field(default_factory=RunSpec)
    calibration: CalibrationSpec = field(default_factory=CalibrationSpec)
    text: TextSpec = field(default_factory=TextSpec)
    gate: GateSpec = field(default_factory=GateSpec)
    release: ReleaseSpec = field(default_factory=ReleaseSpec)
    given: Mapping[str, Any] = field(default_factory=dict)  # as they came, for a record of the call

    def __post_init__(self) -> None:
        if self.run.scheduler and self.source.remote:
            raise UsageError("--scheduler needs the checkpoint on shared storage. Leave out --remote.")

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> Self:
        given = {keyword: list(value) if isinstance(value, Iterator) else value for keyword, value in keywords.items()}
        specs = {each.name: parse_spec(cast(Any, each.type), given) for each in fields(cls) if each.type in SPECS}
        return cls(**specs, given=given)

    def output(self, outtype: str, outfile: str | Path | None = None) -> OutputSpec:
        return OutputSpec(
            full_outtype(outtype),
            self.types,
            self.split,
            outfile,
            allow_requantize=self.gguf.allow_requantize,
            target_size=self.size.target_size,
            machine=self.machine,
            is_for_current_builds=self.model.target == "llama.cpp",
            has_feedback=self.calibration.has_feedback,
        )


# Which call takes which option.


class _OnText(TypedDict, total=False):
    remote: bool
    revision: str | None
    mistral_format: bool
    tensor_parallel: bool
    lora: str | Path | Iterable[WeightedPath]
    chat_template: str | Path | None
    context: int
    tokens: int | None
    device: str


class EvaluateKeywords(_OnText, total=False):
    max_kl: float | None


class MachineKeywords(TypedDict, total=False):
    vram: int | str | Iterable[int | str]
    ram: int | str | None
    ctx_size: int | None


class CalibrateKeywords(_OnText, total=False):
    tokenizer_pre: str | None
    strict: bool


class EditKeywords(TypedDict, total=False):
    model_name: str | None
    metadata: str | Path | Mapping[str, Any] | None
    chat_template: str | Path | None
    override_kv: str | Iterable[str] | Mapping[str, Scalar]
    remove_key: str | Iterable[str]
    scheduler: str | None
    strict: bool


class _Output(EditKeywords, total=False):
    fp8_as_q8: bool
    imatrix: Paths | None
    recipe: str | None
    pure: bool
    tensor_type: str | Iterable[str] | Mapping[str, str]
    tensor_type_file: Paths | None
    output_tensor_type: str | None
    token_embedding_type: str | None
    split_max_size: int | str
    split_max_tensors: int
    no_tensor_first_split: bool


class _OfCheckpoint(_Output, CalibrateKeywords, total=False):
    mtp: Literal["omit", "keep", "only"]
    target: str
    calibrate: Paths
    rounding: Literal["feedback", "nearest"] | None


class Hf2ggufKeywords(_OfCheckpoint, MachineKeywords, total=False):
    target_model_dir: str | Path | None
    dspark: bool
    target_size: int | str | None


class Gguf2ggufKeywords(_Output, MachineKeywords, total=False):
    target_size: int | str | None
    allow_requantize: bool


class ReleaseKeywords(_OfCheckpoint, total=False):
    allow_requantize: bool
    config: str | Path | None
    evaluate: Paths
    evaluate_tokens: int | None
    max_kl: float | None
    base_model: str | None
    repo: str | None
    unset: str | Iterable[str]
    replace_source: bool
    overwrite: bool


def takes_options(call: CallT) -> CallT:
    """Treat `**options` as named parameters: show them in the signature and in `help()`, and refuse any other."""
    signature = inspect.signature(call)
    *parameters, options = signature.parameters.values()
    (keywords,) = get_args(options.annotation)
    lines = [inspect.cleandoc(call.__doc__ or ""), "", "The options are the command's flags:"]
    for keyword, type_ in keywords.__annotations__.items():
        declared = OPTIONS[keyword]
        default = declared.switches[0].value if declared.switches else declared.default
        parameters.append(options.replace(name=keyword, kind=options.KEYWORD_ONLY, default=default, annotation=type_))
        help_ = declared.help or " ".join(f'"{switch.value}": {switch.help}' for switch in declared.switches)
        lines.append(f"    {keyword}: {help_}")

    @wraps(call)
    def checked(*arguments: Any, **given: Any) -> Any:
        if unknown := given.keys() - {parameter.name for parameter in parameters}:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        return call(*arguments, **given)

    checked.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    checked.__doc__ = "\n".join(lines)
    return cast(CallT, checked)
