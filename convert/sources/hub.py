"""Checkpoints on the Hugging Face Hub."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from glob import escape
from pathlib import Path

from huggingface_hub import constants, errors

from convert.errors import InputError, StorageError
from convert.sources.pooling import MODULE_FILES
from convert.sources.store import WEIGHT_SUFFIXES, Store
from convert.sources.stored import WeightFile
from tokenizer import TOKENIZER_FILES

SMALL_FILES = ["*config.json", "params.json", "*.index.json", "README.md", *MODULE_FILES, *TOKENIZER_FILES]


def refusal(repo_id: str, hub_code: str) -> InputError:
    if hub_code == "GatedRepo":
        return InputError(f"{repo_id} is gated. Accept its terms on the Hub, and set HF_TOKEN.")
    if hub_code == "RevisionNotFound":
        return InputError(f"{repo_id} has no such revision. Check --revision.")
    return InputError(
        f"{repo_id} is neither a folder nor a Hub model that you can read at this revision. "
        "Check the name; for a private model, set HF_TOKEN."
    )


class HubStore(Store):
    """One commit of a repository. Weights are downloaded to the Hub's cache when they are opened."""

    def __init__(self, repo_id: str, revision: str | None) -> None:
        self.repo_id = repo_id
        self._listing: list[str] = []
        folder, self.commit = self._fetch_small_files(revision)
        super().__init__(folder)

    @property
    def model_id(self) -> str:
        return self.repo_id

    @property
    def revision(self) -> str:
        return self.commit

    @property
    def output_folder(self) -> Path:
        return Path()

    def names(self) -> list[str]:
        return [name for name in self._listing if "/" not in name]

    def has(self, name: str) -> bool:
        return name in self._listing

    def fetch_side_files(self) -> None:
        self._download([escape(name) for name in self.names() if not name.endswith(WEIGHT_SUFFIXES)], self.commit)

    def open(self, names: Sequence[str]) -> list[WeightFile]:
        self._download([escape(name) for name in names], self.commit)
        return super().open(names)

    def _fetch_small_files(self, revision: str | None) -> tuple[Path, str]:
        """Set the listing, and return the folder of the small files and their commit."""
        from huggingface_hub import list_repo_files

        folder = self._download(SMALL_FILES, revision)
        if constants.HF_HUB_OFFLINE:
            self._listing = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))
        else:
            with self._hub_errors():
                self._listing = sorted(list_repo_files(self.repo_id, revision=folder.name))
        return folder, folder.name

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        from huggingface_hub import snapshot_download

        with self._hub_errors():
            return Path(snapshot_download(self.repo_id, revision=revision, allow_patterns=patterns))

    @contextmanager
    def _hub_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the library passes on those of its HTTP clients, which change with its version
            response = getattr(error, "response", None)
            if response is not None and response.status_code in (401, 403, 404):
                raise refusal(self.repo_id, response.headers.get("X-Error-Code", "")) from error
            if isinstance(error, errors.HFValidationError):
                raise refusal(self.repo_id, "") from error
            reason = str(error).strip().partition("\n")[0]
            raise StorageError(
                f"{self.repo_id} is not a folder, and fetching it from {constants.ENDPOINT} failed: {reason} "
                "Check the connection and the disk, and run the command again."
            ) from error
