"""`--lora` merges factors on the tower as PEFT does."""

import numpy as np
import pytest
import torch

from convert import InputError, hf2gguf, verify
from fixtures.adapters import rewrite, write_adapter
from fixtures.edit import editing_tensors
from tests.support.files import read_raw_tensors, read_tensors

ADAPTERS = {
    # `proj` finds the convolution of the patches too.
    "convolution": ("qwen3-vl", {"target_modules": ["qkv", "proj", "q_proj"], "modules_to_save": ["merger"]}),
    "dora": ("glm-4.5v", {"target_modules": r".*visual.*(qkv|merger\.proj|downsample)", "use_dora": True}),
    "embedding": ("qwen3.5", {"target_modules": ["pos_embed", "linear_fc1"]}),
    "fused-on-disk": ("kimi-k2.5", {"target_modules": r".*(vision_tower.*(_proj|fc\d)|in_proj)"}),
    "within-clamps": ("gemma-4", {"target_modules": ["linear", "embedding_projection"]}),
    "image-break": ("mistral-4", {"target_modules": ["k_proj", "embed_tokens", "linear_1", "patch_conv"]}),
}


@pytest.mark.parametrize(("name", "settings"), ADAPTERS.values(), ids=ADAPTERS)
def test_the_projector_of_the_model_that_peft_merges(name, settings, multimodal, own_copy, tmp_path):
    case, adapter, merged = multimodal(name), tmp_path / "adapter", own_copy(name)
    model = write_adapter(case.folder, adapter, model_class=case.recipe.text.model_class, **settings)
    model.merge_and_unload().save_pretrained(merged, save_original_format=False)

    (found,) = hf2gguf(case.folder, tmp_path / "found.gguf", mmproj=True, outtype="f32", lora=[adapter]).paths
    (expected,) = hf2gguf(merged, tmp_path / "expected.gguf", mmproj=True, outtype="f32").paths

    assert read_raw_tensors(expected) != read_raw_tensors(case.projector)
    tensors = read_tensors(found)
    for key, tensor in read_tensors(expected).items():
        np.testing.assert_allclose(tensors[key], tensor, atol=2e-6, err_msg=key)
    assert verify(found, case.folder, lora=[adapter]).ok
    assert not verify(found, case.folder).ok


def test_factors_under_moonshots_names_with_a_scale(multimodal, own_copy, tmp_path):
    case, adapter, merged = multimodal("kimi-k2.5"), tmp_path / "adapter", own_copy("kimi-k2.5")
    write_adapter(case.folder, adapter, model_class=case.recipe.text.model_class, target_modules=["fc1"])
    module, generator = "vision_tower.encoder.blocks.1.wqkv", torch.Generator().manual_seed(0)
    a, b = torch.randn(4, 64, generator=generator), torch.randn(192, 4, generator=generator)
    rewrite(
        adapter,
        lambda _: {
            f"base_model.model.{module}.lora_{side}.weight": each for side, each in zip("AB", (a, b), strict=True)
        },
    )
    with editing_tensors(merged) as tensors:
        tensors[f"{module}.weight"] += 0.5 * 6 / 4 * b @ a

    found = hf2gguf(case.folder, tmp_path / "found.gguf", mmproj=True, outtype="f32", lora=[(adapter, 0.5)])
    expected = hf2gguf(merged, tmp_path / "expected.gguf", mmproj=True, outtype="f32")

    key = "v.blk.1.attn_qkv.weight"
    np.testing.assert_allclose(read_tensors(*found.paths)[key], read_tensors(*expected.paths)[key], atol=1e-5)


def test_an_adapter_on_only_one_of_the_two_models(multimodal, tmp_path):
    case = multimodal("mistral-3")
    for part, modules in {"text": r".*language_model.*o_proj", "tower": r".*vision_tower.*o_proj"}.items():
        write_adapter(case.folder, tmp_path / part, model_class=case.recipe.text.model_class, target_modules=modules)

    unchanged = hf2gguf(case.folder, tmp_path, mmproj=True, outtype="f32", lora=[tmp_path / "text"])
    changed = hf2gguf(case.folder, tmp_path, mmproj=True, outtype="f32", lora=[tmp_path / "tower"])

    assert "nothing on the tower" in unchanged.notes[0]
    assert read_raw_tensors(*unchanged.paths) == read_raw_tensors(case.projector) != read_raw_tensors(*changed.paths)
    with pytest.raises(InputError, match="--mmproj"):
        hf2gguf(case.folder, tmp_path, lora=[tmp_path / "tower"])
    with pytest.raises(InputError, match="is not in the base's tower"):
        hf2gguf(multimodal("qwen3.5").folder, tmp_path, mmproj=True, lora=[tmp_path / "tower"])
