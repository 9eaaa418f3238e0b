"""llama.cpp b9222 does with each family what docs/models.md says."""

import numpy as np
import pytest
import torch
from transformers.activations import GELUTanh

from convert import hf2gguf
from fixtures.families import RECIPES
from tests.families.model_table import model_table
from tests.support.real import compat_program
from tests.support.runtime import F32_GATE, f32_gate, nmse, reference_logits
from tests.support.waiting import run_program

PROMPT = "QWERTYUIOPASDFGHJKLZXCVBNM0123456789QWERTYUIOPAS"  # one token a letter
EXACT_SETTINGS = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "--no-repack", "--no-warmup", "-fit", "off"]


@pytest.fixture
def program():
    return compat_program("llama-debug")


@pytest.fixture
def f16_gelu(monkeypatch):
    """The reference rounds GELU as llama.cpp does: in the logits of a single token, that does not average out."""

    def forward(_, values):
        return torch.nn.functional.gelu(values.half().float(), approximate="tanh").half().float()

    monkeypatch.setattr(GELUTanh, "forward", forward)


@pytest.mark.usefixtures("f16_gelu")
@pytest.mark.parametrize("name", RECIPES)
def test_b9222_runs_the_family_as_documented(name, program, published, tmp_path):
    recipe = RECIPES[name]
    (path,) = hf2gguf(published(name), tmp_path / "m.gguf", outtype="f32").paths

    def last_token_nmse(prompt):
        """None if the file does not load."""
        command = [program, "-m", path, "-p", prompt, "--save-logits", "--logits-output-dir", tmp_path]
        done = run_program(command + EXACT_SETTINGS, capture_output=True)
        if done.returncode:
            return None
        ids = np.fromfile(tmp_path / "llamacpp-m-tokens.bin", np.int32).tolist()
        assert len(ids) == len(prompt)
        expected = reference_logits(published(name), ids, recipe.model_class)[-1]
        return nmse(np.fromfile(tmp_path / "llamacpp-m.bin", np.float32), expected)

    (documented,) = [row.b9222 for row in model_table() if recipe.architecture in row.classes]
    if documented == "no" or "shared" in recipe.config.get("indexer_types", ()):
        assert last_token_nmse(PROMPT) is None
    elif documented == "up to `index_topk`":
        assert last_token_nmse(PROMPT[: recipe.config["index_topk"]]) < F32_GATE < last_token_nmse(PROMPT)
    else:
        assert documented == "yes"
        assert last_token_nmse(PROMPT) < f32_gate(recipe)
