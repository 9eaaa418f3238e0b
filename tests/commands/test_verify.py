"""`verify` passes sound files and names each planted fault."""

import json
import shutil

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as Kind
from hypothesis import given
from hypothesis import strategies as st

from convert import hf2gguf, verify
from fixtures.adapters import rewrite, write_adapter
from fixtures.edit import add_mtp_layer, editing_json, editing_tensors
from fixtures.families import RECIPES
from fixtures.quantised import SCHEMES, quantise_checkpoint
from fixtures.tokenizers import write_tiny_tokenizer
from tests.families.test_parity import swap_gate_and_up, untranspose_k_b
from tests.sources.test_damaged_files import damaged_bytes, quick
from tests.support.command import USAGE, convert, run
from tests.support.real import llama_program
from tests.support.waiting import run_program

GATING = "deepseek2.expert_gating_func"


def failures(path, *arguments, **options):
    return {
        check.name: "\n".join(check.details)
        for check in verify(path, *arguments, **options).checks
        if check.status == "fail"
    }


def rewritten(path, keys=(), change=lambda tensors: None):
    """A copy by gguf's own writer. A key's value is None to remove it, or a pair with its type."""
    reader, keys = gguf.GGUFReader(path), dict(keys)
    writer = gguf.GGUFWriter(path.with_name("rewritten.gguf"), reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name not in ("general.architecture", *keys):
            writer.add_key_value(name, field.contents(), field.types[0])
    for name, pair in keys.items():
        if pair:
            writer.add_key_value(name, *pair)
    tensors = {tensor.name: tensor.data.copy() for tensor in reader.tensors}
    change(tensors)
    for name, data in tensors.items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.path


@pytest.fixture
def source(published, tmp_path):
    folder = shutil.copytree(published("moonlight-square"), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 7]}')
    return folder


@pytest.fixture
def sound(source):
    return convert(source, "--outtype", "f32")


@pytest.mark.parametrize("family", RECIPES)
def test_every_family_passes(family, published, tmp_path):
    for outtype in ("f32", "q4_k_m"):
        (path,) = hf2gguf(published(family), tmp_path, outtype=outtype).paths
        assert failures(path) == failures(path, published(family)) == {}


@pytest.mark.parametrize("outtype", ["f16", "bf16", "q8_0", "q6_k", "q5_0", "q3_k_s", "q2_k"])
def test_every_type_passes_and_shows_a_fault(outtype, tmp_path):
    folder = RECIPES["llama"].publish(tmp_path / "model", hidden_size=256, intermediate_size=256)
    path = convert(folder, "--outtype", outtype, "--split-max-tensors", 9).with_name("out-00002-of-00003.gguf")
    assert failures(path, folder) == {}
    with editing_tensors(folder) as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"][100] *= -1
    assert failures(path, folder) == {"tensors": "blk.1.ffn_up.weight differs from the source, first in row 100"}


@pytest.mark.parametrize("scheme", ["int4", "nvfp4", "mxfp4"])
def test_lossless_repacks_pass(scheme, source, tmp_path):
    folder, scheme = tmp_path / "quantised", SCHEMES[scheme]
    quantise_checkpoint(
        source, folder, tmp_path / "twin", lambda name: scheme if "_proj" in name else None, scheme.config
    )
    assert failures(convert(folder), folder) == {}


@pytest.mark.parametrize("options", [["--keep-mtp"], ["--mtp"], ["--target", "ollama"]])
def test_mtp_and_ollamas_dialect_pass(options, model):
    with editing_tensors(model) as tensors:
        add_mtp_layer(tensors, 3)
    assert failures(convert(model, *options), model) == {}


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("gemma-4-moe", "blk.0.attn_q_norm.weight"),
        ("gemma-4-moe", "blk.1.post_ffw_norm_2.weight"),
        ("gemma-4-moe", "blk.1.ffn_gate_inp.scale"),
        ("gemma-4-moe", "blk.1.attn_k_norm.weight"),
        ("gemma-4-sharing", "blk.0.attn_v.weight"),
        ("gemma-4-sharing", "blk.1.attn_k.weight"),
        ("gemma-4-sharing", "blk.3.inp_gate.weight"),
        ("gemma-4-unified", "blk.0.attn_v.weight"),
        ("deepseek-v4", "output_norm.weight"),
        ("deepseek-v3.2", "blk.1.indexer.proj.weight"),
    ],
)
def test_layers_that_rightly_differ_hide_no_missing_tensor(family, name, published, tmp_path):
    (path,) = hf2gguf(published(family), tmp_path, outtype="f32").paths
    assert failures(rewritten(path, change=lambda tensors: tensors.pop(name))) == {"architecture": f"{name} is missing"}


def test_what_other_converters_do_differently_passes(sound, source):
    def fuse(tensors):
        halves = [tensors.pop(f"blk.{{}}.ffn_{half}_exps.weight".format(n)) for n in (1, 2) for half in ("gate", "up")]
        tensors |= {f"blk.{n}.ffn_gate_up_exps.weight": np.concatenate(halves[2 * n - 2 : 2 * n], 1) for n in (1, 2)}

    keys = {
        "deepseek2.expert_group_count": (1, Kind.UINT32),
        "deepseek2.expert_group_used_count": (1, Kind.UINT32),
        "deepseek2.vocab_size": None,
        "tokenizer.ggml.add_bos_token": None,
    }
    assert failures(rewritten(sound, keys, fuse), source) == {}


def test_llama_quantizes_output_passes(sound, source, tmp_path):
    run_program(
        [llama_program("llama-quantize"), sound, tmp_path / "q.gguf", "Q4_K_M"], check=True, capture_output=True
    )
    assert failures(tmp_path / "q.gguf", source) == {}


def swap_experts(tensors):
    tensors["blk.2.ffn_down_exps.weight"][[3, 10]] = tensors["blk.2.ffn_down_exps.weight"][[10, 3]]


def poison(tensors):
    tensors["blk.0.attn_norm.weight"][5] = np.nan


@pytest.mark.parametrize(
    ("keys", "change", "check", "named"),
    [
        ({GATING: (1, Kind.UINT32)}, None, "architecture", f"{GATING} is 1"),
        ({GATING: None}, None, "architecture", f"{GATING} is missing"),
        ({GATING: None}, None, "metadata", GATING),
        ({"deepseek2.attention.layer_norm_rms_epsilon": (1e-5, Kind.FLOAT32)}, None, "metadata", "epsilon"),
        ({"deepseek2.rope.scaling.factor": (4.0, Kind.FLOAT32)}, None, "metadata", "rope.scaling.factor"),
        ({"deepseek2.expert_used_count": None}, None, "architecture", "expert_used_count is missing"),
        ({"deepseek2.expert_count": (11, Kind.UINT32)}, None, "architecture", "blk.1.ffn_gate_exps.weight"),
        ({"deepseek2.block_count": (4, Kind.UINT32)}, None, "architecture", "blk.3 is missing"),
        ({"tokenizer.ggml.eot_token_id": None}, None, "tokenizer", "eos_token_id 7"),
        ({"tokenizer.ggml.eos_token_id": None}, None, "stop tokens", "eos_token_id is missing"),
        (
            {
                "tokenizer.chat_template": (
                    "{{ messages[0].content }}{{ messages[1].content }}{{ bos_token }}",
                    Kind.STRING,
                )
            },
            None,
            "chat template",
            "does not render",
        ),
        (
            {
                "tokenizer.chat_template": (
                    "{% for m in messages %}{{ m.content + bos_token }}{% endfor %}",
                    Kind.STRING,
                )
            },
            None,
            "stop tokens",
            "no stop token",
        ),
        (
            {"tokenizer.chat_template": ("{{ messages.__class__.__base__.__subclasses__() }}", Kind.STRING)},
            None,
            "chat template",
            "SecurityError",
        ),
        ({"tokenizer.ggml.pre": ("qwen2", Kind.STRING)}, None, "tokenizer", "tokenizer.ggml.pre"),
        ({"tokenizer.ggml.token_type": ([1] * 300, Kind.ARRAY)}, None, "tokenizer", "token_type"),
        ({}, lambda tensors: tensors["blk.1.ffn_down_shexp.weight"].fill(0), "unwritten regions", "ffn_down_shexp"),
        ({}, swap_experts, "tensors", "blk.2.ffn_down_exps.weight differs from the source, first in row 0 of expert 3"),
        ({}, swap_gate_and_up, "tensors", "blk.1.ffn_up_exps.weight"),
        ({}, untranspose_k_b, "tensors", "blk.1.attn_k_b.weight"),
        ({}, poison, "finite values", "blk.0.attn_norm.weight"),
        ({}, lambda tensors: tensors.pop("blk.2.attn_v_b.weight"), "architecture", "blk.2.attn_v_b.weight is missing"),
        ({}, lambda tensors: tensors.pop("blk.2.ffn_norm.weight"), "architecture", "blk.2.ffn_norm.weight is missing"),
        ({}, lambda tensors: tensors.pop("output.weight"), "tensors", "output.weight is missing"),
    ],
)
def test_each_planted_fault_is_named(keys, change, check, named, sound, source):
    path = rewritten(sound, keys, *filter(None, [change]))
    needs_source = check in ("metadata", "tokenizer", "tensors")
    assert named in failures(path, source if needs_source else None)[check]


@pytest.mark.parametrize("outtype", ["f32", "q8_0"])
def test_a_zeroed_megabyte_is_found(outtype, source):
    path = convert(source, "--outtype", outtype)
    with path.open("r+b") as file:
        file.seek(-1_100_000, 2)
        file.write(bytes(2**20))
    assert "blk.2.ffn_up_exps.weight is all zeros" in failures(path)["unwritten regions"]


def test_zeros_that_the_source_has_pass_against_it(source):
    with editing_tensors(source) as tensors:
        tensors["model.layers.1.self_attn.o_proj.weight"].zero_()
    path = convert(source)
    assert (set(failures(path)), failures(path, source)) == ({"unwritten regions"}, {})


def test_missing_and_truncated_splits(source, tmp_path):
    first, second, third = hf2gguf(source, tmp_path / "m.gguf", split_max_tensors=20).paths
    third.write_bytes(third.read_bytes()[:-100])
    second.unlink()
    found = failures(first)["structure"]
    assert f"{second} is missing" in found
    assert f"{third} is truncated" in found
    assert "missing or renamed" in failures(first.rename(tmp_path / "whole.gguf"))["structure"]


@quick
@given(st.data())
def test_a_damaged_header_never_raises(published, tmp_path, data):
    path = tmp_path / "m.gguf"
    if not path.exists():
        hf2gguf(published("granite-moe"), path, outtype="q8_0")
    contents = path.read_bytes()
    position = data.draw(st.integers(0, 9000))
    damaged = data.draw(
        st.one_of(
            damaged_bytes(contents[:9000]),
            st.binary(min_size=1, max_size=4).map(
                lambda new: contents[:position] + new + contents[position + len(new) : 9000]
            ),
        )
    )
    (tmp_path / "damaged.gguf").write_bytes(damaged + contents[9000:])
    assert verify(tmp_path / "damaged.gguf").checks[0].name == "structure"


def test_the_table_json_and_exit_codes(sound, source):
    done = run(sound, "--source", source, command="verify")
    assert (done.returncode, done.stdout.splitlines()[0].split()) == (0, ["structure", "pass"])
    done = run(rewritten(sound, {GATING: None}), "--json", command="verify")
    assert (done.returncode, json.loads(done.stdout)["ok"]) == (1, False)
    assert run(sound, "--logits", command="verify").returncode == USAGE


@pytest.mark.parametrize(
    "family", ["glm-4.7-flash", "qwen3.5-moe-wrapped", "kimi-linear", "minimax-m3", "mistral-large-4"]
)
def test_logits_of_the_first_layers(family, published, tmp_path):
    (path,) = hf2gguf(published(family), tmp_path / "m.gguf", outtype="f32", split_max_tensors=30).paths[:1]
    layers = RECIPES[family].config["num_hidden_layers"] - 1
    *_, tokenisation, logits = verify(path, published(family), logits=True, layers=layers).checks
    assert (tokenisation.status, logits.name, logits.status) == ("pass", "logits", "pass"), logits


def test_logits_show_a_fault_only_within_the_layers_that_run(sound, source):
    path = rewritten(sound, change=swap_experts)
    assert "NMSE" in failures(path, source, logits=True)["logits"]
    assert set(failures(path, source, logits=True, layers=2)) == {"tensors"}
    with editing_json(source / "tokenizer.json") as tokenizer:
        tokenizer["normalizer"] = {"type": "NFD"}
    assert "Köln" in failures(sound, source, logits=True)["tokenisation"]
    assert (
        "llama.cpp cannot run"
        in failures(rewritten(sound, {"deepseek2.expert_count": None}), source, logits=True)["logits"]
    )


def test_the_zeros_that_stand_for_no_shared_expert_pass(tmp_path):
    assert failures(convert(RECIPES["deepseek-v3"].publish(tmp_path / "model", n_shared_experts=0))) == {}


def test_merged_adapters_are_checked_with_their_scales(source, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    write_adapter(source, first, target_modules=["o_proj", "embed_tokens"], target_parameters=["experts.down_proj"])
    write_adapter(source, second, seed=1, target_modules=["o_proj", "kv_b_proj"], use_dora=True)
    options = ("--lora", f"{first}=0.5", "--lora", f"{second}=0.75")
    path = convert(source, "--outtype", "f32", *options)

    done = run(path, "--source", source, *options, "--logits", command="verify")

    assert (done.returncode, done.stdout.splitlines()[-2].split()[:2]) == (0, ["logits", "pass"]), done
    assert set(failures(path, source)) == {"tensors"}
    assert set(failures(path, source, lora=[first, (second, 0.75)], logits=True)) == {"tensors", "logits"}
    assert run(path, "--lora", first, command="verify").returncode == USAGE


def test_an_adapter_with_new_tokens(source, tmp_path):
    adapter = tmp_path / "adapter"
    write_adapter(
        source, adapter, vocab_size=320, target_modules="all-linear", modules_to_save=["embed_tokens", "lm_head"]
    )
    write_tiny_tokenizer(adapter, 320)
    path = convert(source, "--lora", adapter, "--outtype", "f32")
    assert failures(path, source, lora=[adapter], logits=True, layers=2) == {}


def test_an_adapter_of_the_text_class_on_the_multimodal_one(published, tmp_path):
    base, adapter = published("qwen3.5-moe-wrapped"), tmp_path / "adapter"
    patterns = {"rank_pattern": {"^model.layers.0.linear_attn.out_proj": 2}, "alpha_pattern": {"in_proj_z": 1}}
    write_adapter(base, adapter, target_modules=r"model\.layers\..*\.(out_proj|in_proj_z)", **patterns)
    rewrite(adapter, lambda tensors: {f"_orig_mod.{key}": each for key, each in tensors.items()})
    (path,) = hf2gguf(base, tmp_path, outtype="f32", lora=[adapter]).paths
    assert failures(path, base, lora=[adapter], logits=True) == {}


def test_an_adapter_that_also_covers_the_towers(published, tmp_path):
    base, adapter, recipe = published("mistral-wrapped"), tmp_path / "adapter", RECIPES["mistral-wrapped"]
    write_adapter(base, adapter, model_class=recipe.model_class, target_modules="all-linear", modules_to_save=["norm"])
    (path,) = hf2gguf(base, tmp_path, outtype="f32", lora=[adapter]).paths
    assert failures(path, base, lora=[adapter], logits=True) == {}


@pytest.mark.parametrize("name", ["FSDPQwen3MoeForCausalLM", "Qwen3MoeModel", "LlamaForCausalLM"])
def test_logits_under_an_odd_class_name(name, published, tmp_path):
    folder = shutil.copytree(published("qwen3-moe"), tmp_path / "model")
    with editing_json(folder / "config.json") as config:
        config["architectures"] = [name]
    checks = verify(convert(folder, "--outtype", "f32"), folder, logits=True).checks
    assert (checks[-1].name, checks[-1].status) == ("logits", "pass")
