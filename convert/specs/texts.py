"""The values of --text, --calibrate and --evaluate."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from convert.errors import UsageError
from convert.specs import values

_REPOSITORY = r"datasets/(?P<repository>[^/@]+/[^/@]+)"
_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)"
_PATH = r"(?:/(?P<path>.*))?"
_ADDRESS = re.compile(rf"hf:/+{_REPOSITORY}(?:@{_REVISION})?{_PATH}")  # a Path keeps only one of the slashes
_PAGE = re.compile(
    rf"https?://(?:www\.)?(?:huggingface\.co|hf\.co)/{_REPOSITORY}(?:/(?:tree|blob|resolve|raw)/{_REVISION}{_PATH})?"
)


@dataclass(frozen=True)
class Dataset:
    """Files of a data set on the Hub."""

    repo_id: str
    revision: str | None
    path: str  # a file, a folder or a glob, and empty for the whole repository

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"hf://datasets/{self.repo_id}{revision}/{self.path}".removesuffix("/")


@dataclass(frozen=True)
class Text:
    location: Path  # no file, if the text is a data set on the Hub
    dataset: Dataset | None = None

    def __str__(self) -> str:
        return str(self.dataset or self.location)

    @property
    def name(self) -> str:
        """What files for others may call it: no local folder is named."""
        return str(self.dataset or self.location.name).encode(errors="replace").decode()


def texts(given: str | Path | Iterable[str | Path], flag: str) -> tuple[Text, ...]:
    return tuple(_text(each, flag) for each in ([given] if isinstance(given, str | Path) else given))


def local_files(given: Iterable[Text]) -> list[Path]:
    return [text.location for text in given if not text.dataset]


def _text(given: str | Path, flag: str) -> Text:
    if not str(given).startswith(("hf:/", "http://", "https://")):
        return Text(values.existing_file(given, flag))
    address = values.text(str(given), flag).strip()
    match = _ADDRESS.fullmatch(address) or _PAGE.fullmatch(unquote(re.split("[?#]", address)[0]).rstrip("/"))
    if not match or not values.is_hub_id(match["repository"]):
        raise UsageError(
            f"{flag} {given} is no data set on the Hub. Write it as hf://datasets/OWNER/NAME, to which /FILE may be "
            "added, or give a local file."
        )
    revision = match["revision"] and unquote(match["revision"])
    return Text(Path(address), Dataset(match["repository"], revision, (match["path"] or "").strip("/")))
