"""The calls on PEFT adapters alone: exporting one for llama.cpp to apply at run time, and merging several into one."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import yaml
from gguf import GGMLQuantizationType as Type

from arch.base.output import Metadata, Output, Role
from arch.matching.binding import Mtp
from arch.repack import Source
from convert.containers.gguf_packing import pack_entries, typed_keys
from convert.errors import InputError, UsageError, public_errors
from convert.fileio import user_path
from convert.lora import combine
from convert.lora.adapter import EMBEDDING, HEAD, Adapter, is_same_adapter, plain_name, read_adapter
from convert.lora.export import MERGE_INSTEAD, BaseModel, exported_factors
from convert.lora.placement import Placement, without_left_out_modules
from convert.markdown import code_span
from convert.model.edits import edited_keys
from convert.model.front_matter import is_public_name
from convert.partial import require_new_folder
from convert.plan import destination
from convert.plan.plan import Plan, PlannedFile, PlannedTensor
from convert.plan.safetensors import Entry, folder_plan, json_file, safetensors_file, small_file
from convert.plan.splits import lay_out
from convert.remarks import Remarks
from convert.result import Result, Written
from convert.sources.adapters import holds_an_adapter
from convert.sources.store import Store, input_paths
from convert.sources.weights import Weight
from convert.specs import KeySpec, SplitSpec
from convert.specs.declaration import parse_spec
from convert.specs.values import Scalar, WeightedPath, weighted_path
from convert.tensor_types import fitted
from convert.threads import OnProgress, thread_count
from convert.write.writer import write
from tokenizer import TOKENIZER_FILES

_ADAPTER_OUTTYPES = ("f32", "f16", "bf16", "q8_0", "auto")

_COPIED = (*TOKENIZER_FILES, "*processor_config.json", "chat_template.*")
_RECORD_VERSION = 1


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
    if outtype not in _ADAPTER_OUTTYPES:
        raise UsageError(
            f"--outtype {outtype} is not supported for adapters. Choose from {', '.join(_ADAPTER_OUTTYPES)}."
        )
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
        edited = edited_keys(typed_keys(keys), edits, remarks)
        files = lay_out(path, pack_entries(edited), tensors, SplitSpec())
        destination.check_replaceable([path], input_paths([lora.folder, model.checkpoint.store.folder], ()))
        stamp = json.dumps([model.checkpoint.config, lora.document, lora.file.stamp, *model.scales.values()])
        plan = Plan(
            path, files, lora.weights, (lora.file,), stamp, architecture=architecture, outtype=outtype, keys=edited
        )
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


def merge_loras(
    adapters: Iterable[WeightedPath],
    output: str | Path,
    *,
    method: Literal["linear", "slerp", "cat"] = "linear",
    reference_index: int = 0,
    base_model: str | None = None,
    threads: int | None = None,
    progress: OnProgress | None = None,
) -> Written:
    """Merge adapters, each a folder, a "FOLDER=WEIGHT" string or a pair, into the new folder `output`."""
    given = [weighted_path(each, "--adapter") for each in adapters]
    threads, remarks = thread_count(threads), Remarks()
    total = sum(weight for _, weight in given)
    if method not in ("linear", "slerp", "cat"):
        raise UsageError(f"--method {method} is not known. Choose from linear, slerp and cat.")
    if not 0 < total < math.inf:
        raise UsageError(f"the weights of --adapter sum to {total:g}. They must sum to a positive finite number.")
    if reference_index not in range(len(given)):
        raise UsageError(f"--reference-index {reference_index} names no adapter. Give 0 to {len(given) - 1}.")
    weights = [weight / total for _, weight in given]
    with public_errors():
        folder = require_new_folder(Path(output))
        loras = [read_adapter(path, remarks, select=dict) for path, _ in given]
        reference = loras[reference_index]
        if len(bases := {lora.config.base_model_name_or_path for lora in loras} - {""}) > 1:
            remarks.warn(f"the adapters name different base models: {', '.join(sorted(bases))}")
        config = dict(reference.document)
        if method == "cat":
            tensors, config = combine.concatenate(loras, weights, config)
        else:
            combine.require_alike(loras)
            shares = weights if method == "linear" else combine.slerp_shares(loras, weights)
            tensors = {key: combine.weighted_sum(loras, key, shares) for key in reference.weights}
        # cat folds scales into B, which only F32 leaves exact.
        dtypes = {key: "F32" if method == "cat" else reference.weights[key].format for key in tensors}
        base = base_model or reference.config.base_model_name_or_path or None
        config["base_model_name_or_path"] = base
        if base and not base_model and not is_public_name(base):
            remarks.note(f"adapter_config.json names the folder {base}; for publishing, give its id with --base-model")
            base = None
        record = {
            "version": _RECORD_VERSION,
            "method": method,
            "base_model": base,
            "adapters": [path.resolve().name for path, _ in given],
            "weights": weights,
            "reference_index": reference_index,
        }
        files = [
            safetensors_file(folder / "adapter_model.safetensors", _entries(tensors, dtypes)),
            json_file(folder / "adapter_config.json", config),
            json_file(folder / "merge_config.json", record),
            small_file(folder / "README.md", _card(record).encode(errors="replace")),
            *_copies(reference.folder, folder),
        ]
        documents = json.dumps([lora.document for lora in loras])
        plan = folder_plan(folder, files, tensors, [lora.file for lora in loras], documents)
        write(plan, threads, progress, remarks)
    return Written.of(plan, remarks)


def _entries(tensors: Mapping[str, Weight], dtypes: Mapping[str, str]) -> Iterator[Entry]:
    for key, weight in tensors.items():
        dtype = dtypes[key].replace("F64", "F32")
        yield Entry(key, dtype, weight.shape, [PlannedTensor(key, Type[dtype], Source(key, weight.shape))])


def _copies(source: Path, folder: Path) -> Sequence[PlannedFile]:
    paths = sorted({path for pattern in _COPIED for path in source.glob(pattern) if path.is_file()})
    return [small_file(folder / path.relative_to(source), path.read_bytes()) for path in paths]


def _card(record: Mapping[str, Any]) -> str:
    about: dict[str, object] = {"library_name": "peft", "tags": ["lora", "merge"]}
    of_base = ""
    if base := record["base_model"]:
        about["base_model"] = " ".join(base.split())
        of_base = f" of {code_span(base)}"
    lines = [
        f"---\n{yaml.safe_dump(about)}---\n",
        "# Merged LoRA adapter\n",
        f"A `{record['method']}` merge of these adapters{of_base}:\n",
    ]
    for path, weight in zip(record["adapters"], record["weights"], strict=True):
        lines.append(f"- {code_span(path)}, with weight {weight:.4g}")
    return "\n".join(lines) + "\n"
