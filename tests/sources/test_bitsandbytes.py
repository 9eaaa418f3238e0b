"""What bitsandbytes saves beyond plain matrices, and its damaged states."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from convert import hf2gguf
from convert.containers.stored import LocalFile
from fixtures.edit import editing_tensors, fuse_experts, load_tensors, save_tensors
from fixtures.families import RECIPES
from fixtures.quantised import SCHEMES
from fixtures.quantised.bitsandbytes import four_bit
from tests.support.command import convert, refusal
from tests.support.files import read_types
from tests.support.runtime import F32_GATE, nmse, runtime_logits, tokens
from tests.support.twins import EXPERT, assert_same_values

STATE = "weight.quant_state.bitsandbytes__nf4"
FIRST = "model.layers.0.self_attn.o_proj"


def test_a_model_that_transformers_quantised_and_saved(published, tmp_path):
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    folder = shutil.copytree(published("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        published("llama"), quantization_config=settings, device_map="cpu", dtype=torch.float32
    )
    model.save_pretrained(folder)
    assert load_tensors(folder)[f"{FIRST}.weight"].dtype == torch.uint8
    # On some CPUs the 4-bit layers compute in BF16, so the reference is the model as transformers dequantises it.
    with torch.no_grad():
        expected = model.dequantize(torch.float32)(torch.tensor([tokens()])).logits[0].numpy()
    assert nmse(runtime_logits(convert(folder, "--outtype", "f32", "--strict"), tokens()), expected) < F32_GATE


@pytest.mark.parametrize("scheme", ["nf4-in-bf16", "int8-bnb"])
def test_a_pickled_checkpoint_gives_the_values_of_its_twin(scheme, quantise):
    folder, twin = quantise(scheme)
    torch.save(load_tensors(folder), folder / "pytorch_model.bin")
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    assert_same_values(convert(folder, "--outtype", "f32"), twin)


def test_fused_experts_as_one_parameter(quantise):
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    folder, twin = quantise("nf4", scheme_of=lambda name: None)
    stored, decoded = fuse_experts(load_tensors(folder)), fuse_experts(load_tensors(folder))
    prefix, experts = "model.layers.1.mlp.experts.", torch.nn.Module()
    for name in ("gate_up_proj", "down_proj"):
        experts.register_parameter(name, torch.nn.Parameter(stored[prefix + name]))
        replace_parameter_4bit(experts, name, compress_statistics=True)
        decoded[prefix + name] = getattr(experts, name)
    save_tensors(folder, stored | experts.state_dict(prefix=prefix))
    save_tensors(twin, decoded)
    assert_same_values(convert(folder, "--outtype", "f32"), twin)


def test_odd_rows_that_end_inside_bytes(quantise, tmp_path, monkeypatch):
    monkeypatch.setattr("convert.write.pieces.PIECE_WEIGHTS", 700)
    base = RECIPES["llama"].publish(tmp_path / "base", intermediate_size=67, num_hidden_layers=1)
    folder, twin = quantise(four_bit(double=True), base)
    assert_same_values(convert(folder, "--outtype", "f32"), twin)


@pytest.mark.parametrize(("scheme", "type_"), [("nf4-double", "BF16"), ("fp4-bnb-in-f16", "F16")])
def test_the_default_type_is_the_one_that_was_quantised(scheme, type_, quantise):
    folder, twin = quantise(scheme)
    path = convert(folder)
    assert read_types(path)["blk.1.ffn_up_exps.weight"] == type_
    assert_same_values(path, twin, ["blk.1.ffn_up_exps.weight", "blk.0.attn_k_b.weight"])


def test_planning_reads_one_state_for_each_kind_of_weight(quantise, monkeypatch):
    folder, _ = quantise("nf4-double")
    states, reads, read_into = [name for name in load_tensors(folder) if name.endswith(STATE)], [], LocalFile.read_into

    def counting(self, buffer, offset):
        read_into(self, buffer, offset)
        reads.append(bytes(buffer).startswith(b'{"quant_type"'))

    monkeypatch.setattr(LocalFile, "read_into", counting)
    hf2gguf(folder, dry_run=True)
    assert sum(reads) == len({"".join(c for c in name if not c.isdigit()) for name in states}) < len(states) / 3


def as_tensor(data):
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def changed(**changes):
    return lambda state: as_tensor(json.dumps(json.loads(bytes(state.numpy())) | changes).encode())


@pytest.mark.parametrize("module", [FIRST, EXPERT])
def test_damaged_states_are_refused(module, quantise):
    folder, _ = quantise("nf4-double")
    tensors, name = load_tensors(folder), f"{module}.{STATE}"
    for damage in (
        lambda state: state[:-9],
        lambda state: state.float(),
        lambda state: as_tensor(b"[" * 4000),
        lambda state: as_tensor(b" " * 10**6 + bytes(state.numpy())),
        changed(shape=[2**39, 2**39]),
        changed(shape=None),
        changed(blocksize=0),
        changed(quant_type="af4"),
        changed(nested_offset=float("nan")),
    ):
        save_tensors(folder, tensors | {name: damage(tensors[name])})
        assert name in refusal(folder)


@pytest.mark.parametrize("scheme", ["nf4", "nf4-in-bf16"])
def test_codes_without_their_companions_are_not_taken_for_floats(scheme, quantise):
    folder, _ = quantise(scheme)
    save_tensors(folder, {name: tensor for name, tensor in load_tensors(folder).items() if ".weight." not in name})
    assert "its quant_state is missing" in refusal(folder)


def test_codes_that_were_cast_are_refused(quantise):
    folder, _ = quantise("nf4")
    with editing_tensors(folder) as tensors:
        tensors[f"{EXPERT}.weight"] = tensors[f"{EXPERT}.weight"].bfloat16()
    assert "may have been cast" in refusal(folder)


def test_int8_in_a_tiled_layout_is_refused(quantise):
    folder, _ = quantise(SCHEMES["int8-bnb"])
    with editing_tensors(folder) as tensors:
        tensors[f"{EXPERT}.weight_format"] += 3
    assert "tiled layout" in refusal(folder)
