"""Where the files of a checkpoint are."""

from collections.abc import Sequence
from pathlib import Path

from convert.sources.stored import LocalFile, WeightFile


class Store:
    """A local folder. Subclasses keep the small files in `folder` and fetch the weights from elsewhere."""

    parallel_reads = 1  # how many it takes to hide their latency

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def model_id(self) -> str:
        """What to name the model after."""
        folder = self.folder.resolve()
        repository = folder.parent.parent.name
        if folder.parent.name == "snapshots" and repository.startswith("models--"):  # in the Hub's cache
            return repository.removeprefix("models--").replace("--", "/", 1)
        return folder.name

    @property
    def output_folder(self) -> Path:
        """Where the output goes by default."""
        return self.folder

    def names(self) -> list[str]:
        return sorted(path.name for path in self.folder.iterdir())

    def has(self, name: str) -> bool:
        path = self.folder / name
        return path.is_symlink() or path.exists()

    def open(self, names: Sequence[str]) -> list[WeightFile]:
        return [LocalFile(self.folder / name) for name in names]
