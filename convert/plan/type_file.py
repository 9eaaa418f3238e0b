"""A plan's types as a file for --tensor-type-file, here or in llama-quantize."""

import re
from pathlib import Path

from convert.model.model import Model
from convert.plan.plan import Plan
from convert.plan.types import free_matrices
from convert.tensor_types import ENCODABLE


def type_file_path(plan: Plan) -> Path:
    return plan.path.with_name(f"{plan.path.name.removesuffix('.gguf')}.tensor-types.txt")


def type_file_contents(plan: Plan, model: Model) -> bytes:
    """A type that cannot be encoded is one that the source has, and it stays without a line."""
    matrices = {output.name for output in free_matrices(model)}
    tensors = (tensor for tensor in plan.tensors if tensor.name in matrices and tensor.type in ENCODABLE)
    lines = (f"^{_pattern(tensor.name)}$={tensor.type.name.lower()}\n" for tensor in tensors)
    return "".join(lines).encode(errors="replace")


def _pattern(name: str) -> str:
    """Spaces and equals signs would end it."""
    return r"\.".join(re.sub(r"[^\w-]", ".", part, flags=re.ASCII) for part in name.split("."))
