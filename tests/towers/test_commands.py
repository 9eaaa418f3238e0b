"""Projectors in the commands."""

import json
import shutil

import gguf
import pytest

from convert import UsageError, edit, gguf2gguf, hf2gguf, model_info, release, verify
from fixtures.edit import editing_json, editing_tensors
from fixtures.towers import TOWERS
from tests.release.test_build import assert_sums_hold
from tests.support.command import USAGE, refusal, run
from tests.support.files import read_raw_tensors, read_tensors
from tests.support.interrupting import clean_run, command, contents, interrupt


def failures(*arguments, **options):
    return " ".join(
        detail for check in verify(*arguments, **options).checks if check.status == "fail" for detail in check.details
    )


def test_the_default_name_and_the_note_that_leads_to_it(own_copy):
    folder = own_copy("qwen3.5")
    assert "--mmproj" in run(folder, "--dry-run").stderr
    assert run(folder, "--mmproj", "--model-name", "Tiny-30B-A3B", "--outtype", "bf16").returncode == 0
    assert [path.name for path in folder.glob("*.gguf")] == ["mmproj-Tiny-30B-A3B-BF16.gguf"]


def test_no_note_promises_a_projector_that_cannot_be_written(published):
    (note,) = (note for note in hf2gguf(published("muse-spark"), dry_run=True).notes if "non-text" in note)
    assert "--mmproj" not in note


def test_an_interrupted_projector_resumes(tmp_path):
    folder = TOWERS["qwen3.5"].changed("depth", 8).publish(tmp_path / "model")
    arguments = command(folder, tmp_path / "output", "--mmproj")
    interrupt(arguments)
    assert "resuming" in run(*arguments).stderr
    assert contents(tmp_path / "output") == clean_run(folder, tmp_path / "clean", "--mmproj")


@pytest.mark.parametrize(
    "options", [("--outtype", "q4_k_m"), ("--vocab-only",), ("--mtp",), ("--split-max-tensors", 5)]
)
def test_options_that_cannot_apply(options, own_copy):
    assert options[0].split("-")[2] in refusal(own_copy("qwen3.5"), "--mmproj", *options, code=USAGE)


def test_an_older_runtime_draws_a_warning(own_copy):
    assert "--target ollama" in refusal(own_copy("qwen3.5"), "--mmproj", "--target", "ollama", "--strict")


def test_a_model_without_a_tower(model, own_copy):
    assert "no vision tower" in refusal(model, "--mmproj")
    shutil.rmtree(model)
    folder = own_copy("qwen3.5")
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if "visual" in name]:
            del tensors[name]
    assert "saved without it" in refusal(folder, "--mmproj")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"image_mean": None}, "no image_mean"),
        ({"image_std": [0.5, 0, 0.5]}, "image_std"),
        ({"image_mean": [0.5, 0.5]}, "image_mean"),
        ({"min_pixels": 10**6}, "limits images"),
        ({"merge_size": 3}, "merge_size"),
        (None, "no image settings"),
    ],
)
def test_bad_image_settings_are_refused(change, named, own_copy):
    path = own_copy("qwen3.5") / "preprocessor_config.json"
    with editing_json(path) as settings:
        settings |= change or {}
    if not change:
        path.unlink()
    message = refusal(path.parent, "--mmproj", "--strict")
    assert (named in message, path.name in message) == (True, True)


def test_sections_that_misplace_an_image(own_copy):
    folder = own_copy("qwen3-vl")
    with editing_json(folder / "config.json") as config:
        config["text_config"]["rope_scaling"] = {"mrope_section": [12, 2, 2]}
    assert "mrope_section" in refusal(folder, "--mmproj", "--strict")
    assert hf2gguf(folder, dry_run=True).warnings == ()


@pytest.mark.parametrize("name", TOWERS)
def test_verify_and_info_take_a_projector(name, multimodal, tmp_path):
    case = multimodal(name)
    result = hf2gguf(case.folder, tmp_path, mmproj=True, outtype="q8_0")
    checks = verify(result.paths[0], case.folder).checks
    assert {check.name for check in checks if check.status == "pass"} >= {"architecture", "metadata", "tensors"}
    assert failures(result.paths[0], case.folder) == ""

    of_file, planned = model_info(result.paths[0]), model_info(case.folder).projector
    assert of_file.supported
    assert (
        of_file.projector.parameters
        == planned.parameters
        == sum(each.size for each in read_tensors(case.projector).values())
    )
    assert of_file.projector.text_hidden_size == case.recipe.text.config["hidden_size"]
    assert planned.output_sizes["q8_0"] == result.size
    assert planned.type in run(result.paths[0], command="info").stdout


def without_tensor(source, name, path):
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(path, "clip")
    for key, field in reader.fields.items():
        if key.startswith("clip."):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        if tensor.name != name:
            writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_verify_finds_planted_faults(multimodal, own_copy, tmp_path):
    case = multimodal("mistral-4")
    for name in ("v.token_embd.img_break", "v.blk.1.ln2.weight"):
        assert failures(without_tensor(case.projector, name, tmp_path / "lacking.gguf")) == f"{name} is missing"
    path = shutil.copy(case.projector, tmp_path / "edited.gguf")
    edit(path, remove_key=["clip.use_silu", "clip.vision.preproc_image_size"])
    assert ("use_silu" in failures(path, case.folder), "preproc_image_size" in failures(path, case.folder)) == (
        True,
        True,
    )
    edit(path, remove_key=["clip.vision.image_std"])
    assert "image_std is missing" in failures(path)
    assert "the source's is qwen3vl_merger" in failures(case.projector, multimodal("qwen3.5").folder)


@pytest.mark.parametrize("name", TOWERS)
def test_a_gguf_projector_quantises_as_its_checkpoint_does(name, multimodal, tmp_path):
    case = multimodal(name)
    (direct,) = hf2gguf(case.folder, tmp_path / "direct.gguf", mmproj=True, outtype="q8_0").paths
    (indirect,) = gguf2gguf(case.projector, tmp_path / "indirect.gguf", outtype="q8_0").paths
    found, expected = read_raw_tensors(indirect), read_raw_tensors(direct)
    # A GGUF source keeps these two as they are, as it does in llama-quantize.
    assert {key for key in expected if found[key] != expected[key]} <= {"mm.patch_merger.weight", "v.patch_embd.weight"}


def test_a_release_has_the_projector_and_keeps_it_up_to_date(own_copy, tmp_path):
    folder, out = own_copy("qwen3.5"), tmp_path / "release"
    first = json.loads(run(folder, "--outdir", out, "--types", "bf16,q8_0", "--json", command="release").stdout)
    (path,) = out.glob("mmproj-*.gguf")
    assert (first["projector"], len(first["paths"]), first["written"]) == (str(path), 2, first["paths"])
    assert path.read_bytes() == hf2gguf(folder, tmp_path, mmproj=True).paths[0].read_bytes()
    assert path.name in (out / "README.md").read_text()
    assert list(json.loads((out / "manifest.json").read_text())["types"]) == ["bf16", "q8_0"]
    assert_sums_hold(out, 3)

    stamp = path.stat().st_mtime_ns
    assert release(first["paths"][0], out, types="q4_0").projector == path
    (folder / "model.safetensors").touch()
    assert (release(folder, out, types="bf16").written, path.stat().st_mtime_ns) == ((), stamp)

    earlier = path.read_bytes()
    with editing_tensors(folder) as tensors:
        tensors[next(name for name in tensors if name.endswith("merger.norm.bias"))] += 1
    with pytest.raises(UsageError, match="other weights than mmproj"):
        release(folder, out, types="bf16")
    release(folder, out, replace_source=True)
    assert path.read_bytes() != earlier
    assert_sums_hold(out, 4)


@pytest.mark.parametrize("settings", [None, {"image_mean": 0.5, "image_std": 0.5, "resample": 2}])
def test_a_tower_that_cannot_be_converted_does_not_hold_up_a_release(settings, own_copy, tmp_path):
    folder = own_copy("qwen3.5")
    (folder / "preprocessor_config.json").unlink()
    if settings:
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    result = release(folder, tmp_path / "release", types="bf16", strict=True)
    assert result.projector is None
    assert any(
        note.startswith("the release has no projector") and "preprocessor_config" in note for note in result.notes
    )
