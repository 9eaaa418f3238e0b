"""Why a type of a release is made again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from convert.containers.gguf_model import read_model
from convert.errors import InputError
from convert.model.edits import changed_keys
from convert.plan.importance import IMATRIX_PREFIX
from convert.plan.plan import Plan
from convert.publishing.manifest import TypeRecord
from convert.specs import ModelSpec, SplitSpec, TypeSpec
from convert.specs.option import flag_of, options_of

_DECIDING = [
    keyword for spec in (TypeSpec, ModelSpec, SplitSpec) for keyword in options_of(spec) if keyword != "imatrix"
]


def why_it_differs(record: TypeRecord, plan: Plan, options: Mapping[str, Any], folder: Path) -> str:
    """For a record whose files are all there, and not what `plan` gives."""
    try:
        model = read_model(folder / record.files[0].path)
    except InputError:
        return f"{record.files[0].path} is damaged"
    reasons = []
    old_types = {name: tensor.type for name, tensor in model.tensors.items()}
    new_types = {tensor.name: tensor.type for tensor in plan.tensors}
    if retyped := [name for name in old_types | new_types if old_types.get(name) != new_types.get(name)]:
        reasons.append(f"{len(retyped)} tensors change their type, or come or go")
    had_imatrix = any(key.startswith(IMATRIX_PREFIX) for key in model.keys)
    if had_imatrix and not plan.imatrix_digest:
        reasons.append("it was made with an importance matrix, and there is none now")
    elif plan.imatrix_digest and not had_imatrix:
        reasons.append("there is an importance matrix now")
    elif record.imatrix_digest not in (None, plan.imatrix_digest):
        reasons.append("the importance matrix has changed")
    changed = changed_keys(model.files[0].typed_keys, plan.keys)
    if keys := [key for key in changed if not key.startswith(("split.", IMATRIX_PREFIX))]:
        more = f", and {len(keys) - 1} more" if len(keys) > 1 else ""
        reasons.append(f"the key {keys[0]} changes{more}")
    if len(record.files) != len(plan.files):
        reasons.append(f"it takes {len(plan.files)} files in place of {len(record.files)}")
    reasons += [
        f"it was made {_with(keyword, record.options)}, and is now wanted {_with(keyword, options)}"
        for keyword in _DECIDING
        if _value(keyword, record.options) != _value(keyword, options)
    ]
    if reasons:
        return "; ".join(reasons)
    if record.edit_count or record.plan in (None, plan.fingerprint.plan):
        return "the checkpoint's weights, or the way in which moe2gguf converts them, have changed"
    return "moe2gguf encodes one of its types better now, or its files are split elsewhere"


def _value(keyword: str, options: Mapping[str, Any]) -> object:
    value = options.get(keyword)
    return None if value in ("omit", "llama.cpp") else value  # the command line spells out these defaults


def _with(keyword: str, options: Mapping[str, Any]) -> str:
    value = _value(keyword, options)
    if value is None:
        return f"without {flag_of(keyword)}"
    if value is True:
        return f"with {flag_of(keyword)}"
    shown = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return f"with {flag_of(keyword)} {shown:.80}"
