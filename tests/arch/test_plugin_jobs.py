"""Every job works for a plug-in that declares nothing about runtimes, and heeds one that does."""

import shutil
from pathlib import Path

import pytest

from arch.runtimes.architectures import runtime_of
from convert import InputError, hf2gguf, lora2gguf, model_info, verify
from fixtures.adapters import logits_of, write_adapter
from fixtures.edit import editing_json
from fixtures.families.llama import GROUPED
from fixtures.models import Recipe
from tests.support.runtime import F32_GATE, nmse, reference_logits, runtime_logits, tokens

pytestmark = pytest.mark.quick

RELEASED = Path(__file__).with_name("released_plugin.py").read_text(encoding="utf-8")
ENTRIES = {"seed-oss": "released:SeedOss", "acme": "released:Acme"}


@pytest.fixture
def released(install):
    install("released", RELEASED, ENTRIES)


@pytest.fixture(scope="module")
def seed(tmp_path_factory):
    recipe = Recipe("seed", "SeedOssForCausalLM", {**GROUPED, "pad_token_id": None})
    return recipe.publish(tmp_path_factory.mktemp("seed") / "model")


def renamed(source, tmp_path, class_name):
    folder = shutil.copytree(source, tmp_path / source.name)
    with editing_json(folder / "config.json") as config:
        config["architectures"] = [class_name]
    return folder


@pytest.mark.usefixtures("released")
def test_the_released_plug_in_converts_for_every_target(seed, tmp_path):
    (path,) = hf2gguf(seed, tmp_path / "usual.gguf", outtype="f32", strict=True).paths
    compat = hf2gguf(seed, tmp_path / "compat.gguf", outtype="f32", target="compat", strict=True)
    ollama = hf2gguf(seed, tmp_path / "ollama.gguf", outtype="f32", target="ollama")

    assert nmse(runtime_logits(path, tokens()), reference_logits(seed, tokens())) < F32_GATE
    assert compat.paths[0].read_bytes() == path.read_bytes()
    assert any("seed_oss is not known to run in llama.cpp b9222" in note for note in compat.notes)
    assert any("seed_oss is not known to compute correctly in Ollama" in warning for warning in ollama.warnings)
    assert model_info(path).supported
    statuses = {check.name: check.status for check in verify(path, seed).checks}
    assert (statuses["architecture"], statuses["tensors"]) == ("pass", "pass")
    assert "fail" not in statuses.values()


@pytest.mark.parametrize(("modules", "warnings"), [("all-linear", 0), (["q_proj", "lm_head"], 1)])
@pytest.mark.usefixtures("released")
def test_the_released_plug_in_takes_adapters(modules, warnings, seed, tmp_path):
    adapter, ids = tmp_path / "adapter", tokens()
    expected = logits_of(write_adapter(seed, adapter, target_modules=modules), ids)

    (plain,) = hf2gguf(seed, tmp_path / "plain.gguf", outtype="f32").paths
    (merged,) = hf2gguf(seed, tmp_path / "merged.gguf", outtype="f32", lora=[adapter]).paths
    exported = lora2gguf(adapter, seed)

    assert nmse(runtime_logits(merged, ids), expected) < F32_GATE
    assert nmse(runtime_logits(plain, ids, adapter=exported.paths[0]), expected) < F32_GATE
    assert len(exported.warnings) == warnings
    assert "seed_oss is not known to apply" in " ".join([*exported.warnings, *exported.notes])


@pytest.mark.parametrize("target", ["llama.cpp", "compat", "ollama"])
@pytest.mark.usefixtures("released")
def test_a_derived_plug_in_gives_what_its_base_gives(target, published, tmp_path):
    base = published("deepseek-v3")
    ours = hf2gguf(renamed(base, tmp_path, "AcmeForCausalLM"), tmp_path / "acme.gguf", target=target)
    theirs = hf2gguf(base, tmp_path / "base.gguf", target=target)

    assert ours.paths[0].read_bytes() == theirs.paths[0].read_bytes()
    assert (ours.warnings, ours.notes) == (theirs.warnings, theirs.notes)


def test_a_plug_in_has_the_facts_of_the_architecture_that_it_reuses(install):
    install("released", RELEASED.replace('"seed_oss"', '"qwen2"'), ENTRIES)
    assert (runtime_of("qwen2").in_ollama, runtime_of("qwen2").layers_of_70b) == ("proven", 80)


@pytest.mark.parametrize(
    ("family", "base"), [("gemma-4-moe", "Gemma4ForCausalLM"), ("qwen4-moe", "Qwen4MoeForCausalLM")]
)
def test_another_architecture_inherits_its_bases_layers_but_no_promise(family, base, install, published, tmp_path):
    source = f"import arch\nclass Mine(arch.builtin_family('{base}')):\n"
    source += "    architectures = ['MineForCausalLM']\n    gguf_architecture = 'mine'"
    install("mine", source, {"mine": "mine:Mine"})

    result = hf2gguf(renamed(published(family), tmp_path, "MineForCausalLM"), target="compat")

    assert any("mine is not known to run" in note for note in result.notes)
    assert {check.name: check.status for check in verify(result.paths[0]).checks}["architecture"] == "pass"


def test_a_plug_in_may_declare_its_facts(install, seed, tmp_path):
    facts = 'import arch\nSeedOss.runtime = arch.Runtime(in_b9222=True, in_ollama="absent", adapters="without_head")'
    install("released", f"{RELEASED}\n{facts}", ENTRIES)
    write_adapter(seed, tmp_path / "adapter", target_modules=["lm_head"])

    assert "not known" not in " ".join(hf2gguf(seed, tmp_path, target="compat").notes)
    with pytest.raises(InputError, match="--target ollama cannot run seed_oss"):
        hf2gguf(seed, tmp_path, target="ollama")
    with pytest.raises(InputError, match=r"lm_head .* not apply it"):
        lora2gguf(tmp_path / "adapter", seed)
