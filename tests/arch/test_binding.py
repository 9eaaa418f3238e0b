"""Every tensor is consumed, ignored for a reason, or reported together with all other mismatches."""

import pytest

from arch import ArchError
from arch.matching.binding import bind, describe
from arch.registry.choice import load_family
from fixtures.edit import load_tensors
from fixtures.families import RECIPES

pytestmark = pytest.mark.quick


@pytest.fixture
def shapes(published):
    return lambda name: {key: tuple(tensor.shape) for key, tensor in load_tensors(published(name)).items()}


def family(name, **changes):
    return load_family(RECIPES[name].config_json(**changes))


def report(family, inventory):
    with pytest.raises(ArchError) as error:
        bind(family, inventory)
    return str(error.value).splitlines()


def test_a_puzzle_model_without_attention_is_refused_by_the_kinds_of_its_layers():
    blocks = [{"block_type": "mamba"}, {"block_type": "moe", "n_routed_experts": 4}]
    with pytest.raises(ArchError, match=r"block_configs = \['mamba', 'moe'\] cannot be .* needs an attention layer"):
        describe(family("nemotron-puzzle", block_configs=blocks))


def test_all_mismatches_come_together(shapes):
    inventory = shapes("mixtral") | {"model.norm.weight": (127,), "model.layers.0.extra.weight": (1,)}
    del inventory["model.layers.1.block_sparse_moe.experts.10.w3.weight"]

    assert report(family("mixtral"), inventory)[1:-1] == [
        "  missing: model.layers.1.block_sparse_moe.experts.10.w3.weight",
        "  misshapen: model.norm.weight is [127], but the config implies [128]",
        "  unexpected: model.layers.0.extra.weight",
    ]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 2}, "num_hidden_layers is 2, but the weights have 3 layers"),
        ({"num_hidden_layers": 4}, "num_hidden_layers is 4, but the weights have 3 layers"),
        ({"n_routed_experts": 16}, "the config counts 16 routed experts, but the weights have 12"),
    ],
)
def test_the_likely_cause_is_named(changes, cause, shapes):
    assert cause in report(family("deepseek-v3", **changes), shapes("deepseek-v3"))[-2]


def test_a_long_report_is_cut_short(shapes):
    lines = report(family("deepseek-v3", n_routed_experts=256), shapes("deepseek-v3"))

    assert f"  missing: {2 * 3 * 244 - 3} more" in lines
    assert len(lines) < 15


def test_what_is_left_out_has_a_reason(shapes):
    buffer, empty = "model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.0.unused.weight"
    inventory = shapes("glm-5") | {buffer: (8,), empty: (0, 4)}

    ignored = bind(family("glm-5-shared"), inventory).ignored

    assert ignored.pop("RoPE buffers") == [buffer]
    assert ignored.pop("empty") == [empty]
    (indexer,) = ignored.values()
    assert sorted(indexer) == sorted(name for name in inventory if name.startswith("model.layers.1.self_attn.indexer"))


def test_kimi_linear_takes_the_publishers_name_for_its_dense_mlp(shapes):
    saved = shapes("kimi-linear")
    published = {name.replace("layers.0.block_sparse_moe", "layers.0.mlp"): shape for name, shape in saved.items()}

    assert published.keys() != saved.keys()
    assert not bind(family("kimi-linear"), published).ignored


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("glm-5", {"indexer_types": ["shared", "full", "full"]}, "indexer_types .* no indexer to share"),
        ("glm-5", {"index_topk_pattern": "FX"}, "index_topk_pattern"),
        ("deepseek-v3.2", {"q_lora_rank": None}, "q_lora_rank"),
        ("gpt-oss", {"layer_types": ["full_attention"]}, "layer_types .* num_hidden_layers is 2"),
        ("qwen3-next", {"linear_num_value_heads": 5}, "linear_num_key_heads"),
        ("kimi-linear", {"linear_attn_config": {"kda_layers": [0, 2], "full_attn_layers": [1]}}, "kda_layers"),
        ("kimi-linear", {"num_hidden_layers": 4}, "kda_layers"),
        ("minicpm3", {"qk_rope_head_dim": 32}, "long_factor .* 16 values"),
        ("glm-4.5", {"partial_rotary_factor": 0.1}, "3 rotary dimensions"),
        ("glm-4.5", {"partial_rotary_factor": 2}, "partial_rotary_factor"),
        ("hunyuan-moe", {"num_experts": []}, "num_experts"),
    ],
)
def test_configs_that_transformers_cannot_run_are_refused_by_key(name, changes, words, shapes):
    def convert():
        describe(family(name, **changes))
        bind(family(name, **changes), shapes(name))

    with pytest.raises(ArchError, match=words):
        convert()
