"""An adapter's factors as llama.cpp's `llama_adapter_lora` takes them: repacked as the tensors that they change are."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from math import prod
from pathlib import Path

import numpy as np

from arch.base.output import Output, Role
from arch.matching.binding import Aliases, Mtp, expected_shapes, outputs_of
from arch.matching.naming import plain_names
from arch.registry.choice import load_family_despite_biases
from arch.repack import Concat, Map, Repacker, Reshape, Shape, Source, Take, moves_whole_rows, stack, zeros
from arch.runtimes.architectures import runtime_of
from convert.arrays import F32, Array, Scratch
from convert.containers.jsonfile import read_object
from convert.containers.stored import StoredTensor
from convert.errors import InputError
from convert.fileio import user_path
from convert.lora.adapter import EMBEDDING, HEAD, Adapter, plain_name
from convert.lora.merge import is_trained_whole
from convert.lora.placement import Update
from convert.remarks import Remarks
from convert.rows import RowReader
from convert.sources.adapters import ADAPTER_CONFIG
from convert.sources.checkpoint import Checkpoint, open_checkpoint
from convert.sources.shards import read_tensors
from convert.sources.store import Store
from convert.sources.weights import FLOAT_DTYPES, PlainWeight, Weight, have_same_values

MERGE_INSTEAD = "Merge the adapter into the model instead, with `hf2gguf --lora`."


class BaseModel:
    """The adapter's base model. Its config implies every shape, so its weights may be absent."""

    def __init__(self, source: str | Path, adapter: Adapter) -> None:
        self._source, self._adapter = source, adapter
        self.checkpoint = _open(source)
        self.family, _ = load_family_despite_biases(self.checkpoint.config)  # no factor depends on a bias
        self.scales: dict[str, list[float]] = {}  # those that have been read
        layout = self._layout()
        self.outputs = outputs_of(self.family, layout, Mtp.OMIT)
        self.shapes = expected_shapes(self.family, layout)

    def check_saved_copy(self, name: str, key: str, remarks: Remarks) -> None:
        """Refuse a whole tensor, unless it is one of PEFT's unchanged copies of the embedding or the head."""
        copy = self._adapter.weights[key]
        config = self.family.config
        plain = plain_name(name)
        if plain in (EMBEDDING, HEAD) and copy.shape == (config.vocab_size, config.hidden_size):
            pair = self._stored_pair
            own = pair.get(plain)
            if not own and config.tie_word_embeddings:
                own = pair.get(HEAD if plain == EMBEDDING else EMBEDDING)
            if own and own.format in FLOAT_DTYPES:
                if have_same_values(copy, own):
                    return
            elif not is_trained_whole(self._adapter, name):
                remarks.warn(
                    f"{key} is taken for an unchanged copy of the base's, and left out; {self._source} has no "
                    "unquantised weights to compare it with, so give --base a folder that has them to be sure"
                )
                return
        raise InputError(f"{key} replaces a whole tensor (modules_to_save), which llama.cpp cannot do. {MERGE_INSTEAD}")

    def read_scales(self, source: Source) -> list[float]:
        tensor = self._tensors.get(source.name)
        if not tensor or tensor.shape != source.shape or tensor.dtype not in FLOAT_DTYPES:
            raise InputError(
                f"the factors on the experts' down_proj must be multiplied by {source.name}, which {self._source} "
                "lacks. Give --base the model with its weights."
            )
        self.scales[source.name] = PlainWeight(tensor).f32_rows(0, 1, Scratch())[0].tolist()
        return self.scales[source.name]

    @cached_property
    def is_tied(self) -> bool:
        """Whether the embedding is the head too. Where both are stored, the GGUF file has both."""
        return self.family.config.tie_word_embeddings and len(self._stored_pair) < 2

    def _layout(self) -> dict[str, Shape]:
        """Names that choose among the layouts which the family reads. Their shapes do not count."""
        names = [
            self.family.layer_prefix.format(index) + name
            for index in range(self.family.config.num_hidden_layers)
            for name in self.family.untransposed_names
        ]
        if any(plain_name(target.name) in (EMBEDDING, HEAD) for target in self._adapter.targets) and not self.is_tied:
            names += [EMBEDDING, HEAD]
        return dict.fromkeys(names, ())

    @cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        """The base's tensors as stored, since those that are needed are seldom quantised; none if unreadable."""
        try:
            stored, _ = read_tensors(self.checkpoint.store, Remarks(quiet=True))
        except InputError:
            return {}
        return {name: stored[stored_name] for name, stored_name in plain_names(stored).stored.items()}

    @cached_property
    def _stored_pair(self) -> dict[str, Weight]:
        """The embedding and the head, as far as they can be found."""
        tensors = self._tensors
        aliases = Aliases(self.family, {name: tensor.shape for name, tensor in tensors.items()})
        pair = {name: tensors[found] for name in (EMBEDDING, HEAD) if (found := aliases.stored_name(name))}
        is_shared = len(pair) == 2 and pair[HEAD].is_alias_of(pair[EMBEDDING])
        if is_shared and self.family.config.tie_word_embeddings:
            del pair[HEAD]
        return {name: PlainWeight(tensor) for name, tensor in pair.items()}


def _open(source: str | Path) -> Checkpoint:
    folder = user_path(source)
    if (folder / ADAPTER_CONFIG).exists() and (folder / "config.json").exists():  # a copy beside the adapter
        return Checkpoint(Store(folder), read_object(folder / "config.json"))
    return open_checkpoint(source, headers_only=True)


def exported_factors(
    outputs: Sequence[Output],
    updates: Sequence[Update],
    architecture: str,
    read_scales: Callable[[Source], list[float]],
    remarks: Remarks,
) -> list[Output]:
    """The `lora_a` and `lora_b` of each output that changes. All that llama.cpp would not apply is refused."""
    by_source: dict[str, list[Update]] = {}  # each in the order of its rows
    for update in sorted(updates, key=_first_row):
        by_source.setdefault(update.rows.weight, []).append(update)
    adapters = runtime_of(architecture).adapters
    by_name = {output.name: output for output in outputs}
    exported: list[Output] = []
    refused: dict[str, None] = {}
    for output in outputs:
        changed = [source.name for source in output.repacker.sources() if source.name in by_source]
        if not changed:
            continue
        rows, column_order = _rows_and_column_order(output.repacker)
        is_ignored_head = output.role is Role.OUTPUT and adapters == "without_head"
        if is_ignored_head or not output.takes_adapter or not all(map(_keeps_columns, rows.walk())):
            source_module = changed[0].removesuffix(".weight").rpartition(".")[2]
            refused[f"{source_module} ({output.module})"] = None
        elif factors := _factors(rows, by_source):
            b, a = factors
            a = a.take(-1, column_order) if column_order else a
            if output.role is Role.EXPERT_DOWN and (scale := by_name.get(output.name.replace(".weight", ".scale"))):
                a = _scaled_by_expert(a, read_scales(scale.repacker.sources()[0]))
            if output.role is Role.EMBEDDING:  # llama.cpp looks a token's row up in lora_a
                a, b = b, a.transpose()
            exported.append(Output(f"{output.name}.lora_a", output.role, a))
            exported.append(Output(f"{output.name}.lora_b", output.role, b))
    if refused:
        raise InputError(f"llama.cpp would load an adapter on {', '.join(refused)} and not apply it. {MERGE_INSTEAD}")
    if adapters is None:
        _report_unchecked(architecture, exported, remarks)
    return exported


def _first_row(update: Update) -> int:
    return update.rows.start


def _report_unchecked(architecture: str, exported: Sequence[Output], remarks: Remarks) -> None:
    """Most architectures apply an adapter to the same modules, but several ignore one on the head."""
    subject = f"llama.cpp's {architecture} is not known to apply"
    if any(factor.role is Role.OUTPUT for factor in exported):
        remarks.warn(f"{subject} an adapter on the output head; compare its answers with those of `hf2gguf --lora`")
    else:
        remarks.note(f"{subject} adapters; compare its answers with those of `hf2gguf --lora`")


def _scaled_by_expert(factor: Repacker, scales: Sequence[float]) -> Repacker:
    """Where a model scales each expert's output, llama.cpp does that before it adds the adapter's."""
    return Concat(tuple(factor.slice(0, expert, expert + 1).scale(scale) for expert, scale in enumerate(scales)))


def _rows_and_column_order(node: Repacker) -> tuple[Repacker, Sequence[int] | None]:
    """The nodes that B goes through, and the order that A's columns take after them."""
    if isinstance(node, Take) and node.axis == len(node.shape) - 1:
        return node.of, node.indices
    if isinstance(node, Reshape) and len(node.shape) == 1:  # a matrix of one row, written as a vector
        return node.of, None
    return node, None


def _keeps_columns(node: Repacker) -> bool:
    return moves_whole_rows(node) or (isinstance(node, Map) and node.function == "multiply")


def _factors(node: Repacker, by_source: Mapping[str, list[Update]]) -> tuple[Repacker, Repacker] | None:
    """Return B, whose rows are repacked as the weight's are, and A, which each matrix takes from its rows."""
    *leading, height, columns = node.shape
    if isinstance(node, Source) and not leading:
        spans = [update.rows for update in by_source[node.name]]
        if any(span.stop - span.start < height for span in spans):
            raise InputError(f"llama.cpp cannot give parts of {node.name} factors of their own. {MERGE_INSTEAD}")
    owners = [_update_of_matrix(node, matrix * height, by_source) for matrix in range(prod(leading))]
    rank = max(update.right.shape[0] for source in node.sources() for update in by_source.get(source.name, ()))
    if not any(owners):
        return None
    rights = [_padded(owner.right, 0, rank) if owner else zeros(rank, columns) for owner in owners]
    return _as_left_factor(node, by_source, rank), stack(rights).reshape(*leading, rank, columns)


def _update_of_matrix(node: Repacker, first_row: int, by_source: Mapping[str, list[Update]]) -> Update | None:
    """The update whose A serves a matrix. Where gate and up are written as one, its halves have two sources."""
    first = _update_of_row(node, first_row, by_source)
    if isinstance(node, Concat) and node.axis == len(node.shape) - 2:
        last = _update_of_row(node, first_row + node.shape[-2] - 1, by_source)
        if first and last and first.right != last.right:
            raise InputError(
                f"llama.cpp joins {first.rows.weight} and {last.rows.weight}, so it cannot give each factors of its "
                f"own. {MERGE_INSTEAD}"
            )
        return first or last
    return first


def _update_of_row(node: Repacker, row: int, by_source: Mapping[str, list[Update]]) -> Update | None:
    """The update that changes a row, found by tracing which source row the repacker reads for it."""
    found: list[Update] = []

    def load(name: str, start: int, stop: int) -> Array:
        updates = by_source.get(name, [])
        place = bisect_right(updates, start, key=_first_row) - 1
        if place >= 0 and start < updates[place].rows.stop:
            found.append(updates[place])
        return np.zeros((stop - start, node.shape[-1]), F32)

    RowReader(load, Scratch()).run(node, range(row, row + 1))
    return found[0] if found else None


def _as_left_factor(node: Repacker, by_source: Mapping[str, list[Update]], rank: int) -> Repacker:
    """The same nodes, on sources that are `rank` wide."""
    if isinstance(node, Concat):
        return replace(node, parts=tuple(_as_left_factor(part, by_source, rank) for part in node.parts))
    if isinstance(node, Reshape):
        return Reshape(_as_left_factor(node.of, by_source, rank), (*node.shape[:-1], rank))
    if isinstance(node, Take | Map):
        return replace(node, of=_as_left_factor(node.of, by_source, rank))
    (source,) = node.sources()
    parts, position = [], 0
    for update in by_source.get(source.name, ()):
        parts += [zeros(update.rows.start - position, rank), _padded(update.left.scale(update.scale), 1, rank)]
        position = update.rows.stop
    parts.append(zeros(prod(source.shape[:-1]) - position, rank))
    return Concat(tuple(part for part in parts if part.shape[0])).reshape(*source.shape[:-1], rank)


def _padded(factor: Repacker, axis: int, rank: int) -> Repacker:
    shape = [rank - size if number == axis else size for number, size in enumerate(factor.shape)]
    return Concat((factor, zeros(*shape)), axis) if shape[axis] else factor
