"""Adapters whose keys have odd prefixes, or lie on parts that the GGUF file leaves out."""

import shutil

import pytest
import torch

from convert import InputError, hf2gguf, lora2gguf, merge_loras
from fixtures.adapters import load_base, logits_of, rewrite, write_adapter
from fixtures.edit import add_mtp_layer, editing_json, editing_tensors, load_file
from fixtures.families import IN_TRANSFORMERS, RECIPES
from tests.support.files import read_raw_tensors
from tests.support.runtime import f32_gate, nmse, runtime_logits, tokens

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MULTIMODAL = [name for name, recipe in IN_TRANSFORMERS.items() if recipe.wrapper is not None]
TUNABLE = (torch.nn.Linear, torch.nn.Conv2d, torch.nn.Conv3d)


def both_results(base, adapter, **options):
    merged = hf2gguf(base, adapter.parent / "merged.gguf", outtype="f32", lora=[adapter], **options)
    return merged, lora2gguf(adapter, base)


def tensors_of(results):
    return [read_raw_tensors(result.paths[0]) for result in results]


def with_factors(adapter, module, rows=8, columns=8):
    key = f"base_model.model.{module}.lora_{{}}.weight"
    factors = {key.format("A"): torch.ones(4, columns), key.format("B"): torch.ones(rows, 4)}
    rewrite(adapter, lambda tensors: tensors | factors)


@pytest.mark.parametrize("family", MULTIMODAL)
def test_factors_on_every_tower_are_left_out(family, published, tmp_path):
    base, adapter, recipe = published(family), tmp_path / "adapter", RECIPES[family]
    modules = dict(load_base(base, recipe.model_class).named_modules())
    towers = [
        name
        for name, module in modules.items()
        if isinstance(module, TUNABLE) and "language_model" not in name and name != "lm_head"
    ]
    text = [
        name
        for name in modules
        if "language_model" in name
        and name.endswith(
            ("down_proj", "o_proj") if any(word in family for word in ("vl", "muse", "omni")) else "down_proj"
        )
    ]
    model = write_adapter(base, adapter, model_class=recipe.model_class, target_modules=towers + text)

    merged, exported = both_results(base, adapter)

    (plain,), expected = hf2gguf(base, tmp_path, outtype="f32").paths, logits_of(model, tokens())
    assert nmse(runtime_logits(merged.paths[0], tokens()), expected) < f32_gate(recipe)
    assert nmse(runtime_logits(plain, tokens(), adapter=exported.paths[0]), expected) < f32_gate(recipe)
    for result in (merged, exported) if towers else ():
        assert any(f"left out {2 * len(towers)} tensors of the adapter (vision" in note for note in result.notes)


@pytest.fixture
def base(published, tmp_path):
    return shutil.copytree(published("glm-4.7-flash"), tmp_path / "model")


@pytest.fixture
def adapter(base, tmp_path):
    settings = {"target_parameters": ["experts.gate_up_proj"], "alpha_pattern": {"layers.1.self_attn.o_proj": 2}}
    write_adapter(base, tmp_path / "adapter", target_modules=["o_proj", "embed_tokens"], **settings)
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.model.", ""),
        ("base_model.model.model.", "base_model.model."),
        ("base_model.model.", "base_model.model.base_model.model."),
        ("base_model.model.", "_orig_mod.module.base_model.model."),
        ("model.model.", "model.model.model."),
        ("model.model.", "model.language_model.model."),
        ("model.model.", "model.model.language_model.language_model.language_model."),
        (".self_attn.", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn."),
        ("lora_A.weight", "lora_A.default._fsdp_wrapped_module.weight"),
    ],
)
def test_prefixes_change_nothing(old, new, base, adapter):
    expected = tensors_of(both_results(base, adapter))
    rewrite(adapter, lambda tensors: {key.replace(old, new, 1): each for key, each in tensors.items()})
    assert tensors_of(both_results(base, adapter)) == expected


@pytest.mark.parametrize("prefix", ["_orig_mod.", "base_model.model."])
def test_one_factor_under_two_prefixes_is_refused(prefix, base, adapter):
    rewrite(adapter, lambda tensors: tensors | {prefix + key: each for key, each in tensors.items()})
    with pytest.raises(InputError, match="are one factor"):
        hf2gguf(base, lora=[adapter], dry_run=True)


@pytest.mark.parametrize(
    ("module", "part"),
    [
        ("model.audio_tower.layers.0.q_proj", "vision and other"),
        ("model.embed_audio.embedding_projection", "vision and other"),
        ("mm_projector.proj.0", "vision and other"),
        ("v_head.summary", "a value head"),
        ("mtp.layers.0.self_attn.o_proj", "multi-token prediction"),
        ("model.layers.{}.self_attn.o_proj", "multi-token prediction"),
    ],
)
def test_other_parts_are_left_out_but_are_no_adapter_alone(module, part, base, adapter):
    with editing_json(base / "config.json") as config:
        config["num_nextn_predict_layers"] = 1
    module = module.format(config["num_hidden_layers"])
    expected = tensors_of(both_results(base, adapter))
    with_factors(adapter, module)
    rewrite(adapter, lambda tensors: tensors | {f"base_model.model.{module}.norm.weight": torch.ones(8)})

    results = both_results(base, adapter)

    assert tensors_of(results) == expected
    assert all(any(f"3 tensors of the adapter ({part}" in note for note in each.notes) for each in results)
    rewrite(adapter, lambda tensors: {key: each for key, each in tensors.items() if module in key})
    for job in (lambda: hf2gguf(base, lora=[adapter]), lambda: lora2gguf(adapter)):
        with pytest.raises(InputError, match=f"changes only what the GGUF file leaves out: {part}"):
            job()


@pytest.mark.parametrize(
    "module", ["model.layers.9.self_attn.o_proj", "model.language_model.layers.0.self_attn.x_proj"]
)
def test_a_text_module_that_the_base_lacks_is_refused(module, base, adapter):
    with_factors(adapter, module)
    for job in (lambda: hf2gguf(base, lora=[adapter]), lambda: lora2gguf(adapter)):
        with pytest.raises(InputError, match="is not in the base's text model"):
            job()


def test_factors_on_a_draft_layer_that_is_written_are_merged(base, adapter):
    layer = RECIPES["glm-4.7-flash"].config["num_hidden_layers"]
    with editing_tensors(base) as tensors:
        add_mtp_layer(tensors, layer)
    before = read_raw_tensors(hf2gguf(base, outtype="f32", lora=[adapter], mtp="keep").paths[0])
    with_factors(adapter, f"model.layers.{layer}.self_attn.o_proj", 192, 288)
    after = read_raw_tensors(hf2gguf(base, outtype="f32", lora=[adapter], mtp="keep").paths[0])
    assert [name for name in before if before[name] != after[name]] == [f"blk.{layer}.attn_output.weight"]


def test_lora_merge_keeps_the_towers(adapter, tmp_path):
    with_factors(adapter, "model.visual.blocks.0.attn.qkv")
    merge_loras([adapter, adapter], tmp_path / "merged")
    files = [folder / "adapter_model.safetensors" for folder in (adapter, tmp_path / "merged")]
    assert load_file(files[0]).keys() == load_file(files[1]).keys()
