"""What a checkpoint, a GGUF file or an importance matrix is, from its config and headers alone."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from math import prod
from pathlib import Path
from typing import Any, Unpack

from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.base.output import Metadata
from arch.errors import ArchError
from arch.matching.binding import Mtp, describe, vocabulary_keys
from arch.projectors import ARCHITECTURE, is_projector, projector_type
from arch.registry.choice import load_family_despite_biases
from arch.runtimes.architectures import is_supported
from convert.chat.problems import stop_ids, tokens_of
from convert.checks.imatrix import ImatrixInfo
from convert.containers.gguf_file import GgufTensor, read_gguf, split_paths
from convert.containers.gguf_model import ModelFiles
from convert.containers.gguf_packing import json_value, pack_entries, typed_keys
from convert.containers.imatrix import Imatrix, is_imatrix, read_imatrix
from convert.errors import InputError, UsageError, public_errors
from convert.fileio import user_path
from convert.lora.adapter import Scaled, read_adapters
from convert.lora.merge import merge_adapters, resized_config
from convert.model.checkpoint import bind_weights, read_vocabulary
from convert.model.dimensions import Dimensions, from_config, from_keys
from convert.model.model import Model
from convert.plan.imatrix import blank_entries
from convert.plan.placement import Placement, Placer, Tensor, completed, is_routed, note_needless_bits, runs_by_itself
from convert.plan.plan import Plan
from convert.plan.running import flags_in_keys, server_command
from convert.plan.sizing import TypeChooser
from convert.plan.splits import lay_out
from convert.plan.types import assign_types
from convert.remarks import Remarks
from convert.result import bits_per_weight
from convert.sources.checkpoint import Checkpoint, open_checkpoint
from convert.sources.shards import open_shards, read_tensors
from convert.sources.weights import PlainWeight, Weight
from convert.specs import (
    PROJECTOR_OUTTYPES,
    MachineKeywords,
    MachineSpec,
    OutputSpec,
    Request,
    SplitSpec,
    takes_options,
)
from convert.specs.declaration import parse_spec
from convert.specs.values import strings
from tokenizer import TokenizerError
from tokenizer.special_tokens import ignored_stop_texts

_SHOWN_OUTTYPES = ("auto", "f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q3_k_m", "q2_k")
_ROUTED = re.compile(
    r"\.(experts|switch_mlp|block_sparse_moe\.(in|out)put_linear)\.|_exps\.|\.ffn_(gate|up|down)\.\d+\."
)
_TABLE = re.compile(r"per_layer_token_embd|embed_tokens_per_layer|ngram_embedding\.|engram\.embed\.")
_MTP_MODULE = re.compile(r"((?:model\.layers|blk)\.\d+\.)(?:nextn\.)?eh_proj\.weight|((?:model\.)?mtp\w*\.).*")

_Counts = Mapping[str, tuple[str, int]]  # each tensor's format and number of parameters, by its name


@dataclass(frozen=True)
class TensorKind:
    """The tensors that have the same name in each layer."""

    name: str  # such as ffn_down_exps.weight
    count: int
    size: int  # in bytes
    types: dict[str, int]  # bytes by type, the largest first


@dataclass(frozen=True)
class StopToken:
    id: int
    text: str


@dataclass(frozen=True)
class ProjectorInfo:
    type: str | None  # libmtmd's name
    layers: int | None
    hidden_size: int | None
    patch_size: int | None
    text_hidden_size: int | None  # of the model that it fits
    parameters: int
    output_sizes: dict[str, int] = field(default_factory=dict)  # bytes by --outtype, for a checkpoint


@dataclass(frozen=True)
class Fit:
    """On a machine: a GGUF file as it is, or about the best file of a checkpoint that fits, or else its smallest."""

    size: int
    bits_per_weight: float
    placement: Placement
    outtypes: tuple[str, ...] = ()  # those of `output_sizes` that fit
    run_command: str | None = None  # of a GGUF file


@dataclass(frozen=True)
class ModelInfo(Dimensions):
    """None stands for what the model lacks, or what cannot be told."""

    architecture: str | None
    supported: bool  # whether hf2gguf converts this config, or writes this GGUF architecture
    is_moe: bool
    is_mla: bool
    parameters: int | None  # of the text model without multi-token prediction, as publishers count
    active_parameters: int | None  # those that a token is multiplied by, and the embedding
    mtp_parameters: int | None
    model_size: float  # of the weight files, in MiB
    precision: dict[str, int]  # parameters by format, the commonest first
    output_sizes: dict[str, int]  # bytes by --outtype
    notes: tuple[str, ...]
    projector: ProjectorInfo | None = None  # the file itself, or what the checkpoint's tower would give
    imatrix: ImatrixInfo | None = None  # if the file is an importance matrix
    expert_bytes: int | None = None  # of routed experts: in a GGUF file, or in a checkpoint's as `auto`
    other_bytes: int | None = None  # of all other tensors
    smallest_size: int | None = None  # that a checkpoint's file can have, with calibration
    fit: Fit | None = None  # with the options `vram` and `ram`
    # Only of a GGUF file.
    tensor_kinds: tuple[TensorKind, ...] = ()
    stop_tokens: tuple[StopToken, ...] = ()
    keys: dict[str, Any] = field(default_factory=dict)  # those that were asked for


@takes_options
def model_info(
    source: str | Path,
    *,
    revision: str | None = None,
    key: str | Iterable[str] = (),
    **options: Unpack[MachineKeywords],
) -> ModelInfo:
    """Describe a checkpoint's folder, a Hub id or a GGUF file. No weight is read, and no code is run.

    `key` names keys of a GGUF file to return in full, and may hold wildcards.
    """
    patterns, machine = strings(key, "--key"), parse_spec(MachineSpec, options)
    with public_errors():
        if (path := user_path(source)).is_file() and not revision:
            found = _of_imatrix(path, patterns) if is_imatrix(path) else _of_gguf(path, patterns, machine)
        elif patterns:
            raise UsageError(f"--key is for a GGUF file, and {source} is none.")
        else:
            found = _of_checkpoint(open_checkpoint(source, revision=revision, headers_only=True), machine)
    if machine and not found.fit:
        note = f"what fits {machine} is told only of a model that runs by itself, or whose checkpoint can be converted"
        return replace(found, notes=(*found.notes, note))
    return found


def _of_imatrix(path: Path, patterns: Sequence[str]) -> ModelInfo:
    return replace(
        _info("imatrix", from_keys("imatrix", {}), {}, path.stat().st_size, supported=True),
        imatrix=ImatrixInfo.of(read_imatrix(path)),
        keys=_chosen_keys(read_gguf(path).keys, patterns) if patterns else {},
    )


def _of_gguf(path: Path, patterns: Iterable[str], machine: MachineSpec) -> ModelInfo:
    files = [read_gguf(each) for each in split_paths(path)]
    architecture = str(files[0].keys.get("general.architecture"))
    supported = is_supported(architecture)
    counts = {each.name: (each.type.name, prod(each.shape)) for file in files for each in file.tensors}
    size = sum(file.file.size for file in files)
    keys = files[0].keys
    projector = None
    if is_projector(keys):
        from arch.towers import tower_of_projector

        projector = _describe_projector(keys, sum(count for _, count in counts.values()))
        supported = tower_of_projector(projector.type) is not None
    model = ModelFiles(tuple(files))
    tensors = list(model.tensors.values())
    fit, remarks = None, Remarks(quiet=True)
    if machine and runs_by_itself(keys, model.tensors):
        machine = completed(machine, model.own_keys, 0, remarks)
        placement = Placer(machine, model, tensors).place()
        flags = flags_in_keys(model.architecture, model.own_keys)
        command = server_command(model.path, keys, [*model.tensors], flags, placement)
        fit = Fit(size, bits_per_weight(tensors), placement, run_command=command if placement.fits else None)
    return replace(
        _info(architecture, from_keys(architecture, keys), counts, size, supported=supported),
        notes=tuple(remarks.notes),
        **_bytes_by_use(tensors),
        fit=fit,
        projector=projector,
        tensor_kinds=_tensor_kinds(tensors),
        stop_tokens=_stop_tokens(keys),
        keys=_chosen_keys(keys, patterns),
    )


def _of_checkpoint(checkpoint: Checkpoint, machine: MachineSpec) -> ModelInfo:
    notes: list[str] = []
    scaled = _own_adapter(checkpoint, notes)
    checkpoint = replace(checkpoint, config=resized_config(checkpoint.config, [adapter for adapter, _ in scaled]))
    dimensions = from_config(checkpoint.config)
    try:
        family, refusal = load_family_despite_biases(checkpoint.config)
        keys = describe(family).metadata
        dimensions = dimensions.completed_by(from_keys(family.gguf_architecture, keys))
    except ArchError as error:
        family, refusal = None, error
    size, weights, counts = _read_headers(checkpoint, family, notes)
    sizes: dict[str, int] = {}
    planner = None
    try:
        if family and weights:
            if scaled:
                merge_adapters(weights, scaled, family, Remarks(quiet=True), Mtp.OMIT)
            planner = _text_planner(checkpoint, family, weights, refusal)
            sizes = planner.sizes(_SHOWN_OUTTYPES)
    except (InputError, ArchError) as error:
        notes.append(str(error))
    supported = refusal is None or bool(sizes)  # only the weights can show that refused biases are zero
    if refusal and not supported and str(refusal) not in notes:
        notes.append(str(refusal))
    names = checkpoint.config.get("architectures") or checkpoint.config.get("model_type")
    architecture = str(names[0] if isinstance(names, list) else names) if names else None
    projector = None
    if sizes and checkpoint.describes_a_tower:
        try:
            projector = _projector_of(checkpoint)
        except InputError as error:
            notes.append(f"there can be no projector: {error}")
    found = _info(architecture, dimensions, counts, size, supported=supported)
    if not (family and planner and sizes):
        return replace(found, notes=tuple(notes))
    fit, remarks = None, Remarks(quiet=True)
    if machine:
        of_the_model = Remarks(quiet=True)
        of_the_model.add(describe(family).remarks)
        remarks.run_flags = of_the_model.run_flags
        projector_size = projector.output_sizes["auto"] if projector else 0
        fit = _best_fit(planner, completed(machine, planner.model.own_keys, projector_size, remarks), remarks)
    return replace(
        found,
        output_sizes=sizes,
        notes=(*notes, *remarks.notes),
        **_bytes_by_use(planner.plan(OutputSpec()).tensors),
        smallest_size=planner.chooser(OutputSpec()).smallest(OutputSpec()).size,
        projector=projector,
        fit=fit,
    )


def _best_fit(planner: "_Planner", machine: MachineSpec, remarks: Remarks) -> Fit:
    def placed(plan: Plan) -> Placement:
        return Placer(machine, planner.model, plan.tensors).place()

    output = OutputSpec(machine=machine)
    chooser = planner.chooser(output)
    if placed(plan := chooser.smallest(output)).fits:
        plan = planner.plan(chooser.choose(output, Remarks(quiet=True)))
    note_needless_bits(machine, plan.size, plan.weight_count, remarks)
    outtypes = tuple(each for each in _SHOWN_OUTTYPES if placed(planner.plan(OutputSpec(each))).fits)
    return Fit(plan.size, bits_per_weight(plan.tensors), placed(plan), outtypes)


def _bytes_by_use(tensors: Sequence[Tensor]) -> dict[str, Any]:
    experts = sum(each.size for each in tensors if is_routed(each.name))
    others = sum(each.size for each in tensors) - experts
    return {"expert_bytes": experts or None, "other_bytes": others or None}


@dataclass(frozen=True)
class _Planner:
    """It plans as converting does, but for a few hundred bytes of `general.*`, and without a place for the output."""

    model: Model
    entries: list[bytes]  # the file's packed keys
    _plans: dict[str, Plan] = field(default_factory=dict)  # by outtype

    def plan(self, output: OutputSpec) -> Plan:
        if not output.chosen_types and output.outtype in self._plans:
            return self._plans[output.outtype]
        tensors, _ = assign_types(self.model, output, None, Remarks(quiet=True))
        plan = Plan(Path(), lay_out(Path(), self.entries, tensors, SplitSpec()), weights={}, source_files=(), stamp="")
        if not output.chosen_types:
            self._plans[output.outtype] = plan
        return plan

    def chooser(self, output: OutputSpec) -> TypeChooser:
        """As if calibrated. It reads no weight, so its types are only about those that converting will choose."""
        blank = Imatrix(Path(), blank_entries(self.model), texts=(), chunk_count=0, digest="")
        return TypeChooser(self.model, self.plan, output, blank, threads=0)

    def sizes(self, outtypes: Iterable[str]) -> dict[str, int]:
        return {outtype: self.plan(OutputSpec(outtype)).size for outtype in outtypes}


def _own_adapter(checkpoint: Checkpoint, notes: list[str]) -> Scaled:
    remarks = Remarks(quiet=True)
    try:
        scaled = read_adapters(checkpoint, (), remarks)
    except InputError as error:
        notes.append(str(error))
        return ()
    notes += [*remarks.warnings, *remarks.notes]
    return scaled


def _read_headers(
    checkpoint: Checkpoint, family: Family[DecoderConfig] | None, notes: list[str]
) -> tuple[int, dict[str, Weight], _Counts]:
    """Return the files' size, the weights and their counts. What cannot be read stays empty, and adds to `notes`."""
    quiet, size = Remarks(quiet=True), 0
    weights: dict[str, Weight] = {}
    counted: Mapping[str, Weight] = {}
    try:
        size = sum(file.size for file in open_shards(checkpoint.store, quiet).files)
        try:
            weights, _ = checkpoint.read_weights(quiet, family)
            counted = weights
        except (InputError, ArchError) as error:
            stored, _ = read_tensors(checkpoint.store, quiet)
            counted = {name: PlainWeight(tensor) for name, tensor in stored.items()}
            notes.append(f"parameters are counted as they are stored, since {error}")
    except InputError as error:
        notes.append(str(error))
    counts = {name: (weight.format, prod(weight.shape)) for name, weight in counted.items()}
    if checkpoint.config.get("tie_word_embeddings") and "model.embed_tokens.weight" in counts:
        counts.pop("lm_head.weight", None)
    return size, weights, counts


def _text_planner(
    checkpoint: Checkpoint, family: Family[DecoderConfig], weights: dict[str, Weight], refusal: ArchError | None
) -> _Planner:
    quiet = Remarks(quiet=True)
    keys = describe(family).metadata
    entries = pack_entries(keys)
    with suppress(TokenizerError):
        tokenizer: Metadata = dict(read_vocabulary(checkpoint, family.config.token_count, quiet).metadata())
        entries += pack_entries(tokenizer | vocabulary_keys(family, tokenizer))
    bound = bind_weights(family, weights, Mtp.OMIT, quiet, refusal)
    model = Model(typed_keys({"general.architecture": family.gguf_architecture, **keys}), bound.outputs, bound.weights)
    return _Planner(model, entries)


def _info(
    architecture: str | None, dimensions: Dimensions, counts: _Counts, size: int, *, supported: bool
) -> ModelInfo:
    """The fields that every kind of source has. `size` is that of its files."""
    mtp = tuple({match[1] or match[2] for match in map(_MTP_MODULE.fullmatch, counts) if match})
    main = {name: entry for name, entry in counts.items() if not name.startswith(mtp)}
    precision: Counter[str] = Counter()
    for format_, count in main.values():
        precision[format_] += count
    total = precision.total()
    routed = sum(count for name, (_, count) in main.items() if _ROUTED.search(name))
    experts, used = dimensions.experts, dimensions.experts_per_token
    in_tables = sum(count for name, (_, count) in main.items() if _TABLE.search(name))
    always = total - routed - in_tables
    active: int | None = always
    if experts and used:
        active = always + routed * used // experts
    elif routed:
        active = None
    with_mtp = sum(count for _, count in counts.values())
    return ModelInfo(
        **vars(dimensions),
        architecture=architecture,
        supported=supported,
        is_moe=bool(experts or routed),
        is_mla=bool(dimensions.kv_lora_rank),
        parameters=total or None,
        active_parameters=active or None,
        mtp_parameters=(with_mtp - total) or None,
        model_size=size / 2**20,
        precision=dict(precision.most_common()),
        output_sizes={},
        notes=(),
    )


def _tensor_kinds(tensors: Iterable[GgufTensor]) -> tuple[TensorKind, ...]:
    """The largest first."""
    groups: dict[str, list[GgufTensor]] = {}
    for tensor in tensors:
        groups.setdefault(re.sub(r"\bblk\.\d+\.", "", tensor.name), []).append(tensor)
    return tuple(sorted((_kind(name, group) for name, group in groups.items()), key=lambda kind: -kind.size))


def _stop_tokens(keys: Mapping[str, Any]) -> tuple[StopToken, ...]:
    tokens = tokens_of(keys)
    ignored = ignored_stop_texts(tokens)
    stops = (StopToken(stop, tokens[stop]) for stop in sorted(stop_ids(keys)) if 0 <= stop < len(tokens))
    return tuple(stop for stop in stops if stop.text not in ignored)


def _chosen_keys(keys: Mapping[str, Any], patterns: Iterable[str]) -> dict[str, Any]:
    """A pattern is a key, or has wildcards as in a shell."""
    chosen: dict[str, Any] = {}
    for pattern in patterns:
        found = [pattern] if pattern in keys else [key for key in keys if fnmatchcase(key, pattern)]
        if not found:
            close = get_close_matches(pattern, keys, n=1)
            advice = f"Did you mean {close[0]}?" if close else "--key 'general.*' shows several."
            raise UsageError(f"--key {pattern}: the file has no such key. {advice}")
        chosen |= {key: json_value(keys[key]) for key in found}
    return chosen


def _kind(name: str, tensors: list[GgufTensor]) -> TensorKind:
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.type.name] += tensor.size
    return TensorKind(name, len(tensors), sizes.total(), dict(sizes.most_common()))


def _describe_projector(keys: Mapping[str, Any], parameters: int) -> ProjectorInfo:
    def number(key: str) -> int | None:
        value = keys.get(f"{ARCHITECTURE}.vision.{key}")
        return value if isinstance(value, int) else None

    return ProjectorInfo(
        type=projector_type(keys),
        layers=number("block_count"),
        hidden_size=number("embedding_length"),
        patch_size=number("patch_size"),
        text_hidden_size=number("projection_dim"),
        parameters=parameters,
    )


def _projector_of(checkpoint: Checkpoint) -> ProjectorInfo:
    """Raise InputError if the tower cannot be converted."""
    from convert.model.projector import load_projector

    model = load_projector(checkpoint, Request(), Remarks(quiet=True)).model
    sizes = _Planner(model, pack_entries(model.typed_keys)).sizes(PROJECTOR_OUTTYPES)
    parameters = sum(prod(output.repacker.shape) for output in model.outputs)
    return replace(_describe_projector(model.keys, parameters), output_sizes=sizes)
