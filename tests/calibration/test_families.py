"""Each family, one layer at a time: its logits against the whole model's, and its matrix against llama.cpp's graph."""

import itertools
import re
import shutil

import llama_cpp
import numpy as np
import pytest
import torch

from arch import ArchError
from convert import InputError, calibrate, evaluate, hf2gguf, verify
from convert.layerwise.deferred import SCORES_AT_ONCE
from convert.layerwise.logits import streamed_logits
from convert.model.checkpoint import load_runnable
from convert.plan.imatrix import _SAME_INPUT
from convert.remarks import Remarks
from convert.sources.checkpoint import open_checkpoint
from convert.specs import Request
from fixtures.adapters import logits_of, write_adapter
from fixtures.edit import editing_json, editing_tensors
from fixtures.families import IN_TRANSFORMERS, RECIPES
from fixtures.mlx import resave
from fixtures.quantised import SCHEMES, quantise_checkpoint
from tests.calibration.texts import CONTEXT, chunks_of, write_letters
from tests.support.activations import mean_squares_in_llama_cpp, read_mean_squares
from tests.support.quantising import random_importance, write_gguf_imatrix
from tests.support.real import llama_program
from tests.support.runtime import nmse, reference_logits, tokens
from tests.support.waiting import run_program

SAME = 1e-11  # only the order of sums differs
# Never quantised, and computed by a convolution in transformers and by a product in llama.cpp, or the other way round.
ONLY_IN_LLAMA_CPP = re.compile(r"cca_conv_grp")
ONLY_HERE = re.compile(r"attn_rel_bias|_res_query")


def streamed(folder, chunks, **options):
    runnable = load_runnable(open_checkpoint(folder), Request.parse(options), Remarks())
    return np.stack(list(streamed_logits(runnable, np.array(chunks), slice(None), threads=1)))


def assert_same_entries(ours, theirs, tolerance=2e-3):
    assert {name for name in ours if not ONLY_HERE.search(name)} == {
        name for name in theirs if not ONLY_IN_LLAMA_CPP.search(name)
    }
    for name in ours.keys() & theirs.keys():
        (means, counts), (expected, expected_counts) = ours[name], theirs[name]
        if "attn_output_a" in name:  # llama-quantize refuses llama-imatrix's row for each group
            expected = expected.reshape(-1, means.size).mean(axis=0)
        floor = 1e-5 * expected.mean()
        np.testing.assert_allclose(means.ravel(), expected.ravel(), rtol=tolerance, atol=floor, err_msg=name)
        np.testing.assert_array_equal(np.broadcast_to(counts, expected_counts.shape), expected_counts, err_msg=name)


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_the_logits_are_those_of_the_whole_model(name, published, monkeypatch):
    recipe = RECIPES[name]
    chunks = np.reshape(tokens(3 * recipe.length), (3, -1))
    # So that chunks go in batches and through files, attention and the head in blocks, and products through oneDNN.
    monkeypatch.setattr("convert.layerwise.device.CPU_BATCH_TOKENS", 2 * recipe.length)
    monkeypatch.setattr("convert.layerwise.device.CPU_STATE_BYTES", 0)
    monkeypatch.setattr("convert.layerwise.attention.LARGEST_WHOLE_MASK", 0)
    monkeypatch.setitem(SCORES_AT_ONCE, "cpu", 1)
    monkeypatch.setattr("convert.layerwise.tables.HEAD_WEIGHTS_AT_ONCE", 12000)
    monkeypatch.setattr("convert.layerwise.device._LEAST_WEIGHTS", 0)

    logits = streamed(published(name), chunks)

    for number in (1, 2):
        expected = reference_logits(published(name), chunks[number].tolist(), recipe.model_class)
        assert nmse(logits[number], expected) < SAME


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_the_matrix_holds_what_llama_cpp_multiplies_by(name, published, tmp_path, monkeypatch):
    folder, length = published(name), RECIPES[name].length
    text = write_letters(tmp_path / "text.txt", 2 * length)
    monkeypatch.setitem(SCORES_AT_ONCE, "cpu", 1)
    (path,) = hf2gguf(folder, tmp_path, outtype="f32").paths

    ours = read_mean_squares(calibrate(folder, text, tmp_path, context=length, threads=1).path)

    theirs = mean_squares_in_llama_cpp(path, chunks_of(text, folder, length))
    if name == "minimax-m3":  # whose indexer runs only with flash attention
        flash = {"flash_attn_type": llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED}
        indexed = mean_squares_in_llama_cpp(path, chunks_of(text, folder, length), **flash)
        assert {name for name in ours if "indexer" in name} == {name for name in indexed if "indexer" in name}
        ours = {name: entry for name, entry in ours.items() if "indexer" not in name}
    assert_same_entries(ours, theirs)
    for group, layer in itertools.product(_SAME_INPUT, {name.split(".")[1] for name in theirs}):
        entries = [theirs[each][0] for module in group if (each := f"blk.{layer}.{module}.weight") in theirs]
        # So any of them can stand for the others. Inkling convolves each of attention's inputs a little differently.
        for entry in entries[1:] if not (name.startswith("inkling") and "attn_q" in group) else ():
            np.testing.assert_allclose(entry, entries[0], rtol=1e-5, err_msg=f"{group} in layer {layer}")


@pytest.mark.parametrize("name", ["glm-4.7-flash", "qwen3.5-moe", "granite-hybrid", "gpt-oss", "mixtral"])
def test_against_llama_imatrix_itself(name, published, text, tmp_path):
    (path,) = hf2gguf(published(name), tmp_path, outtype="f32").paths
    command = [llama_program("llama-imatrix"), "-m", path, "-f", text, "-c", str(CONTEXT), "-b", str(CONTEXT)]
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "--no-repack", "--no-ppl"]
    run_program([*command, *exact, "-o", tmp_path / "theirs.gguf"], check=True, capture_output=True)

    result = calibrate(published(name), text, tmp_path, context=CONTEXT)

    theirs = {name.split(" ")[0]: entry for name, entry in read_mean_squares(tmp_path / "theirs.gguf").items()}
    assert_same_entries(read_mean_squares(result.path), theirs)


def test_a_family_that_has_no_layers_anywhere_is_refused_by_name(published, text, tmp_path):
    name = "metis-1.6"
    folder, (path,) = published(name), hf2gguf(published(name), tmp_path / "files" / "m.gguf").paths
    for job in (
        lambda: calibrate(folder, text, tmp_path / "matrix.gguf", context=CONTEXT),
        lambda: hf2gguf(folder, tmp_path / "out.gguf", calibrate=text, context=CONTEXT),
        lambda: evaluate(path, folder, text, context=CONTEXT),
        lambda: verify(path, folder, logits=True),
    ):
        with pytest.raises(InputError, match=f"{RECIPES[name].architecture} cannot be run.*own code is never run"):
            job()
    assert {path.name for path in tmp_path.iterdir()} == {"files", text.name}


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("name", ["deepseek-v4", "qwen3-vl-moe", "kimi-linear", "inkling-2", "llama-4", "hy4"])
def test_as_transformers_saves_them(name, original_format, published, tmp_path):
    saved = RECIPES[name].save(tmp_path / "model", original_format=original_format)
    assert nmse(streamed(saved, [tokens()]), streamed(published(name), [tokens()])) < SAME


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantised_sources(scheme, tmp_path):
    folder, twin, scheme = tmp_path / "model", tmp_path / "twin", SCHEMES[scheme]
    source = RECIPES["qwen3-moe"].publish(tmp_path / "source", hidden_size=128, moe_intermediate_size=128)
    quantise_checkpoint(source, folder, twin, lambda name: scheme if "experts" in name else None, scheme.config)
    assert nmse(streamed(folder, [tokens()])[0], reference_logits(twin, tokens())) < SAME


@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3-moe"])
def test_mlxs_layouts(name, published, tmp_path):
    resave(published(name), tmp_path / "model")
    assert nmse(streamed(tmp_path / "model", [tokens()]), streamed(published(name), [tokens()])) < 1e-10


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_is_merged(published, tmp_path):
    base, adapter = published("glm-4.7-flash"), tmp_path / "adapter"
    targets = {"target_modules": ["kv_b_proj", "embed_tokens"], "target_parameters": ["experts.gate_up_proj"]}
    expected = logits_of(write_adapter(base, adapter, **targets), tokens())
    assert nmse(streamed(base, [tokens()], lora=[adapter])[0], expected) < 1e-10


def test_biases_that_the_file_leaves_out_for_being_zero(tmp_path):
    folder = RECIPES["qwen3-moe"].publish(tmp_path / "model", torch.bfloat16, attention_bias=True)
    with editing_tensors(folder) as tensors:
        tensors |= {name: torch.zeros_like(tensor) for name, tensor in tensors.items() if name.endswith("bias")}
    assert nmse(streamed(folder, [tokens()])[0], reference_logits(folder, tokens())) < SAME


@pytest.mark.parametrize("name", ["qwen3.5-moe-wrapped", "inkling-2-loop", "gemma-4-sharing"])
def test_verify_runs_every_layer(name, published, tmp_path):
    (path,) = hf2gguf(published(name), tmp_path, outtype="f32").paths
    assert verify(path, published(name), logits=True).checks[-1].status == "pass"


@pytest.mark.parametrize(
    ("name", "class_name"),
    [("qwen3-moe", "FSDPQwen3MoeForCausalLM"), ("llama", "LlamaModel"), ("qwen3.5-moe-wrapped", "Qwen3_5MoeModel")],
)
def test_under_an_odd_class_name(name, class_name, published, tmp_path):
    folder = shutil.copytree(published(name), tmp_path / "model")
    with editing_json(folder / "config.json") as config:
        config["architectures"] = [class_name]
    assert (
        nmse(streamed(folder, [tokens()])[0], reference_logits(published(name), tokens(), RECIPES[name].model_class))
        < SAME
    )


def test_the_rows_that_llama_imatrix_gives_groups_of_heads_are_averaged(published, tmp_path):
    name, groups = "blk.0.attn_output_a.weight", random_importance((2, 128))
    first, second = (
        hf2gguf(published("deepseek-v4"), tmp_path / f"{number}.gguf", outtype="q4_1", imatrix=matrix).paths[0]
        for number, rows in enumerate((groups.reshape(1, -1), groups.mean(axis=0, keepdims=True)))
        if (matrix := write_gguf_imatrix(tmp_path / "imatrix.gguf", {name: rows}))
    )
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize("name", ["mixtral", "qwen3.5-moe-wrapped", "dbrx"])
def test_what_training_asked_the_model_to_return_is_left_out(name, published, tmp_path):
    folder = shutil.copytree(published(name), tmp_path / "model")
    with editing_json(folder / "config.json") as config:
        for section in (config, config.get("text_config", {})):
            section |= {"output_router_logits": True, "output_hidden_states": True, "return_dict": False}
    np.testing.assert_array_equal(streamed(folder, [tokens()]), streamed(published(name), [tokens()]))


def test_a_config_that_transformers_reads_otherwise_is_refused(tmp_path):
    folder = RECIPES["glm-4.7-flash"].publish(tmp_path / "model", mlp_layer_types=["sparse"] * 3)
    with editing_json(folder / "config.json") as config:
        config |= {"mlp_layer_types": None, "first_k_dense_replace": 0}
    with pytest.raises(ArchError, match=r"another model .*layers\.0\.mlp"):
        streamed(folder, [tokens()])
