"""Several PEFT adapters merged into one."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import yaml
from gguf import GGMLQuantizationType as Type

from arch.repack import Source
from convert.errors import UsageError, public_errors
from convert.lora import combine
from convert.lora.adapter import read_adapter
from convert.markdown import code_span
from convert.model.front_matter import is_public_name
from convert.partial import require_new_folder
from convert.plan.plan import PlannedFile, PlannedTensor
from convert.plan.safetensors import Entry, folder_plan, json_file, safetensors_file, small_file
from convert.remarks import Remarks
from convert.result import Written
from convert.sources.weights import Weight
from convert.specs.values import WeightedPath, weighted_path
from convert.threads import OnProgress, thread_count
from convert.write.writer import write
from tokenizer import TOKENIZER_FILES

_COPIED = (*TOKENIZER_FILES, "*processor_config.json", "chat_template.*")
_RECORD_VERSION = 1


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
    given, threads, remarks = [weighted_path(each, "--adapter") for each in adapters], thread_count(threads), Remarks()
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
        config["base_model_name_or_path"] = base_model or reference.config.base_model_name_or_path or None
        base = config["base_model_name_or_path"]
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
