"""What a file of text holds: plain text or the records of a data set, from JSON, parquet or gzip, read in blocks."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain
from pathlib import PurePath
from typing import Any, BinaryIO, NamedTuple, NoReturn

from convert.errors import InputError, UsageError
from convert.texts.records import FIELDS, TOOLS, is_message, no_text_in

MAX_RECORD_CHARACTERS = 2**24
BLOCK = 2**17  # characters that are read, and tokenised, at once
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
DATA_SUFFIXES = (".parquet", *_JSON_SUFFIXES, ".txt")
_PACKED_SUFFIXES = (".7z", ".bz2", ".lz4", ".tar", ".tgz", ".xz", ".zip", ".zst", ".zstd")
_GZIP_MAGIC, _PARQUET_MAGIC = b"\x1f\x8b", b"PAR1\x15"
_START_OF_RECORDS = re.compile(r'\s*(\[\s*){0,2}\{\s*"[^"\n]*"\s*:')
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # files that were joined have byte order marks within
_LONGEST_WORD = 16  # of JSON, such as -Infinity or an escaped character
_SCHEMA_ORDER = ("type", "function", "name", "description", "parameters", "properties")
_PARQUET_ROWS, _PARQUET_BUFFER = 16, 2**20


@dataclass(frozen=True)
class File:
    name: str  # for messages
    open: Callable[[], BinaryIO]


class Record(NamedTuple):
    place: str  # the file and the line, for messages
    value: Any


@dataclass(frozen=True)
class PlainText:
    blocks: Iterator[str]


def suffix_of(name: str) -> str:
    return PurePath(name.lower().removesuffix(".gz")).suffix


@contextmanager
def contents(file: File) -> Iterator[PlainText | Iterator[Record]]:
    """The name tells JSON from plain text. Where it is silent, the first characters do."""
    suffix = suffix_of(file.name)
    if suffix in _PACKED_SUFFIXES:
        raise InputError(f"{file.name} is packed, and only gzip is read. Unpack it, and give the file in it.")
    if suffix == ".arrow":
        raise InputError(f"{file.name} is in Arrow's format. Save the data set with `to_parquet` or `to_json`.")
    try:
        with file.open() as stored:
            binary: Any = gzip.GzipFile(fileobj=stored) if _starts_with(stored, _GZIP_MAGIC) else stored
            if suffix == ".parquet" or _starts_with(binary, _PARQUET_MAGIC):
                yield _parquet_records(binary, file.name)
                return
            blocks = _blocks(binary, file.name)
            first = next(blocks, "")
            if suffix in _JSON_SUFFIXES or (suffix != ".txt" and _START_OF_RECORDS.match(first)):
                yield _JsonReader(chain([first], blocks), file.name).records()
            else:
                yield PlainText(chain([first], blocks))
    except UnicodeDecodeError:
        raise InputError(f"{file.name} is not UTF-8 text. Save it as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{file.name} is a damaged gzip file ({error}). Download or pack it again.") from None


def _starts_with(binary: BinaryIO, magic: bytes) -> bool:
    start = binary.read(len(magic))
    binary.seek(0)
    return start == magic


def _blocks(binary: BinaryIO, name: str) -> Iterator[str]:
    with io.TextIOWrapper(binary, encoding="utf-8-sig") as text:
        while block := text.read(BLOCK):
            if "\0" in block:
                raise InputError(f"{name} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
            if block.startswith("version https://git-lfs"):
                raise InputError(f"{name} is only a pointer of Git LFS. Run `git lfs pull` to get the file.")
            yield block


class _JsonReader:
    """JSONL or a JSON array, one record at a time. Incremental parsers tell no lines, and bound no record."""

    def __init__(self, blocks: Iterator[str], name: str) -> None:
        self._blocks, self._name = blocks, name
        self._text, self._start, self._line = "", 0, 1
        self._last_size = 0
        self._decode = json.JSONDecoder().raw_decode

    def records(self) -> Iterator[Record]:
        while character := self._peek():
            place = f"{self._name}, line {self._line}"
            if character != "[":
                yield Record(place, self._take(place))
                continue
            # An array is one conversation, or else a list of records.
            items = self._items()
            first = next(items, None)
            if first is None:
                yield Record(place, [])
            elif is_message(first.value):
                yield Record(place, self._gathered(chain([first], items), place))
            else:
                yield from chain([first], items)

    def _items(self) -> Iterator[Record]:
        opening_line, number = self._line, 0
        self._advance(self._start + 1)
        while (character := self._peek()) != "]":
            if not character:
                self._refuse(f"{self._name}, line {opening_line}", "the array does not end")
            number += 1
            place = f"{self._name}, line {self._line}" + (f" (item {number})" if number > 1 else "")
            yield Record(place, self._take(place))
        self._advance(self._start + 1)

    def _gathered(self, items: Iterator[Record], place: str) -> list[Any]:
        messages, size = [], 0
        for item in items:
            messages.append(item.value)
            size += self._last_size
            _check_size(size, place)
        return messages

    def _peek(self) -> str:
        """The first character of the next value, or nothing at the end of the file."""
        while True:
            gap = _BETWEEN_RECORDS.match(self._text, self._start)
            self._advance(gap.end() if gap else self._start)
            if self._start < len(self._text) or not self._read_more():
                return self._text[self._start : self._start + 1]

    def _take(self, place: str) -> Any:
        while True:
            try:
                value, end = self._decode(self._text, self._start)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_WORD
                if may_go_on:
                    _check_size(len(self._text) - self._start, place)
                if not may_go_on or not self._read_more():
                    self._refuse(place, error.msg.removesuffix(" at").removesuffix(" starting"))
            except (ValueError, RecursionError):
                self._refuse(place, "it is nested too deeply, or a number is too long")
            else:
                self._last_size = end - self._start
                _check_size(self._last_size, place)
                self._advance(end)
                return value

    def _read_more(self) -> bool:
        """As much again as is waiting, so that a long record is parsed only a few times."""
        waiting, more = self._text[self._start :], []
        for block in self._blocks:
            more.append(block)
            if len(more) * BLOCK > len(waiting):
                break
        self._text, self._start = "".join([waiting, *more]), 0
        return bool(more)

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._start, end)
        self._start = end

    def _refuse(self, place: str, reason: str) -> NoReturn:
        raise InputError(f"{place} is not JSON ({reason}). Correct it, or name the file .txt if it is plain text.")


def _check_size(characters: int, place: str) -> None:
    if characters > MAX_RECORD_CHARACTERS:
        raise InputError(f"{place} is longer than {MAX_RECORD_CHARACTERS:,} characters. Split or remove it.")


def _parquet_records(binary: BinaryIO, name: str) -> Iterator[Record]:
    if not find_spec("pyarrow"):
        raise UsageError(f"reading {name} needs pyarrow. Run `pip install pyarrow`.")
    from pyarrow import ArrowException, parquet

    try:
        # Without a buffer, a whole row group would be read for its first row.
        table = parquet.ParquetFile(binary, buffer_size=_PARQUET_BUFFER, pre_buffer=False)
        columns = [column for column in table.schema_arrow.names if column.lower() in FIELDS]
        if not columns:
            raise InputError(f"{name} {no_text_in(table.schema_arrow.names)}")
        batches = table.iter_batches(_PARQUET_ROWS, columns=columns, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        for number, row in enumerate(rows, 1):
            record = {column: _as_json(value) for column, value in row.items()}
            record |= {column: _in_usual_order(record[column]) for column in TOOLS if column in record}
            yield Record(f"{name}, row {number}", record)
    except (ArrowException, OSError, KeyError) as error:
        if getattr(error, "errno", None):  # the disk's fault, and not the file's
            raise
        reason = str(error).partition("\n")[0].rstrip(". ")
        raise InputError(f"{name} cannot be read as parquet ({reason:.200}). Download or save it again.") from None


def _as_json(value: Any) -> Any:
    """A struct has the fields of all rows, and nulls in those that its own row lacks."""
    if isinstance(value, dict):
        return {str(key): _as_json(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return list(map(_as_json, value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _in_usual_order(schema: Any, *, has_own_names: bool = False) -> Any:
    """Templates print tools key by key, and earlier versions of pyarrow sorted the keys when they wrote a file."""
    if isinstance(schema, list):
        return list(map(_in_usual_order, schema))
    if not isinstance(schema, dict):
        return schema
    is_sorted = not has_own_names and list(schema) == sorted(schema)
    keys = [*(key for key in _SCHEMA_ORDER if is_sorted and key in schema), *schema]
    return {key: _in_usual_order(schema[key], has_own_names=key == "properties") for key in dict.fromkeys(keys)}
