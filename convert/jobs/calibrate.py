"""An importance matrix straight from a checkpoint."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from convert.checks.imatrix import RareExpert, tokens_by_expert
from convert.containers.imatrix import FEW_TOKENS
from convert.errors import UsageError, public_errors
from convert.extras import Extra, require_extras
from convert.pipeline.calibrator import Calibrator
from convert.pipeline.conversion import Conversion
from convert.plan import destination
from convert.specs import CalibrateKeywords, takes_options
from convert.specs.values import texts
from convert.threads import OnProgress


@dataclass(frozen=True)
class Calibration:
    path: Path
    chunks: int
    tokens: int
    entries: int  # one for each matrix, or stack of matrices
    experts: int  # in all layers together
    rare_experts: tuple[RareExpert, ...]  # those that saw few tokens or none
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


@takes_options
def calibrate(
    source: str | Path,
    text: str | Path | Iterable[str | Path],
    outfile: str | Path | None = None,
    *,
    sensitivity: bool = False,
    threads: int | None = None,
    progress: OnProgress | None = None,
    **options: Unpack[CalibrateKeywords],
) -> Calibration:
    """Run a checkpoint on files of text, one layer at a time, and write the importance matrix that llama.cpp reads.

    With `sensitivity`, the file also says how much each tensor's error costs, for the option `target_size`.
    `progress` is called with the units of work done and their total.
    """
    given = [text] if isinstance(text, str | Path) else list(text)
    if not texts(given, "--text"):
        raise UsageError("calibrating needs text. Give --text FILE, or --text builtin.")
    conversion = Conversion.of({**options, "calibrate": given, "rounding": "nearest"}, threads, progress)
    require_extras({"calibrate": [Extra.TRANSFORMERS]})
    with public_errors():
        calibrator = Calibrator(conversion, conversion.open_checkpoint(source))
        origin, remarks = calibrator.runnable.origin, conversion.remarks
        path = destination.output_path(outfile, origin.output_folder, calibrator.default_name, "imatrix", remarks)
        is_named_by_us = path.name == calibrator.default_name and Path(outfile or "").name != path.name
        if is_named_by_us:
            path = calibrator.path_in(path.parent)
        imatrix = calibrator.run(path, progress, with_sensitivities=sensitivity, output_size=None)
    counts = tokens_by_expert(imatrix)
    return Calibration(
        path=path.absolute(),
        chunks=len(calibrator.chunks),
        tokens=calibrator.chunks.size,
        entries=len(imatrix.entries),
        experts=len(counts),
        rare_experts=tuple(each for each in counts if each.tokens < FEW_TOKENS),
        warnings=tuple(remarks.warnings),
        notes=tuple(remarks.notes),
    )
