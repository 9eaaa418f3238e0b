"""The values of --text, --calibrate and --evaluate."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from convert.specs.values import existing_file


@dataclass(frozen=True)
class Text:
    location: Path

    @property
    def name(self) -> str:
        """What files for others may call it: no local folder is named."""
        return self.location.name.encode(errors="replace").decode()


def texts(given: str | Path | Iterable[str | Path], flag: str) -> tuple[Text, ...]:
    return tuple(Text(existing_file(each, flag)) for each in ([given] if isinstance(given, str | Path) else given))


def local_files(given: Iterable[Text]) -> list[Path]:
    return [text.location for text in given]
