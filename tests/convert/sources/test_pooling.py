"""An embedding model's pooling folder."""

import json
import shutil

import llama_cpp
import numpy as np
import pytest
import torch
import transformers

from convert import hf2gguf
from fixtures.edit import load_tensors, save_tensors
from tests.support.files import read_keys
from tests.support.runtime import nmse

TEXT = "the experts and the layers"


@pytest.fixture
def embedder(published, tmp_path):
    def build(name, settings, *modules):
        folder = shutil.copytree(published(name), tmp_path / "model")
        tensors = load_tensors(folder)
        save_tensors(
            folder, {key.removeprefix("model."): each for key, each in tensors.items() if "lm_head" not in key}
        )
        for module, contents in ("1_Pooling", settings), *((module, {}) for module in modules):
            (folder / module).mkdir()
            (folder / module / "config.json").write_text(json.dumps(contents))
        return folder

    return build


@pytest.mark.parametrize(
    ("name", "settings", "pool"),
    [
        ("qwen3", {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, lambda states: states[-1]),
        ("qwen3-moe", {"pooling_mode_mean_tokens": True}, lambda states: states.mean(0)),
        ("mistral", {"pooling_mode": "cls"}, lambda states: states[0]),
    ],
)
def test_the_runtime_pools_as_the_folder_says(name, settings, pool, embedder):
    folder = embedder(name, settings, "2_Normalize")
    (path,) = hf2gguf(folder, outtype="f32", strict=True).paths
    runtime = llama_cpp.Llama(str(path), embedding=True, n_ctx=64, n_threads=1, n_threads_batch=1, verbose=False)
    ids = torch.tensor([runtime.tokenize(TEXT.encode())])
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)(ids).last_hidden_state[0]
    # This interface keeps its cache in F16. Another pooling would give about 1.
    assert nmse(np.array(runtime.embed(TEXT)), pool(states).numpy()) < 1e-4


@pytest.mark.parametrize(
    ("settings", "modules", "words", "written"),
    [
        ({"pooling_mode_max_tokens": True}, (), "no pooling by ['max_tokens']", 0),
        ({"pooling_mode": ["mean", "cls"]}, (), "no pooling by ['mean', 'cls']", 0),
        ({"pooling_mode": "mean", "include_prompt": False}, (), "include_prompt", 1),
        ({"pooling_mode": "lasttoken"}, ("2_Dense",), "2_Dense is left out", 3),
    ],
)
def test_what_the_runtime_cannot_do(settings, modules, words, written, embedder):
    result = hf2gguf(embedder("qwen3", settings, *modules))
    (warning,) = result.warnings
    assert words in warning
    assert read_keys(*result.paths)["qwen3.pooling_type"] == written


def test_a_download_without_the_pooling_folder(model):
    (model / "modules.json").write_text('[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]')
    (warning,) = hf2gguf(model, dry_run=True).warnings
    assert "the file has no pooling" in warning
