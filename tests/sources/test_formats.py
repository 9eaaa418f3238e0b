"""A quantised checkpoint converts to exactly the tensors of its dequantised twin."""

import json

import numpy as np
import pytest
import torch

from fixtures.edit import editing_json, editing_tensors, fuse_experts, load_tensors, save_tensors, stack_experts
from fixtures.quantised import SCHEMES, block_fp8, int4
from tests.support.command import convert, refusal, run, run_process
from tests.support.files import read_keys, read_raw_tensors, read_tensors, read_types
from tests.support.runtime import MEDIAN_GATES, median_nmse, reference_logits, runtime_logits, tokens
from tests.support.twins import EXPERT, assert_same_values


@pytest.mark.parametrize("scheme", SCHEMES)
def test_f32_equals_the_twin(scheme, quantise, monkeypatch):
    monkeypatch.setattr("convert.write.pieces.PIECE_WEIGHTS", 5000)  # so that chunks end inside blocks
    monkeypatch.setattr("convert.sources.formats.gptq._BAND_WEIGHTS", 9000)
    monkeypatch.setattr("convert.sources.formats.gptq._MAPPED_BYTES", 2000)
    folder, twin = quantise(scheme)
    assert_same_values(convert(folder, "--outtype", "f32", "--strict"), twin)


def test_mixed_formats_give_the_values_of_their_twin(quantise):
    def scheme_of(name):
        return SCHEMES["mxfp4-deepseek" if ".experts." in name else "fp8-128"] if "_proj" in name else None

    folder, twin = quantise("fp8-128", scheme_of=scheme_of)
    assert_same_values(convert(folder, "--outtype", "f32"), twin)
    assert set(read_types(convert(folder)).values()) == {"F32", "BF16", "MXFP4"}


@pytest.mark.parametrize("layout", [stack_experts, fuse_experts])
@pytest.mark.parametrize("scheme", ["fp8-ragged", "fp8-ue8m0", "fp8-channel", "fp8-tensor", "int4", "mxfp4"])
def test_stacked_and_fused_experts(scheme, layout, quantise):
    folder, twin = quantise(block_fp8((48, 40)) if scheme == "fp8-ragged" else scheme)
    save_tensors(folder, layout(load_tensors(folder)))
    assert_same_values(convert(folder, "--outtype", "f32"), twin)


def test_fused_experts_that_were_scaled_as_one_matrix(quantise):
    folder, twin = quantise("fp8-128", scheme_of=lambda name: None)
    stored, decoded = fuse_experts(load_tensors(folder)), fuse_experts(load_tensors(folder))
    name = "model.layers.1.mlp.experts.gate_up_proj"
    experts, values = zip(*(SCHEMES["fp8-128"].quantise(expert.float()) for expert in stored[name]), strict=True)
    for suffix in ("", "_scale_inv"):
        stored[name + suffix] = torch.stack([expert["weight" + suffix] for expert in experts])
    save_tensors(folder, stored)
    save_tensors(twin, decoded | {name: torch.stack(values)})
    assert_same_values(convert(folder, "--outtype", "f32"), twin)


def test_int4_with_reordered_groups(quantise):
    folder, twin = quantise("int4")
    groups = torch.randperm(192, generator=torch.Generator().manual_seed(0)) // 32
    with editing_tensors(folder) as stored, editing_tensors(twin) as decoded:
        stored[f"{EXPERT}.weight_g_idx"] = groups.int()
        scales = stored[f"{EXPERT}.weight_scale"].float()
        decoded[f"{EXPERT}.weight"] = decoded[f"{EXPERT}.weight"] / scales.repeat_interleave(32, 1) * scales[:, groups]
    assert_same_values(convert(folder, "--outtype", "f32"), twin)
    assert read_types(convert(folder))["blk.1.ffn_up_exps.weight"] == "BF16"


def test_fp8_is_rounded_once_to_bf16_by_default(quantise):
    folder, twin = quantise("fp8-ragged")
    assert read_raw_tensors(convert(folder)) == read_raw_tensors(convert(twin, "--outtype", "bf16", name="twin.gguf"))


def test_fp8_as_q8_touches_only_what_was_fp8(quantise):
    folder, twin = quantise("fp8-128")
    path = convert(folder, "--fp8-as-q8")
    types, expected = read_types(path), read_raw_tensors(convert(twin, "--outtype", "q8_0", name="twin.gguf"))
    assert (types["token_embd.weight"], types["output.weight"], types["blk.1.ffn_gate_inp.weight"]) == (
        "BF16",
        "BF16",
        "F32",
    )
    for name in ("blk.0.attn_k_b.weight", "blk.1.ffn_up_exps.weight"):
        assert read_raw_tensors(path)[name] == expected[name]


@pytest.mark.parametrize("family", ["deepseek-v3", "llama"])
@pytest.mark.parametrize(
    ("scheme", "type_"), [("int4", "Q4_0"), ("int4-channel", "Q4_0"), ("mxfp4", "MXFP4"), ("mxfp4-deepseek", "MXFP4")]
)
def test_lossless_repacks_keep_the_values_and_run(scheme, type_, family, source, published, quantise):
    folder, twin = quantise(scheme, source if family == "deepseek-v3" else published("llama", torch.bfloat16))
    done = run(folder, "--outfile", folder.parent / "out-{ftype}.gguf", "--strict")
    path = folder.parent / f"out-{type_.lower()}.gguf"

    repacked = [name for name, found in read_types(path).items() if found == type_]
    assert set(repacked) == {name for name in read_types(path) if name.startswith("blk.") and is_row_wise_matrix(name)}
    assert_same_values(path, twin, repacked)
    assert f"repacked to {type_} losslessly" in done.stderr
    assert "llama-quantize" in done.stderr
    # ggml rounds activations to 8 bits for these types, as it does for Q8_0.
    assert median_nmse(runtime_logits(path, tokens()), reference_logits(twin, tokens())) < MEDIAN_GATES["q8_0"]


def is_row_wise_matrix(name):
    return not any(part in name for part in ("norm", "bias", "gate_inp", "k_b"))


@pytest.mark.parametrize("family", ["deepseek-v3", "deepseek-v2-lite", "llama"])
@pytest.mark.parametrize("scheme", ["nvfp4", "nvfp4-modelopt"])
def test_nvfp4_keeps_its_second_scale_where_the_runtime_applies_it(scheme, family, source, published, quantise):
    folder, twin = quantise(scheme, source if family == "deepseek-v3" else published(family, torch.bfloat16))
    path = convert(folder)

    found, expected = read_tensors(path), read_tensors(convert(twin, "--outtype", "f32", name="twin.gguf"))
    repacked = [name for name, type_ in read_types(path).items() if type_ == "NVFP4"]
    assert ("blk.1.attn_q.weight" if family == "llama" else "blk.1.ffn_up_exps.weight") in repacked
    for name in repacked:
        scaled = found[name] * found[name.replace(".weight", ".scale")][:, None, None]
        np.testing.assert_allclose(scaled.reshape(expected[name].shape), expected[name], rtol=3e-7, err_msg=name)
    assert read_keys(path)["general.file_type"] == 39
    assert median_nmse(runtime_logits(path, tokens()), reference_logits(twin, tokens())) < MEDIAN_GATES["q8_0"]


def test_an_explicit_type_dequantises(quantise):
    folder, _ = quantise("int4")
    assert set(read_types(convert(folder, "--outtype", "bf16")).values()) == {"F32", "BF16"}


def test_f32_scales_are_not_squeezed_into_q4_0(quantise):
    folder, _ = quantise(int4(torch.float32))
    assert "Q4_0" not in read_types(convert(folder)).values()


def test_a_scale_too_small_for_f16_draws_a_warning(quantise):
    folder, _ = quantise("int4")
    with editing_tensors(folder) as tensors:
        tensors[f"{EXPERT}.weight_scale"][3, 1] = 1.3e-7
    assert EXPERT in refusal(folder, "--strict")
    assert f"warning: {EXPERT}.weight_packed has scales that do not fit F16" in run(folder).stderr


@pytest.mark.parametrize(
    ("scheme", "suffix", "value"),
    [
        ("int4", "weight_scale", 1e5),
        ("int4", "weight_scale", float("nan")),
        ("mxfp4", "weight_scale", 255),
        ("nvfp4", "weight_scale", float("nan")),
        ("nvfp4", "weight_global_scale", 0),
        ("fp8-128", "weight", float("nan")),
        ("fp8-128", "weight_scale_inv", float("inf")),
        ("gptq-act-order", "g_idx", 99),
        ("nf4", "weight.absmax", float("nan")),
        ("nf4", "weight.quant_map", 7),
        ("nf4-double", "weight.nested_absmax", float("inf")),
        ("int8-bnb", "SCB", float("nan")),
        ("mlx-4", "biases", float("nan")),
    ],
)
def test_bad_values_are_refused(scheme, suffix, value, quantise):
    folder, _ = quantise(scheme)
    with editing_tensors(folder) as tensors:
        tensors[f"{EXPERT}.{suffix}"].view(-1)[-1] = value
    assert EXPERT in refusal(folder)


@pytest.mark.parametrize(
    ("scheme", "suffix"),
    [
        ("fp8-128", "weight_scale_inv"),
        ("int4", "weight_scale"),
        ("int4-asymmetric", "weight_zero_point"),
        ("nvfp4-modelopt", "weight_scale_2"),
        ("awq", "qzeros"),
        ("int8-groups", "weight_zero_point"),
        ("nf4-double", "weight.nested_absmax"),
        ("int8-bnb", "SCB"),
        ("mlx-4", "biases"),
    ],
)
@pytest.mark.parametrize("fault", ["missing", "misshapen"])
def test_a_bad_companion_is_refused(scheme, suffix, fault, quantise):
    folder, _ = quantise(scheme)
    with editing_tensors(folder) as tensors:
        companion = tensors.pop(f"{EXPERT}.{suffix}")
        if fault == "misshapen":
            tensors[f"{EXPERT}.{suffix}"] = torch.ones(7, 5, dtype=companion.dtype)
    assert f"{EXPERT}.{suffix}" in refusal(folder)


def test_a_block_size_that_contradicts_the_scales_is_refused(quantise):
    folder, _ = quantise("fp8-128")
    with editing_json(folder / "config.json") as config:
        config["quantization_config"]["weight_block_size"] = [64, 64]
    assert "64x64" in refusal(folder)


@pytest.mark.parametrize("place", ["text_config", "quantize_config.json"])
def test_settings_are_found_where_producers_put_them(place, quantise):
    folder, twin = quantise("gptq")
    config = json.loads((folder / "config.json").read_text())
    if place == "text_config":
        config = {"architectures": ["KimiK25ForConditionalGeneration"], "text_config": config}
    else:
        (folder / place).write_text(json.dumps(config.pop("quantization_config")))
    (folder / "config.json").write_text(json.dumps(config))
    assert_same_values(convert(folder, "--outtype", "f32"), twin)


def test_threads_may_load_their_first_kernels_at_the_same_time(quantise, tmp_path):
    """In a new process, NVFP4 has one thread import numba while another asks for one of its modules."""
    folder, _ = quantise("nvfp4-modelopt")
    assert run_process(folder, "--outfile", tmp_path / "out.gguf", "--threads", 2).returncode == 0
