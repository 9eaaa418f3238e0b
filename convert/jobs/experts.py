"""Rewriting a checkpoint's experts between the per-expert, stacked and fused layouts, byte for byte."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from arch.matching.expert_names import loads_only_fused, parse_expert_name
from convert.containers.jsonfile import read_object
from convert.errors import InputError, UsageError, public_errors
from convert.partial import require_new_folder
from convert.plan.expert_layouts import Layout, Rewriter, refuse_fixed_formats
from convert.plan.plan import PlannedFile
from convert.plan.safetensors import Entry, copy_entry, folder_plan, json_file, safetensors_file, small_file
from convert.remarks import Remarks
from convert.result import Written
from convert.sources.adapters import ADAPTER_WEIGHTS, open_adapter_file, read_adapter_tensors
from convert.sources.checkpoint import Checkpoint, open_checkpoint
from convert.sources.formats.settings import read_settings
from convert.sources.shards import NAMED_WEIGHTS, read_tensors
from convert.sources.store import WEIGHT_SUFFIXES
from convert.sources.weights import Weight
from convert.threads import OnProgress, thread_count
from convert.units import parse_size
from convert.write.writer import write

_SIDE_FILES = ("[!.]*", "additional_chat_templates/*", "[0-9]_*/config.json")  # the last hold an embedder's pooling
_LARGEST_SIDE_FILE = 100_000_000
_HEADER_BYTES_PER_TENSOR = 110  # besides its name


def rewrite_experts(
    layout: Layout,
    source: str | Path,
    output: str | Path,
    *,
    max_shard_size: int | str = "5G",
    threads: int | None = None,
    progress: OnProgress | None = None,
) -> Written:
    """Write a copy of a checkpoint, with its experts in another layout, to the new folder `output`."""
    if layout not in ("split", "stack", "fuse"):
        raise UsageError(f"{layout} is not a layout. Choose from split, stack and fuse.")
    limit = parse_size(max_shard_size, "--max-shard-size")
    threads, remarks = thread_count(threads), Remarks()
    with public_errors():
        folder = require_new_folder(Path(output))
        checkpoint = open_checkpoint(source)
        if checkpoint.source is not checkpoint.store:
            raise InputError(
                f"{source} is an adapter on {checkpoint.store.model_id}, whose weights hold the experts. Give that "
                "model's folder or Hub id: the adapter fits it in any layout."
            )
        tensors, sources = read_tensors(checkpoint.store, remarks)
        experts = {name: expert for name in tensors if (expert := parse_expert_name(name))}
        if not experts:
            raise InputError(
                f"{source} has no routed experts with names such as experts.0.gate_proj or experts.gate_up_proj. Give "
                "an MoE model; if this is one, save it in transformers with save_original_format=False first."
            )
        settings = read_settings(checkpoint.config, checkpoint.store.folder)
        refuse_fixed_formats(tensors, experts, settings)
        weights: dict[str, Weight] = {}
        entries = [
            copy_entry(name, each.shape, [each], weights) for name, each in tensors.items() if name not in experts
        ]
        rewriter = Rewriter(checkpoint, settings, {experts[name]: tensors[name] for name in experts}, weights)
        entries += rewriter.entries(layout)
        if layout != "fuse" and loads_only_fused(rewriter.model_type):
            remarks.warn(
                f"transformers loads {rewriter.model_type} only with fused experts; it would leave these random"
            )
        checkpoint.store.fetch_side_files()
        files = [*_shards(folder, entries, limit), *_side_files(checkpoint, folder, remarks)]
        if checkpoint.adapter:
            adapter = open_adapter_file(checkpoint.adapter)
            factors = [
                copy_entry(each.name, each.shape, [each], weights) for each in read_adapter_tensors(adapter, remarks)
            ]
            files.append(safetensors_file(folder / ADAPTER_WEIGHTS[0], factors))
            sources += (adapter,)
        plan = folder_plan(folder, files, weights, sources)
        write(plan, threads, progress, remarks)
    return Written.of(plan, remarks)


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


def _side_files(checkpoint: Checkpoint, folder: Path, remarks: Remarks) -> Iterator[PlannedFile]:
    source = checkpoint.store.folder
    for path in sorted(path for pattern in _SIDE_FILES for path in source.glob(pattern)):
        if not path.is_file() or path.name.endswith(WEIGHT_SUFFIXES):
            continue
        if path == source / "config.json" and checkpoint.config.get(NAMED_WEIGHTS):  # the new shards have usual names
            yield json_file(folder / path.name, {k: v for k, v in read_object(path).items() if k != NAMED_WEIGHTS})
        elif path.stat().st_size > _LARGEST_SIDE_FILE:
            remarks.note(f"{path.name} is not copied: it is too large for a config or tokenizer file")
        else:
            yield small_file(folder / path.relative_to(source), path.read_bytes())
