"""Qwen3-VL is published with its fused experts as [in, out], and transformers saves them as [out, in]."""

import shutil

from fixtures.adapters import write_adapter
from fixtures.edit import editing_tensors
from fixtures.families import RECIPES
from tests.support.command import convert, refusal, run
from tests.support.files import read_raw_tensors
from tests.support.runtime import F32_GATE, nmse, reference_logits, runtime_logits, tokens

RECIPE = RECIPES["qwen3-vl-moe"]


def transposed(folder):
    with editing_tensors(folder) as tensors:
        tensors |= {name: tensor.mT for name, tensor in tensors.items() if ".experts." in name}
    return folder


def test_both_layouts_give_one_file(published, tmp_path):
    saved = shutil.copytree(published(RECIPE.name), tmp_path / "saved")
    folder = transposed(shutil.copytree(saved, tmp_path / "published"))
    settings = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    write_adapter(saved, tmp_path / "adapter", model_class=RECIPE.model_class, **settings)

    path = convert(folder, "--outtype", "f32")

    assert nmse(runtime_logits(path, tokens()), reference_logits(folder, tokens(), RECIPE.model_class)) < F32_GATE
    tuned = [convert(each, "--lora", tmp_path / "adapter", name=f"{each.name}.gguf") for each in (saved, folder)]
    assert read_raw_tensors(tuned[0]) == read_raw_tensors(tuned[1])


def test_a_square_projection_is_refused(tmp_path):
    assert "square" in refusal(transposed(RECIPE.publish(tmp_path / "model", moe_intermediate_size=64)))


def test_the_layout_of_experts_is_not_rewritten_wrongly(published, tmp_path):
    folder = transposed(shutil.copytree(published(RECIPE.name), tmp_path / "published"))
    done = run("split", folder, tmp_path / "split", command="experts")
    assert (done.returncode, "transposed" in done.stderr) == (3, True)
