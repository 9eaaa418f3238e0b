"""What `info` tells of a projector, or of the one that a checkpoint would give."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

from arch.projectors import ARCHITECTURE, projector_type
from convert.containers.gguf_packing import pack_entries
from convert.jobs.output_sizes import sizes_by_outtype
from convert.remarks import Remarks
from convert.sources.checkpoint import Checkpoint
from convert.specs import Request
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

    model = load_projector(checkpoint, Request(), Remarks(quiet=True)).model
    sizes = sizes_by_outtype(model, pack_entries(model.typed_keys), OUTTYPES)
    parameters = sum(prod(output.repacker.shape) for output in model.outputs)
    return replace(describe_projector(model.keys, parameters), output_sizes=sizes)
