"""What `info` tells of a projector, or of the one that a checkpoint would give."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any

from arch.projectors import ARCHITECTURE, projector_type
from convert.containers.gguf_packing import pack_entries
from convert.plan.splits import lay_out
from convert.plan.types import assign_types
from convert.remarks import Remarks
from convert.sources.checkpoint import Checkpoint
from convert.specs import OutputSpec, Request, SplitSpec
from convert.specs.projector import OUTTYPES


@dataclass(frozen=True)
class ProjectorInfo:
    type: str | None  # libmtmd's name
    layers: int | None
    hidden_size: int | None
    patch_size: int | None
    text_hidden_size: int | None  # of the model that it fits
    parameters: int
    output_sizes: dict[str, int] = field(default_factory=dict)  # bytes by --outtype, for a checkpoint


def describe_projector(keys: Mapping[str, Any], parameters: int) -> ProjectorInfo:
    def number(key: str) -> int | None:
        value = keys.get(f"{ARCHITECTURE}.vision.{key}")
        return value if isinstance(value, int) else None

    return ProjectorInfo(
        type=projector_type(keys),
        layers=number("block_count"),
        hidden_size=number("embedding_length"),
        patch_size=number("patch_size"),
        text_hidden_size=number("projection_dim"),
        parameters=parameters,
    )


def is_written_by_us(projector: ProjectorInfo) -> bool:
    from arch.towers import tower_of_projector

    return tower_of_projector(projector.type) is not None


def projector_of(checkpoint: Checkpoint) -> ProjectorInfo:
    """Raise InputError if the tower cannot be converted."""
    from convert.model.projector import load_projector

    quiet = Remarks(quiet=True)
    model = load_projector(checkpoint, Request(), quiet).model
    entries, sizes = pack_entries(model.typed_keys), {}
    for outtype in OUTTYPES:
        tensors, _ = assign_types(model, OutputSpec(outtype), None, quiet)
        sizes[outtype] = lay_out(Path(), entries, tensors, SplitSpec())[0].size
    parameters = sum(prod(output.repacker.shape) for output in model.outputs)
    return replace(describe_projector(model.keys, parameters), output_sizes=sizes)
