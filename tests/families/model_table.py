"""The table of models in docs/models.md."""

import re
from typing import NamedTuple

from tests.support.real import ROOT


class Row(NamedTuple):
    family: str
    classes: list[str]
    gguf_architecture: str
    b9222: str
    mtp: str
    caveats: str


def model_table():
    section = (ROOT / "docs" / "models.md").read_text(encoding="utf-8").split("\n## Families\n")[1].split("\n#")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")][2:]
    cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [Row(name, re.findall("`(.*?)`", classes), gguf.strip("`"), *rest) for name, classes, gguf, *rest in cells]
