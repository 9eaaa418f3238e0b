"""Settings and scales that outlive the codes which they belonged to, and schemes that cannot be read."""

import json

import pytest
import torch

from convert.sources.formats.settings import read_settings
from fixtures.edit import editing_json, editing_tensors, load_tensors, save_tensors
from fixtures.quantised import SCHEMES, Scheme, int4, int8
from tests.support.command import convert, refusal, run
from tests.support.files import read_raw_tensors, read_tensors
from tests.support.twins import EXPERT, assert_same_values

UNREADABLE = {
    "hqq": {"quant_method": "hqq"},
    "exl2": {"quant_method": "exl2", "bits": 4.25, "format": {"calibration": 1}},
    "no quant_method": {"zero_point": True},
    "marlin": {"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"},
    "gemv": {"quant_method": "awq", "bits": 4, "version": "GEMV"},
    "W4A8_AWQ": {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"},
    "float6": int4(type="float", num_bits=6).config,
    "sparse-bitmask": int4().config | {"sparsity_config": {"format": "sparse-bitmask"}},
    "mx_int": {"quant_method": "auto-round", "extra_config": {"lm_head": {"data_type": "mx_int"}}},
    "group_size": {"quant_method": "gptq", "group_size": "many"},
}


def declare(folder, settings):
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] = settings


def test_any_config_beside_floats_draws_a_note(model):
    expected, path = read_raw_tensors(convert(model)), model.parent / "stale.gguf"
    for settings in [*UNREADABLE.values(), {"load_in_8bit": True}, SCHEMES["nf4"].config, SCHEMES["mlx-4"].config]:
        declare(model, settings)
        done = run(model, "--outfile", path, "--strict")
        assert "is ignored, since no weight is stored quantised" in done.stderr, settings
        assert read_raw_tensors(path) == expected
        path.unlink()


def test_a_table_of_indices_is_not_taken_for_codes(published, quantise):
    folder, twin = quantise(Scheme(None, UNREADABLE["hqq"]), published("deepseek-v4"), lambda name: None)
    with editing_tensors(folder) as tensors:
        tensors |= {name: tensor.int() for name, tensor in tensors.items() if tensor.dtype == torch.int64}
    assert_same_values(convert(folder, "--outtype", "f32"), twin)


def test_codes_of_other_schemes_are_refused_by_name(quantise):
    folder, _ = quantise("mxfp4")
    for name, settings in UNREADABLE.items():
        declare(folder, settings)
        assert name in refusal(folder)


@pytest.mark.parametrize(
    ("scheme", "changes", "message"),
    [
        ("auto-round-5", {"quant_method": "gptq"}, "5-bit gptq"),
        ("gptq-3-v2", {"checkpoint_format": "gptq", "meta": {"quantizer": "gptqmodel:1.7.4"}}, "GPTQModel's 3-bit"),
    ],
)
def test_widths_that_producers_pack_differently_are_refused(scheme, changes, message, quantise):
    folder, _ = quantise(scheme, scheme_of=lambda name: SCHEMES[scheme] if name.startswith(EXPERT) else None)
    declare(folder, SCHEMES[scheme].config | changes)
    assert message in refusal(folder)


@pytest.mark.parametrize(
    "scheme", ["fp8-128", "fp8-ue8m0", "int4-asymmetric", "int8", "nvfp4", "awq", "nf4-double", "int8-bnb", "mlx-4"]
)
def test_companions_beside_floats_are_left_out(scheme, quantise):
    folder, twin = quantise(scheme)
    companions = {
        name: each for name, each in load_tensors(folder).items() if not name.endswith(("_packed", "qweight"))
    }
    amax = {f"{EXPERT}.{kind}_quantizer._amax": torch.ones(()) for kind in ("weight", "input")}
    save_tensors(folder, companions | amax | load_tensors(twin))
    done = run(folder, "--outfile", folder.parent / "out.gguf", "--outtype", "f32", "--strict")
    assert "scales left beside float weights" in done.stderr
    assert_same_values(folder.parent / "out.gguf", twin)


@pytest.mark.parametrize("scheme", ["fp8-128", "fp8-ue8m0", "fp8-tensor", "int8-groups", "int8-bnb"])
def test_codes_that_were_cast_to_floats_get_their_scales(scheme, quantise):
    folder, twin = quantise(scheme)
    with editing_tensors(folder) as tensors:
        tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items() if name.endswith(".weight")}
    assert "cast to floats without their scales" in refusal(folder, "--strict")
    assert_same_values(convert(folder, "--outtype", "f32"), twin)


@pytest.mark.parametrize(
    "settings",
    [
        int8().config | {"transform_config": {"config_groups": {"R1": {}}}},
        {"quant_method": "auto-round", "rotation_config": {"block_size": 32}},
        {"quant_method": "quark", "algo_config": [{"name": "rotation"}]},
    ],
)
def test_rotated_floats_are_refused(settings, model):
    declare(model, settings)
    assert f"rotations ({list(settings)[-1]})" in refusal(model)


def test_floats_that_bitnet_would_round_are_refused(model):
    declare(model, {"quant_method": "bitnet", "quantization_mode": "online"})
    assert "bitnet" in refusal(model)


@pytest.mark.parametrize("scheme", ["int4", "int4-asymmetric", "nvfp4"])
def test_floats_that_compressed_tensors_would_round_are_refused(scheme, quantise, source):
    folder, twin = quantise(scheme)
    scales = {name: each for name, each in load_tensors(folder).items() if not name.endswith("_packed")}
    declare(folder, SCHEMES[scheme].config | {"quantization_status": "frozen"})
    save_tensors(folder, scales | load_tensors(twin))  # which are rounded already
    assert_same_values(convert(folder, "--outtype", "f32", "--strict"), twin)
    save_tensors(folder, scales | load_tensors(source))
    assert "rounds to 4 bits as the model runs" in refusal(folder)


def test_smoothed_floats_are_refused(model):
    with editing_tensors(model) as tensors:
        tensors[f"{EXPERT}.input_quantizer._pre_quant_scale"] = tensors[f"{EXPERT}.weight"][0].abs()
    assert "_pre_quant_scale scales the input" in refusal(model)


def test_the_facts_in_stored_fingerprints_stay_as_they_are(tmp_path):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "dynamic": {"+:.*up_proj": {"group_size": 32}}}
    assert json.dumps(read_settings({"quantization_config": settings}, tmp_path).facts()) == (
        '{"method": "gptq", "blocks": [], "groups": [128], "needs_zero_points": false, '
        '"zeros_are_decremented": true, "zeros_borrow": false}'
    )


@pytest.mark.parametrize("cast", [lambda codes: codes.round(), lambda codes: codes.to(torch.float8_e4m3fn).float()])
def test_codes_that_were_cast_and_have_lost_their_scales(cast, model):
    with editing_tensors(model) as tensors:
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[name] = cast(tensors[name].float() / tensors[name].abs().max() * 127).half()
    with editing_json(model / "config.json") as config:
        config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    assert "their scales are gone" in refusal(model)


def test_cast_codes_that_begin_with_rows_of_zeros(model):
    name = "model.layers.0.mlp.down_proj.weight"
    with editing_tensors(model) as tensors:
        codes = tensors[name] = (tensors[name].float() / tensors[name].abs().max() * 127).round()
        codes[:50] = 0
        tensors[f"{name}_scale"] = torch.full((len(codes), 1), 0.25)
    written = read_tensors(convert(model, "--outtype", "f32"))["blk.0.ffn_down.weight"]
    assert (written == codes.numpy() / 4).all()
