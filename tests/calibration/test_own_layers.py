"""The families that transformers lacks, in our own layers: against the fixtures' references and llama.cpp's graph."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from arch import builtin_family
from arch.modeling.kda import delta_rule
from convert import calibrate, evaluate, hf2gguf, verify
from convert.layerwise.device import usable_device
from convert.layerwise.logits import streamed_logits
from convert.layerwise.model import opened
from convert.layerwise.skeleton import build_skeleton
from convert.model.checkpoint import load_runnable
from convert.remarks import Remarks
from convert.sources.checkpoint import open_checkpoint
from convert.specs import Request
from fixtures.edit import editing_json, editing_tensors
from fixtures.families import CALIBRATED, RECIPES
from fixtures.families.kimi import K3_KDA
from fixtures.families.options import YARN
from fixtures.headers import write_checkpoint
from fixtures.models import Inexact
from fixtures.quantised import SCHEMES, block_fp8, quantise_checkpoint
from fixtures.tokenizers import write_tiny_tokenizer
from tests.calibration.texts import CONTEXT, chunks_of, write_letters
from tests.support.activations import mean_squares_in_llama_cpp, read_mean_squares
from tests.support.files import read_keys
from tests.support.runtime import nmse, reference_logits, tokens

OWN = [name for name, recipe in CALIBRATED.items() if recipe.reference]
IN_OWN_LAYERS = [name for name in OWN if builtin_family(RECIPES[name].architecture).own_model]
SAME = 1e-10  # only the order of sums differs
LENGTH = 75  # more than one of KDA's spans, with a token left over by compression


def settings():
    for name in OWN:
        yield name, {}
        for keys, values in RECIPES[name].options.items():
            for value in values:
                if not isinstance(value, Inexact):
                    yield name, dict(zip(keys, value, strict=True)) if isinstance(keys, tuple) else {keys: value}
    yield "kimi-k3", {"rms_norm_eps": 1e-2}  # which only llama.cpp cannot follow
    yield "deepseek-v4.1", {"rope_scaling": {**YARN, "beta_fast": 4.0}}


def runnable_of(folder):
    return load_runnable(open_checkpoint(folder), Request.parse({}), Remarks())


def streamed(folder, chunks):
    return np.stack(list(streamed_logits(runnable_of(folder), np.array(chunks), slice(None), threads=1)))


def sensitivities(path):
    keys = read_keys(path)
    return dict(zip(keys["moe2gguf.sensitivity.tensors"], keys["moe2gguf.sensitivity.values"], strict=True))


@pytest.fixture(autouse=True)
def several_blocks_of_queries(monkeypatch):
    monkeypatch.setattr("arch.modeling.attention.QUERIES_AT_ONCE", 29)


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize(
    ("name", "changes"), list(settings()), ids=lambda each: "-".join(each) if isinstance(each, dict) else each
)
def test_the_logits_are_those_of_the_reference(name, changes, tmp_path):
    recipe, chunks = RECIPES[name], np.reshape(tokens(2 * LENGTH), (2, -1))
    folder = recipe.publish(tmp_path / "model", **changes)
    assert nmse(streamed(folder, chunks)[1], reference_logits(folder, chunks[1].tolist(), recipe.reference)) < SAME


@pytest.mark.parametrize("length", [1, 2])
@pytest.mark.parametrize("name", OWN)
def test_the_shortest_texts(name, length, published):
    expected = reference_logits(published(name), tokens(), RECIPES[name].reference)[:length]
    assert nmse(streamed(published(name), [tokens()[:length]])[0], expected) < SAME


@pytest.mark.parametrize("name", [name for name in IN_OWN_LAYERS if name != "plm"])  # whose head is always tied
def test_a_tied_head(name, published, tmp_path):
    folder, twin = (shutil.copytree(published(name), tmp_path / each) for each in ("tied", "twin"))
    with editing_tensors(folder) as tied, editing_tensors(twin) as untied:
        head, embedding = (
            next(key for key in tied if re.search(each, key)) for each in (r"head\.weight", r"^embed|embed_|word_embed")
        )
        untied[head] = untied[embedding].clone()
        del tied[head]
    with editing_json(folder / "config.json") as config:
        config.get("text_config", config)["tie_word_embeddings"] = True
    assert nmse(streamed(folder, [tokens()])[0], reference_logits(twin, tokens(), RECIPES[name].reference)) < SAME


@pytest.mark.parametrize("name", OWN)
def test_the_matrix_holds_what_llama_cpp_multiplies_by_and_each_has_a_sensitivity(name, published, tmp_path):
    folder, length = published(name), 66
    text = write_letters(tmp_path / "text.txt", 2 * length)
    (path,) = hf2gguf(folder, tmp_path, outtype="f32").paths

    matrix = calibrate(folder, text, tmp_path, context=length, sensitivity=True).path

    ours, theirs = read_mean_squares(matrix), mean_squares_in_llama_cpp(path, chunks_of(text, folder, length))
    assert ours.keys() == theirs.keys()
    for tensor, (means, counts) in ours.items():
        expected, expected_counts = theirs[tensor]
        if "attn_output_a" in tensor:  # llama-quantize refuses llama-imatrix's row for each group
            expected = expected.mean(axis=0)
        floor = 1e-5 * expected.mean()
        np.testing.assert_allclose(means.ravel(), expected.ravel(), rtol=2e-3, atol=floor, err_msg=tensor)
        np.testing.assert_array_equal(np.broadcast_to(counts, expected_counts.shape), expected_counts, err_msg=tensor)
    matrices = {each.name for each in hf2gguf(folder, outtype="bf16", dry_run=True).tensors if each.type == "BF16"}
    # An indexer only chooses what to attend to, so it has no gradient.
    assert {each for each in matrices if "indexer" not in each} <= sensitivities(matrix).keys()


def divergence_under_noise(model, ending, chunks):
    """KL divergence for each unit of relative squared error in one of the reference's matrices."""
    (weight,) = (
        values
        for name, values in model.state_dict().items()
        if f".{name}".endswith(ending) and "engram.embed" not in name
    )
    size, found, generator = 1e-4, [], torch.Generator().manual_seed(0)
    with torch.no_grad():
        exact, original = model(chunks).logits.double().log_softmax(-1), weight.clone()
        spread = original.square().mean(dim=-1, keepdim=True).sqrt()
        for _ in range(5):
            weight.copy_(original + size * spread * torch.randn(original.shape, generator=generator))
            noisy = model(chunks).logits.double().log_softmax(-1)
            found.append((exact.exp() * (exact - noisy)).sum(-1).mean().item() / size**2)
        weight.copy_(original)
    return np.median(found)  # now and then the noise flips a choice


# These act on later layers in more ways than through the hidden states.
FAR_REACHING = {
    "deepseek-v4.1": {
        "token_embd.weight": "embed.weight",
        "blk.1.attn_compressor_kv.weight": "layers.1.attn.compressor.wkv.weight",
        "blk.1.engram_kv.weight": "layers.1.engram.wkv.weight",
    },
    "kimi-k3": {
        "token_embd.weight": "embed_tokens.weight",
        "blk.0.attn_k.weight": "layers.0.self_attn.k_proj.weight",
        "blk.1.ffn_routed_down.weight": "layers.1.block_sparse_moe.routed_expert_down_proj.weight",
    },
}


@pytest.mark.parametrize("name", FAR_REACHING)
def test_sensitivities_predict_the_divergence_that_noise_causes(name, published, tmp_path):
    folder, text = published(name), write_letters(tmp_path / "text.txt", 3 * CONTEXT)
    found = sensitivities(calibrate(folder, text, tmp_path, context=CONTEXT, sensitivity=True).path)

    model, chunks = RECIPES[name].reference.from_pretrained(folder), torch.tensor(chunks_of(text, folder))
    expected = {tensor: divergence_under_noise(model, own, chunks) for tensor, own in FAR_REACHING[name].items()}
    assert {tensor: found[tensor] for tensor in expected} == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize("name", OWN)
def test_every_job_that_runs_the_source(name, published, text, tmp_path):
    folder = published(name)
    (exact,) = hf2gguf(folder, tmp_path / "exact.gguf", outtype="f32").paths
    (rough,) = hf2gguf(folder, tmp_path / "rough.gguf", outtype="q4_0", calibrate=text, context=CONTEXT).paths

    of_exact, of_rough = evaluate([exact, rough], folder, text, context=CONTEXT, threads=1).files

    assert read_keys(rough)["quantize.imatrix.entries_count"] > (30 if name in IN_OWN_LAYERS else 15)
    assert 10 * of_exact.kl_mean < of_rough.kl_mean
    assert verify(exact, folder, logits=True).checks[-1].status == "pass"


@pytest.mark.parametrize(("name", "layers"), [("deepseek-v4.1", 2), ("deepseek-v4.1", 4), ("kimi-k3.1", 2)])
def test_verify_runs_the_first_layers_alone(name, layers, published, tmp_path):
    (path,) = hf2gguf(published(name), tmp_path, outtype="f32").paths
    check = verify(path, published(name), logits=True, layers=layers).checks[-1]
    assert check.status == "pass", check


def test_linear_rope_scaling_which_only_llama_cpp_can_check(tmp_path):
    folder = RECIPES["deepseek-v4.1"].publish(tmp_path / "model", rope_scaling={"type": "linear", "factor": 4.0})
    (path,) = hf2gguf(folder, tmp_path, outtype="f32").paths
    assert verify(path, folder, logits=True).checks[-1].status == "pass"


def deepseeks_scheme(name):
    if ".experts." in name:
        return SCHEMES["mxfp4-deepseek"]
    if "engram.embed" in name:
        return block_fp8((1, 32), torch.float8_e8m0fnu)
    is_fp8 = any(part in name for part in (".attn.w", "wq_b", "engram.wkv", "shared_experts"))
    return block_fp8((32, 32), torch.float8_e8m0fnu) if is_fp8 else None


PUBLISHED_FORMATS = {
    "deepseek-v4.1": (deepseeks_scheme, block_fp8((32, 32)).config | {"expert_dtype": "fp4"}),
    "kimi-k3.1": (lambda name: SCHEMES["mxfp4"] if ".experts." in name else None, SCHEMES["mxfp4"].config),
}


@pytest.mark.parametrize("name", PUBLISHED_FORMATS)
def test_the_publishers_quantised_formats(name, tmp_path):
    folder, twin = tmp_path / "packed", tmp_path / "twin"
    source = RECIPES[name].publish(tmp_path / "model", engram_head_dim=64)
    quantise_checkpoint(source, folder, twin, *PUBLISHED_FORMATS[name])
    assert nmse(streamed(folder, [tokens()])[0], reference_logits(twin, tokens(), RECIPES[name].reference)) < SAME


@pytest.mark.parametrize("name", OWN)
def test_products_in_bf16_give_nearly_the_same_matrix(name, published, text, tmp_path, monkeypatch):
    exact = calibrate(published(name), text, tmp_path / "exact.gguf", context=CONTEXT).path
    device = replace(usable_device("cpu"), has_fast_bf16=True)
    monkeypatch.setattr("convert.layerwise.model.usable_device", lambda _: device)
    monkeypatch.setattr("convert.layerwise.model.LEAST_WEIGHTS_FOR_BF16", 0)

    rough = calibrate(published(name), text, tmp_path / "rough.gguf", context=CONTEXT, sensitivity=True).path

    expected, found = read_mean_squares(exact), read_mean_squares(rough)
    errors = [nmse(found[tensor][0], means) for tensor, (means, _) in expected.items() if "_exps" not in tensor]
    assert 0 < max(errors) < 1e-2


def test_kda_survives_decays_that_would_overflow():
    generator = torch.Generator().manual_seed(0)
    queries, keys, values, gates = torch.randn(4, 1, 70, 1, 8, generator=generator)
    keys, log_decays, betas = keys / keys.norm(dim=-1, keepdim=True), -20 * gates.relu(), gates[..., :1].sigmoid()
    state, expected = torch.zeros(8, 8), []
    for query, key, value, log_decay, beta in zip(
        *(each[0, :, 0] for each in (queries, keys, values, log_decays, betas)), strict=True
    ):
        state = log_decay.exp()[:, None] * state
        state = state + torch.outer(key, beta * (value - key @ state))
        expected.append(query @ state)

    found = delta_rule(queries, keys, values, log_decays.requires_grad_(), betas)

    torch.testing.assert_close(found[0, :, 0], torch.stack(expected), atol=1e-3, rtol=0)
    assert torch.autograd.grad(found.sum(), log_decays)[0].isfinite().all()


# Those of DeepSeek V4.1-Flash and Kimi K3.1.
FULL_SIZES = {
    "deepseek-v4.1": {
        "vocab_size": 129280,
        "hidden_size": 5120,
        "moe_intermediate_size": 2304,
        "num_hidden_layers": 40,
        "num_attention_heads": 64,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 1280,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "n_routed_experts": 384,
        "num_experts_per_tok": 6,
        "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20,
        "kv_source_layer_ids": [2, 8, 14, 20],
        "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
        "candidate_source_layer_id": 20,
        "candidate_topk_blocks": 2048,
        "candidate_block_size": 8,
        "sliding_window": 128,
        "index_topk": 512,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "engram_layer_ids": [1, 14],
        "engram_num_embeddings": [384006168, 384016682],
        "engram_n_heads": 8,
        "engram_head_dim": 256,
        "engram_vocab_size": 16000000,
    },
    "kimi-k3.1": {
        "vocab_size": 163840,
        "hidden_size": 7168,
        "intermediate_size": 33792,
        "moe_intermediate_size": 3072,
        "routed_expert_hidden_size": 3584,
        "num_hidden_layers": 93,
        "num_attention_heads": 96,
        "num_key_value_heads": 96,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "num_experts": 896,
        "num_experts_per_token": 16,
        "attn_res_block_size": 12,
        "linear_attn_config": {
            **K3_KDA,
            "num_heads": 96,
            "head_dim": 128,
            "kda_layers": [number for number in range(1, 93) if number % 4],
            "full_attn_layers": [*range(4, 93, 4), 93],
        },
        "dsa_config": {
            "dsa_layers": [*range(4, 93, 4), 93],
            "index_topk": 2048,
            "index_num_heads": 32,
            "index_head_dim": 128,
        },
    },
}


def write_headers(folder, name, **changes):
    """A checkpoint of the published size, whose weights are holes in its files."""
    config = RECIPES[name].config_json(**FULL_SIZES[name] | changes)
    with torch.device("meta"):
        tensors = RECIPES[name].reference(config).state_dict()
    folder.mkdir()
    write_checkpoint(folder, {key: ("BF16", tensor.shape) for key, tensor in tensors.items()})
    (folder / "config.json").write_text(json.dumps(config))
    write_tiny_tokenizer(folder)
    return folder


@pytest.mark.parametrize("name", FULL_SIZES)
def test_the_published_sizes_bind_from_headers_alone(name, tmp_path):
    few_experts = {"n_routed_experts": 6} if "deepseek" in name else {"num_experts": 2, "num_experts_per_token": 2}
    runnable = runnable_of(write_headers(tmp_path / "model", name, **few_experts))

    with opened(runnable, "cpu", 1, is_exact=True) as model:
        used = {source.name for repacker in model.parameters.repackers.values() for source in repacker.sources()}

    assert used == runnable.model.weights.keys()
    assert len(model.experts) == {"deepseek-v4.1": 40, "kimi-k3.1": 92}[name]


class Tensors(TorchDispatchMode):
    """What a computation makes: the devices, and the most values in one tensor."""

    def __init__(self):
        super().__init__()
        self.devices, self.largest = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self.devices.add(tensor.device.type)
            self.largest = max(self.largest, tensor.numel())
        return result


@pytest.mark.parametrize("name", [name for name in IN_OWN_LAYERS if name != "clover"])  # transformers' layers
def test_no_tensor_grows_faster_than_the_context_or_leaves_the_device(name, published, monkeypatch):
    """The meta device has no values, so a layer that made the host wait for one would fail too."""
    monkeypatch.setattr("arch.modeling.attention.QUERIES_AT_ONCE", 256)
    monkeypatch.setattr("arch.modeling.moe.Experts.forward", lambda self, hidden, chosen, weights: hidden)
    monkeypatch.setattr(
        "arch.modeling.k2_horizon.ValueExperts.forward", lambda self, hidden, *_: hidden[..., : self.width]
    )
    skeleton = build_skeleton(runnable_of(published(name)))
    largest = []
    for length in (256, 1024):
        with Tensors() as made:
            skeleton(torch.zeros(1, length, dtype=torch.long, device="meta"))
        assert made.devices == {"meta"}
        largest.append(made.largest)
    assert largest[1] <= 4 * largest[0]
