"""An embedding model's pooling folder."""

import json
import re
import shutil

import llama_cpp
import numpy as np
import pytest
import torch
import transformers

from convert import InputError, hf2gguf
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
    ("settings", "modules", "words"),
    [
        ({"pooling_mode_max_tokens": True}, (), "no pooling by ['max_tokens']"),
        ({"pooling_mode": ["mean", "cls"]}, (), "no pooling by ['mean', 'cls']"),
        ({"pooling_mode": "mean", "include_prompt": False}, (), "include_prompt"),
        ({"pooling_mode": "lasttoken"}, ("2_Dense",), "cannot run the module 2_Dense"),
    ],
)
def test_what_the_runtime_cannot_do_is_refused(settings, modules, words, embedder):
    with pytest.raises(InputError, match=re.escape(words)):
        hf2gguf(embedder("qwen3", settings, *modules))


def list_modules(folder, *names):
    modules = [{"path": name, "type": f"sentence_transformers.models.{name.partition('_')[2]}"} for name in names]
    (folder / "modules.json").write_text(json.dumps(modules), encoding="utf-8-sig")


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["0_Transformer", "1_Pooling"], "1_Pooling/config.json is missing"),
        (["1_Pooling", "2_Dense"], "cannot run the module 2_Dense"),
        (["1_LatentPooling"], "cannot run the module 1_LatentPooling"),
    ],
)
def test_listed_modules_count_without_their_folders(names, words, model):
    list_modules(model, *names)
    with pytest.raises(InputError, match=words):
        hf2gguf(model)


def test_a_folder_that_is_not_listed_is_no_module(embedder):
    folder = embedder("qwen3", {"pooling_mode": "mean"}, "2_Dense")
    list_modules(folder, "1_Pooling", "2_Normalize")
    assert read_keys(*hf2gguf(folder, strict=True).paths)["qwen3.pooling_type"] == 1


def test_a_reranker_converts_as_its_language_model(model):
    list_modules(model, "0_Transformer", "1_LogitScore")
    assert "deepseek2.pooling_type" not in read_keys(*hf2gguf(model, strict=True).paths)
