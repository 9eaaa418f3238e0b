"""An adapter that the source itself holds, against what transformers loads from that folder."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from convert import (
    InputError,
    calibrate,
    evaluate,
    hf2gguf,
    hf2npz,
    lora2gguf,
    model_info,
    release,
    rewrite_experts,
    verify,
)
from fixtures.adapters import load_base, write_adapter
from fixtures.edit import editing_json, load_file
from fixtures.tokenizers import write_tiny_tokenizer
from fixtures.towers import TOWERS
from tests.calibration.texts import CONTEXT, write_letters
from tests.support.files import read_keys, read_raw_tensors
from tests.support.hub import COMMIT, REPO, as_the_hub
from tests.support.runtime import F32_GATE, nmse, reference_logits, runtime_logits, tokens

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


def joined(base, adapter, folder):
    shutil.copytree(base, folder)
    for name in ADAPTER_FILES:
        shutil.copy(adapter / name, folder)
    return folder


def naming(adapter, base, **settings):
    with editing_json(adapter / "adapter_config.json") as config:
        config |= {"base_model_name_or_path": str(base), **settings}
    return adapter


def tensors_of(source, tmp_path, **options):
    return read_raw_tensors(*hf2gguf(source, tmp_path / "found.gguf", outtype="f32", **options).paths)


@pytest.fixture(scope="module")
def tuned(published, tmp_path_factory):
    """A tied model and an adapter that unties it, apart and in one folder. Tests must not change them."""
    home, base = tmp_path_factory.mktemp("tuned"), published("granite-moe")
    write_adapter(base, home / "adapter", target_modules=["q_proj", "o_proj", "embed_tokens"])
    (path,) = hf2gguf(base, home / "given.gguf", outtype="f32", lora=[home / "adapter"]).paths
    both = joined(base, home / "adapter", home / "both")
    return SimpleNamespace(base=base, adapter=home / "adapter", both=both, path=path, tensors=read_raw_tensors(path))


@pytest.mark.parametrize("kind", ["both", "adapter"])
def test_the_file_is_what_transformers_loads(kind, tuned, tmp_path):
    source = getattr(tuned, kind)
    expected = reference_logits(source, tokens())
    assert nmse(expected, reference_logits(tuned.base, tokens())) > 1e-4

    (path,) = hf2gguf(source, tmp_path, outtype="f32", strict=True).paths

    assert nmse(runtime_logits(path, tokens()), expected) < F32_GATE
    assert path.name.lower().count(kind) == 1
    assert hf2gguf(source, dry_run=True).paths[0].parent == source
    assert verify(path, source, logits=True, threads=1).ok
    assert not verify(path, tuned.base).ok


def test_an_adapter_that_is_also_given_is_merged_once(tuned, tmp_path):
    for given in (tuned.both, tuned.adapter):  # the second is a copy
        assert tensors_of(tuned.both, tmp_path, lora=[given]) == tuned.tensors
    assert tensors_of(tuned.both, tmp_path, lora=[(tuned.both, 0)]) == tensors_of(tuned.base, tmp_path)


def test_another_adapter_goes_on_top(tuned, tmp_path):
    other = tmp_path / "other"
    write_adapter(tuned.base, other, seed=1, target_modules=["q_proj", "o_proj", "embed_tokens"])
    expected = tensors_of(tuned.base, tmp_path, lora=[tuned.adapter, other])
    assert tensors_of(tuned.both, tmp_path, lora=[other]) == expected


def test_a_trainers_checkpoint_with_a_config_and_a_tokenizer(tuned, tmp_path):
    folder = shutil.copytree(tuned.adapter, tmp_path / "checkpoint-500")
    torch.save(load_file(folder / ADAPTER_FILES[1]), folder / "adapter_model.bin")
    (folder / ADAPTER_FILES[1]).unlink()
    shutil.copy(tuned.base / "config.json", folder)
    write_tiny_tokenizer(folder)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert tensors_of(folder, tmp_path) == tuned.tensors
    assert read_keys(tmp_path / "found.gguf")["tokenizer.chat_template"] == "{{ messages }}"


@pytest.mark.parametrize("base", ["/no/such/model", "", "."])
def test_a_base_that_cannot_be_found(base, tuned, tmp_path, monkeypatch):
    folder = naming(shutil.copytree(tuned.adapter, tmp_path / "adapter"), base)
    monkeypatch.chdir(folder)
    with pytest.raises(InputError, match=r"(?s)cannot be put on its base model.*--lora"):
        hf2gguf(folder)


def test_another_method_beside_the_weights_is_refused(tuned, tmp_path):
    folder = naming(shutil.copytree(tuned.both, tmp_path / "model"), "", peft_type="IA3")
    with pytest.raises(InputError, match="Merge it with PEFT"):
        hf2gguf(folder)


def test_the_jobs_that_run_the_checkpoint(tuned, tmp_path):
    text, running = write_letters(tmp_path / "text.txt", 2 * CONTEXT), {"context": CONTEXT, "threads": 1}
    found = calibrate(tuned.both, text, tmp_path / "found.gguf", **running).path
    given = calibrate(tuned.base, text, tmp_path / "given.gguf", lora=[tuned.adapter], **running).path
    assert read_raw_tensors(found) == read_raw_tensors(given)
    assert evaluate([tuned.path], tuned.both, text, **running).files[0].kl_mean < 1e-5


def test_info_counts_the_untied_head(tuned):
    found = model_info(tuned.both)
    assert found.output_sizes["f32"] == pytest.approx(tuned.path.stat().st_size, abs=2000)
    assert "is merged" in found.notes[0]


def test_the_adapters_card_and_tokenizer_count(tuned, tmp_path):
    base = shutil.copytree(tuned.base, tmp_path / "base")
    folder = naming(shutil.copytree(tuned.adapter, tmp_path / "adapter"), base)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (base / name).rename(folder / name)
    (folder / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    (path,) = hf2gguf(folder, outtype="f32").paths
    assert read_keys(path)["general.license"] == "cc-by-nc-4.0"
    checks = verify(path, folder, logits=True, threads=1).checks
    assert {check.name: check.status for check in checks}["tokenisation"] == "pass"


def test_a_release_merges_the_sources_adapter(tuned, tmp_path):
    assert read_raw_tensors(*release(tuned.both, tmp_path, types="f32").paths) == tuned.tensors


def test_npz_holds_the_merged_weights(tuned, tmp_path):
    model, arrays = load_base(tuned.both).model, np.load(*hf2npz(tuned.both, tmp_path / "m.npz", dtype="float32").paths)
    with torch.no_grad():
        embedding = model.embed_tokens(torch.arange(300))
        output = model.layers[1].self_attn.o_proj
        matrix = output(torch.eye(output.in_features)).T
    np.testing.assert_allclose(arrays["tok_embeddings"], embedding, atol=1e-5)
    np.testing.assert_allclose(arrays["layers.1.attention.wo"], matrix, atol=1e-5)


def test_rewritten_experts_keep_their_adapter(published, tmp_path):
    write_adapter(published("qwen3-moe"), tmp_path / "adapter", target_modules=["o_proj"])
    source = joined(published("qwen3-moe"), tmp_path / "adapter", tmp_path / "model")
    rewrite_experts("fuse", source, tmp_path / "fused")
    assert nmse(reference_logits(tmp_path / "fused", tokens()), reference_logits(source, tokens())) < F32_GATE
    with pytest.raises(InputError, match="is an adapter on"):
        rewrite_experts("fuse", tmp_path / "adapter", tmp_path / "other")

    exported = lora2gguf(source, source, tmp_path / "lora.gguf")
    assert f"--lora {source}=0" in exported.notes[0]


def test_an_adapter_on_the_tower_alone_goes_into_the_projector(tmp_path):
    recipe, adapter = TOWERS["qwen3-vl"], tmp_path / "adapter"
    base = recipe.publish(tmp_path / "base")
    write_adapter(base, adapter, model_class=recipe.text.model_class, target_modules=["qkv"])
    source = joined(base, adapter, tmp_path / "model")
    projector = tensors_of(source, tmp_path, mmproj=True)
    assert projector == tensors_of(base, tmp_path, mmproj=True, lora=[adapter])
    assert projector != tensors_of(base, tmp_path, mmproj=True)
    assert tensors_of(source, tmp_path) == tensors_of(base, tmp_path)


def test_an_adapter_brings_its_pooling(tuned, tmp_path):
    folder = shutil.copytree(tuned.adapter, tmp_path / "adapter")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": "lasttoken"}))
    assert read_keys(*hf2gguf(folder).paths)["granitemoe.pooling_type"] == 3


@pytest.mark.parametrize("remote", [False, True])
def test_a_repository_with_weights_and_an_adapter(remote, tuned, tmp_path, monkeypatch):
    with as_the_hub(shutil.copytree(tuned.both, tmp_path / "served"), monkeypatch) as hub:
        hf2gguf(REPO, tmp_path, dry_run=True, remote=remote)
        assert hub.served < (tuned.both / ADAPTER_FILES[1]).stat().st_size
        assert tensors_of(REPO, tmp_path, remote=remote) == tuned.tensors
        assert tensors_of(REPO, tmp_path, remote=remote, lora=[tuned.adapter]) == tuned.tensors


def test_a_local_adapter_names_its_base_on_the_hub(tuned, tmp_path, monkeypatch):
    folder = naming(shutil.copytree(tuned.adapter, tmp_path / "adapter"), REPO, revision="refs/pr/1")
    with as_the_hub(shutil.copytree(tuned.base, tmp_path / "served"), monkeypatch) as hub:
        assert tensors_of(folder, tmp_path) == tuned.tensors
    assert hub.requests[0][1].endswith("refs/pr/1")


def test_a_repository_cannot_name_a_local_base(tuned, tmp_path, monkeypatch):
    served = shutil.copytree(tuned.adapter, tmp_path / "served")
    with as_the_hub(served, monkeypatch), pytest.raises(InputError, match="is no Hub id"):
        hf2gguf(REPO, tmp_path)


@pytest.mark.parametrize("has_weights", [False, True])
def test_a_hub_id_goes_by_the_base_that_it_names(has_weights, tuned, tmp_path, monkeypatch):
    """Such a repository's own weights are often merged already, and transformers does not load them."""

    def cached(name, folder):
        home = tmp_path / "cache" / f"models--org--{name}"
        (home / "refs").mkdir(parents=True)
        (home / "refs/main").write_text(COMMIT)
        return shutil.copytree(folder, home / "snapshots" / COMMIT)

    cached("base", tuned.base)
    snapshot = naming(cached("tuned", tuned.both if has_weights else tuned.adapter), "org/base")
    if has_weights:
        (snapshot / "model.safetensors").write_text("never read")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    assert tensors_of("org/tuned", tmp_path) == tuned.tensors
    assert read_keys(tmp_path / "found.gguf")["general.name"] == "Tuned"
