"""How large a model's file would be in each type, for `info`."""

from collections.abc import Iterable
from pathlib import Path

from convert.model.model import Model
from convert.plan.splits import lay_out
from convert.plan.types import assign_types
from convert.remarks import Remarks
from convert.specs import OutputSpec, SplitSpec


def sizes_by_outtype(model: Model, entries: list[bytes], outtypes: Iterable[str]) -> dict[str, int]:
    """`entries` are the file's packed keys."""
    sizes = {}
    for outtype in outtypes:
        tensors, _ = assign_types(model, OutputSpec(outtype), None, Remarks(quiet=True))
        sizes[outtype] = lay_out(Path(), entries, tensors, SplitSpec())[0].size
    return sizes
