"""The jobs other than a plain conversion, on one scheme of each reader."""

import json
import pickle

import numpy as np
import pytest
import torch

from convert.arrays import Scratch
from convert.remarks import Remarks
from convert.sources.checkpoint import open_checkpoint
from fixtures.adapters import write_adapter
from fixtures.edit import load_tensors, save_file, save_tensors
from fixtures.families import RECIPES
from fixtures.quantised import SCHEMES
from tests.support.command import BAD_INPUT, convert, run
from tests.support.files import read_tensors
from tests.support.twins import assert_same_values

FORMATS = {
    "nf4-double": "NF4",
    "int8-bnb": "int8",
    "int8-groups": "int8",
    "int8-packed": "int8",
    "int8-modelopt-smooth": "int8",
    "auto-round": "AutoRound",
    "mlx-3": "MLX 3-bit",
}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
    folder = tmp_path_factory.mktemp("dense") / "model"
    RECIPES["llama"].publish(folder, num_hidden_layers=1, head_dim=32, **sizes)
    write_adapter(folder, folder.with_name("adapter"), target_modules=["q_proj", "down_proj"])
    return folder


@pytest.mark.parametrize("scheme", FORMATS)
def test_info_npz_lora_and_pickling(scheme, dense, quantise):
    folder, twin = quantise(scheme, dense)
    found, expected = (json.loads(run(each, "--json", command="info").stdout) for each in (folder, twin))
    assert (found["parameters"], FORMATS[scheme] in found["precision"]) == (expected["parameters"], True)

    for each in (folder, twin):
        assert run(each, "--outfile", each.with_suffix(".npz"), "--dtype", "float32", command="hf2npz").returncode == 0
    with np.load(folder.with_suffix(".npz")) as ours, np.load(twin.with_suffix(".npz")) as theirs:
        np.testing.assert_equal(dict(ours), dict(theirs))

    options = ("--outtype", "f32", "--lora", dense.with_name("adapter"))
    np.testing.assert_equal(
        *(read_tensors(convert(each, *options, name=f"{each.name}.gguf")) for each in (folder, twin))
    )

    # As a cluster's workers get them.
    weight = open_checkpoint(folder).read_weights(Remarks(), None)[0]["model.layers.0.mlp.up_proj.weight"]
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(weight)).rows(3, 9, Scratch()), weight.rows(3, 9, Scratch())
    )


@pytest.mark.parametrize("scheme", FORMATS)
def test_tensor_parallel_ranks_that_were_quantised_apart(scheme, dense, quantise):
    folder, twin = quantise(scheme, dense, lambda name: None)
    ranks, decoded = [{}, {}], load_tensors(twin)
    for name in [name for name in decoded if "_proj" in name]:
        axis = int("o_proj" in name or "down_proj" in name)
        halves = [SCHEMES[scheme].quantise(half.contiguous()) for half in decoded[name].chunk(2, axis)]
        for rank, (stored, _) in zip(ranks, halves, strict=True):
            rank |= {name.removesuffix("weight") + suffix: each.contiguous() for suffix, each in stored.items()}
        decoded[name] = torch.cat([values for _, values in halves], axis)
    save_tensors(twin, decoded)
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    for number, rank in enumerate(ranks):
        replicated = {name: tensor for name, tensor in decoded.items() if "_proj" not in name}
        save_file(rank | replicated, folder / f"rank{number}.safetensors")
    assert_same_values(convert(folder, "--outtype", "f32", "--tensor-parallel"), twin)


@pytest.mark.parametrize(
    ("scheme", "layout"),
    [
        ("int8-groups", "fuse"),
        ("int8-tensor", "stack"),
        ("int3-asymmetric", "stack"),
        ("int8-packed-tensor", "stack"),
        ("fp8-modelopt-64", "stack"),
        ("mxfp4-modelopt", "fuse"),
    ],
)
def test_experts_that_can_be_rewritten(scheme, layout, quantise, tmp_path):
    folder, twin = quantise(scheme)
    assert run(layout, folder, tmp_path / "joined", command="experts").returncode == 0
    assert_same_values(convert(tmp_path / "joined", "--outtype", "f32"), twin)


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        ("nf4", "bitsandbytes"),
        ("int8-bnb", "bitsandbytes"),
        ("mlx-4", "MLX"),
        ("auto-round", "AutoRound"),
        ("int8-modelopt-smooth", "ModelOpt"),
    ],
)
def test_experts_that_cannot_be_stacked_are_refused(scheme, name, quantise, tmp_path):
    done = run("stack", quantise(scheme)[0], tmp_path / "joined", command="experts")
    assert (done.returncode, name in done.stderr, (tmp_path / "joined").exists()) == (BAD_INPUT, True, False)
