"""Why a file that was given as a GGUF file cannot be read as one, and what helps."""

import re
import shlex
from pathlib import Path

from convert.errors import InputError

MAGIC = b"GGUF"
# GGML, GGMF, GGJT and GGLA, whose magic numbers are little-endian.
_FORERUNNERS = (b"lmgg", b"fmgg", b"tjgg", b"algg")
_ARCHIVES = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz", b"7z\xbc\xaf": "7-Zip"}
# As in NAME.gguf.part1of2, NAME.gguf-split-a, NAME.gguf.001, and split(1)'s xaa.
_PART_NAME = re.compile(r"(?P<stem>.*?)(?P<counter>\d+|[a-z]{1,2})(?P<end>([-_]?of[-_]?(?P<total>\d+))?(\.gguf)?)")
_PLAINLY_A_PART = re.compile(r".*\.gguf([-._](part|split)[-._]?(\d.*|[a-z]|a[a-z])|\.\d{3})")

# Types that ggml has dropped, by their numbers.
_REPACKED = {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8"}
_BITNET_TYPE = 36
_IK_TYPES = (range(97, 100), range(133, 400))


def not_gguf(path: Path, start: bytes) -> InputError:
    """`start` is the file's first bytes."""
    if start.startswith(_FORERUNNERS):
        return InputError(
            f"{path} is in GGML or GGJT, the formats before GGUF. Convert its checkpoint with hf2gguf, or the file "
            "with llama.cpp's convert_llama_ggml_to_gguf.py."
        )
    if archive := next((name for magic, name in _ARCHIVES.items() if start.startswith(magic)), None):
        return InputError(f"{path} is not a GGUF file, but packed with {archive}. Unpack it first.")
    if not start or start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return InputError(
            f"{path} is not a GGUF file, but {'a web page' if start else 'empty'}. Download the file itself again."
        )
    if start[8:10] == b'{"' or path.suffix in (".safetensors", ".bin", ".pt", ".pth", ".json"):
        return InputError(f"{path} is not a GGUF file. If it is part of a checkpoint, give that checkpoint's folder.")
    return InputError(f"{path} is not a GGUF file. Check the path.")


def unknown_type(file_name: str, tensor: str, number: int) -> InputError:
    found, other = f"{file_name}: {tensor:.100} has type {number}", "or convert the checkpoint with hf2gguf"
    if name := _REPACKED.get(number):
        return InputError(
            f"{found}, {name}, which llama.cpp has removed. Get the model in {name[:-4]}, which llama.cpp now repacks "
            f"as it loads, {other}."
        )
    if number == _BITNET_TYPE:
        return InputError(
            f"{found}, which is bitnet.cpp's I2_S, or the IQ4_NL_4_4 that llama.cpp has removed. Use the tools of the "
            "program that wrote it, or get the model in another type."
        )
    if any(number in numbers for numbers in _IK_TYPES):
        return InputError(
            f"{found}, which is among those of the fork ik_llama.cpp, and llama.cpp cannot run it. Use that fork's "
            f"tools, get the model in one of llama.cpp's types, {other}."
        )
    return InputError(
        f"{found}, which is unknown: it is of a newer llama.cpp or of a fork, or else the file is damaged. Use the "
        f"tools of the program that wrote it, get the model in another type, {other}."
    )


def refuse_byte_part(path: Path) -> None:
    """For a file that is no whole GGUF file. Uploaders cut large files into runs of bytes, with one header in all."""
    if not (match := _PART_NAME.fullmatch(path.name)):
        return
    parts = _named_alike(path, match)
    has_header = [_has_header(part) for part in parts]
    is_cut = len(parts) > 1 and has_header[0] and not any(has_header[1:]) and _are_cut_evenly(parts)
    if not is_cut and not _PLAINLY_A_PART.fullmatch(path.name):
        return
    problem = f"{path} is one part of a GGUF file that was cut into bytes"
    if not is_cut or len(parts) < int(match["total"] or 0):
        raise InputError(f"{problem}, and other parts are missing. Download them all, and join them in order with cat.")
    stem = re.sub(r"(\.gguf.*|([-._]?(part|split))?[-._]*)$", "", match["stem"])
    whole = path.with_name(f"{stem}.gguf")
    whole = path.with_name(f"{stem}-joined.gguf") if whole.exists() else whole
    command = f"cat {shlex.join(map(str, parts))} > {shlex.quote(str(whole))}"
    raise InputError(f"{problem}. Join the parts, and give the result: {command}")


def _named_alike(path: Path, match: re.Match[str]) -> list[Path]:
    """The files whose names differ from this one's only in the counter, in its order."""
    counter = r"\d+" if match["counter"].isdecimal() else f"[a-z]{{{len(match['counter'])}}}"
    pattern = re.compile(re.escape(match["stem"]) + counter + re.escape(match["end"]))
    parts = (each for each in path.parent.iterdir() if pattern.fullmatch(each.name) and each.is_file())
    return sorted(parts, key=lambda part: (len(part.name), part.name))


def _are_cut_evenly(parts: list[Path]) -> bool:
    """A split or a model of a like name, beside a failed download, is not to be taken for parts."""
    if _PLAINLY_A_PART.fullmatch(parts[0].name):
        return True
    *sizes, last = (part.stat().st_size for part in parts)
    return len(set(sizes)) == 1 and last > 0


def _has_header(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC
