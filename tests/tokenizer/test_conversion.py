"""What the commands make of the tokenizer's findings."""

import pytest

from fixtures.tokenizers import write_json
from tests.support.command import convert, run

pytestmark = pytest.mark.quick


def test_verify_sees_lost_suppress_tokens(model):
    without = convert(model, name="without.gguf")
    write_json(model / "generation_config.json", {"suppress_tokens": [7, 9]})
    assert run(convert(model), "--source", model, command="verify").returncode == 0
    done = run(without, "--source", model, command="verify")
    assert (done.returncode, "suppress_tokens" in done.stdout) == (1, True)


def test_verify_sees_a_name_that_llama_cpp_cannot_load(model):
    done = run(convert(model, "--model-name", "Phi-3-merge"), command="verify")
    assert (done.returncode, "--model-name" in done.stdout) == (1, True)
