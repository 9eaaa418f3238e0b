"""Parsers of options' values. Each is given the value and the flag, which its message names."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, ClassVar, TypeGuard, cast
from urllib.parse import unquote

from gguf import GGMLQuantizationType as Type

from arch.matching.binding import Mtp
from convert.errors import UsageError
from convert.fileio import user_path, valid_utf8
from convert.tensor_types import ENCODABLE
from convert.units import NUMBER, labelled_size

Paths = str | Path | Iterable[str | Path]
WeightedPath = str | Path | tuple[str | Path, float]
_ROUNDINGS = ("feedback", "nearest")
RECIPES = ("moe",)

_HUB_ID = re.compile(r"\b[\w.-]{1,96}\b/\b[\w.-]{1,96}\b", re.ASCII)
_MOST_TYPE_FILE_BYTES = 2**19
_COMMENT = re.compile(r"(?<!\S)#.*")
_LEAST_MEMORY = 2**20  # any less is a number without its unit
_TENSOR_TYPES = {type_.name.lower(): type_ for type_ in ENCODABLE}

Scalar = bool | int | float | str
TYPE_WORDS = {int: "int", float: "float", bool: "bool", str: "str"}  # as llama-quantize spells them

_EXAMPLES = {"int": "a whole number", "float": "a finite number", "bool": "true or false"}

BUILTIN = "builtin"

# Addresses on the Hub
_REPOSITORY = r"(?P<datasets>datasets/)?(?P<repository>[^/@]+/[^/@]+)"
_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)"
_PATH = r"(?:/(?P<path>.*))?"
_ADDRESS = re.compile(rf"hf:/+{_REPOSITORY}(?:@{_REVISION})?{_PATH}")  # a Path keeps only one of the slashes
_PAGE = re.compile(
    rf"https?://(?:www\.)?(?:huggingface\.co|hf\.co)/{_REPOSITORY}(?:/(?:tree|blob|resolve|raw)/{_REVISION}{_PATH})?"
)


def existing_file(given: str | Path, flag: str) -> Path:
    if not user_path(given).is_file():
        raise UsageError(f"{flag} {given}: no such file. Check the path.")
    return user_path(given)


def existing_files(given: Paths, flag: str) -> tuple[Path, ...]:
    return tuple(existing_file(each, flag) for each in several(given))


def file_or_mapping(given: str | Path | Mapping[str, Any], flag: str) -> Path | Mapping[str, Any]:
    return dict(given) if isinstance(given, Mapping) else existing_file(given, flag)


def small_text(path: Path, flag: str, most_bytes: int) -> str:
    try:
        if path.stat().st_size > most_bytes:
            raise UsageError(f"{flag} {path} is larger than {most_bytes:,} bytes. Check that it is the right file.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{flag} {path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"{flag} {path} cannot be read ({error.strerror}). Check its permissions.") from None


def is_hub_id(name: object) -> TypeGuard[str]:
    return isinstance(name, str) and bool(_HUB_ID.fullmatch(name)) and "--" not in name and ".." not in name


def hub_id(given: str, flag: str) -> str:
    name = given.strip().removeprefix("https://huggingface.co/").removesuffix("/")
    if not is_hub_id(name):
        raise UsageError(f"{flag} {given} is no model's id on the Hub. Write it as OWNER/NAME.")
    return name


def text(given: str, flag: str) -> str:
    if valid_utf8(given) != given:
        raise UsageError(f"{flag} {given} is not UTF-8, as GGUF needs it. Type it in a terminal that is set to UTF-8.")
    return given


def strings(given: str | Iterable[str], flag: str) -> tuple[str, ...]:
    return tuple(several(given))


def keywords(given: str | Iterable[str], flag: str) -> tuple[str, ...]:
    """Names of options, as flags or as in Python."""
    return tuple(name.lstrip("-").replace("-", "_") for name in several(given))


def count(given: int, flag: str) -> int:
    if given < 0:
        raise UsageError(f"{flag} cannot be negative. Give 0 for no limit.")
    return given


def mtp_choice(given: str, flag: str) -> Mtp:
    try:
        return Mtp(given)
    except ValueError:
        raise UsageError(f"mtp cannot be {given!r}. Choose from omit, keep and only.") from None


def recipe(given: str, flag: str) -> str:
    if given.lower() not in RECIPES:
        raise UsageError(f"{flag} {given} is not known. Choose from {', '.join(RECIPES)}.")
    return given.lower()


def rounding(given: str, flag: str) -> str:
    if given.lower() not in _ROUNDINGS:
        raise UsageError(f"{flag} {given} is not known. Choose from {', '.join(_ROUNDINGS)}.")
    return given.lower()


def tensor_type(given: str, flag: str) -> Type:
    if given.lower() not in _TENSOR_TYPES:
        raise UsageError(f"{flag}: {given!r} is not a type for a tensor. Choose from {', '.join(_TENSOR_TYPES)}.")
    return _TENSOR_TYPES[given.lower()]


def type_patterns(
    given: str | Iterable[str] | Mapping[str, str], flag: str
) -> tuple[tuple[re.Pattern[str], Type], ...]:
    """One "PATTERN=TYPE" string, several, or types by pattern."""
    if isinstance(given, Mapping):
        given = [f"{pattern}={type_}" for pattern, type_ in given.items()]
    return tuple(_type_pattern(each, flag) for each in several(given))


@dataclass(frozen=True)
class TypeFile:
    path: Path
    patterns: tuple[tuple[re.Pattern[str], Type], ...]
    is_whole: bool = False  # it is meant to name every matrix, as a GGUF file is


def type_files(given: str | Path | Iterable[str | Path | TypeFile], flag: str) -> tuple[TypeFile, ...]:
    files = several(given)
    return tuple(each if isinstance(each, TypeFile) else _type_file(existing_file(each, flag), flag) for each in files)


def _type_file(path: Path, flag: str) -> TypeFile:
    entries = _COMMENT.sub("", small_text(path, flag, _MOST_TYPE_FILE_BYTES)).split()
    if not entries:
        raise UsageError(f"{flag} {path} is empty. Give a file with entries such as ffn_down=q6_k.")
    return TypeFile(path, type_patterns(entries, f"{flag} {path}:"))


def _type_pattern(given: str, flag: str) -> tuple[re.Pattern[str], Type]:
    pattern, _, type_ = given.rpartition("=")
    if not pattern:
        raise UsageError(f"{flag} {given} is not PATTERN=TYPE. Write it like ffn_down=q6_k.")
    try:
        return re.compile(pattern, re.IGNORECASE), tensor_type(type_, flag.removesuffix(":"))
    except (re.error, OverflowError) as error:
        raise UsageError(f"{flag} {given}: {error}. Mend the regular expression.") from None


def weighted_paths(given: str | Path | Iterable[WeightedPath], flag: str) -> tuple[tuple[Path, float], ...]:
    return tuple(weighted_path(each, flag) for each in several(given))


def weighted_path(given: WeightedPath, flag: str) -> tuple[Path, float]:
    """`PATH`, `PATH=NUMBER` or a pair. A folder whose own name holds an equals sign is taken whole."""
    path, number = given if isinstance(given, tuple) else (given, 1.0)
    if isinstance(given, str) and "=" in given and not user_path(given).exists():
        path, _, digits = given.rpartition("=")
        try:
            number = float(digits)
        except ValueError:
            raise UsageError(f"{flag} {given}: {digits!r} is not a number. Give FOLDER or FOLDER=NUMBER.") from None
    if not math.isfinite(number):
        raise UsageError(f"{flag} {path}={number}: the number must be finite.")
    return user_path(path), float(number)


# --target-size, --vram and --ram


@dataclass(frozen=True)
class Size:
    label: str  # for names
    amount: Fraction
    is_per_weight: bool = False
    flag: str = field(default="", compare=False)  # that gave it

    def __str__(self) -> str:
        return f"{self.flag} {self.label.upper().replace('IB', 'iB').replace('BPW', 'bpw')}"

    def in_bytes(self, weight_count: int = 0) -> int:
        return int(self.amount * weight_count if self.is_per_weight else self.amount)


def is_size(given: str) -> bool:
    return bool(re.match(r"\.?\d", given.strip()))


def target_size(given: str | int, flag: str) -> Size:
    if match := re.fullmatch(f"{NUMBER}bpw", str(given).strip().lower()):
        return Size(f"{match[1]}bpw", Fraction(match[1]) / 8, is_per_weight=True, flag=flag)
    label, size = labelled_size(given, flag, "24G, 24GiB, 24000000000 or 3.5bpw")
    return Size(label, Fraction(size), flag=flag)


def memory(given: str | int, flag: str) -> Size:
    label, size = labelled_size(given, flag)
    if size < _LEAST_MEMORY:
        raise UsageError(f"{flag} {given} is only {size:,} bytes. Give it with its unit, as in 24GiB, or leave it out.")
    return Size(label, Fraction(size), flag=flag)


def memories(given: str | int | Iterable[str | int], flag: str) -> tuple[Size, ...]:
    return tuple(memory(each, flag) for each in several(given))


# --override-kv


def key_overrides(given: str | Iterable[str] | Mapping[str, Scalar], flag: str) -> tuple[tuple[str, Scalar], ...]:
    """One "KEY=TYPE:VALUE" string, several, or values by key. The last for a key counts."""
    if isinstance(given, Mapping):
        given = [_spelled(key, value) for key, value in given.items()]
    return tuple(dict(_override(each, flag) for each in several(given)).items())


def _spelled(key: str, value: Scalar) -> str:
    word = TYPE_WORDS.get(type(value), type(value).__name__)
    return f"{key}={word}:{str(value).lower() if isinstance(value, bool) else value}"


def _override(given: str, flag: str) -> tuple[str, Scalar]:
    match = re.fullmatch(r"([^=\s]+)=(int|float|bool|str):(.*)", text(given, flag), re.DOTALL)
    if not match:
        raise UsageError(
            f"{flag} {given:.200} is not KEY=TYPE:VALUE with a type of int, float, bool or str. "
            "Write it like tokenizer.ggml.add_bos_token=bool:false."
        )
    key, word, value = match.groups()
    try:
        return key, _parsed(word, value)
    except (KeyError, ValueError):
        raise UsageError(f"{flag} {given:.200}: the value is not {_EXAMPLES[word]}.") from None


def _parsed(word: str, value: str) -> Scalar:
    if word == "bool":
        return {"true": True, "false": False}[value]
    if word == "int":
        return int(value)
    if word == "float":
        if not math.isfinite(float(value)):
            raise ValueError(value)
        return float(value)
    return value


# Files on the Hub


@dataclass(frozen=True)
class HubFile:
    """A file of a model's repository."""

    prefix: ClassVar[str] = ""
    repo_id: str
    revision: str | None
    path: str

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"hf://{self.prefix}{self.repo_id}{revision}/{self.path}".removesuffix("/")


class Dataset(HubFile):
    """Files of a data set. The path is a file, a folder or a glob, and empty for the whole repository."""

    prefix = "datasets/"


def is_address(given: str | Path) -> bool:
    return str(given).startswith(("hf:/", "http://", "https://"))


def _on_hub(given: str | Path, flag: str) -> HubFile | None:
    address = text(str(given), flag).strip()
    match = _ADDRESS.fullmatch(address) or _PAGE.fullmatch(unquote(re.split("[?#]", address)[0]).rstrip("/"))
    if not match or not is_hub_id(match["repository"]):
        return None
    kind = Dataset if match["datasets"] else HubFile
    revision = unquote(match["revision"]) if match["revision"] else None
    return kind(match["repository"], revision, (match["path"] or "").strip("/"))


def file_here_or_on_hub(given: str | Path, flag: str) -> Path | HubFile:
    if not is_address(given):
        return existing_file(given, flag)
    file = _on_hub(given, flag)
    if not file or isinstance(file, Dataset) or not file.path:
        raise UsageError(
            f"{flag} {given} is no file of a model on the Hub. Write it as hf://OWNER/NAME/FILE, or give a local file."
        )
    return file


def files_here_or_on_hub(given: Paths, flag: str) -> tuple[Path | HubFile, ...]:
    return tuple(file_here_or_on_hub(each, flag) for each in several(given))


# --text, --calibrate and --evaluate


@dataclass(frozen=True)
class Text:
    location: Path  # no file, if the text is built in or a data set on the Hub
    dataset: Dataset | None = None
    is_builtin: bool = False

    def __str__(self) -> str:
        return str(self.dataset or self.location)

    @property
    def name(self) -> str:
        """What files for others may call it: no local folder is named."""
        return valid_utf8(str(self.dataset or self.location.name))


def texts(given: Paths, flag: str) -> tuple[Text, ...]:
    return tuple(_text(each, flag) for each in several(given))


def local_files(given: Iterable[Text]) -> list[Path]:
    return [text.location for text in given if not text.dataset and not text.is_builtin]


def _text(given: str | Path, flag: str) -> Text:
    if str(given) == BUILTIN and not Path(BUILTIN).is_file():
        return Text(Path(BUILTIN), is_builtin=True)
    if not is_address(given):
        return Text(existing_file(given, flag))
    if not isinstance(dataset := _on_hub(given, flag), Dataset):
        raise UsageError(
            f"{flag} {given} is no data set on the Hub. Write it as hf://datasets/OWNER/NAME, to which /FILE may be "
            "added, or give a local file."
        )
    return Text(Path(str(given).strip()), dataset)


def several(given: Any) -> Iterable[Any]:
    """A repeatable option also takes a single value."""
    return [given] if isinstance(given, str | Path | int) else cast(Iterable[Any], given)
