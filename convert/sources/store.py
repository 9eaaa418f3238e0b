"""Where the files of a checkpoint are."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from convert.containers.stored import LocalFile, WeightFile
from tokenizer import TOKENIZER_FILES

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".index.json")
# What a licence may oblige a publisher to pass on, as patterns for any usual letter case.
_LICENCE_WORDS = ("LICENSE", "LICENCE", "NOTICE", "COPYING", "USE_POLICY", "THIRD_PARTY")
LICENCE_FILES = [f"*{case(word)}*" for word in _LICENCE_WORDS for case in (str.upper, str.title, str.lower)]

_INPUT_PATTERNS = ("*.json", "*.md", "*.safetensors", "*.bin", "*.pt", "*.pth", *TOKENIZER_FILES)


class Store:
    """A local folder. Subclasses keep the small files in `folder` and fetch the weights from elsewhere."""

    is_local = True

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def model_id(self) -> str:
        """What to name the model after."""
        folder = self.folder.resolve()
        if not self.revision:
            return folder.name
        cache_name = folder.parent.parent.name  # models--org--name
        return cache_name.removeprefix("models--").replace("--", "/", 1)

    @property
    def revision(self) -> str | None:
        """The commit, which a folder tells only in the Hub's cache."""
        folder = self.folder.resolve()
        is_cached = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
        return folder.name if is_cached else None

    @property
    def output_folder(self) -> Path:
        """Where the output goes by default."""
        return self.folder

    def names(self) -> list[str]:
        return sorted(path.name for path in self.folder.iterdir())

    def has(self, name: str) -> bool:
        path = self.folder / name
        return path.is_symlink() or path.exists()

    def fetch_side_files(self) -> None:
        """Bring every top-level file that holds no weights into `folder`."""

    def open(self, names: Sequence[str]) -> list[WeightFile]:
        return [LocalFile(self.folder / name) for name in names]

    def open_whole(self, name: str) -> WeightFile:
        """For a file that is read in many small pieces, in no order."""
        return self.open([name])[0]


def input_paths(folders: Iterable[Path], files: Iterable[WeightFile]) -> list[Path]:
    """The files of a source that no output may overwrite."""
    found = [path for folder in folders for pattern in _INPUT_PATTERNS for path in folder.glob(pattern)]
    return found + [file.path for file in files if isinstance(file, LocalFile)]
