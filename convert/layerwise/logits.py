"""A checkpoint's logits, at any size."""

from collections.abc import Iterator
from pathlib import Path

from convert.arrays import Array
from convert.fileio import scratch_folder
from convert.layerwise.costs import describe_costs
from convert.layerwise.model import opened
from convert.layerwise.passes import Pass
from convert.model.checkpoint import Runnable
from convert.remarks import logger
from convert.threads import OnProgress


def streamed_logits(
    runnable: Runnable,
    chunks: Array,
    positions: slice,
    *,
    threads: int,
    device: str = "cpu",
    scratch: Path | None = None,
    reserved: int = 0,
    advice: str = "set TMPDIR to another folder",
    progress: OnProgress | None = None,
) -> Iterator[Array]:
    """Of these positions of each chunk. The caller needs `reserved` bytes in `scratch` for itself."""
    with scratch_folder(scratch) as folder, opened(runnable, device, threads, is_exact=True) as model:
        run = Pass(model, chunks, folder, advice, is_durable=False)
        run.spill.require_space(run.scratch_size + model.fetching_size + reserved)
        logger.info("%s", describe_costs([run], run.scratch_size + reserved, None))
        model.load(chunks, folder)
        run.progress = progress
        run.report(0)
        while run.layers_left:
            run.run_next_layer()
        yield from run.logits(positions)
