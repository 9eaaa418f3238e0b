"""A PEFT adapter as a GGUF adapter, which llama.cpp applies at run time."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type

from arch.binding import Mtp
from arch.output import Metadata, Output, Role
from arch.registry import load_family
from arch.repack import Concat, Map, Repacker, Reshape, Source, Take, stack, zeros
from convert.arrays import F32, Array, Scratch
from convert.errors import InputError, UsageError, public_errors
from convert.fileio import user_path
from convert.lora.adapter import Adapter, read_adapter
from convert.lora.merge import EMBEDDING, HEAD
from convert.lora.placement import Placement, Update, plain_name
from convert.plan import destination
from convert.plan.build import fingerprint_of
from convert.plan.header import pack_entries
from convert.plan.model import Plan, PlannedTensor
from convert.plan.reading import bind_weights
from convert.plan.splits import SplitLimits, lay_out
from convert.remarks import Remarks
from convert.result import Result
from convert.sources.checkpoint import open_checkpoint
from convert.sources.derived import have_same_values
from convert.sources.weights import Weight
from convert.write.writer import OnProgress, thread_count, write

_TYPES = {"f32": Type.F32, "f16": Type.F16, "bf16": Type.BF16}
# The modules whose adapter llama.cpp applies. It loads one on any other, and then ignores it.
_APPLIED = re.compile(r"token_embd|ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_inp")
_APPLIED_UNLESS_LATENT = re.compile(r"output|attn_[qkv]")
_WITHOUT_ATTENTION_OUTPUT = ("kimi-linear", "glm5-next")
_MERGE = "Merge the adapter into the model instead, with `hf2gguf --lora`."


def lora2gguf(
    adapter: str | Path,
    base: str | Path | None = None,
    outfile: str | Path | None = None,
    *,
    outtype: str = "f32",
    threads: int | None = None,
    progress: OnProgress | None = None,
) -> Result:
    """Convert an adapter. `base` is a folder or a Hub id, by default the adapter's own; it is not downloaded."""
    outtype, threads, remarks = outtype.lower(), thread_count(threads), Remarks()
    if outtype not in _TYPES:
        raise UsageError(f"--outtype {outtype} is not supported for adapters. Choose from {', '.join(_TYPES)}.")
    with public_errors():
        lora = read_adapter(user_path(adapter), remarks)
        if not (base := base or lora.config.base_model_name_or_path):
            raise UsageError("the adapter does not name its base model. Give --base.")
        checkpoint = open_checkpoint(base, headers_only=True)
        family = load_family(checkpoint.config)
        weights, base_files = checkpoint.read_weights(remarks, family)
        outputs = bind_weights(family, weights, Mtp.OMIT, Remarks(quiet=True)).outputs
        shapes = {name: weight.shape for name, weight in weights.items()}
        _refuse_what_only_merges(lora, weights)
        placement = Placement(family, shapes)
        updates = [update for target in lora.targets for update in placement.updates(lora, target)]
        tensors = _tensors(outputs, updates, family.gguf_architecture, _TYPES[outtype])

        name = re.sub(r"[^\w.+-]", "-", lora.folder.resolve().name)
        path = destination.output_path(outfile, lora.folder, f"{name}-{outtype.upper()}-LoRA.gguf", outtype, remarks)
        keys: Metadata = {
            "general.architecture": family.gguf_architecture,
            "general.type": "adapter",
            "adapter.type": "lora",
            "adapter.lora.alpha": 0.0,  # which means a scale of 1: each module's own is folded into B
        }
        files = lay_out(path, pack_entries(keys), tensors, SplitLimits())
        inputs = destination.input_paths([lora.folder, checkpoint.store.folder], base_files)
        destination.check_replaceable([path], inputs)
        fingerprint = fingerprint_of(json.dumps([checkpoint.config, lora.document, lora.file.stamp]), files)
        plan = Plan(path, family.gguf_architecture, outtype, files, lora.weights, (lora.file,), False, fingerprint)
        write(plan, threads, progress, remarks)
    return Result.of(plan, remarks, dry_run=False)


def _refuse_what_only_merges(adapter: Adapter, weights: Mapping[str, Weight]) -> None:
    if adapter.config.use_dora:
        raise InputError(f"{adapter.folder} is a DoRA adapter (use_dora), which llama.cpp cannot apply. {_MERGE}")
    for name, key in adapter.saved.items():
        # PEFT also saves a copy of an embedding that has factors.
        base = weights.get(plain_name(name), weights.get(EMBEDDING)) if plain_name(name) in (EMBEDDING, HEAD) else None
        if not base or not have_same_values(adapter.weights[key], base):
            raise InputError(f"{key} replaces a whole tensor (modules_to_save), which llama.cpp cannot do. {_MERGE}")
    for target in adapter.targets:
        if HEAD not in weights and plain_name(target.name) in (EMBEDDING, HEAD):
            raise InputError(f"llama.cpp cannot apply an adapter on {target.module}, which is tied. {_MERGE}")


def _tensors(
    outputs: Sequence[Output], updates: Sequence[Update], architecture: str, type_: Type
) -> list[PlannedTensor]:
    by_source: dict[str, list[Update]] = {}
    for update in updates:
        by_source.setdefault(update.rows.weight, []).append(update)
    is_latent = any(".attn_q_a." in output.name or ".attn_k_b." in output.name for output in outputs)
    tensors: list[PlannedTensor] = []
    refused: dict[str, None] = {}
    for output in outputs:
        changed = [source.name for source in output.repacker.sources() if source.name in by_source]
        if not changed:
            continue
        module = output.name.split(".")[-2]
        is_applied = bool(_APPLIED.fullmatch(module) or (not is_latent and _APPLIED_UNLESS_LATENT.fullmatch(module)))
        is_applied |= module == "attn_output" and architecture not in _WITHOUT_ATTENTION_OUTPUT
        if not is_applied or not all(map(_keeps_columns, output.repacker.walk())):
            refused[f"{changed[0].split('.')[-2]} ({module})"] = None
        elif factors := _factors(output.repacker, by_source):
            b, a = factors
            a = a.transpose() if output.role is Role.EMBEDDING else a
            pair = {"a": b, "b": a} if output.role is Role.EMBEDDING else {"a": a, "b": b}
            tensors += (PlannedTensor(f"{output.name}.lora_{side}", type_, pair[side]) for side in "ab")
    if refused:
        raise InputError(f"llama.cpp would load an adapter on {', '.join(refused)} and not apply it. {_MERGE}")
    return tensors


def _keeps_columns(step: Repacker) -> bool:
    if isinstance(step, Map):
        return step.function == "multiply"
    if isinstance(step, Take | Concat):
        return step.axis < len(step.shape) - 1
    return isinstance(step, Source) or (isinstance(step, Reshape) and step.shape[-1] == step.of.shape[-1])


def _factors(step: Repacker, by_source: Mapping[str, list[Update]]) -> tuple[Repacker, Repacker] | None:
    """B and A. B's rows go through the repacker as the weight's do; each matrix takes the A of its rows."""
    *leading, height, columns = step.shape
    owners = [_update_of_row(step, matrix * height, by_source) for matrix in range(prod(leading))]
    rank = max(update.right.shape[0] for source in step.sources() for update in by_source.get(source.name, ()))
    if not any(owners):
        return None
    rights = [_padded(owner.right, 0, rank) if owner else zeros(rank, columns) for owner in owners]
    return _as_left_factor(step, by_source, rank), stack(rights).reshape(*leading, rank, columns)


def _update_of_row(step: Repacker, row: int, by_source: Mapping[str, list[Update]]) -> Update | None:
    from convert.write.rows import RowReader

    found: list[Update] = []

    def load(name: str, start: int, stop: int) -> Array:
        found.extend(each for each in by_source.get(name, ()) if each.rows.start <= start < each.rows.stop)
        return np.zeros((stop - start, step.shape[-1]), F32)

    RowReader(load, Scratch()).rows(step, np.array([row]))
    return found[0] if found else None


def _as_left_factor(step: Repacker, by_source: Mapping[str, list[Update]], rank: int) -> Repacker:
    """The same steps, on sources that are `rank` wide."""
    if isinstance(step, Concat):
        return replace(step, parts=tuple(_as_left_factor(part, by_source, rank) for part in step.parts))
    if isinstance(step, Reshape):
        return Reshape(_as_left_factor(step.of, by_source, rank), (*step.shape[:-1], rank))
    if isinstance(step, Take | Map):
        return replace(step, of=_as_left_factor(step.of, by_source, rank))
    (source,) = step.sources()
    pieces, position = [], 0
    for update in sorted(by_source.get(source.name, ()), key=lambda update: update.rows.start):
        pieces += [zeros(update.rows.start - position, rank), _padded(update.left.scale(update.scale), 1, rank)]
        position = update.rows.stop
    pieces.append(zeros(prod(source.shape[:-1]) - position, rank))
    return Concat(tuple(piece for piece in pieces if piece.shape[0])).reshape(*source.shape[:-1], rank)


def _padded(factor: Repacker, axis: int, rank: int) -> Repacker:
    shape = [rank - size if number == axis else size for number, size in enumerate(factor.shape)]
    return Concat((factor, zeros(*shape)), axis) if shape[axis] else factor
