"""Split output."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.command import convert, run
from tests.support.files import read_keys, read_raw_tensors
from tests.support.real import llama_program
from tests.support.runtime import runtime_logits, tokens
from tests.support.waiting import run_program

pytestmark = pytest.mark.quick


def split(model, *options):
    done = run(model, "--outfile", model.parent / "split" / "m.gguf", "--model-name", "Tiny", "--json", *options)
    paths = [Path(path) for path in json.loads(done.stdout)["paths"]]
    assert paths == sorted((model.parent / "split").iterdir())
    return paths


OPTIONS = [["--split-max-tensors", 20], ["--split-max-size", "500K"], ["--no-tensor-first-split"]]


@pytest.mark.parametrize("options", OPTIONS)
def test_names_keys_and_logits(options, model):
    paths, whole = split(model, *options), convert(model)

    assert len(paths) > 1
    for number, path in enumerate(paths):
        keys = read_keys(path)
        assert path.name == f"m-{number + 1:05}-of-{len(paths):05}.gguf"
        assert (keys["split.no"], keys["split.count"], keys["split.tensors.count"]) == (number, len(paths), 52)
    assert read_raw_tensors(*paths) == read_raw_tensors(whole)
    np.testing.assert_array_equal(runtime_logits(paths[0], tokens()), runtime_logits(whole, tokens()))


@pytest.mark.parametrize("options", OPTIONS)
def test_llama_cpp_merges_the_files(options, model, tmp_path):
    command = [llama_program("llama-gguf-split"), "--merge", split(model, *options)[0], tmp_path / "merged.gguf"]
    run_program(command, check=True, capture_output=True)
    assert read_raw_tensors(tmp_path / "merged.gguf") == read_raw_tensors(convert(model))


@pytest.mark.parametrize("limit", [20_000, 116_000, 123_456, 300_000])
def test_only_a_single_large_tensor_exceeds_the_size(limit, model):
    for path in split(model, "--split-max-size", limit):
        if path.stat().st_size > limit:
            (tensor,) = read_raw_tensors(path).values()
            assert len(tensor) > limit


def test_limits_together_and_an_empty_first_file(model):
    paths = split(model, "--split-max-tensors", 7, "--split-max-size", "0.4M", "--no-tensor-first-split")
    counts = [len(read_raw_tensors(path)) for path in paths]
    assert (counts[0], max(counts)) == (0, 7)
    assert max(path.stat().st_size for path in paths) <= 400_000


def test_a_model_within_the_limit_is_one_plain_file(model):
    whole = convert(model).read_bytes()
    (path,) = split(model, "--split-max-size", len(whole))
    assert (path.name, path.read_bytes()) == ("m.gguf", whole)
