"""A checkpoint's logits, at any size."""

from collections.abc import Iterator
from pathlib import Path

from convert.arrays import Array
from convert.fileio import scratch_folder
from convert.layerwise.collector import Observer
from convert.layerwise.passes import Pass, streamed
from convert.layerwise.workspace import Workspace
from convert.model.checkpoint import Runnable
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
    with (
        scratch_folder(scratch) as folder,
        streamed(runnable, device, threads) as model,
    ):
        run = Pass(runnable, model, chunks, Workspace(folder, advice, is_durable=False))
        run.workspace.require_space(run.scratch_size() + reserved)
        run.run(Observer(), None, progress)
        yield from run.logits(positions)
