"""Checkpoints whose modules differ in their widths, groups or modes."""

import json
import shutil

import numpy as np
import pytest
import torch

from fixtures.edit import editing_json, editing_tensors, load_tensors, save_tensors, stack_experts
from fixtures.families import RECIPES
from fixtures.mlx import resave
from fixtures.quantised import SCHEMES, Scheme, int4
from fixtures.quantised.columnar import auto_round, gptq
from fixtures.quantised.mlx import mlx
from tests.support.command import convert, refusal
from tests.support.files import read_types
from tests.support.twins import EXPERT, assert_same_values

GROUPS = {
    "group_0": int4(num_bits=8, group_size=16).config["config_groups"]["group_0"],
    "group_1": int4().config["config_groups"]["group_0"],
}
# The scheme of the attention's outputs, that of the other projections, and what the config says of the first.
MIXES = {
    "gptq": (gptq(64, bits=8), gptq(), {"dynamic": {r"+:.*\.o_proj": {"bits": 8, "group_size": 64}, "-:.*gate$": {}}}),
    "auto-round": (
        auto_round(bits=3, group=16),
        auto_round(),
        {"extra_config": {".*o_proj.*": {"bits": 3, "group_size": 16}, "lm_head": {"bits": 16, "data_type": "fp"}}},
    ),
    # The same shapes of codes per scale, so that only weight_shape tells them apart.
    "compressed-tensors": (int4(num_bits=8, group_size=16), int4(), {"config_groups": GROUPS}),
    "auto-round-mxfp4": (
        SCHEMES["fp8-e8m0"],
        SCHEMES["mxfp4"],
        {"quant_method": "auto-round", "packing_format": "auto_round:llm_compressor", "config_groups": {}},
    ),
}


@pytest.mark.parametrize("mix", MIXES)
def test_some_modules_have_another_width(mix, quantise):
    special, usual, additions = MIXES[mix]
    folder, twin = quantise(
        Scheme(None, usual.config | additions),
        scheme_of=lambda name: special if "o_proj" in name else usual if "_proj" in name else None,
    )
    assert_same_values(convert(folder, "--outtype", "f32", "--strict"), twin)


def test_early_auto_round_names_only_a_backend(quantise):
    scheme = auto_round("auto_round")
    config = {"quant_method": "intel/auto-round", "backend": "auto_round:exllamav2", "bits": 4, "group_size": 32}
    folder, twin = quantise(Scheme(scheme.quantise, config))
    assert_same_values(convert(folder, "--outtype", "f32"), twin)


def test_gptqmodel_borrows_between_8_bit_zeros(quantise):
    scheme = gptq(bits=8, version=2)
    folder, twin = quantise(scheme)
    with editing_tensors(folder) as stored, editing_tensors(twin) as decoded:
        zeros = stored[f"{EXPERT}.qzeros"]
        decoded[f"{EXPERT}.weight"][0, :32] += (zeros[0, 0] & 0xFF) * stored[f"{EXPERT}.scales"][0, 0].float()
        zeros[0, 0] &= ~0xFF
        stored |= {name: tensor - 0x01010101 for name, tensor in stored.items() if name.endswith("qzeros")}
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] |= {"checkpoint_format": "gptq", "meta": {"quantizer": ["gptqmodel:2.0.0"]}}
    assert_same_values(convert(folder, "--outtype", "f32"), twin)


@pytest.mark.parametrize("prefix", ["", "language_model."])
def test_a_mixed_mlx_recipe(prefix, quantise):
    # 2 bits in groups of 64 have the shapes of 4 bits in groups of 32, so only the config tells them apart.
    listed = {"model.embed_tokens": mlx(2, 64), "lm_head": mlx(6, 64), "model.layers.1.mlp.gate": mlx(8, 64)}
    unlisted = {"model.layers.0.mlp.down_proj": mlx(8), "model.layers.0.mlp.up_proj": SCHEMES["mlx-mxfp4"]}
    config = mlx().config | {prefix + name: each.config for name, each in listed.items()} | {"model.norm": False}

    def scheme_of(name):
        return (listed | unlisted).get(name.removesuffix(".weight"), mlx() if "_proj" in name else None)

    folder, twin = quantise(Scheme(None, config), scheme_of=scheme_of)
    save_tensors(folder, {prefix + name: tensor for name, tensor in stacked_by_mlx(load_tensors(folder)).items()})
    assert_same_values(convert(folder, "--outtype", "f32", "--strict"), twin)
    assert read_types(convert(folder))["blk.0.ffn_up.weight"] == "MXFP4"


@pytest.mark.parametrize(
    ("family", "sizes", "module"),
    [
        ("deepseek-v3", {"qk_nope_head_dim": 32, "kv_lora_rank": 64}, "self_attn.embed_q"),
        ("qwen3-moe", {"tie_word_embeddings": True}, "mlp.gate"),
    ],
)
def test_models_that_mlx_lm_quantised(family, sizes, module, tmp_path):
    import mlx.core as mx

    source = RECIPES[family].publish(tmp_path / "source", hidden_size=128, moe_intermediate_size=64, **sizes)
    folder = resave(source, tmp_path / "model", quantise={"group_size": 32, "bits": 5})
    settings = json.loads((folder / "config.json").read_text())["quantization"]
    arrays = mx.load(str(folder / "model.safetensors"))
    modules = {name.removesuffix(".scales") for name in arrays if name.endswith(".scales")}
    assert modules > {"model.embed_tokens", "model.layers.1.mlp.switch_mlp.down_proj", f"model.layers.1.{module}"}
    for name in modules:
        parts, own = (
            [arrays.pop(f"{name}.{part}") for part in ("weight", "scales", "biases")],
            settings.get(name, settings),
        )
        arrays[f"{name}.weight"] = mx.dequantize(*parts, group_size=own["group_size"], bits=own["bits"])
    twin = shutil.copytree(folder, tmp_path / "twin", ignore=shutil.ignore_patterns("*.safetensors*"))
    mx.save_safetensors(str(twin / "model.safetensors"), arrays, {"format": "mlx"})
    assert_same_values(convert(folder, "--outtype", "f32", "--strict"), twin)


def stacked_by_mlx(tensors):
    suffixed = {
        name.replace("proj.", "proj.weight.") if ".experts." in name else name: tensor
        for name, tensor in tensors.items()
    }
    return stack_experts(suffixed, "{block}.switch_mlp.{projection}_proj{suffix}")


def test_mlx_nvfp4_with_a_scale_for_each_expert(quantise):
    import mlx.core as mx
    from mlx_lm.models.switch_layers import SwitchLinear

    folder, twin = quantise("mlx-nvfp4", scheme_of=lambda name: None)
    stored, module = stacked_by_mlx(load_tensors(folder)), "model.layers.1.mlp.switch_mlp.up_proj"
    layer = SwitchLinear(64, 64, 1, bias=False)
    layer.weight = mx.array(stored[f"{module}.weight"].float().numpy())
    layer = layer.to_quantized(16, 4, "nvfp4", global_scale=True)
    values = [
        mx.dequantize(codes, scales, mode="nvfp4", global_scale=peak, dtype=mx.float32)
        for codes, scales, peak in zip(layer.weight, layer.scales, layer.global_scale, strict=True)
    ]
    save_tensors(twin, stored | {f"{module}.weight": torch.tensor(np.array(values))})
    parts = ("weight", "scales", "global_scale")
    save_tensors(folder, stored | {f"{module}.{part}": torch.tensor(np.array(layer[part])) for part in parts})
    assert_same_values(convert(folder, "--outtype", "f32"), twin)


def test_mlx_needs_its_settings(quantise):
    folder, _ = quantise("mlx-4")
    with editing_json(folder / "config.json") as config:
        config["quantization"][EXPERT] = {"bits": 3, "group_size": 32}
    assert f"{EXPERT}.scales" in refusal(folder)
    with editing_json(folder / "config.json") as config:
        del config["quantization"], config["quantization_config"]
    assert "no quantization section" in refusal(folder)
