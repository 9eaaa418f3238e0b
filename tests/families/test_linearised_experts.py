"""Stacks of experts that a quantising tool has turned into a linear layer for each expert give the same files."""

import re
import shutil
from functools import cache

import numpy as np
import pytest

from convert import InputError, calibrate, hf2gguf
from fixtures.edit import editing_tensors
from fixtures.families import RECIPES
from tests.calibration.texts import CONTEXT, write_letters
from tests.support.activations import read_mean_squares
from tests.support.command import run
from tests.support.files import read_raw_tensors

USUAL = "experts.{number}.{projection}_proj"
STACK = re.compile(
    r"(.*\.)(?:experts\.(gate_up|gate|up|down)_proj(_bias)?|experts\.mlp\.(w1|v1|w2)|(input|output)_linear\.weight"
    r"|(?<=\.moe\.)(gate|up|down)_proj\.weight)"
)
PROJECTION = {"w1": "gate", "v1": "up", "w2": "down", "input": "gate_up", "output": "down"}
OWN_NAME = {projection: name for name, projection in PROJECTION.items() if name[1].isdigit()}
GRANITE = {"gate_up": "input", "down": "output"}


def stacks(tensors, recipe):
    """Takes out each stack, and yields its block, projection and parameter, and its values as [experts, out, in]."""
    for match in filter(None, map(STACK.fullmatch, list(tensors))):
        block, projection, is_bias, *others = match.groups()
        values, other = tensors.pop(match.string), next(filter(None, others), None)
        projection = projection or PROJECTION.get(other, other)
        if recipe == "dbrx":
            values = values.unflatten(0, (RECIPES[recipe].config["ffn_config"]["moe_num_experts"], -1))
        is_transposed = recipe.startswith(("gpt-oss", "llama-4")) or (recipe, projection) == ("dbrx", "down")
        yield block, projection, "bias" if is_bias else "weight", values.mT if is_transposed and not is_bias else values


def linearise(folder, recipe, layout=USUAL, keeps_fused=False):
    with editing_tensors(folder) as tensors:
        found = list(stacks(tensors, recipe))
        assert found
        for block, projection, parameter, values in found:
            parts = {projection: values}
            if projection == "gate_up" and not keeps_fused:
                halves = (values[:, ::2], values[:, 1::2]) if recipe == "gpt-oss" else values.chunk(2, dim=1)
                parts = dict(zip(("gate", "up"), halves, strict=True))
            for part, stack in parts.items():
                for number, matrix in enumerate(stack):
                    names = {"projection": part, "dbrx": OWN_NAME.get(part), "granite": GRANITE.get(part)}
                    tensors[f"{block}{layout.format(number=number, **names)}.{parameter}"] = matrix
    return folder


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """A checkpoint's F32 tensors, and its importance matrix."""
    text = write_letters(tmp_path_factory.mktemp("text") / "text.txt", CONTEXT + 5)

    @cache
    def of(folder):
        out = tmp_path_factory.mktemp("out")
        hf2gguf(folder, out / "model.gguf", outtype="f32")
        calibrate(folder, text, outfile=out / "imatrix.gguf", context=CONTEXT, threads=1)
        return read_raw_tensors(out / "model.gguf"), read_mean_squares(out / "imatrix.gguf")

    return of


# A recipe, the name of an expert's layer, and whether gate and up stay one matrix.
LAYOUTS = [
    *((recipe, USUAL, False) for recipe in ("gpt-oss", "llama-4", "qwen3-vl-moe", "granite-moe", "gemma-4-moe")),
    ("dbrx", USUAL, False),
    ("step-3.7", USUAL, False),
    ("gpt-oss", "experts.experts.{number}.{projection}_proj", False),
    ("gpt-oss", USUAL, True),
    ("gemma-4-moe", USUAL, True),
    ("llama-4", USUAL, True),
    ("qwen3-vl-moe", "experts.{projection}_proj.{number}", False),
    ("granite-moe", "{granite}_linear.{number}", True),
    ("granite-moe", "{granite}_linear.experts.{number}", True),
    ("dbrx", "experts.mlp_experts.{number}.{dbrx}", False),
    ("dbrx", "experts.mlp.{dbrx}_linear.{number}", False),
]


@pytest.mark.parametrize(("recipe", "layout", "keeps_fused"), LAYOUTS)
def test_the_same_file_and_the_same_matrix(recipe, layout, keeps_fused, published, results, tmp_path):
    folder = linearise(shutil.copytree(published(recipe), tmp_path / "model"), recipe, layout, keeps_fused)

    (tensors, matrix), (twins_tensors, twins_matrix) = results(folder), results(published(recipe))

    assert tensors == twins_tensors
    assert matrix.keys() == twins_matrix.keys()
    for name, (means, counts) in matrix.items():
        np.testing.assert_allclose(means, twins_matrix[name][0], rtol=1e-4, err_msg=name)
        np.testing.assert_array_equal(counts, twins_matrix[name][1], err_msg=name)


def test_a_missing_tensor_goes_by_its_own_name(published, tmp_path):
    folder = linearise(shutil.copytree(published("gpt-oss"), tmp_path / "model"), "gpt-oss")
    with editing_tensors(folder) as tensors:
        del tensors["model.layers.1.mlp.experts.0.gate_proj.weight"]

    with pytest.raises(InputError, match=r"missing: model\.layers\.1\.mlp\.experts\.0\.gate_proj\.weight"):
        hf2gguf(folder, dry_run=True)


@pytest.mark.parametrize("recipe", ["gpt-oss", "llama-4", "dbrx"])
def test_they_are_not_fused_into_what_nothing_loads(recipe, published, tmp_path):
    folder = linearise(shutil.copytree(published(recipe), tmp_path / "model"), recipe)
    done = run("fuse", folder, tmp_path / "fused", command="experts")
    assert (done.returncode, "transposed" in done.stderr, (tmp_path / "fused").exists()) == (3, True, False)
