"""Rewriting a checkpoint's experts between the per-expert, stacked and fused layouts, byte for byte."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Literal

from arch.expert_names import (
    ExpertName,
    interleaved_blocks,
    loads_only_fused,
    parse_expert_name,
    projections_of,
    saved_name,
)
from convert.containers.stored import StoredTensor
from convert.errors import InputError, UsageError, public_errors
from convert.jobs.dimensions import from_config
from convert.plan.plan import PlannedFile
from convert.plan.safetensors import (
    Entry,
    copied,
    folder_plan,
    json_file,
    require_new_folder,
    safetensors_file,
    small_file,
)
from convert.remarks import Remarks
from convert.result import Written
from convert.sources.checkpoint import Checkpoint, open_checkpoint
from convert.sources.formats import may_be_codes
from convert.sources.formats.settings import Settings, read_settings
from convert.sources.shards import read_tensors
from convert.sources.store import WEIGHT_SUFFIXES
from convert.sources.weights import Weight
from convert.units import parse_size
from convert.write.writer import thread_count, write

Layout = Literal["split", "stack", "fuse"]
Singles = dict[ExpertName, StoredTensor]

_CODES = ("weight", "weight_packed")
# Formats that tie a weight to its module's name or shape, by the companions that give them away.
_FIXED_FORMATS = {
    "bitsandbytes": re.compile(r"\.(absmax|SCB|quant_state\.\w+)$"),
    "MLX's quantisation": re.compile(r"\.(scales|biases)$"),
    "ModelOpt's smoothing": re.compile(r"pre_quant_scale$"),
}
_USUAL_FP8_BLOCK = (128, 128)
_LARGEST_SIDE_FILE = 100_000_000
_HEADER_BYTES_PER_TENSOR = 110  # besides its name


def rewrite_experts(
    layout: Layout,
    source: str | Path,
    output: str | Path,
    *,
    max_shard_size: int | str = "5G",
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Written:
    """Write a copy of a checkpoint, with its experts in another layout, to the new folder `output`."""
    if layout not in ("split", "stack", "fuse"):
        raise UsageError(f"{layout} is not a layout. Choose from split, stack and fuse.")
    limit, threads, remarks = parse_size(max_shard_size, "--max-shard-size"), thread_count(threads), Remarks()
    with public_errors():
        folder = require_new_folder(Path(output))
        checkpoint = open_checkpoint(source)
        tensors, sources = read_tensors(checkpoint.store, remarks)
        experts = {name: expert for name in tensors if (expert := parse_expert_name(name))}
        if not experts:
            raise InputError(
                f"{source} has no routed experts with names such as experts.0.gate_proj or experts.gate_up_proj. Give "
                "an MoE model; if this is one, save it in transformers with save_original_format=False first."
            )
        settings = read_settings(checkpoint.config, checkpoint.store.folder)
        _refuse_fixed_formats(tensors, experts, settings)
        weights: dict[str, Weight] = {}
        entries = [copied(name, each.shape, [each], weights) for name, each in tensors.items() if name not in experts]
        rewriter = _Rewriter(checkpoint, settings, {experts[name]: tensors[name] for name in experts}, weights)
        entries += rewriter.entries(layout)
        if layout != "fuse" and loads_only_fused(rewriter.model_type):
            remarks.warn(
                f"transformers loads {rewriter.model_type} only with fused experts; it would leave these random"
            )
        checkpoint.store.fetch_side_files()
        files = [*_shards(folder, entries, limit), *_side_files(checkpoint.store.folder, folder, remarks)]
        plan = folder_plan(folder, files, weights, sources)
        write(plan, threads, progress, remarks)
    return Written.of(plan, remarks)


def _refuse_fixed_formats(tensors: dict[str, StoredTensor], experts: dict[str, ExpertName], settings: Settings) -> None:
    for name, expert in experts.items():
        if settings.refusal and may_be_codes(name, tensors[name]):
            raise InputError(f"{name} is {tensors[name].dtype}: {settings.refusal}")
        if expert.parameter == "qweight":
            raise InputError(
                f"{name} is stored transposed, as GPTQ, AWQ and AutoRound do, so its bytes cannot be kept."
            )
    for name in tensors:
        # Some companions have one or two parts more than an expert's name.
        if any(name.rsplit(".", parts)[0] in experts for parts in (0, 1, 2)):
            for format_, pattern in _FIXED_FORMATS.items():
                if pattern.search(name):
                    raise InputError(
                        f"{name} belongs to {format_}, whose experts cannot change their layout. "
                        "Rewrite the unquantised checkpoint; hf2gguf reads this one as it is."
                    )


class _Rewriter:
    def __init__(self, checkpoint: Checkpoint, settings: Settings, stored: Singles, weights: dict[str, Weight]) -> None:
        inner = checkpoint.config.get("text_config")
        text = inner if isinstance(inner, dict) else checkpoint.config
        self.model_type = str(text.get("model_type"))
        self._weights = weights
        self._block_heights = {1, *(height for height, _ in settings.blocks or [_USUAL_FP8_BLOCK])}
        for name, tensor in stored.items():
            if _is_transposed(name, tensor, text.get("hidden_size")) or name.block in interleaved_blocks([name]):
                raise InputError(f"{tensor.name} is stored transposed or interleaved, so its bytes cannot be kept.")
        self._singles: Singles = {}
        for name, tensor in stored.items():
            for single, piece in self._split(name, tensor, stored):
                if self._singles.setdefault(single, piece) is not piece:
                    raise InputError(f"{tensor.name} holds experts that are stored twice. Remove the stale tensors.")

        self._counts: dict[str, int] = defaultdict(int)
        for name in self._singles:
            self._counts[name.block] = max(self._counts[name.block], (name.number or 0) + 1)
        declared = from_config(checkpoint.config).experts
        for block, count in self._counts.items():
            if declared and count != declared:
                raise InputError(
                    f"{block} has {count} experts, but config.json counts {declared}. "
                    "Check that every shard is there; after pruning, update the count."
                )
            for projection in projections_of(self.model_type):
                parameter = next(
                    (each for each in _CODES if ExpertName(block, 0, projection, each) in self._singles), _CODES[0]
                )
                self._require_all([ExpertName(block, number, projection, parameter) for number in range(count)])

    def entries(self, layout: Layout) -> Iterator[Entry]:
        if layout == "split":
            for name, piece in self._singles.items():
                yield copied(saved_name(name, self.model_type, is_fused=False), piece.shape, [piece], self._weights)
            return
        if "gate" not in projections_of(self.model_type):
            layout = "stack"  # there is nothing to fuse
        counts = self._counts
        for name in dict.fromkeys(_joined_name(name, layout) for name in self._singles):
            halves = name.projection.split("_")
            members = [replace(name, number=n, projection=half) for n in range(counts[name.block]) for half in halves]
            pieces = self._alike(members)
            shape = pieces[0].shape
            if len(halves) == 2:
                self._require_whole_rows(members[0], pieces[0], self._singles, "Use `experts stack`.")
                shape = (2 * shape[0], *shape[1:])
            spelled = saved_name(name, self.model_type, is_fused=layout == "fuse")
            yield copied(spelled, (counts[name.block], *shape), pieces, self._weights)

    def _split(
        self, name: ExpertName, tensor: StoredTensor, stored: Singles
    ) -> Iterator[tuple[ExpertName, StoredTensor]]:
        if name.number is not None:
            yield name, tensor
            return
        if not tensor.shape or (name.parameter in _CODES and len(tensor.shape) != 3):
            raise InputError(f"{tensor.name} is {list(tensor.shape)}, and has no axis of experts to split.")
        halves, (count, *shape) = name.projection.split("_"), tensor.shape
        parts = 1 if prod(shape) == 1 else len(halves)  # one scale for a fused matrix goes to both halves
        if parts == 2:
            self._require_whole_rows(name, tensor, stored, "Dequantise the checkpoint first.")
            shape[0] //= 2
        size = tensor.size // max(1, count * parts)
        for number in range(count):
            for position, half in enumerate(halves):
                offset = tensor.offset + (number * parts + position % parts) * size
                yield replace(name, number=number, projection=half), replace(tensor, shape=tuple(shape), offset=offset)

    def _require_whole_rows(self, name: ExpertName, tensor: StoredTensor, among: Singles, fix: str) -> None:
        """Gate and up can be joined or parted only where each row of the tensor covers whole rows of one of them."""
        codes = next(filter(None, (among.get(replace(name, parameter=each)) for each in _CODES)), None)
        is_stack = name.number is None
        axis = 1 if is_stack else 0  # of the rows
        if codes and len(codes.shape) == axis + 2 and len(tensor.shape) > axis:
            rows = tensor.shape[axis]
            has_equal_halves = not is_stack or rows % 2 == 0
            covers_the_codes = any(rows * height == codes.shape[axis] for height in self._block_heights)
            if has_equal_halves and covers_the_codes:
                return
        raise InputError(f"{tensor.name} {list(tensor.shape)} does not line up with the rows of gate and up. {fix}")

    def _require_all(self, members: Sequence[ExpertName]) -> None:
        if missing := [member.spelled() for member in members if member not in self._singles]:
            raise InputError(
                f"{missing[0]} is missing. Check that every shard is there, and that experts count from 0."
            )

    def _alike(self, members: Sequence[ExpertName]) -> list[StoredTensor]:
        self._require_all(members)
        first, *_ = pieces = [self._singles[member] for member in members]
        for piece in pieces:
            if (piece.dtype, piece.shape) != (first.dtype, first.shape):
                raise InputError(
                    f"{piece.name} is {piece.dtype} {list(piece.shape)}, but {first.name} is {first.dtype} "
                    f"{list(first.shape)}, so they cannot be one tensor. Keep the experts split."
                )
        return pieces


def _is_transposed(name: ExpertName, tensor: StoredTensor, hidden: object) -> bool:
    """Only the shape of an unpacked gate_up can tell."""
    is_fused_weight = name.projection == "gate_up" and name.parameter == "weight"
    if not is_fused_weight or tensor.dtype == "U8" or len(tensor.shape) < 2:
        return False
    rows, columns = tensor.shape[-2:]
    return rows == hidden and columns != hidden


def _joined_name(name: ExpertName, layout: Layout) -> ExpertName:
    is_fused = layout == "fuse" and name.projection != "down"
    return replace(name, number=None, projection="gate_up" if is_fused else name.projection)


def _shards(folder: Path, entries: Sequence[Entry], limit: int) -> list[PlannedFile]:
    groups: list[list[Entry]] = [[]]
    filled = _HEADER_BYTES_PER_TENSOR
    for entry in entries:
        size = entry.size + len(entry.name) + _HEADER_BYTES_PER_TENSOR
        if groups[-1] and 0 < limit < filled + size:
            groups.append([])
            filled = _HEADER_BYTES_PER_TENSOR
        groups[-1].append(entry)
        filled += size
    names = [f"model-{number + 1:05}-of-{len(groups):05}.safetensors" for number in range(len(groups))]
    by_name = dict(zip(names if len(groups) > 1 else ["model.safetensors"], groups, strict=True))
    index = {
        "metadata": {"total_size": sum(entry.size for entry in entries)},
        "weight_map": {entry.name: name for name, group in by_name.items() for entry in group},
    }
    shards = [safetensors_file(folder / name, group) for name, group in by_name.items()]
    return [*shards, json_file(folder / "model.safetensors.index.json", index)]


def _side_files(source: Path, folder: Path, remarks: Remarks) -> Iterator[PlannedFile]:
    for path in sorted([*source.glob("[!.]*"), *source.glob("additional_chat_templates/*")]):
        if not path.is_file() or path.name.endswith(WEIGHT_SUFFIXES):
            continue
        if path.stat().st_size > _LARGEST_SIDE_FILE:
            remarks.note(f"{path.name} is not copied: it is too large for a config or tokenizer file")
        else:
            yield small_file(folder / path.relative_to(source), path.read_bytes())
