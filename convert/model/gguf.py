"""A GGUF file, or the files of a split, as a model whose weights are its tensors."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from math import gcd, prod
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType

from arch.base.output import Output
from arch.repack import Shape, Source
from arch.runtimes.architectures import is_supported, runtime_of
from arch.runtimes.gguf_keys import key_problems
from arch.runtimes.gguf_tensors import layout_problem, role_of, stacked_place
from convert.arrays import F32, Array, Scratch
from convert.containers.gguf_decoding import FLOAT_DTYPES, decode, is_finite
from convert.containers.gguf_file import SPLIT_KEYS, GgufTensor, unsplit_name
from convert.containers.gguf_model import ModelFiles, read_any_layout, read_raw_rows
from convert.containers.stored import StoredTensor
from convert.errors import InputError
from convert.fileio import valid_utf8
from convert.model.edits import with_edits
from convert.model.index_tables import check_hash_ranges, check_routing_table
from convert.model.model import LoadedModel, Model, Origin
from convert.remarks import Remarks
from convert.rows import RUN_WEIGHTS
from convert.sources.store import Store
from convert.sources.weights import Blocks, Weight
from convert.specs import KeySpec
from convert.tensor_types import F8_E4M3, FLOAT_TYPES, block_size, row_size

_MOST_MATRICES = 2**12  # more than any model has experts or heads
_CUT_ROW_WEIGHTS = 2**16
_TYPES_WITH_SCALES = (Type.NVFP4, F8_E4M3)

_TYPE_NAMES = {each.name.removeprefix("MOSTLY_").removeprefix("ALL_") for each in (*Type, *LlamaFileType)}
# As in `-Q4_K_M`, `.fp16` and `-UD-Q4_K_XL`.
_TYPE_IN_NAME = re.compile(rf"[-._](UD-)?({'|'.join(sorted(_TYPE_NAMES))}|FP16|FP32)(_X?[SML])?$", re.IGNORECASE)


def load_gguf(path: Path, spec: KeySpec, remarks: Remarks) -> LoadedModel:
    files = read_any_layout(path)
    _note_what_is_left_out(files, remarks)
    architecture = files.architecture
    supported = is_supported(architecture)
    has_scales = any(name.endswith(".scale") for name in files.tensors)  # only then is it worth importing a family
    weights = weights_of(files.tensors, runtime_of(architecture).own_scales if has_scales else ())
    weights = _with_stacked_experts(weights, files.own_keys.get("expert_count"), remarks)
    if problem := layout_problem(architecture, files.own_keys, weights):
        remarks.note(f"the output keeps the input's layout: {problem}")
    outputs = []
    for name, weight in weights.items():
        role = role_of(architecture, name, weight.listed_shape, is_supported=supported)
        outputs.append(Output(name, role, weight.source.reshape(*weight.listed_shape)))
    keys = {key: typed for key, typed in files.files[0].typed_keys.items() if key not in SPLIT_KEYS}
    model = Model(keys, tuple(outputs), weights, has_types=True)
    loaded = with_edits(LoadedModel(model, _origin(path, files, spec)), spec, remarks)
    for problem in (*key_problems(loaded.model.typed_keys), *index_problems(files)):
        remarks.warn(problem)
    return loaded


def _note_what_is_left_out(files: ModelFiles, remarks: Remarks) -> None:
    known = {*files.keys, *SPLIT_KEYS, "general.alignment"}
    if unread := [key for file in files.files for key in file.keys if key not in known]:
        remarks.note(
            f"left out {len(unread)} keys of a split's later files, which no runtime reads, such as {unread[0]}"
        )
    if files.has_stale_split_keys:
        remarks.note("left out the keys split.*, since the input is whole")
    for file in files.files:
        if file.trailing_size:
            remarks.note(f"left out {file.trailing_size:,} bytes that follow the tensors of {file.file.name}")


def _origin(path: Path, files: ModelFiles, spec: KeySpec) -> Origin:
    name = unsplit_name(path)
    stem = valid_utf8(_TYPE_IN_NAME.sub("", name)) or "Model"
    # In the Hub's cache, a split often lies in a folder of its own within the snapshot.
    snapshot = next((store for store in map(Store, path.absolute().parents) if store.revision), None)
    sources = tuple(file.file for file in files.files)
    return Origin(
        model_id=snapshot.model_id if snapshot else stem,
        revision=snapshot.revision if snapshot else None,
        title=spec.model_name or stem,
        stem=stem,
        folder=path.parent,
        output_folder=Path() if snapshot else path.parent,
        files=sources,
        inputs=(*(file.path for file in sources), *spec.files),
        settings_digest="",
        stamp=" ".join(file.stamp for file in sources),
        file_name=f"{name}.gguf",
    )


def index_problems(files: ModelFiles) -> Iterator[str]:
    """Stored indices that do not fit the experts or the rows that they choose among."""
    keys = files.own_keys
    experts, offsets, sizes = map(keys.get, ("expert_count", "ple.head_offsets", "ple.head_vocab_sizes"))
    for name, tensor in files.tensors.items():
        try:
            if name.endswith(".ffn_gate_tid2eid.weight") and isinstance(experts, int):
                if tensor.type != Type.I32 or len(tensor.shape) != 2:
                    yield f"{name} is {tensor.type.name} {list(tensor.shape)}, but llama.cpp needs a matrix of I32"
                elif tensor.size:
                    table = read_raw_rows(tensor, range(tensor.shape[0])).view(np.int32)
                    yield from filter(None, [check_routing_table(name, table, experts)])
            elif name == "per_layer_token_embd.weight" and (heads := min(map(_count_of_integers, (offsets, sizes)))):
                ranges = keys["ple.head_offsets"][:heads], keys["ple.head_vocab_sizes"][:heads]
                check_hash_ranges("ple.head_offsets and ple.head_vocab_sizes", *ranges, tensor.shape[0])
        except InputError as error:
            yield str(error)


def _count_of_integers(value: object) -> int:
    return len(value) if isinstance(value, list) and all(isinstance(each, int) for each in value) else 0


# Tensors as weights


@dataclass(frozen=True, slots=True)
class GgufWeight(Weight):
    """`stored` is the tensor's bytes, in rows that are handy to work on. They need not be the tensor's own rows."""

    type: Type
    listed_shape: Shape  # as the header has it
    handy_shape: Shape
    scale: GgufTensor | None = None  # what llama.cpp multiplies each matrix by

    @property
    def shape(self) -> Shape:
        return self.handy_shape

    @property
    def format(self) -> str:
        return self.type.name

    @property
    def exact_type(self) -> Type:
        return self.type

    @property
    def quantised_type(self) -> Type | None:
        """The type that has rounded its values, unless they are floats."""
        return None if self.type in FLOAT_TYPES else self.type

    @property
    def source(self) -> Source:
        return Source(self.stored.name, self.handy_shape)

    def blocks(self, start: int, stop: int, scratch: Scratch) -> Blocks:
        raw = self.stored.rows(start, stop, scratch)
        return Blocks(raw, is_finite=is_finite(raw, self.type))

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        raw = self.stored.rows(start, stop, scratch)
        if self.type in FLOAT_DTYPES:
            return raw.view(FLOAT_DTYPES[self.type])
        with np.errstate(all="ignore"):  # the encoder reports what is not finite
            values = np.ascontiguousarray(decode(raw, self.type, scratch), F32)
            if self.scale:
                factors = read_raw_rows(self.scale, range(prod(self.scale.shape[:-1]))).view(F32).ravel()
                rows_per_factor = prod(self.handy_shape[:-1]) // len(factors)
                values *= factors[np.arange(start, stop) // rows_per_factor, None]
        return values


@dataclass(frozen=True, slots=True)
class _StackedExperts(GgufWeight):
    """One tensor from a matrix for each expert. If those differ in type, it is F32, which holds them all exactly."""

    experts: tuple[GgufWeight, ...] = ()

    @property
    def quantised_type(self) -> Type | None:
        return next((each.quantised_type for each in self.experts if each.quantised_type is not None), None)

    def blocks(self, start: int, stop: int, scratch: Scratch) -> Blocks:
        if self._is_mixed():
            raw = self.rows(start, stop, scratch).view(np.uint8)
        else:
            raw = _joined([expert.stored.rows(*rows, scratch) for expert, rows in self._runs(start, stop)])
        return Blocks(raw, is_finite=is_finite(raw, self.type))

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        read = GgufWeight.f32_rows if self._is_mixed() else GgufWeight.rows
        return _joined([read(expert, *rows, scratch) for expert, rows in self._runs(start, stop)])

    def _is_mixed(self) -> bool:
        return any(expert.type != self.type for expert in self.experts)

    def _runs(self, start: int, stop: int) -> Iterator[tuple[GgufWeight, tuple[int, int]]]:
        """Each expert that these rows touch, with its own first row and the row after its last."""
        height = self.experts[0].shape[0]
        for first in range(start - start % height, stop, height):
            yield self.experts[first // height], (max(start - first, 0), min(stop - first, height))


def _joined(runs: list[Array]) -> Array:
    return runs[0] if len(runs) == 1 else np.concatenate(runs)


def _with_stacked_experts(
    weights: Mapping[str, GgufWeight], expert_count: object, remarks: Remarks
) -> dict[str, GgufWeight]:
    """Each stack takes the place of its first expert."""
    groups: dict[str, dict[int, GgufWeight]] = {}
    names: dict[str, None] = {}
    for name, weight in weights.items():
        if place := stacked_place(name):
            groups.setdefault(place[0], {})[place[1]] = weight
        names[place[0] if place else name] = None
    stacks = {name: _stack(name, experts, expert_count) for name, experts in groups.items()}
    if twice := stacks.keys() & weights.keys():
        raise InputError(f"{min(twice)} is there beside a tensor for each of its experts. Convert the model again.")
    if stacks:
        remarks.note(f"stacked the experts into {len(stacks)} tensors, since llama.cpp no longer loads them one by one")
    if mixed := [name for name, experts in groups.items() if len({each.type for each in experts.values()}) > 1]:
        remarks.note(f"the experts of {len(mixed)} stacks differ in type, so they are read as F32, such as {mixed[0]}")
    return {name: stacks.get(name) or weights[name] for name in names}


def _stack(name: str, by_number: Mapping[int, GgufWeight], expert_count: object) -> _StackedExperts:
    count = max(len(by_number), expert_count if isinstance(expert_count, int) else 0)
    first = by_number[min(by_number)]
    for number in range(count):
        expert = by_number.get(number)
        if not expert or len(expert.listed_shape) != 2 or expert.shape != first.listed_shape:
            raise InputError(
                f"{first.stored.file.name}: expert {number} of {name} is missing or has another shape, so the experts "
                "cannot be stacked. Convert the checkpoint with hf2gguf."
            )
    experts = tuple(by_number[number] for number in range(count))
    type_ = first.type if all(expert.type == first.type for expert in experts) else Type.F32
    shape = (count, *first.shape)
    # Its `stored` is only the first expert's bytes, under the stack's name.
    return _StackedExperts(replace(first.stored, name=name), type_, shape, shape, experts=experts)


def weights_of(tensors: Mapping[str, GgufTensor], own_scales: Collection[str]) -> dict[str, GgufWeight]:
    """`own_scales` are the endings of `.scale` tensors that are weights themselves, and stay beside any type."""
    weights = {}
    for name, tensor in tensors.items():
        shape = working_shape(tensor)
        in_bytes = (*shape[:-1], row_size(tensor.type, shape[-1]))
        stored = StoredTensor(name, "U8", in_bytes, tensor.file, tensor.offset)
        weights[name] = GgufWeight(stored, tensor.type, tensor.shape, shape, _scale_of(tensor, tensors, own_scales))
    return weights


def working_shape(tensor: GgufTensor) -> Shape:
    """Work is done in whole rows within one matrix, so huge rows are cut, and countless small matrices joined."""
    if not tensor.size:
        return tensor.shape
    columns = tensor.shape[-1]
    if columns > RUN_WEIGHTS:
        columns = max(gcd(columns, _CUT_ROW_WEIGHTS), block_size(tensor.type))
    elif prod(tensor.shape[:-2]) <= _MOST_MATRICES:
        return tensor.shape
    return prod(tensor.shape) // columns, columns


def _scale_of(tensor: GgufTensor, tensors: Mapping[str, GgufTensor], own_scales: Collection[str]) -> GgufTensor | None:
    scale = tensors.get(f"{tensor.name.removesuffix('.weight')}.scale")
    if tensor.type not in _TYPES_WITH_SCALES or not scale or scale.name.endswith(tuple(own_scales)):
        return None
    has_one_per_matrix = prod(scale.shape) in (1, prod(tensor.shape[:-2]))
    return scale if scale.type == Type.F32 and has_one_per_matrix else None
