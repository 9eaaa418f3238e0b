"""`release` makes a whole, proven set, and a rerun makes only what is missing."""

import errno
import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from convert import StorageError, UsageError, fileio, release
from fixtures.edit import add_mtp_layer, editing_tensors
from fixtures.quantised import SCHEMES, quantise_checkpoint
from tests.families.test_trained_models import answer
from tests.support.command import convert, refusal, run
from tests.support.interrupting import interrupt
from tests.support.real import GRANITE, real_model
from tests.support.waiting import run_program

TYPES = ("bf16", "q8_0", "q4_k_m")


def stamps(folder):
    return {path: path.stat().st_ctime_ns for path in folder.rglob("*") if path.is_file()}


def assert_sums_hold(folder, count):
    checked = run_program(["sha256sum", "-c", "SHA256SUMS"], cwd=folder, check=True, capture_output=True, text=True)
    assert checked.stdout.count(": OK") == count == len(list(folder.rglob("*.gguf")))


def test_the_files_of_single_conversions_from_one_reading(model, tmp_path, monkeypatch):
    (model / "README.md").write_text("---\nlicense: mit\n---\n")
    read, read_at = [], fileio.read_at
    source_size = (model / "model.safetensors").stat().st_size

    def counting(descriptor, buffer, offset):
        read.append(len(buffer) * (fileio.os.fstat(descriptor).st_size == source_size))
        return read_at(descriptor, buffer, offset)

    monkeypatch.setattr(fileio, "read_at", counting)
    done = run(model, "--outdir", tmp_path / "a folder", "--model-name", "Tiny", command="release")
    assert source_size <= sum(read) < 1.05 * source_size

    folder = tmp_path / "a folder"
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["version"], manifest["keys"]["general.name"]["value"], tuple(manifest["types"])) == (
        2,
        "Tiny",
        TYPES,
    )
    card = (folder / "README.md").read_text()
    for outtype in TYPES:
        path = folder / f"Tiny-{outtype.upper()}.gguf"
        assert path.read_bytes() == convert(model, "--outtype", outtype).read_bytes()
        assert f"]({path.name})" in card
    assert yaml.safe_load(card.split("---\n")[1])["license"] == "mit"
    assert_sums_hold(folder, 3)
    assert shlex.split(done.stdout.splitlines()[-1]) == ["hf", "upload", "YOUR-NAME/Tiny-GGUF", str(folder), "."]


def test_a_rerun_makes_only_what_is_missing_or_changed(model, tmp_path):
    folder = tmp_path / "release"

    def rerun(types=TYPES, **options):
        return [
            path.relative_to(folder).parts[0]
            for path in release(model, folder, types=types, split_max_size="1.5M", **options).written
        ]

    assert rerun(TYPES[:2]) == ["BF16"] * 2 + ["Q8_0"] * 2
    (added,) = rerun(TYPES[2:])
    assert_sums_hold(folder, 5)
    before = stamps(folder)
    assert (rerun(), stamps(folder)) == ([], before)

    (folder / added).write_bytes((folder / added).read_bytes()[:-1] + b"x")
    next((folder / "Q8_0").iterdir()).unlink()
    (folder / "README.md").write_text("Edited")
    assert rerun() == ["Q8_0", "Q8_0", added]
    assert (folder / "README.md").read_text() == "Edited"
    assert_sums_hold(folder, 5)

    with editing_tensors(model) as tensors:
        tensors["lm_head.weight"] *= 2
    assert len(rerun(replace_source=True)) == 5
    assert_sums_hold(folder, 5)


def test_an_interrupted_release_resumes_every_type(model, tmp_path, monkeypatch):
    write_at, writes = fileio.write_at, []

    def filling(*arguments):
        writes.append(write_at(*arguments))
        if len(writes) == 200:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(fileio, "write_at", filling)
    with pytest.raises(StorageError):
        release(model, tmp_path / "resumed")
    assert sum("resuming" in note for note in release(model, tmp_path / "resumed").notes) == 3
    release(model, tmp_path / "clean")
    assert (tmp_path / "resumed" / "SHA256SUMS").read_text() == (tmp_path / "clean" / "SHA256SUMS").read_text()


def test_a_recipe_shapes_only_the_quantised_types(model, tmp_path):
    plain, mixed = release(model, tmp_path / "release", types="bf16,q4_k_m", recipe="moe", model_name="Tiny").paths
    assert plain.read_bytes() == convert(model).read_bytes()
    assert mixed.read_bytes() == convert(model, "--outtype", "q4_k_m", "--recipe", "moe").read_bytes()


def test_nothing_of_the_users_is_overwritten(model, tmp_path):
    with pytest.raises(UsageError, match="own folder"):
        release(model, model)
    (tmp_path / "manifest.json").write_text('{"version": 3, "tool_version": "9"}')
    with pytest.raises(UsageError, match="not a manifest of version 1"):
        release(model, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["manifest.json", "model"]


@pytest.mark.xdist_group("real models")
def test_a_release_of_the_real_granite_answers(tmp_path):
    result = release(real_model(GRANITE), tmp_path, types="q8_0,q4_k_m", strict=True)
    assert_sums_hold(tmp_path, 2)
    assert [answer(path) for path in result.paths] == [(True, "stop")] * 2
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert (manifest["source"], manifest["source_revision"]) == (GRANITE, real_model(GRANITE).name)


def test_earlier_types_stay_listed_only_while_they_are_intact(model, tmp_path):
    with editing_tensors(model) as tensors:
        add_mtp_layer(tensors, 3)
    folder = tmp_path / "release"
    damaged, _ = release(model, folder, types="bf16,q8_0").paths
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"x")
    release(model, folder, types="q8_0", mtp="only")
    assert list(json.loads((folder / "manifest.json").read_text())["types"]) == ["q8_0", "mtp-q8_0"]
    (folder / "manifest.json").unlink()
    with pytest.raises(UsageError, match="SHA256SUMS"):
        release(model, folder)


def zero_an_expert(model, tmp_path):
    with editing_tensors(model) as tensors:
        tensors["model.layers.1.mlp.experts.3.up_proj.weight"].zero_()
    return ("--replace-source",)


def break_the_template(model, tmp_path):
    (tmp_path / "bad.jinja").write_text("{% for message in messages %}")
    return "--chat-template", tmp_path / "bad.jinja"


@pytest.mark.parametrize(("spoil", "words"), [(break_the_template, "does not render"), (zero_an_expert, "all zeros")])
def test_a_refused_run_changes_nothing(spoil, words, model, tmp_path):
    folder = tmp_path / "release"
    arguments = (model, "--outdir", folder, "--types", "bf16,q8_0", "--split-max-size", "2M")
    assert run(*arguments, "--strict", command="release").returncode == 0
    before, entries = stamps(folder), set(folder.rglob("*"))
    arguments += spoil(model, tmp_path)

    done = run(*arguments, "--strict", command="release")

    assert (done.returncode, stamps(folder), set(folder.rglob("*"))) == (3, before, entries)
    assert words in done.stderr
    assert run(*arguments, command="release").returncode == 0
    assert words in (folder / "README.md").read_text()


def test_hf2gguf_warns_of_a_template_that_does_not_parse(model, tmp_path):
    options = break_the_template(model, tmp_path)
    assert "warning: tokenizer.chat_template does not render" in run(model, "--dry-run", *options).stderr
    assert "does not render" in refusal(model, "--strict", *options)


@pytest.mark.parametrize("asked", ["q8_0", "f16"])
def test_finished_types_outlive_a_touch_and_not_a_change(asked, model, tmp_path):
    folder = tmp_path / "release"
    release(model, folder, types="bf16,q8_0")

    def rerun():
        written = release(model, folder, types=asked).written
        return len(written), set(json.loads((folder / "manifest.json").read_text())["types"])

    (model / "model.safetensors").touch()
    assert rerun() == (asked == "f16", {"bf16", "q8_0", asked})
    assert release(model, folder, types="bf16").written == ()
    with editing_tensors(model) as tensors:
        tensors["model.layers.2.mlp.experts.11.down_proj.weight"][-1, -1] += 1
    before = stamps(folder)
    with pytest.raises(UsageError, match=r"other weights.*--replace-source"):
        rerun()
    assert stamps(folder) == before


def test_a_named_template_that_does_not_parse(model):
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates" / "tool_use.jinja").write_text("{% for")
    assert "tokenizer.chat_template.tool_use does not render" in refusal(model, "--strict")


def test_a_refused_run_leaves_the_work_of_an_interrupted_one(model, tmp_path):
    zero_an_expert(model, tmp_path)
    arguments = (model, "--outdir", tmp_path / "release", "--types", "bf16")
    interrupt(arguments, command="release")
    assert run(*arguments, "--strict", command="release").returncode == 3
    assert "resuming" in run(*arguments, command="release").stderr


def test_a_full_disk_at_the_manifest_costs_no_conversion(model, tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        with pytest.raises(StorageError):
            release(model, tmp_path / "release", types="bf16")
    (note,) = (note for note in release(model, tmp_path / "release", types="bf16").notes if "resuming" in note)
    assert re.search(r": (.*) of \1 done", note)


def test_a_type_with_exact_codes_outlives_a_touch(model, tmp_path):
    scheme, source = SCHEMES["mxfp4"], tmp_path / "mxfp4"
    quantise_checkpoint(model, source, tmp_path / "twin", lambda name: ".experts." in name and scheme, scheme.config)
    release(source, tmp_path / "release", types="auto,q8_0")
    next(source.glob("*.safetensors")).touch()
    assert release(source, tmp_path / "release", types="q8_0").written == ()
    assert release(source, tmp_path / "release", types="auto").written == ()
