"""Ollama runs dense Qwen3.5 and Ministral 3 in its own engine, which reads keys of its own."""

import pytest

from convert import hf2gguf
from fixtures.families import RECIPES
from fixtures.families.mistral import TEMPERATURE
from fixtures.families.shapes import LLAMA3_SCALING
from tests.support.ollama import running_ollama
from tests.targets.test_compat_families import PROMPT
from tests.targets.test_runtimes import greedy_text, speaking_letters

# Strong enough to change the greedy tokens.
HOT = {**TEMPERATURE, "llama_4_scaling_beta": 3.0}
LINEAR = {"type": "linear", "factor": 16.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 3.0}


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with running_ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.mark.xdist_group("ollama")
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3.5", {}),
        ("ministral-3", {"rope_parameters": HOT}),
        ("ministral-3", {"rope_parameters": {**HOT, "mscale_all_dim": 0.0, "llama_4_scaling_beta": 0.0}}),
        ("ministral-3", {"rope_parameters": LINEAR}),
    ],
)
def test_ollama_generates_transformers_greedy_tokens(name, changes, ollama, tmp_path):
    folder = speaking_letters(name, tmp_path / "model", **changes)

    ollama.create(hf2gguf(folder, outtype="f32", target="ollama", strict=True).modelfile)

    assert ollama.post("generate", prompt=PROMPT[:20], raw=True)["response"] == greedy_text(name, folder)


@pytest.mark.parametrize(("rope", "word"), [({**HOT, "mscale": 1.3}, "mscale"), (LLAMA3_SCALING, "llama3")])
def test_scalings_that_it_lacks(rope, word, tmp_path):
    folder = RECIPES["ministral-3"].publish(tmp_path / "model", rope_parameters=rope)

    (warning,) = hf2gguf(folder, target="ollama", dry_run=True).warnings

    assert word in warning
