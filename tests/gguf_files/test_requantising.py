"""`gguf2gguf` with a type gives the checkpoint's tensors, and for other architectures llama-quantize's types."""

import ctypes
from pathlib import Path

import distributed
import gguf
import llama_cpp
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind

from convert import UsageError, gguf2gguf, hf2gguf
from convert.tensor_types import PRESETS
from fixtures.families import RECIPES
from tests.support.files import read_keys, read_raw_tensors, read_tensors, read_types
from tests.support.gguf_bytes import noise, write_gguf
from tests.support.quantising import llama_quantize_types, random_entries, write_gguf_imatrix


def types_of(result):
    return {tensor.name: tensor.type for tensor in result.tensors}


@pytest.mark.parametrize("name", RECIPES)
def test_bf16_gives_the_file_that_the_checkpoint_gives(name, published, tmp_path):
    folder = published(name, torch.bfloat16)
    bf16 = hf2gguf(folder, tmp_path / "bf16.gguf")
    imatrix = write_gguf_imatrix(tmp_path / "imatrix.gguf", random_entries(bf16.tensors))
    for options in ({"outtype": "q4_k_m"}, {"outtype": "q4_0", "imatrix": imatrix}):
        (direct,) = hf2gguf(folder, tmp_path / "direct.gguf", **options).paths
        (indirect,) = gguf2gguf(bf16.paths[0], tmp_path / "indirect.gguf", **options).paths
        assert direct.read_bytes() == indirect.read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        {"outtype": "q8_0"},
        {"outtype": "mxfp4_moe"},
        {"outtype": "q3_k_m", "recipe": "moe"},
        {"outtype": "q5_0", "pure": True, "output_tensor_type": "q8_0", "token_embedding_type": "f16"},
        {"outtype": "q4_1", "tensor_type": ["attn_q=q5_1", "ffn_down=bf16"]},
    ],
    ids=lambda options: options["outtype"],
)
def test_the_options_for_types_mean_the_same(options, file, model, tmp_path):
    (direct,) = hf2gguf(model, tmp_path / "direct.gguf", model_name="Tiny", **options).paths
    assert gguf2gguf(file, **options).paths[0].read_bytes() == direct.read_bytes()


def test_a_cluster_gives_the_same_files(file, tmp_path):
    options = {"outtype": "q5_0", "split_max_tensors": 30}
    settings = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=1, processes=False, **settings) as cluster:
        paths = gguf2gguf(file, tmp_path / "far.gguf", scheduler=cluster.scheduler_address, **options).paths
    assert [each.read_bytes() for each in paths] == [each.read_bytes() for each in gguf2gguf(file, **options).paths]


SHAPES = {
    "attn_norm.weight": (256,),
    "attn_qkv.weight": (2, 256),
    "attn_output.weight": (2, 256),
    "ffn_up.weight": (2, 256),
    "ffn_up.bias": (2, 256),
    "ffn_down.weight": (2, 256),
    "ffn_gate_inp.weight": (2, 256),
    "ssm_conv1d.weight": (2, 256),
    "time_mix_w1.weight": (2, 256),
    "ssm_in.weight": (2, 96),
    "ssm_x.weight": (2, 40),
    "ssm_out.weight": (1, 256),
    "indexer.proj.weight": (2, 256),
}


@pytest.mark.parametrize(("architecture", "layers"), [("falcon", 32), ("olmo", 80), ("gpt2", 9), ("openelm", 9)])
def test_other_architectures_get_llama_quantizes_types(architecture, layers, tmp_path):
    def per_layer(number):
        return (Kind.ARRAY, (Kind.INT32, [number] * layers)) if architecture == "openelm" else (Kind.UINT32, number)

    keys = {
        "block_count": (Kind.UINT32, layers),
        "context_length": (Kind.UINT32, 64),
        "embedding_length": (Kind.UINT32, 256),
        "attention.head_count": per_layer(8),
        "attention.head_count_kv": per_layer(2),
        "attention.layer_norm_epsilon": (Kind.FLOAT32, 1e-5),
        "attention.layer_norm_rms_epsilon": (Kind.FLOAT32, 1e-5),
    }
    shapes = dict.fromkeys(("token_embd.weight", "position_embd.weight", "output.weight"), (2, 256))
    shapes |= {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in SHAPES.items()}
    tensors = {name: noise(*shape) for name, shape in shapes.items()}
    keys = {f"{architecture}.{key}": each for key, each in keys.items()}
    source = write_gguf(tmp_path / "in.gguf", keys, tensors, architecture)
    presets = [each for each in PRESETS if each.startswith(("q3", "q4_k", "q5_k", "iq3_x", "iq4_x"))]
    for preset in presets if architecture == "falcon" else ("q4_k_m", "iq3_xs"):
        if expected := llama_quantize_types(source, preset):
            assert types_of(gguf2gguf(source, outtype=preset, dry_run=True)) == expected, preset


def test_quantising_again_needs_the_flag_and_keeps_what_has_its_type(file, tmp_path):
    (q8_0,) = gguf2gguf(file, outtype="q8_0").paths
    with pytest.raises(UsageError, match="--allow-requantize"):
        gguf2gguf(q8_0, outtype="q5_0")
    assert gguf2gguf(q8_0, tmp_path / "same.gguf", outtype="q8_0").paths[0].read_bytes() == q8_0.read_bytes()
    (again,) = gguf2gguf(q8_0, tmp_path / "again.gguf", tensor_type="ffn_up=q5_0", allow_requantize=True).paths
    before, after = read_raw_tensors(q8_0), read_raw_tensors(again)
    assert {name for name in before if before[name] != after[name]} == {name for name in before if "ffn_up" in name}


def test_the_keys_on_quantising_follow_the_tensors(file, tmp_path):
    entries = random_entries(gguf2gguf(file, outtype="f16", dry_run=True).tensors)
    (guided,) = gguf2gguf(file, outtype="q4_1", imatrix=write_gguf_imatrix(tmp_path / "first.gguf", entries)).paths
    (copy,) = gguf2gguf(guided, tmp_path / "copy.gguf", output_tensor_type="f16").paths
    assert read_keys(copy) == read_keys(guided)
    assert read_keys(copy)["quantize.imatrix.file"] == "first.gguf"
    (floats,) = gguf2gguf(guided, tmp_path / "floats.gguf", outtype="bf16").paths
    assert read_keys(floats) == read_keys(file)
    (pinned,) = gguf2gguf(file, outtype="q8_0", override_kv={"general.file_type": 15}).paths
    assert read_keys(pinned)["general.file_type"] == 15


# The weights in a block, and its bytes.
BLOCKS = {int(type_): sizes for type_, sizes in gguf.GGML_QUANT_SIZES.items() if sizes[0] > 1} | {
    42: (64, 18),
    43: (1, 1),
}
NAMES = {int(type_): type_.name for type_ in Type} | {42: "Q2_0", 43: "F8_E4M3"}


def ggml_decode(raw, number):
    library = ctypes.CDLL(str(next((Path(llama_cpp.__file__).parent / "lib").glob("*ggml-base.*"))))
    name = NAMES[number].lower().replace("_k", "_K")
    out = np.empty(raw.size // BLOCKS[number][1] * BLOCKS[number][0], np.float32)
    getattr(library, f"dequantize_row_{name}")(raw.ctypes, out.ctypes, ctypes.c_int64(out.size))
    return out


@pytest.mark.parametrize("number", sorted(BLOCKS.keys() - {Type.Q8_1, Type.Q8_K}), ids=NAMES.get)
def test_each_type_dequantises_as_in_ggml(number, tmp_path):
    weights, size = BLOCKS[number]
    blocks = np.random.default_rng(0).integers(0, 256, (4096, size), np.uint8)
    is_sound = (np.abs(ggml_decode(blocks, number)) < 1e30).reshape(len(blocks), -1).all(axis=1)
    raw = blocks[is_sound][: 1024 // weights]
    source = write_gguf(tmp_path / "in.gguf", tensors={"a.weight": (number, (4, 256), raw.tobytes())})
    (path,) = gguf2gguf(source, outtype="f32").paths
    np.testing.assert_allclose(read_tensors(path)["a.weight"].ravel(), ggml_decode(raw, number), rtol=1e-6)
    assert gguf2gguf(source, tmp_path / "copy.gguf", strict=True).paths[0].read_bytes() == source.read_bytes()

    is_nan = np.isnan(ggml_decode(blocks, number)).reshape(len(blocks), -1).any(axis=1)
    if is_nan.any():
        raw[-1] = blocks[is_nan][0]
        write_gguf(source, tensors={"a.weight": (number, (4, 256), raw.tobytes())})
        assert gguf2gguf(source, tmp_path / "copy.gguf").warnings


@pytest.mark.parametrize("architecture", ["qwen3moe", "gemma4"])
def test_nvfp4_takes_its_scales_in_unless_they_are_weights(architecture, tmp_path):
    raw, scales = np.random.default_rng(0).integers(0, 120, (3, 2, 36), np.uint8), np.array([2, 0.5, 3], np.float32)
    tensors = {}
    for stem in ("blk.0.ffn_down_exps", "blk.0.ffn_up_exps"):
        tensors[f"{stem}.weight"] = (Type.NVFP4, (3, 2, 64), raw.tobytes())
        tensors |= dict.fromkeys((f"{stem}.scale", f"{stem}.input_scale"), (Type.F32, (3,), scales.tobytes()))
    source = write_gguf(tmp_path / "in.gguf", tensors=tensors, architecture=architecture)
    found, codes = read_tensors(*gguf2gguf(source, outtype="f32").paths), ggml_decode(raw, Type.NVFP4).reshape(3, 2, 64)
    np.testing.assert_array_equal(found["blk.0.ffn_up_exps.weight"], codes * scales[:, None, None])
    assert not found.keys() & {"blk.0.ffn_up_exps.scale", "blk.0.ffn_up_exps.input_scale"}
    assert ("blk.0.ffn_down_exps.scale" in found) == (architecture == "gemma4")
    left = found.get("blk.0.ffn_down_exps.scale", np.ones(3, np.float32))
    np.testing.assert_array_equal(
        found["blk.0.ffn_down_exps.weight"] * left[:, None, None], codes * scales[:, None, None]
    )
    (mixed,) = gguf2gguf(source, tmp_path / "mixed.gguf", tensor_type="down=f16").paths
    assert read_types(mixed)["blk.0.ffn_up_exps.scale"] == "F32"


def test_huge_rows_and_countless_matrices_are_quantised(tmp_path):
    tensors = {
        "long.weight": noise(2, 2**20 + 96),
        "many.weight": noise(5000, 2, 32),
        "no.weight": (Type.F16, (0, 32), b""),
    }
    source = write_gguf(tmp_path / "in.gguf", tensors=tensors)
    result = gguf2gguf(source, outtype="q8_0")
    assert [(each.type, each.shape) for each in result.tensors[:2]] == [("Q8_0", each[1]) for each in tensors.values()][
        :2
    ]
    written = result.paths[0].read_bytes()
    for _, shape, data in list(tensors.values())[:2]:
        values = np.frombuffer(data, np.float16).astype(np.float32).reshape(shape)
        assert gguf.quants.quantize(values, Type.Q8_0).tobytes() in written
