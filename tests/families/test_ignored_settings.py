"""Settings that change nothing, and RoPE keys that are ignored or hidden: the file follows transformers and says so."""

import copy

import pytest

from arch import ArchError
from arch.matching.binding import describe
from arch.registry.choice import load_family
from convert import hf2gguf
from fixtures.edit import editing_json
from fixtures.families import IN_TRANSFORMERS, RECIPES
from fixtures.families.deepseek import by_kind
from fixtures.families.gemma import ropes
from fixtures.families.mistral import TEMPERATURE
from fixtures.families.options import YARN, longrope, without
from fixtures.families.shapes import LLAMA3_SCALING
from tests.support.runtime import f32_gate, nmse, reference_logits, runtime_logits, tokens

TWO_OF_TWO = {"num_experts": 2, "num_experts_per_tok": 2}
PLAIN = {"rope_type": "default", "rope_theta": 500.0}
SAVED = {"rope_theta": None, "rope_scaling": None}  # transformers 5 saves only rope_parameters

NOTES = [
    ("qwen2-moe", {**TWO_OF_TWO, "norm_topk_prob": True}, "norm_topk_prob"),
    ("olmoe", {**TWO_OF_TWO, "norm_topk_prob": True}, "norm_topk_prob"),
    *((name, {**TWO_OF_TWO, "norm_topk_prob": False}, "norm_topk_prob") for name in ("qwen3-moe", "qwen3-next")),
    ("qwen4-moe", {**TWO_OF_TWO, "norm_topk_prob": False}, "norm_topk_prob"),
    ("kimi-linear", {"first_k_dense_replace": 3, "moe_renormalize": False}, "moe_renormalize"),
    ("ernie-4.5-moe", {"moe_num_experts": 3, "moe_norm_min": 0.5}, "moe_norm_min"),
    *((name, {"mlp_only_layers": [3, 40]}, "mlp_only_layers") for name in ("qwen2-moe", "qwen3-moe", "qwen3-next")),
    ("olmoe", {"clip_qkv": 1e9}, "clip_qkv"),
    ("gpt-oss", {"hidden_act": "gelu"}, "hidden_act"),
    *((name, {"attention_bias": True}, "attention_bias") for name in ("mixtral", "ernie-4.5-moe", "minimax-m2")),
    ("ministral-3", {"mlp_bias": True}, "mlp_bias"),
    ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ("youtu", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ("qwen3", {"rope_scaling": {**YARN, "factor": 1.0, "beta_fast": 2.0, "truncate": False}}, "factor is 1"),
    ("qwen3", {"rope_scaling": {**LLAMA3_SCALING, "factor": 1.0}}, "factor is 1"),
    ("qwen2", {"rope_scaling": longrope(8, factor=1.0, short_factor=[1.0] * 8, long_factor=[1.0] * 8)}, "factor is 1"),
    ("gemma-4-unified", {"rope_parameters": ropes(sliding={"rope_type": "linear", "factor": 1.0})}, "factor is 1"),
    ("qwen3", {"rope_scaling": {**YARN, "beta_fast": 64.0, "beta_slow": 1.1}}, "beta_fast"),
    ("qwen3", {"rope_scaling": {**YARN, "original_max_position_embeddings": 256}}, "max_position_embeddings is 256"),
    ("qwen3", {"rope_scaling": {**YARN, "finetuned": True}}, "finetuned"),
    ("qwen3", {"rope_scaling": {"type": "linear", "factor": 2.0, "beta_fast": 8.0}}, "beta_fast"),
    ("qwen3", {"rope_scaling": YARN, "original_max_position_embeddings": 32}, "overrules"),
    ("qwen3", {"rope_scaling": YARN, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "replaces"),
    ("kimi-linear", {"rope_scaling": YARN}, "rope_scaling"),
]
WARNINGS = [
    ("qwen3-moe", {**SAVED, "rope_parameters": PLAIN, "rope_scaling": YARN}, "lose its rope_theta"),
    ("qwen3.5", {"rope_parameters": {"partial_rotary_factor": 0.5}, "rope_scaling": YARN}, "partial_rotary_factor"),
    ("youtu", {"rope_parameters": {**YARN, "mscale_all_dim": 1.0}, "rope_scaling": YARN}, "mscale_all_dim"),
    ("qwen3", {"rope_parameters": PLAIN}, "rope_theta is 20000"),
    ("qwen3.5", {"partial_rotary_factor": 1.0, "rope_parameters": {"partial_rotary_factor": 0.5}}, "factor is 1"),
    ("ministral-3", {"rope_parameters": None}, "rope_theta is 20000"),
    ("qwen3", {"rope_scaling": {"factor": 4.0}}, "rope_scaling.factor has no effect"),
    ("qwen3", {"rope_scaling": {"type": "yarn", "rope_type": "default"}}, "type is yarn"),
    ("qwen3", {"rope_scaling": {**YARN, "atention_factor": 2.0}}, "If attention_factor is meant"),
    ("qwen3", {"rope_scalling": YARN}, "If rope_scaling is meant"),
    ("mistral", {"rope_parameters": TEMPERATURE}, "llama_4_scaling_beta"),
    ("gemma-4-unified", {"rope_theta": 77.0}, "rope_theta is 77"),
    ("gemma-4-unified", {"rope_parameters": ropes(full={"factor": 4.0})}, "full_attention.factor"),
    ("gemma-4-unified", {"rope_parameters": {**ropes(), "factor": 4.0}}, "factor is outside"),
    (
        "deepseek-v4",
        {**SAVED, "rope_parameters": by_kind({"rope_theta": 500.0}, {"rope_theta": 900.0})},
        "compress_rope_theta is 50000",
    ),
    ("deepseek-v4", {"rope_scaling": {**YARN, "rope_theta": 500.0}}, "rope_scaling.rope_theta"),
]


def cases(listed):
    return pytest.mark.parametrize(("name", "changes", "words"), listed, ids=[f"{n}-{w}" for n, _, w in listed])


def converted_exactly(name, changes, tmp_path, **wrapper):
    """The changes are made by hand, after saving. None removes a key."""
    recipe, removed = RECIPES[name], [key for key, value in changes.items() if value is None]
    ids, sizes = tokens(recipe.length), {key: value for key, value in changes.items() if not key.startswith("rope")}
    folder = recipe.publish(tmp_path / "model", **sizes)
    with editing_json(folder / "config.json") as config:
        config.clear()
        config |= without(recipe.config_json(**changes), *removed) | wrapper
    result = hf2gguf(folder, outtype="f32")
    expected = reference_logits(folder, ids, recipe.model_class)
    assert nmse(runtime_logits(result.paths[0], ids), expected) < f32_gate(recipe)
    return result


@cases(NOTES)
def test_a_setting_without_effect_draws_a_note(name, changes, words, tmp_path):
    result = converted_exactly(name, changes, tmp_path)

    assert not result.warnings
    assert any(words in note for note in result.notes), result.notes


@cases(WARNINGS)
def test_an_ignored_rope_key_draws_a_warning(name, changes, words, tmp_path):
    (warning,) = converted_exactly(name, changes, tmp_path).warnings

    assert words in warning


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3.5-wrapped", "rope_theta", 500.0),
        ("mistral-wrapped", "rope_parameters", {"rope_type": "linear", "factor": 2.0}),
    ],
)
def test_keys_on_a_multimodal_wrapper(name, key, value, tmp_path):
    (warning,) = converted_exactly(name, {}, tmp_path, **{key: value}).warnings

    assert f"{key} is outside text_config" in warning


@pytest.mark.parametrize("name", RECIPES)
def test_a_misspelt_key_and_a_hidden_base_in_every_family(name):
    def warnings(**changes):
        remarks = describe(load_family(RECIPES[name].config_json(**changes))).remarks
        return " ".join(remark.text for remark in remarks if remark.is_warning or "no RoPE" in remark.text)

    if RECIPES[name].has_rope_sections or name == "plm":  # which has no scaled RoPE
        with pytest.raises(ArchError, match="rope_scaling"):
            warnings(rope_scaling=YARN)
        assert "rope_thetta" in warnings(rope_thetta=500.0)
    elif not RECIPES[name].has_rope:
        assert "rope_scaling" in warnings(rope_scaling=YARN)
    else:
        yarn = {**YARN, "mrope_section": [2, 3, 3]} if name == "glm-4.5v" else YARN
        assert "lose its rope_theta" in warnings(rope_scaling=yarn, rope_parameters=PLAIN)
        assert "rope_thetta" in warnings(rope_scaling={**yarn, "rope_thetta": 500.0})


@pytest.mark.parametrize("recipe", IN_TRANSFORMERS.values(), ids=IN_TRANSFORMERS)
def test_what_transformers_saves_draws_no_more_remarks(recipe):
    saved = recipe.model_class.config_class.from_dict(copy.deepcopy(recipe.config_json())).to_dict()

    assert describe(load_family(saved)).remarks == describe(load_family(recipe.config_json())).remarks


def test_keys_that_agree_draw_no_remark():
    section = {**YARN, "type": "yarn", "rope_theta": 20000.0}
    config = RECIPES["qwen3.5-wrapped"].config_json(rope_scaling=YARN, rope_parameters=section)

    family = load_family(config | {"rope_scaling": YARN, "rope_theta": 20000})

    assert not describe(family).remarks
