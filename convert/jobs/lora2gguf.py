"""A PEFT adapter as a GGUF adapter, which llama.cpp applies at run time."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from gguf import GGMLQuantizationType as Type

from arch.base.output import Metadata, Output, Role
from arch.matching.binding import Mtp
from convert.containers.gguf_packing import pack_entries, typed_keys
from convert.errors import InputError, UsageError, public_errors
from convert.fileio import user_path
from convert.lora.adapter import Adapter, is_same_adapter, read_adapter
from convert.lora.base_model import BaseModel
from convert.lora.export import MERGE_INSTEAD, exported_factors
from convert.lora.names import EMBEDDING, HEAD, plain_name
from convert.lora.placement import Placement, without_left_out_modules
from convert.model.edits import edited_keys
from convert.plan import destination
from convert.plan.plan import Plan, PlannedTensor
from convert.plan.splits import lay_out
from convert.remarks import Remarks
from convert.result import Result
from convert.sources.adapters import holds_an_adapter
from convert.sources.store import Store, input_paths
from convert.specs import KeySpec, SplitSpec
from convert.specs.option import parse_spec
from convert.specs.values import Scalar
from convert.tensor_types import fitted
from convert.threads import OnProgress, thread_count
from convert.write.writer import write

_OUTTYPES = ("f32", "f16", "bf16", "q8_0", "auto")


def lora2gguf(
    adapter: str | Path,
    base: str | Path | None = None,
    outfile: str | Path | None = None,
    *,
    base_model_id: str | None = None,
    outtype: str = "f32",
    dry_run: bool = False,
    trust_remote_code: bool = False,
    override_kv: str | Iterable[str] | Mapping[str, Scalar] = (),
    threads: int | None = None,
    progress: OnProgress | None = None,
) -> Result:
    """Convert an adapter. `base` is a folder or a Hub id, by default the adapter's own; only its config is needed.

    As in llama.cpp's converter, `base_model_id` overrides `base`. No code is run, even with `trust_remote_code`.
    """
    outtype, threads, remarks = outtype.lower(), thread_count(threads), Remarks()
    edits = parse_spec(KeySpec, {"override_kv": override_kv})
    if outtype not in _OUTTYPES:
        raise UsageError(f"--outtype {outtype} is not supported for adapters. Choose from {', '.join(_OUTTYPES)}.")
    if trust_remote_code:
        remarks.note("--trust-remote-code has no effect: a checkpoint's code is neither needed nor run")
    with public_errors():
        lora = read_adapter(user_path(adapter), remarks)
        if not (source := base_model_id or base or lora.config.base_model_name_or_path):
            raise UsageError("the adapter does not name its base model. Give --base.")
        model = BaseModel(source, lora)
        if holds_an_adapter(model.checkpoint.source) and is_same_adapter(model.checkpoint.source, Store(lora.folder)):
            remarks.note(
                f"{source} holds this adapter, which hf2gguf merges; for a file to load it beside, convert that model "
                f"with --lora {lora.folder}=0"
            )
        architecture = model.family.gguf_architecture
        lora = without_left_out_modules(lora, model.family, (), Mtp.OMIT, remarks)
        _refuse_what_only_merges(lora, model, remarks)
        updates = list(Placement(model.family, model.shapes).updates(lora))
        factors = exported_factors(model.outputs, updates, architecture, model.read_scales, remarks)
        if outtype == "auto":
            outtype = "f16" if lora.weights[lora.targets[0].a.name].prefers_f16 else "bf16"
        tensors = [PlannedTensor(each.name, _type_of(each, outtype, remarks), each.repacker) for each in factors]

        name = re.sub(r"[^\w.+-]", "-", lora.folder.resolve().name)
        path = destination.output_path(outfile, lora.folder, f"{name}-{outtype.upper()}-LoRA.gguf", outtype, remarks)
        keys: Metadata = {
            "general.architecture": architecture,
            "general.type": "adapter",
            "adapter.type": "lora",
            "adapter.lora.alpha": 0.0,  # which means a scale of 1: each module's own is folded into B
        }
        files = lay_out(path, pack_entries(edited_keys(typed_keys(keys), edits, remarks)), tensors, SplitSpec())
        destination.check_replaceable([path], input_paths([lora.folder, model.checkpoint.store.folder], ()))
        configs, scales = [model.checkpoint.config, lora.document], list(model.scales.values())
        stamp = json.dumps([*configs, lora.file.stamp, *scales])
        plan = Plan(path, files, lora.weights, (lora.file,), stamp, architecture=architecture, outtype=outtype)
        if not dry_run:
            write(plan, threads, progress, remarks)
    return Result.of(plan, remarks, dry_run=dry_run)


def _refuse_what_only_merges(adapter: Adapter, model: BaseModel, remarks: Remarks) -> None:
    if adapter.config.use_dora:
        raise InputError(
            f"{adapter.folder} is a DoRA adapter (use_dora), which llama.cpp cannot apply. {MERGE_INSTEAD}"
        )
    for target in adapter.targets:
        if plain_name(target.name) in (EMBEDDING, HEAD) and model.is_tied:
            raise InputError(f"llama.cpp cannot apply an adapter on {target.module}, which is tied. {MERGE_INSTEAD}")
    for name, key in adapter.saved.items():
        model.check_saved_copy(name, key, remarks)
    if not adapter.targets:
        raise InputError(f"{adapter.file.name} has no factors on the text model. Use the base without this adapter.")


def _type_of(factor: Output, outtype: str, remarks: Remarks) -> Type:
    wanted = Type[outtype.upper()]
    if wanted is Type.Q8_0 and factor.role is Role.ROUTER:  # as in a model: rounding would change its choices
        return Type.F32
    type_ = fitted(wanted, factor.repacker.shape[-1])
    if type_ is not wanted:
        remarks.note("factors whose rows are no multiple of 32 long, as B's are at a low rank, are F16 and not Q8_0")
    return type_
