"""MiMo-V2.5 as it is published: a fused `qkv_proj` in FP8, beside towers."""

import shutil

import pytest
import torch

from convert import InputError, calibrate, hf2gguf
from fixtures.edit import editing_json, editing_tensors
from fixtures.families import RECIPES
from tests.calibration.texts import CONTEXT, write_letters
from tests.support.files import read_raw_tensors

RECIPE = RECIPES["mimo-v2.5"]
BLOCK = 32


def test_each_shard_has_its_own_blocks_of_scales(published, tmp_path):
    folder, twin = (shutil.copytree(published(RECIPE.name), tmp_path / name) for name in ("packed", "twin"))
    generator = torch.Generator().manual_seed(0)
    with editing_tensors(folder) as packed, editing_tensors(twin) as floats:
        # Shards of 360 rows have more blocks than the whole matrix would, and those of 504 just as many.
        for name in [name for name in floats if "qkv_proj" in name]:
            height = len(floats[name]) // 2
            codes = torch.randn(2, height, 128, generator=generator).to(torch.float8_e4m3fn)
            scales = torch.rand(2, -(-height // BLOCK), 4, generator=generator) / 5
            spread = scales.repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2)[:, :height]
            packed[name], packed[f"{name}_scale_inv"] = codes.flatten(0, 1), scales.flatten(0, 1)
            floats[name] = (codes.float() * spread).flatten(0, 1)
        for name in (
            "visual.merger.ln_q",
            "speech_embeddings.0",
            "audio_encoder.projection.mlp.0",
            "model.mtp.layers.0.enorm",
        ):
            packed[f"{name}.weight"] = torch.ones(8)
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
        del config["tp_size"]

    (ours,), (expected,) = (hf2gguf(each, outtype="f32", strict=True).paths for each in (folder, twin))

    assert read_raw_tensors(ours) == read_raw_tensors(expected)


def test_floats_do_not_tell_the_order_of_rows(published, tmp_path):
    result = hf2gguf(RECIPE.publish(tmp_path / "model", tp_size=None))

    (warning,) = result.warnings
    assert '"tp_size": 2 or "tp_size": 1' in warning
    assert read_raw_tensors(result.paths[0]) == read_raw_tensors(
        hf2gguf(published(RECIPE.name), tmp_path / "m.gguf").paths[0]
    )


@pytest.mark.parametrize("changes", [{"add_full_attention_sink_bias": True}, {"swa_num_key_value_heads": 3}])
def test_what_transformers_layers_cannot_run_is_not_calibrated(changes, tmp_path):
    folder = RECIPE.publish(tmp_path / "model", tp_size=1, **changes)
    with pytest.raises(InputError, match=f"MiMoV2ForCausalLM cannot be run.*{next(iter(changes))}"):
        calibrate(folder, write_letters(tmp_path / "text.txt", 2 * CONTEXT), tmp_path, context=CONTEXT)


def test_experts_in_mxfp4_under_the_method_fp8(published, tmp_path):
    folder, twin = (shutil.copytree(published(RECIPE.name), tmp_path / name) for name in ("packed", "twin"))
    generator = torch.Generator().manual_seed(0)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    with editing_tensors(folder) as packed, editing_tensors(twin) as floats:
        for name in [name for name in floats if ".experts." in name]:
            rows, columns = floats[name].shape
            codes = torch.randint(1, 8, (rows, columns), generator=generator, dtype=torch.uint8)
            exponents = torch.randint(120, 124, (rows, columns // BLOCK), generator=generator, dtype=torch.uint8)
            packed[name], packed[f"{name}_scale"] = codes[:, ::2] | codes[:, 1::2] << 4, exponents
            floats[name] = magnitudes[codes.long()] * torch.exp2(exponents - 127.0).repeat_interleave(BLOCK, 1)
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8", "store_dtype": "mxfp4", "mxfp4_block_size": BLOCK}

    (ours,), (expected,) = (hf2gguf(each, outtype="f32", strict=True).paths for each in (folder, twin))

    assert any(".experts." in name for name in packed)
    assert read_raw_tensors(ours) == read_raw_tensors(expected)
