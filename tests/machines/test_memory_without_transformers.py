"""Predicted memory at the published sizes of families that have no default config in transformers."""

import pytest

from convert import hf2gguf, model_info
from fixtures.families import RECIPES
from tests.machines.test_memory import assert_holds_at_full_size

PUBLISHED_SIZES = {
    "k2-horizon": {
        "vocab_size": 250624,
        "hidden_size": 2560,
        "intermediate_size": 6144,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_head_dim": 128,
        "mlp_only_layers": [0, 1, 2],
        "num_experts": 100,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "num_shared_experts": 1,
        "mova_num_experts": 64,
    },
    "clover": {
        "vocab_size": 248320,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "full_attention_interval": 4,
        "num_attention_heads": 16,
        "head_dim": 256,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "metis-1.6": {
        "vocab_size": 65536,
        "hidden_size": 2560,
        "num_hidden_layers": 20,
        "attention_layer_indices": [4, 10, 16],  # which is a guess
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "mamba_d_state": 128,
        "mamba_head_dim": 64,
        "mamba_n_groups": 8,
        "latent_dim": 1024,
        "n_routed_experts": 192,
        "num_experts_per_tok": 4,
        "expert_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "route_feature_dim": 256,
        "memory_dim": 256,
    },
}


@pytest.mark.parametrize("name", PUBLISHED_SIZES)
def test_published_sizes(name, tmp_path):
    assert_holds_at_full_size(RECIPES[name].config_json(**PUBLISHED_SIZES[name]), tmp_path)


def test_later_passes_have_a_cache_and_no_weights(published, tmp_path):
    (path,) = hf2gguf(published("metis-1.6"), tmp_path, outtype="f16").paths
    on_cpu, with_gpu = (
        model_info(path, ctx_size=3000, **machine).fit.placement.memories
        for machine in ({"ram": "100G"}, {"ram": "100G", "vram": "100G"})
    )
    assert sum(each.cache for each in with_gpu) == sum(each.cache for each in on_cpu) > 0
