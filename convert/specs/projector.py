"""The options that cannot apply to a projector."""

from arch.binding import Mtp
from convert.errors import UsageError
from convert.specs.request import OutputSpec, Request, SplitSpec

OUTTYPES = ("auto", "f32", "f16", "bf16", "q8_0")


def check_projector_options(request: Request, output: OutputSpec, *, vocab_only: bool) -> None:
    if output.outtype not in OUTTYPES:
        raise UsageError(f"--outtype {output.outtype} is not for a projector. Choose from {', '.join(OUTTYPES)}.")
    conflicts = {
        "--vocab-only": vocab_only,
        "--mtp": request.model.mtp is Mtp.ONLY,
        "--tensor-parallel": request.source.tensor_parallel,
        "--imatrix": request.types.imatrix,
        "the options that split, since libmtmd loads only one file": request.split != SplitSpec(),
    }
    for flag, is_given in conflicts.items():
        if is_given:
            raise UsageError(f"--mmproj cannot be used with {flag}. Leave out one of them.")
