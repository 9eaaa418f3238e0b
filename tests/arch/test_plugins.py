"""Families from other packages, starting with the examples of docs/adding-a-family.md."""

import re
import tomllib

import pytest

import arch
from arch.registry.choice import load_family, supported_architectures
from convert import hf2gguf
from fixtures.edit import editing_json
from fixtures.families import RECIPES
from fixtures.families.llama import GROUPED
from fixtures.models import Recipe
from tests.support.real import ROOT
from tests.support.runtime import F32_GATE, nmse, reference_logits, runtime_logits, tokens

pytestmark = pytest.mark.quick

PAGE = (ROOT / "docs" / "adding-a-family.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def documented(install):
    entries = tomllib.loads(blocks("toml")[0])["project"]["entry-points"]["moe2gguf.families"]
    install("my_families", "\n".join(blocks("python")), entries)


def assert_parity(folder, expected):
    (path,) = hf2gguf(folder, outtype="f32", strict=True).paths
    assert nmse(runtime_logits(path, tokens()), expected) < F32_GATE


@pytest.mark.usefixtures("documented")
def test_the_documented_family_from_parts(tmp_path):
    folder = Recipe("seed", "SeedOssForCausalLM", {**GROUPED, "pad_token_id": None}).publish(tmp_path / "model")

    assert "SeedOssForCausalLM" in supported_architectures()
    assert_parity(folder, reference_logits(folder, tokens()))


@pytest.mark.usefixtures("documented")
def test_the_documented_family_from_a_built_in_one(tmp_path):
    folder = RECIPES["deepseek-v3"].publish(tmp_path / "model")
    expected = reference_logits(folder, tokens())
    with editing_json(folder / "config.json") as config:
        config["architectures"] = ["AcmeForCausalLM"]

    assert_parity(folder, expected)


@pytest.mark.usefixtures("documented")
def test_a_plug_in_keeps_its_class_whatever_the_model_type():
    for name, remarks in (("AcmeForCausalLM", 0), ("FSDPAcmeForCausalLM", 1)):
        own_code = {"AutoModelForCausalLM": "modeling_acme.AcmeForCausalLM"}
        family = load_family({"architectures": [name], "model_type": "llama", "auto_map": own_code})

        assert family.architectures == ["AcmeForCausalLM"]
        assert [remark.is_warning for remark in family.config_remarks] == [False] * remarks


def test_the_page_lists_the_whole_api():
    assert sorted(re.findall(r"^\| `([A-Z]\w+|builtin_family)\b", PAGE, re.MULTILINE)) == sorted(arch.__all__)


LLAMA = "import arch\nclass Mine(arch.builtin_family('LlamaForCausalLM')):\n    "


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import absent_module", "ModuleNotFoundError: No module named 'absent_module'"),
        ("class Other: ...", "has no attribute 'Mine'"),
        ("Mine = 3", "not a subclass of arch.Family"),
        ("import arch\nclass Mine(arch.Family): ...", r"does not define parts\(\)"),
        (LLAMA + "architectures = 'MineForCausalLM'", "architectures is not a list"),
        (LLAMA + "gguf_architecture = None", "gguf_architecture is not a name"),
        (LLAMA + "config_type = dict", "config_type is not a subclass"),
        (LLAMA + "runtime = 'b9222'", "runtime is not an arch.Runtime"),
        ("import arch\narch.builtin_family('Absent')", "Absent is not a built-in"),
    ],
)
@pytest.mark.usefixtures("documented")
def test_a_broken_plug_in_is_named_and_stops_no_other_family(source, words, install, caplog):
    install("broken", source, {"mine": "broken:Mine"})
    message = f"mine = broken:Mine in moe2gguf.families is broken .*{words}.*uninstall broken"

    with pytest.raises(arch.ArchError, match=f"MineForCausalLM is not supported.*{message}"):
        load_family({"architectures": ["MineForCausalLM"]})
    assert "AcmeForCausalLM" in supported_architectures()
    assert re.search(message, caplog.text)
    for architecture in ("LlamaForCausalLM", "AcmeForCausalLM"):
        assert architecture in load_family({"architectures": [architecture]}).architectures


def test_a_plug_in_cannot_replace_a_built_in_family(install):
    install("rival", LLAMA + "gguf_architecture = 'rival'", {"mine": "rival:Mine"})

    assert load_family({"architectures": ["LlamaForCausalLM"]}).gguf_architecture == "llama"
    assert supported_architectures()["LlamaForCausalLM"].gguf_architecture == "llama"
