"""A checkpoint's weights bound to their family."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.base.output import Metadata, Output, Role, Uint64s
from arch.errors import ArchError
from arch.matching.binding import MTP_REASON, Binding, Mtp, bind
from arch.parts.ngrams import TABLE as NGRAM_TABLE
from convert.arrays import Scratch
from convert.errors import InputError
from convert.model.index_tables import check_hash_ranges, check_routing_table
from convert.remarks import Remarks
from convert.sources.derived import is_all_zeros, read_rows
from convert.sources.weights import INDEX_DTYPES, Weight


@dataclass(frozen=True)
class Bound:
    outputs: tuple[Output, ...] = ()
    weights: Mapping[str, Weight] = field(default_factory=dict)  # only those that are used
    keys: Metadata = field(default_factory=dict)  # those that the config alone does not give
    has_unused_mtp: bool = False


def bind_weights(
    family: Family[DecoderConfig],
    weights: Mapping[str, Weight],
    mtp: Mtp,
    remarks: Remarks,
    unless_biases_are_zero: ArchError | None = None,
) -> Bound:
    def are_zero(names: list[str]) -> bool:
        if all(is_all_zeros(weights[name]) for name in names):
            return True
        if unless_biases_are_zero:
            raise unless_biases_are_zero
        return False

    binding = bind(family, {name: weight.shape for name, weight in weights.items()}, mtp, are_zero)
    used = dict(weights)
    for reason, names in binding.ignored.items():
        remarks.note(f"left out {len(names):,} tensors ({reason}), such as {names[0]}")
        for name in names:
            del used[name]
    tables = [output.repacker for output in binding.outputs if output.role is Role.INDEX]
    indices = {source.name for table in (*tables, *binding.stored_keys.values()) for source in table.sources()}
    for name, weight in used.items():
        if name not in indices:
            weight.check()
        elif weight.format not in INDEX_DTYPES:
            raise InputError(f"{name} is {weight.format}, but it is a table of indices. Save it as I32 or I64.")
    stored_keys = {key: _integers(used[source.name]) for key, source in binding.stored_keys.items()}
    _check_routing_tables(binding.outputs, used, remarks)
    _check_hash_ranges(binding, stored_keys, family.gguf_architecture)
    return Bound(binding.outputs, used, binding.metadata | stored_keys, MTP_REASON in binding.ignored)


def _check_routing_tables(outputs: Sequence[Output], weights: Mapping[str, Weight], remarks: Remarks) -> None:
    by_name = {output.name: output for output in outputs}
    for output in outputs:
        if output.module == "ffn_gate_tid2eid":
            router = by_name[output.name.replace(output.module, "ffn_gate_inp")]
            name = weights[output.repacker.sources()[0].name].stored.name
            table = read_rows(output.repacker, weights, 0, output.repacker.shape[0], Scratch())
            if warning := check_routing_table(name, table, router.repacker.shape[0]):
                remarks.warn(warning)


def _check_hash_ranges(binding: Binding, values: Mapping[str, Uint64s], architecture: str) -> None:
    keys = [f"{architecture}.ple.head_offsets", f"{architecture}.ple.head_vocab_sizes"]
    if all(key in values for key in keys):
        table = next(output for output in binding.outputs if output.name == NGRAM_TABLE)
        names = " and ".join(binding.stored_keys[key].name for key in keys)
        check_hash_ranges(names, values[keys[0]], values[keys[1]], table.repacker.shape[0])


def _integers(vector: Weight) -> Uint64s:
    values = Uint64s(vector.rows(0, 1, Scratch())[0].tolist())
    if min(values) < 0:
        raise InputError(f"{vector.stored.name} holds a negative number. Download or save the checkpoint again.")
    return values
