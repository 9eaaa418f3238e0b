"""What release 0.1.0 stored still opens. Its formats are spelled out here, apart from the code that reads them."""

import hashlib
import json
import os
import zlib

import gguf
import pytest

from convert import release
from tests.support.command import convert, run
from tests.support.interrupting import command, contents, interrupt

NO_QUANTISATION = {
    "method": "",
    "blocks": [],
    "groups": [],
    "needs_zero_points": False,
    "zeros_are_decremented": False,
    "zeros_borrow": False,
}


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def fingerprint_1(model, finished):
    shard = (model / "model.safetensors").stat()
    stamps = [f"{shard.st_size}:{shard.st_mtime_ns}:{shard.st_ctime_ns}"]
    digest = sha256(json.dumps([json.loads((model / "config.json").read_text()), NO_QUANTISATION, stamps, []]).encode())
    return sha256(f"0.1.0 {digest} None".encode() + finished.read_bytes()[: gguf.GGUFReader(finished).data_offset])


def leave_journal_1(model, finished, staging, tensors):
    """The first `tensors` are written, and the kill has torn the last line."""
    written = gguf.GGUFReader(finished).tensors[:tensors]
    start, end = written[0].data_offset, written[-1].data_offset + written[-1].n_bytes
    opening = json.dumps({"version": 1, "plan": fingerprint_1(model, finished)})
    record = {"done": sum(int(tensor.n_bytes) for tensor in written), "complete": False, "warning": ""}
    line = json.dumps({**record, "check": zlib.crc32((opening + json.dumps(record)).encode())})
    staging.mkdir(parents=True)
    (staging / "00001.part").write_bytes(bytes(start) + finished.read_bytes()[start:end])
    (staging / "journal").write_text(f"{opening}\n{line}\n{line[:20]}")


@pytest.mark.parametrize("is_touched_later", [False, True])
def test_a_journal_of_version_1(is_touched_later, model, tmp_path):
    finished, arguments = convert(model), command(model, tmp_path / "output")
    leave_journal_1(model, finished, tmp_path / "output" / "out.gguf.partial", tensors=10)
    if is_touched_later:  # by then it has the checksum that version 1 lacks
        assert "resuming" in interrupt(arguments).stderr
        os.utime(model / "model.safetensors", (1, 1))
    errors = run(*arguments).stderr
    assert ("resuming" in errors, ": 0 B of" in errors) == (True, False)
    assert contents(tmp_path / "output") == {"out.gguf": finished.read_bytes()}


def test_a_journal_of_version_1_cannot_vouch_for_a_touched_shard(model, tmp_path):
    leave_journal_1(model, convert(model), tmp_path / "output" / "out.gguf.partial", tensors=10)
    os.utime(model / "model.safetensors", (1, 1))
    assert "starting afresh" in run(*command(model, tmp_path / "output")).stderr


def test_a_manifest_without_checksums_of_the_source(model, tmp_path):
    folder = tmp_path / "release"
    paths = release(model, folder, types="bf16,q8_0").paths
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["model_digest"]
    for record, path in zip(manifest["types"].values(), paths, strict=True):
        del record["plan"], record["source_checksum"]
        record["fingerprint"] = fingerprint_1(model, path)
    (folder / "manifest.json").write_text(json.dumps(manifest))

    assert release(model, folder, types="q8_0").written == ()
    assert list(json.loads((folder / "manifest.json").read_text())["types"]) == ["bf16", "q8_0"]
