"""What earlier releases stored still opens. Their formats are spelled out here, apart from the code that reads them."""

import hashlib
import json
import os
import shutil
import sys
import zlib

import gguf
import numpy as np
import pytest

from convert import UsageError, calibrate, edit, hf2gguf, release, verify
from fixtures.adapters import write_adapter
from fixtures.edit import editing_tensors
from tests.calibration.texts import write_letters
from tests.support.activations import read_mean_squares
from tests.support.command import convert, run
from tests.support.files import read_keys
from tests.support.interrupting import command, contents, interrupt
from tests.support.quantising import random_entries, write_gguf_imatrix
from tests.support.real import ROOT, skip_or_fail
from tests.support.waiting import run_program

pytestmark = pytest.mark.quick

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


def source_digest_1(model):
    shard = (model / "model.safetensors").stat()
    stamps = [f"{shard.st_size}:{shard.st_mtime_ns}:{shard.st_ctime_ns}"]
    return sha256(json.dumps([json.loads((model / "config.json").read_text()), NO_QUANTISATION, stamps, []]).encode())


def fingerprint_1(model, finished):
    header = finished.read_bytes()[: gguf.GGUFReader(finished).data_offset]
    return sha256(f"0.1.0 {source_digest_1(model)} None".encode() + header)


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


CARD_1 = "---\ntags: [gguf]\n---\n\n# `Tiny` in GGUF\n"


@pytest.fixture
def release_1(model, tmp_path):
    """A folder as release 0.1.0 left it, with a name and a template whose file is gone since."""
    folder, template = tmp_path / "release", tmp_path / "gone.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")
    options, types, sums = {"model_name": "Tiny", "chat_template": str(template)}, {}, ""
    for outtype in ("bf16", "q8_0"):
        (path,) = hf2gguf(model, f"{folder}/", outtype=outtype, **options).paths
        files = [{"path": path.name, "size": path.stat().st_size, "sha256": sha256(path.read_bytes())}]
        record = {"fingerprint": fingerprint_1(model, path), "options": options, "bits_per_weight": 9.0}
        types[outtype], sums = record | {"files": files, "warnings": []}, f"{sums}{files[0]['sha256']}  {path.name}\n"
    keys = read_keys(path)
    tokenizer = {key: value for key, value in keys.items() if key.startswith("tokenizer.")}
    manifest = {
        "version": 1,
        "tool_version": "0.1.0",
        "source": "model",
        "source_revision": None,
        "source_digest": sha256(json.dumps([source_digest_1(model), keys["general.architecture"], tokenizer]).encode()),
        "options": options,
        "warnings": [],
        "types": types,
        "card_sha256": sha256(CARD_1.encode()),
    }
    for name, text in {"manifest.json": json.dumps(manifest), "SHA256SUMS": sums, "README.md": CARD_1}.items():
        (folder / name).write_text(text)
    template.unlink()
    return folder


def listed(folder):
    run_program(["sha256sum", "-c", "SHA256SUMS"], cwd=folder, check=True, capture_output=True)
    return list(json.loads((folder / "manifest.json").read_text())["types"])


@pytest.mark.parametrize("is_touched", [False, True])
@pytest.mark.parametrize("asked", ["q8_0", "q4_0"])
def test_a_manifest_of_version_1_opens_whole(asked, is_touched, release_1, model):
    assert verify(release_1).ok
    if is_touched:
        (model / "model.safetensors").touch()

    result = release(model, release_1, types=asked)

    assert (len(result.written), listed(release_1)) == (asked == "q4_0", list(dict.fromkeys(["bf16", "q8_0", asked])))
    assert read_keys(result.paths[0])["tokenizer.chat_template"].startswith("{% for m in messages %}{{ m.content }}")
    assert "| BF16 |" in (release_1 / "README.md").read_text()


def test_a_manifest_of_version_1_does_not_vouch_for_other_weights(release_1, model):
    with editing_tensors(model) as tensors:
        tensors["lm_head.weight"][-1, -1] += 1
    with pytest.raises(UsageError, match="other weights"):
        release(model, release_1, types="q4_0")
    assert listed(release_1) == ["bf16", "q8_0"]


def test_a_release_of_version_1_takes_an_edit_and_a_matrix(release_1, model, tmp_path):
    edit(release_1, override_kv="general.author=str:Us")
    imatrix = write_gguf_imatrix(tmp_path / "imatrix.gguf", random_entries(hf2gguf(model, dry_run=True).tensors))
    result = release(model, release_1, types="bf16,q8_0,q4_0", imatrix=imatrix)
    assert (result.written, listed(release_1)) == (result.paths[2:], ["bf16", "q8_0", "q4_0"])
    assert [read_keys(path)["general.author"] for path in result.paths] == ["Us"] * 3


def test_a_release_of_version_1_goes_on_with_the_matrix_that_it_names(release_1, model, tmp_path):
    imatrix = write_gguf_imatrix(tmp_path / "my matrix.gguf", random_entries(hf2gguf(model, dry_run=True).tensors))
    manifest = json.loads((release_1 / "manifest.json").read_text())
    manifest["types"]["q8_0"]["options"]["imatrix"] = str(imatrix)
    (release_1 / "manifest.json").write_text(json.dumps(manifest))
    (path,) = release(model, release_1, types="q4_0").paths
    assert read_keys(path)["quantize.imatrix.file"] == imatrix.name
    assert (release_1 / imatrix.name).read_bytes() == imatrix.read_bytes()


def release_by(commit, folder, *commands):
    """Run commands with the code of an earlier release, from this repository's history."""
    archive = run_program(["git", "archive", commit, "arch", "convert", "tokenizer"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        skip_or_fail(f"the commit {commit} is not in this clone's history")
    folder.mkdir()
    run_program(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    script = "import convert\n" + "\n".join(f"convert.{command}" for command in commands)
    run_program([sys.executable, "-c", script], cwd=folder, env=os.environ | {"PYTHONPATH": ""}, check=True)


@pytest.mark.parametrize("commit", ["b795774", "2ebdca7"])
def test_a_folder_that_an_earlier_release_made(commit, model, tmp_path):
    folder, text, template = tmp_path / "release", write_letters(tmp_path / "text.txt", 96), tmp_path / "t.jinja"
    template.write_text("{% for m in messages %}OURS {{ m.content }}{{ eos_token }}{% endfor %}")
    write_adapter(model, tmp_path / "adapter", target_modules=["o_proj"])
    options = {"lora": [f"{tmp_path / 'adapter'}=0.5"], "chat_template": str(template), "split_max_size": "2M"}
    commands = [f"release({str(model)!r}, {str(folder)!r}, types='bf16,f16', threads=1, **{options})"]
    if has_figures := commit == "2ebdca7":
        commands[0] = f"{commands[0][:-1]}, evaluate={str(text)!r}, context=48)"
        commands.append(f"edit({str(folder)!r}, override_kv='general.license=str:mit')")
    release_by(commit, tmp_path / "code", *commands)
    files = {path: path.read_bytes() for path in folder.rglob("*.gguf")}
    old = json.loads((folder / "manifest.json").read_text())["types"]
    template.unlink()
    model = shutil.copytree(model, tmp_path / "moved")
    assert verify(folder).ok
    with pytest.raises(UsageError, match="--lora"):
        release(model, folder, types="q8_0")

    (path,) = release(model, folder, types="q8_0", lora=options["lora"]).written

    assert {path: path.read_bytes() for path in files} == files
    assert (listed(folder), verify(folder).ok) == (["bf16", "f16", "q8_0"], True)
    assert path.name == next(iter(files)).name.rpartition("-adapter-")[0] + "-adapter-Q8_0.gguf"
    keys, manifest, card = read_keys(path), (folder / "manifest.json").read_text(), (folder / "README.md").read_text()
    assert ("OURS" in keys["tokenizer.chat_template"], json.loads(manifest)["version"]) == (True, 2)
    assert str(tmp_path) not in manifest + card
    if has_figures:
        assert (keys["general.license"], "license: mit" in card, "](quality.png)" in card) == ("mit", True, True)
        assert all(f"| {record['quality']['kl_mean']:.3g} ± " in card for record in old.values())
        measured = release(model, folder, lora=options["lora"], evaluate=text, threads=1)
        assert [each.name for each in measured.types if each.quality] == ["bf16", "f16", "q8_0"]


def test_a_matrix_that_an_earlier_release_made_is_kept_and_agrees_with_a_new_one(model, tmp_path, monkeypatch):
    monkeypatch.setattr("convert.layerwise.fisher._SINK_SHARE", 1000)  # that release counted the sinks too
    text, options = write_letters(tmp_path / "text.txt", 192), {"context": 48, "sensitivity": True, "threads": 1}
    old = tmp_path / "old.gguf"
    release_by("2ebdca7", tmp_path / "code", f"calibrate({str(model)!r}, {str(text)!r}, {str(old)!r}, **{options})")
    before = old.read_bytes()

    again, new = (calibrate(model, text, path, **options) for path in (old, tmp_path / "new.gguf"))

    assert (again.notes[0][:4], old.read_bytes()) == ("kept", before)
    found, key = read_mean_squares(new.path), "moe2gguf.sensitivity.values"
    for name, (means, _) in read_mean_squares(old).items():
        np.testing.assert_allclose(found[name][0], means, rtol=1e-3, atol=1e-7, err_msg=name)
    np.testing.assert_allclose(read_keys(new.path)[key], read_keys(old)[key], rtol=1e-3)
