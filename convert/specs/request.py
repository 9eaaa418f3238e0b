"""The options of the converting commands. Each is declared here, and nowhere else."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from gguf import GGMLQuantizationType as Type

from arch.matching.binding import Mtp
from convert.errors import UsageError
from convert.specs import values
from convert.specs.option import Option, Switch, option, options_of, parse_spec, require_known
from convert.tensor_types import OUTTYPES, PRESETS, full_outtype
from convert.units import parse_size

_SHORTEST_CONTEXT = 4
_MTP_SWITCHES = (
    Switch(("--no-mtp", "--no-nextn"), "omit", "Leave out multi-token prediction, as by default."),
    Switch(("--keep-mtp",), "keep", "Embed the multi-token-prediction layers."),
    Switch(("--mtp",), "only", "Write only those layers, as a draft model."),
)


@dataclass(frozen=True)
class SourceSpec:
    """How a checkpoint's files are found and read."""

    heading: ClassVar[str] = "Reading the checkpoint"  # in --help
    remote: bool = option(False, Option("Read a Hub model by ranges, without storing it."))
    revision: str | None = option(None, Option("A branch, tag or commit of the Hub model.", str, "REV"))
    mistral_format: bool = option(False, Option("Read Mistral's own files, though those for transformers are there."))
    tensor_parallel: bool = option(False, Option("Join shards that each hold a slice of a tensor."))


@dataclass(frozen=True)
class GgufSpec:
    """What may be done with the tensors of a GGUF file."""

    heading: ClassVar[str] = "Types"
    allow_requantize: bool = option(False, Option("Quantise tensors of a GGUF file that are quantised already."))


@dataclass(frozen=True)
class ModelSpec:
    """Which model is made of a checkpoint."""

    heading: ClassVar[str] = "The model"
    lora: tuple[tuple[Path, float], ...] = option(
        (), Option("Merge a PEFT adapter. Repeatable.", list[str], "DIR[=SCALE]", values.weighted_paths)
    )
    mtp: Mtp = option(Mtp.OMIT, Option(parse=values.mtp_choice, switches=_MTP_SWITCHES))
    target: str = option("llama.cpp", Option("The runtime: llama.cpp, compat or ollama.", str, "NAME"))
    tokenizer_pre: str | None = option(None, Option("llama.cpp's name for the split rules.", str, "NAME", values.text))


@dataclass(frozen=True)
class KeySpec:
    """Changes to a model's metadata."""

    heading: ClassVar[str] = "Metadata"
    model_name: str | None = option(None, Option("The value of general.name.", str, "NAME", values.text))
    metadata: Path | Mapping[str, Any] | None = option(
        None, Option("A JSON object of general.* keys; in Python also a dict.", Path, "FILE", values.file_or_mapping)
    )
    chat_template: Path | None = option(
        None, Option("A Jinja chat template to use instead.", Path, "FILE", values.existing_file)
    )
    override_kv: tuple[tuple[str, values.Scalar], ...] = option(
        (),
        Option(
            "Set a key; TYPE is int, float, bool or str. Repeatable.",
            list[str],
            "KEY=TYPE:VALUE",
            values.key_overrides,
        ),
    )
    remove_key: tuple[str, ...] = option((), Option("Remove a key. Repeatable.", list[str], "KEY", values.key_names))

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.metadata, self.chat_template) if isinstance(path, Path)]


@dataclass(frozen=True)
class TypeSpec:
    """What refines an output's type."""

    heading: ClassVar[str] = "Types"
    fp8_as_q8: bool = option(False, Option("Write the weights that are FP8 as Q8_0."))
    imatrix: tuple[Path, ...] = option(
        (), Option("From `calibrate` or llama-imatrix. Several are merged.", list[Path], "FILE", values.existing_files)
    )
    recipe: str | None = option(
        None, Option("moe: routed experts at --outtype, and all else at Q8_0.", str, "NAME", values.recipe)
    )
    pure: bool = option(False, Option("Give every matrix the same type, not the preset's mix."))
    # The first pattern that is found in a name decides.
    tensor_type: tuple[tuple[re.Pattern[str], Type], ...] = option(
        (),
        Option(
            "The type of tensors that a regular expression finds. Repeatable.",
            list[str],
            "PATTERN=TYPE",
            values.type_patterns,
        ),
    )
    tensor_type_file: tuple[values.TypeFile, ...] = option(
        (), Option("More of those, separated by spaces or lines. Repeatable.", list[Path], "FILE", values.type_files)
    )
    output_tensor_type: Type | None = option(
        None, Option("The type of output.weight.", str, "TYPE", values.tensor_type)
    )
    token_embedding_type: Type | None = option(
        None, Option("The type of token_embd.weight.", str, "TYPE", values.tensor_type)
    )

    @property
    def files(self) -> list[Path]:
        return [*self.imatrix, *(file.path for file in self.tensor_type_file)]

    def __post_init__(self) -> None:
        if self.recipe and self.pure:
            raise UsageError("--recipe and --pure exclude each other. Give one of them.")


@dataclass(frozen=True)
class SizeSpec:
    heading: ClassVar[str] = "Types"
    target_size: values.TargetSize | None = option(
        None, Option("Make the best file within 24G, 24GiB or 3.5bpw, say.", str, "SIZE", values.target_size)
    )


@dataclass(frozen=True)
class SplitSpec:
    """How an output is divided among files. Zero means no limit."""

    heading: ClassVar[str] = "Splits"
    split_max_size: int = option(0, Option("The largest file, such as 48G; 0 is no limit.", str, "SIZE", parse_size))
    split_max_tensors: int = option(0, Option("The most tensors in a file; 0 is no limit.", int, "N", values.count))
    no_tensor_first_split: bool = option(False, Option("Put only metadata in the first file."))


@dataclass(frozen=True)
class RunSpec:
    """How the work is done. None of this decides a byte of the output."""

    heading: ClassVar[str] = "Options"
    scheduler: str | None = option(None, Option("Run on this Dask cluster.", str, "ADDRESS"))
    strict: bool = option(False, Option("Refuse where there would be a warning."))


@dataclass(frozen=True)
class TextSpec:
    """How a model is run on text."""

    heading: ClassVar[str] = "Running on text"
    context: int = option(512, Option("The tokens in a chunk of text. Default: 512.", int, "N"))
    tokens: int | None = option(None, Option("Use at most this many tokens. Default: all.", int, "N"))
    device: str = option("cpu", Option("The torch device that runs a checkpoint, such as cuda.", str, "NAME"))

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
        (), Option("Measure an importance matrix on this text first. Repeatable.", list[str], "FILE", values.texts)
    )

    @property
    def files(self) -> list[Path]:
        return values.local_files(self.calibrate)


@dataclass(frozen=True)
class ReleaseSpec:
    heading: ClassVar[str] = "The release"
    config: Path | None = option(None, Option("A TOML file of named variants.", Path, "FILE", values.existing_file))
    evaluate: tuple[values.Text, ...] = option(
        (), Option("Measure each type's quality on this text. Repeatable.", list[str], "FILE", values.texts)
    )
    base_model: str | None = option(None, Option("The source's id on the Hub, for the card.", str, "ID", values.hub_id))
    repo: str | None = option(None, Option("The release's own id, for the card's commands.", str, "ID", values.hub_id))
    unset: tuple[str, ...] = option(
        (), Option("Drop a kept setting, such as recipe. Repeatable.", list[str], "OPTION", values.keywords)
    )
    replace_source: bool = option(False, Option("Make every type again, from other weights or adapters."))
    overwrite: bool = option(False, Option("Replace files that have an output's name and are not the release's."))


ALL_SPECS = (TypeSpec, ModelSpec, SourceSpec, RunSpec, KeySpec, SplitSpec)  # for a checkpoint
HF2GGUF_SPECS = (SizeSpec, *ALL_SPECS, CalibrationSpec, TextSpec)
GGUF_SPECS = (SizeSpec, TypeSpec, GgufSpec, RunSpec, KeySpec, SplitSpec)
RELEASE_SPECS = (ReleaseSpec, *ALL_SPECS, GgufSpec, CalibrationSpec, TextSpec)
EVERY_SPEC = (*RELEASE_SPECS, SizeSpec)


@dataclass(frozen=True)
class OutputSpec:
    """One output of a model. A release has several."""

    outtype: str = "auto"  # one of OUTTYPES
    types: TypeSpec = field(default_factory=TypeSpec)
    split: SplitSpec = field(default_factory=SplitSpec)
    outfile: str | Path | None = None  # as the user gives it
    allow_requantize: bool = False
    target_size: values.TargetSize | None = None
    chosen_types: Mapping[str, Type] = field(default_factory=dict)  # to meet that size, by the tensors' names

    @property
    def mix_label(self) -> str | None:
        """What the output is called if its types are chosen one by one."""
        if self.target_size:
            return self.target_size.label
        return "mixed" if self.outtype == "auto" and self.types.tensor_type_file else None

    def __post_init__(self) -> None:
        deciding = {"--outtype": self.outtype != "auto", "--recipe": self.types.recipe, "--pure": self.types.pure}
        for flag, is_given in deciding.items():
            if is_given and self.target_size:
                raise UsageError(f"--target-size chooses the types, so it excludes {flag}. Give one of them.")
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
    split: SplitSpec = field(default_factory=SplitSpec)
    run: RunSpec = field(default_factory=RunSpec)
    calibration: CalibrationSpec = field(default_factory=CalibrationSpec)
    text: TextSpec = field(default_factory=TextSpec)
    release: ReleaseSpec = field(default_factory=ReleaseSpec)
    given: Mapping[str, Any] = field(default_factory=dict)  # as they came, for a record of the call

    def __post_init__(self) -> None:
        if self.run.scheduler and self.source.remote:
            raise UsageError("--scheduler needs the checkpoint on shared storage. Leave out --remote.")

    @classmethod
    def parse(cls, keywords: Mapping[str, Any], accepted: Sequence[type] = ALL_SPECS) -> Self:
        """Raise TypeError for a keyword that none of the `accepted` specs has, as a function would."""
        require_known(keywords, [keyword for spec in accepted for keyword in options_of(spec)])
        given = {keyword: list(value) if isinstance(value, Iterator) else value for keyword, value in keywords.items()}
        return cls(
            source=parse_spec(SourceSpec, given),
            gguf=parse_spec(GgufSpec, given),
            model=parse_spec(ModelSpec, given),
            keys=parse_spec(KeySpec, given),
            types=parse_spec(TypeSpec, given),
            size=parse_spec(SizeSpec, given),
            split=parse_spec(SplitSpec, given),
            run=parse_spec(RunSpec, given),
            calibration=parse_spec(CalibrationSpec, given),
            text=parse_spec(TextSpec, given),
            release=parse_spec(ReleaseSpec, given),
            given=given,
        )

    def output(self, outtype: str, outfile: str | Path | None = None) -> OutputSpec:
        return OutputSpec(
            full_outtype(outtype),
            self.types,
            self.split,
            outfile,
            allow_requantize=self.gguf.allow_requantize,
            target_size=self.size.target_size,
        )


# The options that cannot apply to a projector.

PROJECTOR_OUTTYPES = ("auto", "f32", "f16", "bf16", "q8_0")


def check_projector_options(request: Request, output: OutputSpec, *, vocab_only: bool) -> None:
    if output.outtype not in PROJECTOR_OUTTYPES:
        raise UsageError(
            f"--outtype {output.outtype} is not for a projector. Choose from {', '.join(PROJECTOR_OUTTYPES)}."
        )
    conflicts = {
        "--vocab-only": vocab_only,
        "--mtp": request.model.mtp is Mtp.ONLY,
        "--tensor-parallel": request.source.tensor_parallel,
        "--imatrix": request.types.imatrix,
        "the options that split, since libmtmd loads only one file": request.split != SplitSpec(),
    }
    for flag, is_given in conflicts.items():
        if is_given:
            raise UsageError(f"--mmproj cannot be used with {flag}. Leave out one of them.")
