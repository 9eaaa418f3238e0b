"""Every value that GGUF can hold passes through, and a hostile header is refused."""

import struct
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind
from hypothesis import given, settings
from hypothesis import strategies as st

from convert import InputError, gguf2gguf
from convert.containers.gguf_file import read_gguf
from convert.containers.gguf_packing import pack_entries, pack_header
from tests.support.gguf_bytes import FORMATS, noise, text, write_gguf


def contents(kind, depth, *, any_bits):
    if kind == Kind.ARRAY:
        kinds = [each for each in Kind if depth or each != Kind.ARRAY]
        return st.sampled_from([*kinds, kinds[9]]).flatmap(
            lambda item: st.tuples(st.just(item), st.lists(contents(item, depth - 1, any_bits=any_bits), max_size=3))
        )
    if kind == Kind.STRING:
        return st.binary(max_size=8) | st.text(max_size=8)
    size = struct.calcsize(FORMATS[kind])
    if not any_bits and kind == Kind.BOOL:
        return st.booleans()
    if not any_bits and kind == Kind.FLOAT32:
        return st.floats(width=32)
    return st.binary(min_size=size, max_size=size)


def keys(*, any_bits):
    kinds = st.sampled_from([*Kind, *[Kind.ARRAY] * 8])
    values = kinds.flatmap(lambda kind: st.tuples(st.just(kind), contents(kind, 3, any_bits=any_bits)))
    return st.dictionaries(st.binary(min_size=1, max_size=6), values, min_size=1, max_size=6)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(keys(any_bits=True), st.sampled_from([8, 32, 4096]))
def test_any_keys_are_copied_bit_for_bit(keys, alignment):
    with tempfile.TemporaryDirectory() as folder:
        source = write_gguf(Path(folder, "in.gguf"), keys, {"a": noise(3, 5), "b": noise(7)}, alignment=alignment)
        assert gguf2gguf(source, Path(folder, "out.gguf")).paths[0].read_bytes() == source.read_bytes()


@settings(max_examples=100, deadline=None, derandomize=True)
@given(keys(any_bits=False))
def test_the_values_that_are_read_pack_to_the_same_bytes(keys):
    with tempfile.TemporaryDirectory() as folder:
        source = write_gguf(Path(folder, "in.gguf"), keys)
        values = {key: replace(typed) for key, typed in read_gguf(source).typed_keys.items()}
        assert pack_header(pack_entries(values), [])[0] == source.read_bytes()


def header(*entries, keys=1, tensors=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + b"".join(entries)


def array_of(kind, count):
    return struct.pack("<IQ", kind, count)


ARRAY_KEY = text("a") + struct.pack("<I", Kind.ARRAY)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (header(ARRAY_KEY, array_of(Kind.ARRAY, 1) * 5000), "nested"),
        (header(ARRAY_KEY, array_of(Kind.UINT8, 2**60)), "items"),
        (
            header(ARRAY_KEY, array_of(Kind.ARRAY, 2), array_of(Kind.UINT8, 2**22), bytes(2**22), array_of(0, 2**22)),
            "items",
        ),
        (header(ARRAY_KEY, array_of(Kind.STRING, 1), struct.pack("<Q", 2**63)), "truncated"),
        (header(keys=2**63), "truncated"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_header_is_refused(data, cause, tmp_path):
    (tmp_path / "in.gguf").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        gguf2gguf(tmp_path / "in.gguf", tmp_path / "out.gguf")


def test_a_tensor_past_the_end_or_within_another_is_refused(tmp_path):
    short = write_gguf(tmp_path / "short.gguf", tensors={"a": (Type.F32, (2**40, 8), b"")})
    with pytest.raises(InputError, match="truncated"):
        gguf2gguf(short, tmp_path / "out.gguf")
    shared = write_gguf(tmp_path / "shared.gguf", tensors={"a": (Type.F32, (8,), b""), "b": noise(32)})
    with pytest.raises(InputError, match="a overlaps b"):
        gguf2gguf(shared, tmp_path / "out.gguf")


def test_version_2_becomes_version_3(tmp_path):
    old, new = (write_gguf(tmp_path / f"{each}.gguf", tensors={"a": noise(4, 4)}, version=each) for each in (2, 3))
    assert gguf2gguf(old, tmp_path / "out.gguf").paths[0].read_bytes() == new.read_bytes()
