"""Names that llama.cpp's `-hf REPO:TAG` and the Hub resolve rightly, and that betray no local folder.

The Hub labels a file by the last type name in its own. llama.cpp takes the first file in which TAG stands between dots,
dashes or slashes, and older builds need those only after it. So a name ends in a type name, and whatever tells it from
the plain type is joined on in front with an underscore, where no tag for the plain type finds it. That part is in lower
case, so the plain type is also listed first.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from convert.containers.gguf_file import unsplit_name
from convert.plan.destination import harmless_name
from convert.specs.values import Size
from convert.tensor_types import FILE_TYPES

# The usual bits per weight of the types that a size can be named after. Q4_K_M is left to the preset, since it is what
# `-hf` looks for by default.
_BITS = {
    "IQ1_S": 1.6,
    "IQ1_M": 1.8,
    "IQ2_XXS": 2.1,
    "IQ2_XS": 2.35,
    "IQ2_S": 2.5,
    "IQ2_M": 2.7,
    "Q2_K": 2.95,
    "IQ3_XXS": 3.1,
    "IQ3_XS": 3.3,
    "Q3_K_S": 3.5,
    "IQ3_M": 3.6,
    "Q3_K_M": 3.9,
    "Q3_K_L": 4.15,
    "IQ4_XS": 4.3,
    "IQ4_NL": 4.5,
    "Q4_K_S": 4.6,
    "Q4_1": 5.0,
    "Q5_K_S": 5.5,
    "Q5_K_M": 5.7,
    "Q6_K": 6.6,
    "Q8_0": 8.5,
    "BF16": 16,
}
_NEAR = 0.1  # a type that another file is named after gives way to one that is off by at most this share
_TYPE_WORD = re.compile(rf"(?<![^-._])({'|'.join(FILE_TYPES)}|FP16|FP32|FP8)(?![^-.])", re.IGNORECASE)
_NO_MODEL = re.compile(r"imatrix|mmproj|(mtp|dflash|eagle3|dspark)(?=-|$)")  # llama.cpp passes over such names
_FOLDERS = re.compile(r"(?<![\w/:.])(?:~|\.\.?|[A-Za-z]:)?(?:[/\\][^\s/\\:]+)+[/\\](?=[^\s/\\])")
_LONGEST_STEM, _LONGEST_REPOSITORY = 120, 96


def stem_of(words: Iterable[str]) -> str:
    """From the model's name and those of its adapters. A type in it, as in Model-BF16, would answer to that tag."""
    stem = harmless_name("-".join(words)).removesuffix(".gguf")
    stem = re.sub(r"[-._]*-[-._]*", "-", _TYPE_WORD.sub("", stem))[:_LONGEST_STEM].strip("-._")
    return _as_a_model(stem) or "Model"


def label_of(name: str | None, type_name: str, size: Size | None) -> str:
    """What follows the stem in a file's name."""
    if not name:
        return type_name
    if size and name == size.label:
        name = "max" + (name if size.is_per_weight else name.upper().replace("IB", "iB"))
    word = name.rpartition(":")[2].replace("-", "_")
    return f"{_as_a_model(word)}_{type_name}"


def _as_a_model(name: str) -> str:
    return _NO_MODEL.sub(lambda match: match[0].upper(), name)


def nearest_type_name(bits: float, labels: Collection[str]) -> str:
    """For a file whose types are chosen one by one. `labels` are those of the release's other files."""
    names = sorted(_BITS, key=lambda name: abs(_BITS[name] - bits))
    free = (name for name in names if not any(label.endswith(name) for label in labels))
    return next((name for name in free if abs(_BITS[name] / bits - 1) <= _NEAR), names[0])


def label_in(path: str, stem: str) -> str:
    """Of a file that is there."""
    name = unsplit_name(Path(path))
    return name.partition(f"{stem}-")[2] or name.rpartition("-")[2]


def imatrix_name(name: str) -> str:
    """llama.cpp would take any other GGUF file for a model."""
    name = "".join(each if each.isprintable() and each != "\\" else "-" for each in name).lstrip(".-")[-200:]
    return f"imatrix-{name}" if name.endswith(".gguf") and "imatrix" not in name else name or "imatrix"


def tag_of(path: str, stem: str, first_files: Collection[str]) -> str | None:
    """The shortest tag that finds this file and no other, in any build and whatever the order of the listing."""
    label = label_in(path, stem)
    for tag in (label, f"{stem.rpartition('-')[2]}-{label}"):
        if re.fullmatch(r"[\w.-]+", tag, re.ASCII) and re.search(rf"(^|[-./]){tag}[.-]", path):
            found = [each for each in first_files if re.search(rf"{tag}[.-]", each, re.IGNORECASE)]
            if found == [path] and not _NO_MODEL.search(PurePosixPath(path).name):
                return tag
    return None


def repository_name(title: str) -> str:
    """The Hub takes letters, digits, `_`, `.` and `-`, but neither of the last two twice in a row or at an end."""
    plain = unicodedata.normalize("NFKD", title).encode("ascii", errors="ignore").decode()
    name = re.sub(r"[.-]{2,}", "-", re.sub(r"[^\w.]", "-", plain))
    return (name[: _LONGEST_REPOSITORY - len("-GGUF")].strip("-.") or "Model") + "-GGUF"


def without_folders(message: str, inputs: Iterable[Path] = ()) -> str:
    """Each path is cut to its last name. One that holds spaces or is relative is found only among `inputs`."""
    folders = {str(folder) for path in inputs for each in (path, path.absolute()) for folder in each.parents}
    for folder in sorted(folders - {".", "/"}, key=len, reverse=True):
        message = re.sub(rf"(?<![\w/]){re.escape(folder)}[/\\]", "", message)
    return _FOLDERS.sub("", message)
