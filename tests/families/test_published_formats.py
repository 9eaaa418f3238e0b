"""The newest families in the quantised formats and odd layouts that they are published in."""

import shutil

import numpy as np
import pytest
import torch
from tokenizers.pre_tokenizers import ByteLevel

from convert import InputError, hf2gguf
from fixtures import quantised
from fixtures.edit import editing_json, editing_tensors
from fixtures.families import RECIPES
from fixtures.tokenizers import write_tiny_tokenizer
from tests.support.files import read_keys, read_raw_tensors, read_tensors, read_types
from tests.support.runtime import F32_GATE, MEDIAN_GATES, median_nmse, nmse, reference_logits, runtime_logits, tokens

NGRAMS = "model.layers.0.ple.ple_embedding"
SHARDS = [f"{NGRAMS}.ngram_embedding.shard_{number}.weight" for number in range(12)]
TEXT = tokens(272)


def convert(folder, outtype="f32"):
    return hf2gguf(folder, folder.parent / f"{folder.name}-{outtype}.gguf", outtype=outtype, strict=True).paths[0]


@pytest.fixture
def qwen4(published, tmp_path):
    return shutil.copytree(published("qwen4-moe"), tmp_path / "model")


def test_deepseek_v4_keeps_its_mxfp4_experts_beside_fp8(published, tmp_path):
    fp8, folder, twin = quantised.block_fp8(scale_dtype=torch.float8_e8m0fnu), tmp_path / "packed", tmp_path / "twin"

    def scheme_of(name):
        if ".experts." in name:
            return quantised.SCHEMES["mxfp4-deepseek"]
        return fp8 if ".attn.w" in name or "shared_experts" in name else None

    quantised.quantise_checkpoint(published("deepseek-v4"), folder, twin, scheme_of, fp8.config)
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("weight_scale_inv")]:
            tensors[name.replace("weight_scale_inv", "scale")] = tensors.pop(name)
        tensors["layers.0.ffn.gate.tid2eid"] = tensors["layers.0.ffn.gate.tid2eid"].int()
        tensors |= {name.replace("layers.2", "mtp.0"): tensors[name] for name in tensors if "layers.2" in name}

    path, expected = convert(folder, "auto"), read_tensors(convert(twin))

    types, written = read_types(path), read_tensors(path)
    experts = [name for name in expected if name.endswith("_exps.weight")]
    assert [name for name in types if types[name] == "MXFP4"] == experts
    for name in (*experts, "blk.0.ffn_gate_tid2eid.weight", "blk.1.attn_output_a.weight"):
        np.testing.assert_array_equal(written[name], expected[name], err_msg=name, strict=True)
    assert read_raw_tensors(convert(folder)) == read_raw_tensors(convert(twin))
    # The runtime multiplies MXFP4 weights by Q8_0 activations.
    assert median_nmse(runtime_logits(path, TEXT), reference_logits(twin, TEXT)) < MEDIAN_GATES["q8_0"]


def test_deepseek_v41_reads_its_fp8_tables_beside_fp8_blocks_and_mxfp4(tmp_path):
    blocks, rows = (quantised.block_fp8(block, torch.float8_e8m0fnu) for block in ((32, 32), (1, 32)))
    folder, twin = tmp_path / "packed", tmp_path / "twin"

    def scheme_of(name):
        if ".experts." in name:
            return quantised.SCHEMES["mxfp4-deepseek"]
        if "engram.embed" in name:
            return rows
        return blocks if any(part in name for part in (".attn.w", "wq_b", "engram.wkv", "shared_experts")) else None

    source = RECIPES["deepseek-v4.1"].publish(tmp_path / "model", engram_head_dim=64)
    quantised.quantise_checkpoint(source, folder, twin, scheme_of, blocks.config | {"expert_dtype": "fp4"})
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("weight_scale_inv")]:
            tensors[name.replace("weight_scale_inv", "scale")] = tensors.pop(name)
        left_out = (
            "vision.norm.weight",
            "aligner.w1.bias",
            "image_end",
            "layers.0.ffn.gate.bias_vl",
            "mtp.2.norm.weight",
        )
        tensors |= dict.fromkeys(left_out, torch.ones(12))

    path, exact = convert(folder, "auto"), convert(twin)

    types, table = read_types(path), "per_layer_token_embd.weight"
    assert [name for name in types if types[name] == "MXFP4"] == [name for name in types if "_exps" in name]
    np.testing.assert_array_equal(read_tensors(path)[table], read_tensors(exact)[table])
    assert read_raw_tensors(convert(folder)) == read_raw_tensors(exact)
    assert median_nmse(runtime_logits(path, tokens()), runtime_logits(exact, tokens())) < MEDIAN_GATES["q8_0"]


def test_deepseek_v41_hashes_alike_the_tokens_that_read_alike(tmp_path):
    """The embedding also has rows past the tokenizer, which must not count."""
    folder = RECIPES["deepseek-v4.1"].publish(tmp_path / "model", vocab_size=320)
    write_tiny_tokenizer(folder)
    classes = [["été", " Ete\n", "ÉTÉ"], ["ﬁn", "FIN"], ["a b", "a\t\n b"], ["中"], ["文"]]
    spell = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    words = [spell(text)[0][0] for texts in classes for text in texts] + ["ä¸", "æĸ"]  # and halves of characters
    with editing_json(folder / "tokenizer.json") as document:
        document["model"]["vocab"] |= {word: number for number, word in enumerate(words, 300)}
    with editing_json(folder / "config.json") as config:
        config["text_config"]["engram_compressed_vocab_size"] = 252

    token_map = read_keys(convert(folder))["deepseek41.engram.token_map"]

    assert token_map[300:] == [245, 245, 245, 246, 246, 247, 247, 248, 249, 250, 251]


@pytest.mark.parametrize("name", ["kimi-k3", "kimi-k3.1"])
def test_kimi_k3_keeps_its_mxfp4_experts(name, published, tmp_path):
    folder, twin, scheme = tmp_path / "packed", tmp_path / "twin", quantised.SCHEMES["mxfp4"]
    quantised.quantise_checkpoint(
        published(name), folder, twin, lambda key: scheme if ".experts." in key else None, scheme.config
    )
    with editing_json(folder / "config.json") as config:
        config["text_config"]["quantization_config"] = config.pop("quantization_config")
    with editing_tensors(folder) as tensors:
        tensors |= {f"{tower}.proj.weight": torch.ones(8, 8) for tower in ("vision_tower", "mm_projector")}

    path = convert(folder, "auto")

    types = read_types(path)
    assert [key for key in types if types[key] == "MXFP4"] == [key for key in types if key.endswith("_exps.weight")]
    assert read_raw_tensors(convert(folder)) == read_raw_tensors(convert(twin))
    expected = reference_logits(twin, tokens(), RECIPES[name].model_class)
    assert median_nmse(runtime_logits(path, tokens()), expected) < MEDIAN_GATES["q8_0"]


def test_lings_own_code_ends_with_full_attention_after_the_last_whole_group(tmp_path):
    kinds = ["linear_attention", "full_attention", "full_attention"]
    folder = RECIPES["ling-3"].publish(tmp_path / "model", layer_types=kinds)
    expected = read_raw_tensors(convert(folder))
    with editing_json(folder / "config.json") as config:
        del config["layer_types"]
        config["architectures"] = ["BailingMoeV3ForCausalLM"]
        config["auto_map"] = {"AutoModelForCausalLM": "modeling_bailing_moe_v3.BailingMoeV3ForCausalLM"}

    assert read_raw_tensors(convert(folder.rename(tmp_path / "own"))) == expected


def test_qwen4_hashes_with_the_checkpoints_constants_whatever_the_seed(qwen4):
    with editing_tensors(qwen4) as tensors:
        tensors[f"{NGRAMS}.layer_multipliers"] = torch.tensor([2**54 + 1, 2**53 + 3, 7])

    path = convert(qwen4)

    assert read_keys(path)["qwen4exp.ple.layer_multipliers"] == [2**54 + 1, 2**53 + 3, 7]
    assert nmse(runtime_logits(path, TEXT), reference_logits(qwen4, TEXT)) < F32_GATE


def test_qwen4_joins_uneven_fp8_shards_under_one_scale(qwen4):
    with editing_tensors(qwen4) as tensors:
        codes = torch.cat([tensors.pop(name) for name in SHARDS]).to(torch.float8_e4m3fn)
        tensors |= zip(SHARDS, codes.tensor_split([5, 300]), strict=False)
        tensors[f"{NGRAMS}.ngram_embedding.weight_scale"] = torch.tensor([0.3])
    with editing_json(qwen4 / "config.json") as config:
        config |= {"split_ngram_parts": 3, "quantization_config": {"quant_method": "fp8"}}

    table = read_tensors(convert(qwen4))["per_layer_token_embd.weight"]

    np.testing.assert_array_equal(table, (codes.float() * 0.3).numpy())


@pytest.mark.parametrize("name", [SHARDS[4], SHARDS[-1], f"{NGRAMS}.ngram_heads_offsets"])
def test_qwen4_names_what_its_table_lacks(name, qwen4):
    with editing_tensors(qwen4) as tensors:
        del tensors[name]

    with pytest.raises(InputError, match=f"config.json:\n  missing: {name}\nUse"):
        convert(qwen4)


def test_gemma_takes_experts_one_by_one_and_keeps_its_own_scale_of_them(published, tmp_path):
    source = shutil.copytree(published("gemma-4-moe"), tmp_path / "split")
    with editing_tensors(source) as tensors:
        for block in ("model.layers.0.experts", "model.layers.1.experts"):
            stacks = (*tensors.pop(f"{block}.gate_up_proj").chunk(2, dim=1), tensors.pop(f"{block}.down_proj"))
            for projection, stack in zip(("gate", "up", "down"), stacks, strict=True):
                tensors |= {f"{block}.{number}.{projection}_proj.weight": each for number, each in enumerate(stack)}
    nvfp4, folder, twin = quantised.SCHEMES["nvfp4"], tmp_path / "packed", tmp_path / "twin"
    quantised.quantise_checkpoint(source, folder, twin, lambda name: ".experts." in name and nvfp4, nvfp4.config)

    fused = read_raw_tensors(hf2gguf(published("gemma-4-moe"), tmp_path / "fused.gguf", outtype="f32").paths[0])

    assert read_raw_tensors(convert(source)) == fused
    logits = runtime_logits(convert(folder, "auto"), TEXT)
    assert median_nmse(logits, runtime_logits(convert(twin), TEXT)) < MEDIAN_GATES["bf16"]


@pytest.mark.parametrize("name", ["glm-5.3-flash", "kimi-linear"])
def test_nvfp4_is_decoded_where_delta_attention_would_ignore_its_scale(name, published, tmp_path):
    nvfp4, folder, twin = quantised.SCHEMES["nvfp4"], tmp_path / "packed", tmp_path / "twin"
    quantised.quantise_checkpoint(published(name), folder, twin, lambda key: ".o_proj." in key and nvfp4, nvfp4.config)

    logits = runtime_logits(convert(folder, "auto"), tokens())

    assert median_nmse(logits, runtime_logits(convert(twin), tokens())) < MEDIAN_GATES["bf16"]


def test_nvfp4_is_decoded_in_a_draft_whose_attention_would_ignore_its_scale(published, tmp_path):
    source, prefix = shutil.copytree(published("glm-5.3-flash"), tmp_path / "model"), "model.language_model.layers"
    with editing_tensors(source) as tensors:
        copied = [name for name in tensors if name.startswith(f"{prefix}.1.") and ".hc_" not in name]
        tensors |= {name.replace(".1.", ".3.", 1): tensors[name].clone() for name in copied}
        tensors |= {f"{prefix}.3.{norm}.weight": torch.ones(96) for norm in ("enorm", "hnorm")}
        tensors[f"{prefix}.3.eh_proj.weight"] = torch.ones(96, 192)
    nvfp4, folder, twin = quantised.SCHEMES["nvfp4"], tmp_path / "packed", tmp_path / "twin"
    quantised.quantise_checkpoint(source, folder, twin, lambda key: ".o_proj." in key and nvfp4, nvfp4.config)

    (draft,) = hf2gguf(folder, mtp="only").paths

    assert read_types(draft)["blk.3.attn_output.weight"] in ("F16", "BF16")


def test_mimos_keys_and_values_were_scaled_together_head_by_head(tmp_path):
    """Its heads have 192 keys and 128 values, in blocks of 128. These have 48 and 32, in blocks of 32."""
    heads, key_size, value_size = 2, 48, 32
    sizes = {"num_key_value_heads": heads, "head_dim": key_size, "v_head_dim": value_size}
    twin = RECIPES["mimo-v2-flash"].publish(tmp_path / "twin", **sizes)
    folder, prefix = shutil.copytree(twin, tmp_path / "packed"), "model.layers.0.self_attn."
    generator = torch.Generator().manual_seed(0)
    codes = torch.randn(heads, key_size + value_size, 128, generator=generator).to(torch.float8_e4m3fn)
    scales = torch.rand(heads, 3, 4, generator=generator) / 5
    values = codes.float() * scales.repeat_interleave(32, 1).repeat_interleave(32, 2)[:, : key_size + value_size]
    with editing_tensors(folder) as packed, editing_tensors(twin) as floats:
        for name, rows, blocks in (("k_proj", slice(0, 48), slice(0, 2)), ("v_proj", slice(48, 80), slice(2, 3))):
            packed[f"{prefix}{name}.weight"] = codes[:, rows].reshape(-1, 128)
            packed[f"{prefix}{name}.weight_scale_inv"] = scales[:, blocks].reshape(-1, 4)
            floats[f"{prefix}{name}.weight"] = values[:, rows].reshape(-1, 128)
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}

    result = hf2gguf(folder, outtype="f32")

    assert read_raw_tensors(result.paths[0]) == read_raw_tensors(convert(twin))
    assert "k_proj.weight has blocks of scales for each head" in result.warnings[0]
