"""The `general.*` keys: what the model card, the generation config and the user say about the model."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from math import prod
from pathlib import Path
from typing import Any

import gguf

from arch.base.output import Output, Role
from convert.containers.gguf_packing import pack_entry
from convert.containers.jsonfile import read_object
from convert.errors import InputError
from convert.fileio import valid_utf8
from convert.model.front_matter import read_front_matter
from convert.remarks import Remarks
from convert.sources.checkpoint import Checkpoint
from convert.specs import KeySpec

_SAMPLING = {
    "top_k": "sampling_top_k",
    "top_p": "sampling_top_p",
    "min_p": "sampling_min_p",
    "temperature": "sampling_temp",
    "repetition_penalty": "sampling_penalty_repeat",
}
_LARGEST_FLOAT = 3.4e38
_FIELDS = [field.name for field in fields(gguf.Metadata)]
# What gguf's heuristics and our packing raise on a value of the wrong kind.
_WRONG_KIND = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


def overrides_of(spec: KeySpec) -> dict[str, Any]:
    """What --metadata and --model-name say, by field of `gguf.Metadata`."""
    overrides = _read_overrides(spec.metadata) if spec.metadata else {}
    if spec.model_name:
        overrides["name"] = spec.model_name
    return overrides


def settable_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a file's keys that --metadata could have given."""
    return {
        key: value
        for key, value in keys.items()
        if field_of(key) in _FIELDS and _is_writable(field_of(key) or "", value)
    }


def _read_overrides(given: Path | Mapping[str, Any]) -> dict[str, Any]:
    path, document = (given, read_object(given)) if isinstance(given, Path) else ("metadata", given)
    overrides = {}
    for given_key, value in document.items():
        key = str(given_key)
        field = key.removeprefix("general.").replace(".", "_")
        if value is None:
            continue
        if not key.startswith("general.") or field not in _FIELDS:
            raise InputError(f"{path}: {key} is not a key that can be set. Use keys such as general.author.")
        if not _is_writable(field, value):
            raise InputError(f"{path}: {key} cannot be {value!r:.60}. Check the type of its value.")
        overrides[field] = value
    return overrides


def describe_model(
    checkpoint: Checkpoint, outputs: Sequence[Output], overrides: Mapping[str, Any], remarks: Remarks
) -> gguf.Metadata:
    folder = checkpoint.store.folder
    total = sum(prod(output.repacker.shape) for output in outputs)
    # A name that the user gives replaces the folder's, so that the bytes do not depend on where the model is.
    model_id = valid_utf8(overrides.get("name") or checkpoint.name)
    guessed = gguf.Metadata()
    for key, value in read_front_matter(checkpoint.source.folder / "README.md", remarks).items():
        with suppress(*_WRONG_KIND):  # key by key, so that one odd value costs only itself
            gguf.Metadata.apply_metadata_heuristic(guessed, {key: value}, None, None, total)
    with suppress(*_WRONG_KIND):
        gguf.Metadata.apply_metadata_heuristic(guessed, None, {"_name_or_path": model_id}, None, total)
    found = {**vars(guessed), **_sampling(folder / "generation_config.json", remarks)}
    defaults = gguf.Metadata(name=model_id or "Model", size_label=_size_label(outputs, total) if outputs else None)
    usable = {field: value for field, value in found.items() if value is not None and _is_writable(field, value)}
    return replace(defaults, **{**usable, **overrides})


def opening_keys(architecture: str, type_: str, about: Mapping[str, gguf.GGUFValue]) -> dict[str, Any]:
    """All `general.*` keys of a new file, in their order."""
    return {
        "general.architecture": architecture,
        "general.type": type_,
        **about,
        "general.file_type": int(gguf.LlamaFileType.GUESSED),  # until the types are chosen
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }


def general_keys(model: gguf.Metadata) -> dict[str, gguf.GGUFValue]:
    collector = gguf.GGUFWriter(None, arch="")
    model.set_gguf_meta_model(collector)
    return collector.kv_data[0]


def keys_of_overrides(overrides: Mapping[str, Any]) -> dict[str, gguf.GGUFValue]:
    return general_keys(replace(gguf.Metadata(name=""), **overrides))


def field_of(key: str) -> str | None:
    """The field of `gguf.Metadata` that a key is written from."""
    if not key.startswith("general."):
        return None
    if key.startswith(("general.base_model.", "general.dataset.")):
        return f"{key.split('.')[1]}s"
    return key.removeprefix("general.").replace(".", "_")


def _is_writable(field: str, value: Any) -> bool:
    is_list = field in ("tags", "languages", "base_models", "datasets")
    item_type = dict if field in ("base_models", "datasets") else str
    if is_list and not (isinstance(value, list) and all(isinstance(item, item_type) for item in value)):
        return False
    if not is_list and isinstance(value, list):
        return False
    try:
        for key, typed in keys_of_overrides({field: value}).items():
            if typed.type == gguf.GGUFValueType.FLOAT32 and not abs(float(typed.value)) <= _LARGEST_FLOAT:
                return False  # NaN too
            json.dumps(typed.value, ensure_ascii=False).encode()  # the packer would let some lone surrogates pass
            pack_entry(key, typed)
    except _WRONG_KIND:
        return False
    return True


def _sampling(path: Path, remarks: Remarks) -> dict[str, Any]:
    settings = read_object(path) if path.exists() else {}
    usable = {}
    for key, field in _SAMPLING.items():
        if (value := settings.get(key)) is None:
            continue
        if _is_writable(field, value):
            usable[field] = value
        else:
            remarks.note(
                f"{path.name}: {key} is {value!r:.40}, which cannot be a default for sampling, so it is left out"
            )
    return usable


def _size_label(outputs: Sequence[Output], total: int) -> str:
    experts = [output.repacker.shape for output in outputs if output.role in (Role.EXPERT, Role.EXPERT_DOWN)]
    one_expert = sum(prod(shape[1:]) for shape in experts)
    return gguf.size_label(total, total - sum(map(prod, experts)), one_expert, experts[0][0] if experts else 0)
