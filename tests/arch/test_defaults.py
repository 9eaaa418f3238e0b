"""A key that config.json leaves out means what it means to transformers."""

import pytest

from arch.families import builtin_families
from arch.matching.binding import describe
from arch.registry.choice import load_family
from fixtures.families import RECIPES
from tests.support.full_size import class_named

pytestmark = pytest.mark.quick

NOT_IN_TRANSFORMERS = {recipe.architecture for recipe in RECIPES.values() if recipe.reference}
FAMILIES = {
    family.architectures[0]: family
    for family in builtin_families()
    if family.architectures[0] not in NOT_IN_TRANSFORMERS
}
# Keys whose default transformers cannot run, or llama.cpp.
NEEDED = {
    "DeepseekV2ForCausalLM": {"num_experts_per_tok": 6},
    "Dots1ForCausalLM": {"n_routed_experts": 16, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "Glm4MoeForCausalLM": {"head_dim": 128},
    "Glm4vMoeForConditionalGeneration": {"head_dim": 128},
    "GraniteMoeHybridForCausalLM": {"layer_types": ["linear_attention", "full_attention"] * 16},
    "HunYuanMoEV1ForCausalLM": {"head_dim": 128},
    "Lfm2MoeForCausalLM": {"layer_types": ["conv", "full_attention"] * 16},
    "NemotronHForCausalLM": {"layers_block_type": ["linear_attention", "moe", "full_attention"]},
    "Qwen3OmniMoeThinkerForConditionalGeneration": {"head_dim": 128},
    "Qwen4MoeForCausalLM": {"output_gate_type": "sigmoid"},
    "Qwen3MoeForCausalLM": {"norm_topk_prob": True},
    "Step3p7ForConditionalGeneration": {"layer_types": ["sliding_attention"] * 45, "sliding_window": 512},
}


def text_config_class(architecture):
    config_class = class_named(architecture).config_class
    return type(config_class().text_config) if "text_config" in config_class.__dataclass_fields__ else config_class


def plain_defaults(config_class):
    """As the class declares them, before it derives one from another."""
    defaults = {key: field.default for key, field in config_class.__dataclass_fields__.items()}
    if "ffn_config" not in defaults:
        return defaults
    # DBRX has most of its keys in sections, and the others under names of its own.
    for section in config_class.sub_configs.values():
        defaults = plain_defaults(section) | defaults
    return defaults | {usual: defaults[own] for usual, own in config_class.attribute_map.items()}


@pytest.mark.parametrize("architecture", FAMILIES)
def test_each_declared_default(architecture):
    config = FAMILIES[architecture].config_type.parse(NEEDED.get(architecture, {}))
    theirs = plain_defaults(text_config_class(architecture)) | NEEDED.get(architecture, {})
    # Latent attention has no use for these.
    unused = {"head_dim", "num_key_value_heads"} if hasattr(config, "kv_lora_rank") else set()
    keys = (type(config).model_fields.keys() & theirs.keys()) - unused - {"rope_parameters"}

    assert len(keys) >= 9
    assert {key: getattr(config, key) for key in keys} == {key: theirs[key] for key in keys}


@pytest.mark.parametrize("architecture", FAMILIES)
def test_an_empty_config_means_the_one_that_transformers_saves(architecture):
    """This covers what the classes derive: RoPE, head sizes, and the types of layers."""
    empty = {"architectures": [architecture], **NEEDED.get(architecture, {})}
    saved = text_config_class(architecture)(**empty).to_dict()

    assert describe(load_family(empty)) == describe(load_family(saved))
    assert type(load_family({**saved, "architectures": None})) is FAMILIES[architecture]
