"""Checkpoints on the Hugging Face Hub."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from glob import escape
from pathlib import Path

from huggingface_hub import constants, errors, list_repo_files, snapshot_download

from convert.errors import InputError, StorageError
from convert.sources.store import Store
from convert.sources.stored import WeightFile
from tokenizer import TOKENIZER_FILES

_SMALL_FILES = ["*config.json", "*.index.json", "README.md", *TOKENIZER_FILES]


class HubStore(Store):
    """One commit of a repository. Weights are downloaded to the Hub's cache when they are opened."""

    def __init__(self, repo_id: str, revision: str | None = None) -> None:
        self.repo_id = repo_id
        super().__init__(self._download(_SMALL_FILES, revision))
        self.commit = self.folder.name

    @property
    def model_id(self) -> str:
        return self.repo_id

    @property
    def output_folder(self) -> Path:
        return Path()

    @cached_property
    def _listing(self) -> list[str]:
        if constants.HF_HUB_OFFLINE:
            return super().names()
        with self._hub_errors():
            return sorted(list_repo_files(self.repo_id, revision=self.commit))

    def names(self) -> list[str]:
        return [name for name in self._listing if "/" not in name]

    def has(self, name: str) -> bool:
        return super().has(name) or name in self._listing

    def open(self, names: Sequence[str]) -> list[WeightFile]:
        self._download([escape(name) for name in names], self.commit)
        return super().open(names)

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        with self._hub_errors():
            return Path(snapshot_download(self.repo_id, revision=revision, allow_patterns=patterns))

    @contextmanager
    def _hub_errors(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError as error:
            raise InputError(f"{self.repo_id} is gated. Accept its terms on the Hub, and set HF_TOKEN.") from error
        except errors.RevisionNotFoundError as error:
            raise InputError(f"{self.repo_id} has no such revision. Check --revision.") from error
        except Exception as error:  # the library passes on those of its HTTP clients, which change with its version
            status = getattr(getattr(error, "response", None), "status_code", None)
            if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
                raise InputError(
                    f"{self.repo_id} is neither a folder nor a Hub model that you can read. "
                    "Check the name; for a private model, set HF_TOKEN."
                ) from error
            reason = str(error).strip().partition("\n")[0]
            raise StorageError(
                f"{self.repo_id} is not a folder, and fetching it from {constants.ENDPOINT} failed: {reason} "
                "Check the connection and run the command again."
            ) from error
