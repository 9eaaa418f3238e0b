"""Trained checkpoints, from the Hub to an answer."""

import llama_cpp
import pytest
import transformers

from convert import hf2gguf
from tests.support.real import GRANITE, SMOLLM, llama_program, real_model
from tests.support.runtime import F32_GATE, nmse, reference_logits, runtime_logits
from tests.support.waiting import run_program

# One worker takes them all, so that their memory is not needed twice.
pytestmark = pytest.mark.xdist_group("real models")
CHAT = [{"role": "user", "content": "What is the capital of France? Answer in one short sentence."}]


@pytest.fixture(scope="module", params=[SMOLLM, GRANITE])
def repo_id(request):
    return request.param


@pytest.fixture(scope="module")
def converted(repo_id, tmp_path_factory):
    real_model(repo_id)
    (path,) = hf2gguf(repo_id, tmp_path_factory.mktemp("real"), strict=True).paths
    yield path
    path.unlink()


def answer(path):
    model = llama_cpp.Llama(str(path), n_ctx=256, n_threads=2, n_threads_batch=2, verbose=False)
    (choice,) = model.create_chat_completion(CHAT, max_tokens=64, temperature=0)["choices"]
    model.close()
    return "Paris" in choice["message"]["content"], choice["finish_reason"]


def test_logits_match_transformers(repo_id, tmp_path):
    folder = real_model(repo_id)
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(CHAT[0]["content"] * 3)
    (path,) = hf2gguf(folder, tmp_path, outtype="f32").paths
    assert nmse(runtime_logits(path, ids), reference_logits(folder, ids)) < F32_GATE


def test_it_answers_and_stops(converted):
    assert answer(converted) == (True, "stop")


def test_llama_quantize_takes_the_default_output(tmp_path):
    (converted,) = hf2gguf(real_model(SMOLLM), tmp_path).paths
    command = [llama_program("llama-quantize"), converted, tmp_path / "q4.gguf", "Q4_K_M"]
    run_program(command, check=True, capture_output=True)
    assert answer(tmp_path / "q4.gguf") == (True, "stop")


def test_remote_gives_the_bytes_of_a_download(tmp_path):
    real_model(SMOLLM)
    (local,) = hf2gguf(SMOLLM, tmp_path / "local.gguf").paths
    (remote,) = hf2gguf(SMOLLM, tmp_path / "remote.gguf", remote=True).paths
    assert remote.read_bytes() == local.read_bytes()
