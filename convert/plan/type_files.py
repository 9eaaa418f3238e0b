"""--tensor-type-file: writing a plan's types as such a file, and copying the types of a GGUF file."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType as Type

from convert.containers.gguf_decoding import INTEGERS
from convert.containers.gguf_file import has_gguf_magic, matrix_types, split_paths
from convert.containers.stored import LocalFile, WeightFile
from convert.errors import UsageError, public_errors
from convert.model.model import Model
from convert.plan.plan import Plan
from convert.plan.types import free_matrices
from convert.specs import values
from convert.specs.values import HubFile, TypeFile
from convert.tensor_types import ENCODABLE

_FLAG = "--tensor-type-file"
# Other converters may fuse what we write as several tensors.
_FUSED = {"ffn_gate_up_exps": "ffn_(gate_up|gate|up)_exps", "attn_qkv": "attn_(qkv|q|k|v)"}


def type_file_path(plan: Plan) -> Path:
    return plan.path.with_name(f"{plan.path.name.removesuffix('.gguf')}.tensor-types.txt")


def type_file_contents(plan: Plan, model: Model) -> bytes:
    """A line for each matrix, as llama-quantize reads it too. One in a type that cannot be encoded gets none."""
    matrices = {output.name for output in free_matrices(model)}
    tensors = (tensor for tensor in plan.tensors if tensor.name in matrices and tensor.type in ENCODABLE)
    return "".join(f"{_entry(tensor.name, tensor.type)}\n" for tensor in tensors).encode(errors="replace")


def with_copied_types(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """The options, with each GGUF file under --tensor-type-file replaced by the types in its header."""
    if not options.get("tensor_type_file"):
        return options
    with public_errors():
        return {**options, "tensor_type_file": list(map(_copied, values.several(options["tensor_type_file"])))}


def _copied(given: str | Path | TypeFile) -> str | Path | TypeFile:
    if isinstance(given, TypeFile):
        return given
    place = values.file_here_or_on_hub(given, _FLAG)
    files: Sequence[WeightFile]
    if isinstance(place, HubFile):
        from convert.sources.hub.files import download, open_by_ranges  # huggingface_hub is slow to import

        if not place.path.lower().endswith(".gguf"):
            return download(place, _FLAG)
        files = open_by_ranges(place, _FLAG)
    elif _is_gguf(place):
        files = list(map(LocalFile, split_paths(place)))
    else:
        return given
    types = {name: type_ for file in files for name, type_ in matrix_types(file).items() if type_ not in INTEGERS}
    if other := next((name for name, type_ in types.items() if type_ not in ENCODABLE), None):
        raise UsageError(f"{_FLAG} {given}: {other} is {types[other].name}, which cannot be made. Give another file.")
    if not types:
        raise UsageError(f"{_FLAG} {given} has no matrices whose types could be copied. Give a model's GGUF file.")
    entries = [_entry(name, type_, _FUSED) for name, type_ in types.items()]
    path = place if isinstance(place, Path) else Path(str(place))
    return TypeFile(path, values.type_patterns(entries, _FLAG), is_whole=True)


def _is_gguf(path: Path) -> bool:
    with suppress(OSError):  # whoever reads it as text names the error
        return has_gguf_magic(path) or path.suffix.lower() == ".gguf"
    return False


def _entry(name: str, type_: Type, other_parts: Mapping[str, str] | None = None) -> str:
    """PATTERN=TYPE for one tensor. Odd characters become wildcards, since a space or = would end the pattern."""
    parts = (re.sub(r"[^\w-]", ".", part, flags=re.ASCII) for part in name.split("."))
    pattern = r"\.".join((other_parts or {}).get(part, part) for part in parts)
    return f"^{pattern}$={type_.name.lower()}"
