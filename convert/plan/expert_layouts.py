"""Experts cut into single matrices and joined again in another layout, byte for byte."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Literal

from arch.matching.expert_names import (
    ExpertName,
    holds_stacks_transposed,
    interleaved_blocks,
    projections_of,
    saved_name,
)
from convert.containers.stored import StoredTensor
from convert.errors import InputError
from convert.model.dimensions import from_config
from convert.plan.safetensors import Entry, copy_entry
from convert.sources.checkpoint import Checkpoint
from convert.sources.formats import may_be_codes
from convert.sources.formats.settings import Settings
from convert.sources.weights import Weight

Layout = Literal["split", "stack", "fuse"]
Singles = dict[ExpertName, StoredTensor]

_CODES = ("weight", "weight_packed")
# Formats that tie a weight to its module's name or shape, by the companions that give them away.
_FIXED_FORMATS = {
    "bitsandbytes": re.compile(r"\.(absmax|SCB|quant_state\.\w+)$"),
    "MLX's quantisation": re.compile(r"\.(scales|biases)$"),
    "ModelOpt's smoothing": re.compile(r"pre_quant_scale$"),
}


def refuse_fixed_formats(tensors: dict[str, StoredTensor], experts: dict[str, ExpertName], settings: Settings) -> None:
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


class Rewriter:
    """Cuts the stored experts into single matrices, and lists the tensors that those make in another layout."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, stored: Singles, weights: dict[str, Weight]) -> None:
        inner = checkpoint.config.get("text_config")
        text = inner if isinstance(inner, dict) else checkpoint.config
        self.model_type = str(text.get("model_type") or checkpoint.config.get("model_type"))
        self._weights = weights
        self._block_heights = {1, *(height for height, _ in settings.blocks_or_usual)}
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
        self._require_complete(from_config(checkpoint.config).experts)

    def _require_complete(self, declared: int | None) -> None:
        for block, count in self._counts.items():
            if declared and count != declared:
                raise InputError(
                    f"{block} has {count} experts, but config.json counts {declared}. "
                    "Check that every shard is there; after pruning, update the count."
                )
            for projection in projections_of(self.model_type):
                found = [each for each in _CODES if ExpertName(block, 0, projection, each) in self._singles]
                parameter = found[0] if found else _CODES[0]
                self._require_all([ExpertName(block, number, projection, parameter) for number in range(count)])

    def entries(self, layout: Layout) -> Iterator[Entry]:
        if layout == "split":
            for name, piece in self._singles.items():
                yield copy_entry(saved_name(name, self.model_type, is_fused=False), piece.shape, [piece], self._weights)
            return
        if holds_stacks_transposed(self.model_type):
            raise InputError(
                f"transformers holds the stacked experts of {self.model_type} transposed, so their bytes cannot be "
                "kept. hf2gguf reads this checkpoint as it is."
            )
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
            yield copy_entry(spelled, (counts[name.block], *shape), pieces, self._weights)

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
        pieces = [self._singles[member] for member in members]
        first = pieces[0]
        for piece in pieces:
            if (piece.dtype, piece.shape) != (first.dtype, first.shape):
                raise InputError(
                    f"{piece.name} is {piece.dtype} {list(piece.shape)}, but {first.name} is {first.dtype} "
                    f"{list(first.shape)}, so they cannot be one tensor. Keep the experts split."
                )
        return pieces


def _is_transposed(name: ExpertName, tensor: StoredTensor, hidden: object) -> bool:
    """Whether a stack is stored as [in, out]. Only the shape of an unpacked gate_up can tell."""
    is_fused_weight = name.projection == "gate_up" and name.parameter == "weight"
    if not is_fused_weight or tensor.dtype == "U8" or len(tensor.shape) < 2:
        return False
    rows, columns = tensor.shape[-2:]
    return rows == hidden and columns != hidden


def _joined_name(name: ExpertName, layout: Layout) -> ExpertName:
    is_fused = layout == "fuse" and name.projection != "down"
    return replace(name, number=None, projection="gate_up" if is_fused else name.projection)
