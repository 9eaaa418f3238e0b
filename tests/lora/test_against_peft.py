"""Adapters merged while converting, and exported for run time, against PEFT."""

import shutil

import numpy as np
import pytest
import torch

from convert import InputError, hf2gguf, lora2gguf, merge_loras
from fixtures import adapters
from fixtures.adapters import load_base, merged_by_peft, rewrite, write_adapter
from fixtures.edit import editing_json, fuse_experts, load_tensors, save_file, save_tensors
from fixtures.families import RECIPES
from fixtures.quantised import SCHEMES, quantise_checkpoint
from fixtures.tokenizers import write_tiny_tokenizer
from tests.support.command import USAGE, convert, refusal, run
from tests.support.files import read_keys, read_raw_tensors, read_tensors
from tests.support.runtime import F32_GATE, f32_gate, median_nmse, nmse, runtime_logits, tokens

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
GLM = "glm-4.7-flash"
SAVED_HEAD = {"target_modules": ["o_proj"], "modules_to_save": ["lm_head"]}
KINDS = {
    "latent": (GLM, {"target_modules": LATENT}),
    "all linear": ("deepseek-v3", {"target_modules": "all-linear"}),
    "experts": (GLM, {"target_modules": [], "target_parameters": [*EXPERTS, "gate.weight"]}),
    "gate and up alone": (GLM, {"target_modules": [], "target_parameters": EXPERTS[:1]}),
    "down alone": (GLM, {"target_modules": [], "target_parameters": EXPERTS[1:]}),
    "square experts": ("granite-moe", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
    "renamed experts": ("mixtral", {"target_modules": ["k_proj"], "target_parameters": [*EXPERTS, "gate.weight"]}),
    "transposed experts": ("gpt-oss", {"target_modules": ["v_proj"], "target_parameters": EXPERTS}),
    "ungated up alone": ("nemotron-h", {"target_modules": [], "target_parameters": ["experts.up_proj"]}),
    "renamed attention": ("ling-3", {"target_modules": "all-linear"}),
    "embeddings": (GLM, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied embedding": ("granite-moe", {"target_modules": ["embed_tokens"]}),
    "tied head": ("granite-moe", {"target_modules": ["lm_head"], "use_dora": True}),
    "tied pair": ("granite-moe", {"target_modules": ["embed_tokens", "lm_head"]}),
    "factors kept tied": ("granite-moe", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved and kept tied": ("granite-moe", {**SAVED_HEAD, "ensure_weight_tying": True}),
    "saved head and tied factors": ("granite-moe", {**SAVED_HEAD, "target_modules": ["embed_tokens"]}),
    "saved embedding": ("granite-moe", {**SAVED_HEAD, "modules_to_save": ["embed_tokens"]}),
    "new tied tokens": ("granite-moe", {"target_modules": ["embed_tokens"], "vocab_size": 320}),
    "rslora": ("llama", {"target_modules": "all-linear", "use_rslora": True, "r": 7}),
    "patterns": (
        GLM,
        {
            "target_modules": LATENT,
            "target_parameters": EXPERTS,
            "rank_pattern": {"kv_b_proj": 9, "experts.down_proj": 2, r"layers\.1\..*o_proj": 1},
            "alpha_pattern": {"^model.layers.0.self_attn.q_b_proj": 20, "q_b_proj": 1, "gate_up_proj": 3},
        },
    ),
    "dora": (GLM, {"target_modules": [*LATENT, "lm_head"], "use_dora": True}),
    "saved modules": (GLM, {"target_modules": ["o_proj"], "modules_to_save": ["norm", "input_layernorm", "lm_head"]}),
    "untying": ("granite-moe", SAVED_HEAD),
    "new tokens": (
        GLM,
        {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens", "lm_head"], "vocab_size": 320},
    ),
}


def logits_of(model):
    return adapters.logits_of(model, tokens())


def merged_logits(base, tmp_path, *folders, length=48):
    (path,) = hf2gguf(base, tmp_path / "merged.gguf", outtype="f32", lora=folders).paths
    return runtime_logits(path, tokens(length))


@pytest.mark.parametrize("kind", KINDS)
def test_merged_logits_match_peft(kind, published, tmp_path, monkeypatch):
    monkeypatch.setattr("convert.write.pieces.PIECE_WEIGHTS", 5000)
    family, settings = KINDS[kind]
    expected = logits_of(write_adapter(published(family), tmp_path / "adapter", **settings))  # as it was trained
    assert nmse(expected[:, :300], logits_of(load_base(published(family)))) > 1e-4
    assert nmse(merged_logits(published(family), tmp_path, tmp_path / "adapter"), expected) < F32_GATE


@pytest.fixture
def base(published, tmp_path):
    return shutil.copytree(published(GLM), tmp_path / "model")


def one_by_one(tensors):
    """The 3-D adapter of rank 4 on 12 experts, as transformers 4 would have named it."""
    result = {}
    for key, tensor in tensors.items():
        block, _, side = key.replace(".base_layer", "").partition(".experts.")
        for expert in range(12):
            factor = tensor[4 * expert : 4 * expert + 4] if "lora_A" in key else tensor[:, expert::12]
            halves = [factor, factor] if "lora_A" in key else factor.chunk(2)
            modules = dict(zip(("gate", "up"), halves, strict=True)) if "base_layer" in key else {"down": factor}
            result |= {f"{block}.experts.{expert}.{name}_proj.{side}": value for name, value in modules.items()}
    return result


def as_in_peft_0_18(tensors):
    """A and B swap places and are transposed, and each takes the other's order of experts."""
    result = {}
    for key, tensor in tensors.items():
        if "lora_A" in key:
            result[key.replace("lora_A", "lora_B")] = tensor.reshape(12, 4, -1).permute(2, 1, 0).flatten(1)
        else:
            result[key.replace("lora_B", "lora_A")] = tensor.reshape(-1, 4, 12).permute(2, 1, 0).flatten(0, 1)
    return result


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("change", [dict, one_by_one, as_in_peft_0_18])
def test_any_layout_of_adapter_on_any_layout_of_checkpoint(change, fused, base, tmp_path):
    adapter = tmp_path / "adapter"
    expected = logits_of(write_adapter(base, adapter, target_modules=[], target_parameters=EXPERTS).merge_and_unload())
    rewrite(adapter, change)
    if fused:
        save_tensors(base, fuse_experts(load_tensors(base)))
    assert nmse(merged_logits(base, tmp_path, adapter), expected) < F32_GATE
    (exported,), (plain,) = lora2gguf(adapter, base).paths, hf2gguf(base, tmp_path, outtype="f32").paths
    assert nmse(runtime_logits(plain, tokens(), adapter=exported), expected) < F32_GATE


def test_square_experts_go_by_pefts_version(published, tmp_path):
    base, adapter = published("granite-moe"), tmp_path / "adapter"
    expected = logits_of(write_adapter(base, adapter, target_modules=[], target_parameters=EXPERTS).merge_and_unload())
    rewrite(adapter, as_in_peft_0_18)
    with editing_json(adapter / "adapter_config.json") as config:
        config["peft_version"] = "0.18.1"
    assert nmse(merged_logits(base, tmp_path, adapter), expected) < F32_GATE


def test_ungated_experts_are_combined_and_exported(published, tmp_path):
    base, adapter = published("nemotron-h"), tmp_path / "adapter"
    model = write_adapter(base, adapter, target_modules=[], target_parameters=["experts.up_proj", "experts.down_proj"])
    twin = shutil.copytree(adapter, tmp_path / "twin")
    merge_loras([adapter, twin], tmp_path / "mean", method="cat")
    (exported,), (plain,) = lora2gguf(tmp_path / "mean", base).paths, hf2gguf(base, tmp_path, outtype="f32").paths
    assert nmse(runtime_logits(plain, tokens(), adapter=exported), logits_of(model)) < F32_GATE


def test_several_adapters_with_scales(base, tmp_path):
    first, second = tmp_path / "first", tmp_path / "a=b"
    write_adapter(base, first, target_modules=LATENT)
    write_adapter(base, second, seed=1, target_modules=["o_proj"], use_dora=True)
    path = convert(base, "--outtype", "f32", "--lora", f"{first}=0.5", "--lora", second)
    with editing_json(first / "adapter_config.json") as config:
        config["lora_alpha"] /= 2
    assert nmse(runtime_logits(path, tokens()), logits_of(merged_by_peft(base, first, second))) < F32_GATE
    assert read_raw_tensors(convert(base, "--lora", f"{second}=0")) == read_raw_tensors(
        convert(base, name="plain.gguf")
    )


@pytest.mark.parametrize("scheme", ["fp8-128", "int4"])
def test_over_a_quantised_source(scheme, published, tmp_path):
    folder, twin, adapter, scheme = tmp_path / "model", tmp_path / "twin", tmp_path / "adapter", SCHEMES[scheme]
    quantise_checkpoint(published(GLM), folder, twin, lambda name: scheme if "_proj" in name else None, scheme.config)
    model = write_adapter(twin, adapter, target_modules=LATENT, target_parameters=EXPERTS[:1])
    assert nmse(merged_logits(folder, tmp_path, adapter), logits_of(model.merge_and_unload())) < F32_GATE
    name = "blk.1.ffn_up_exps.weight"  # which must not be repacked past the adapter
    np.testing.assert_allclose(
        read_tensors(convert(folder, "--lora", adapter))[name], read_tensors(tmp_path / "merged.gguf")[name], rtol=2**-8
    )


def test_the_adapters_own_tokenizer_is_used(base, tmp_path):
    write_adapter(base, tmp_path / "adapter", **KINDS["new tokens"][1])
    write_tiny_tokenizer(tmp_path / "adapter", 320)
    (base / "generation_config.json").write_text('{"eos_token_id": [1, 7]}')
    keys = read_keys(convert(base, "--lora", tmp_path / "adapter"))
    assert (keys["tokenizer.ggml.token_type"][-1], keys["tokenizer.ggml.eot_token_id"]) == (1, 7)


O_PROJ = "base_model.model.model.layers.1.self_attn.o_proj"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: {key.replace("layers.1", "layers.9"): each for key, each in tensors.items()}, "layers.9"),
        (lambda tensors: {key: each for key, each in tensors.items() if key != f"{O_PROJ}.lora_B.weight"}, "o_proj"),
        (lambda tensors: tensors | {f"{O_PROJ}.lora_A.weight": torch.ones(4, 5)}, "o_proj"),
        (lambda tensors: tensors | {f"{O_PROJ}.lora_A.weight": torch.ones(8, 288)}, "o_proj"),
        (lambda tensors: tensors | {f"{O_PROJ}.lora_B.bias": torch.ones(192)}, "lora_B.bias"),
        (lambda tensors: tensors | {"base_model.model.score.weight": torch.ones(2, 192)}, "score.weight"),
        (lambda tensors: tensors | {f"{O_PROJ}.lora_B.weight": torch.full((192, 4), torch.nan)}, "NaN"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_refused(change, named, base, tmp_path):
    write_adapter(base, tmp_path / "adapter", target_modules=["o_proj"])
    rewrite(tmp_path / "adapter", change)
    assert named in refusal(base, "--lora", tmp_path / "adapter")


@pytest.mark.parametrize(
    "setting",
    [
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 2]]},
        {"rank_pattern": {"(": 2}},
        {"r": 0},
    ],
)
def test_other_methods_and_bad_settings_are_refused(setting, base, tmp_path):
    write_adapter(base, tmp_path / "adapter", target_modules=["o_proj"])
    with editing_json(tmp_path / "adapter" / "adapter_config.json") as config:
        config |= setting
    assert "adapter_config.json" in refusal(base, "--lora", tmp_path / "adapter")
    assert "not a number" in refusal(base, "--lora", "adapter=x", code=USAGE)


@pytest.mark.parametrize("family", RECIPES)
def test_the_runtime_applies_every_target_that_is_exported(family, published, tmp_path):
    """Each kind of module is offered alone. What is accepted then runs as one adapter."""
    base, adapter = published(family), tmp_path / "adapter"
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3}
    generator, by_kind = torch.Generator().manual_seed(0), {}
    tensors = load_tensors(base)
    if "tok_embeddings.weight" in tensors:  # PEFT never uses Mistral's own names
        tensors = load_tensors(RECIPES[family].save(tmp_path / "in-memory", original_format=False))
    for name, weight in tensors.items():
        if weight.ndim == 2 and name.endswith(".weight") and "embed" not in name:
            factors = by_kind.setdefault("".join(filter(str.isalpha, name.replace("w2", "down"))), {})
            for side, shape in (("A", (2, weight.shape[1])), ("B", (weight.shape[0], 2))):
                key = f"base_model.model.{name.removesuffix('weight')}lora_{side}.weight"
                factors[key] = 0.1 * torch.randn(shape, generator=generator)
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(str(config).replace("'", '"'))
    accepted = {}
    for factors in by_kind.values():
        save_file(factors, adapter / "adapter_model.safetensors")
        try:
            lora2gguf(adapter, base, tmp_path / "lora.gguf")
        except InputError as error:
            assert "--lora" in str(error) or "leaves out" in str(error)  # noqa: PT017
        else:
            accepted |= factors
    save_file(accepted, adapter / "adapter_model.safetensors")

    (exported,), (plain,) = lora2gguf(adapter, base).paths, hf2gguf(base, tmp_path / "plain.gguf", outtype="f32").paths

    assert accepted
    length = RECIPES[family].length  # an indexer shows only in a long text
    expected = merged_logits(base, tmp_path, adapter, length=length)
    error = median_nmse if RECIPES[family].has_f16_gelu else nmse  # its rounding flips a few choices of experts
    assert error(runtime_logits(plain, tokens(length), adapter=exported), expected) < f32_gate(RECIPES[family])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            GLM,
            {"target_modules": ["o_proj", "embed_tokens", "down_proj"], "target_parameters": [*EXPERTS, "gate.weight"]},
        ),
        (
            "llama",
            {
                "target_modules": ["q_proj", "k_proj", "up_proj", "lm_head"],
                "use_rslora": True,
                "rank_pattern": {"k_proj": 3},
            },
        ),
    ],
)
def test_an_exported_adapter_matches_peft(family, settings, published, tmp_path):
    expected = logits_of(write_adapter(published(family), tmp_path / "adapter", **settings).merge_and_unload())
    done = run(
        tmp_path / "adapter", "--base", published(family), "--outfile", tmp_path / "lora.gguf", command="lora2gguf"
    )
    assert done.returncode == 0, done.stderr
    (plain,) = hf2gguf(published(family), tmp_path, outtype="f32").paths
    assert nmse(runtime_logits(plain, tokens(), adapter=tmp_path / "lora.gguf"), expected) < F32_GATE


@pytest.mark.parametrize("kind", ["latent", "embeddings", "tied embedding", "dora", "saved modules"])
def test_what_the_runtime_would_ignore_is_not_exported(kind, published, tmp_path):
    family, settings = KINDS[kind]
    write_adapter(published(family), tmp_path / "adapter", **settings)
    with pytest.raises(InputError, match="--lora"):
        lora2gguf(tmp_path / "adapter")
    assert not list(tmp_path.rglob("*.gguf*"))


def test_a_tied_head_that_is_stored_too(published, tmp_path):
    base = shutil.copytree(published("granite-moe"), tmp_path / "model")
    tensors = load_tensors(base)
    save_tensors(base, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    expected = logits_of(write_adapter(base, tmp_path / "adapter", target_modules=["embed_tokens"]))
    assert nmse(merged_logits(base, tmp_path, tmp_path / "adapter"), expected) < F32_GATE


def test_a_tied_embedding_under_another_name(tmp_path):
    base = RECIPES["deepseek-v4"].publish(tmp_path / "model", tie_word_embeddings=True)
    assert "embed.weight" in load_tensors(base)
    expected = logits_of(write_adapter(base, tmp_path / "adapter", target_modules=["embed_tokens"]))
    assert nmse(merged_logits(base, tmp_path, tmp_path / "adapter"), expected) < F32_GATE


@pytest.mark.parametrize("family", ["inkling-2-loop", "muse-spark"])
def test_factors_after_the_norm_of_an_embedding_are_refused(family, published, tmp_path):
    base, adapter = published(family), tmp_path / "adapter"
    write_adapter(base, adapter, model_class=RECIPES[family].model_class, target_modules=["embed_tokens"])
    with pytest.raises(InputError, match="after this model's norm"):
        hf2gguf(base, tmp_path, lora=[adapter])


def test_a_tied_pair_that_no_adapter_changes_stays_one_tensor(published, tmp_path):
    write_adapter(published("granite-moe"), tmp_path / "adapter", target_modules=["o_proj"])
    result = hf2gguf(published("granite-moe"), lora=[tmp_path / "adapter"], dry_run=True)
    assert "output.weight" not in [tensor.name for tensor in result.tensors]


def test_a_changed_copy_of_the_embedding_is_not_exported(base, tmp_path):
    write_adapter(base, tmp_path / "adapter", target_modules=["embed_tokens"])
    rewrite(tmp_path / "adapter", lambda tensors: {key: each + ("base_layer" in key) for key, each in tensors.items()})
    with pytest.raises(InputError, match="--lora"):
        lora2gguf(tmp_path / "adapter")


def test_the_chat_template_is_the_adapters_or_else_the_bases(base, tmp_path):
    adapter = tmp_path / "adapter"
    write_adapter(base, adapter, target_modules=["o_proj"])
    write_tiny_tokenizer(adapter)
    with editing_json(adapter / "tokenizer_config.json") as config:
        template = config.pop("chat_template")
    assert read_keys(convert(base, "--lora", adapter))["tokenizer.chat_template"] == template
    (adapter / "tokenizer.json").unlink()
    (adapter / "chat_template.jinja").write_text("{{ messages }}")
    assert read_keys(convert(base, "--lora", adapter))["tokenizer.chat_template"] == "{{ messages }}"
    assert hf2gguf(base, dry_run=True).paths != hf2gguf(base, dry_run=True, lora=[adapter]).paths
