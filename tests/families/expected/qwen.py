"""Qwen2 to Qwen4."""

from functools import partial

import numpy as np

from tests.families.expected.common import (
    attention,
    decoder_tensors,
    expert_keys,
    experts,
    grouped_keys,
    layers,
    mlp,
    unwrapped,
    weights,
)
from tests.families.expected.mechanisms import indexer_keys

SHARED_KEYS = expert_keys(3, 64) | {"expert_shared_feed_forward_length": 96}
HYBRID_KEYS = {
    "ssm.conv_kernel": 4,
    "ssm.state_size": 32,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 6,
    "ssm.inner_size": 192,
    "full_attention_interval": 2,
}


def with_shared_expert(layer):
    gate = {"ffn_gate_inp_shexp.weight": layer["mlp.shared_expert_gate.weight"][0]}
    return experts(layer, 12) | mlp(layer, "mlp.shared_expert", "_shexp") | gate


def qwen(architecture, size, feed_forward, keys, config, source):
    tensors = decoder_tensors(config, source, lambda layer, _: attention(layer) | feed_forward(layer))
    return architecture, grouped_keys(config, 1e-6, size) | keys, tensors


def delta_net(layer):
    return {
        "ssm_conv1d.weight": layer["linear_attn.conv1d.weight"][:, 0],
        "ssm_a": -np.exp(layer["linear_attn.A_log"]),
        "ssm_dt.bias": layer["linear_attn.dt_bias"],
        "ssm_norm.weight": layer["linear_attn.norm.weight"],
        "ssm_out.weight": layer["linear_attn.out_proj.weight"],
    }


def fused_delta_net(layer):
    by_key_head = layer["linear_attn.in_proj_qkvz.weight"].reshape(2, -1, 128)
    *qkv, z = (piece.reshape(-1, 128) for piece in np.split(by_key_head, [32, 64, 160], axis=1))
    return delta_net(layer) | {
        "attn_qkv.weight": np.concatenate(qkv),
        "attn_gate.weight": z,
        "ssm_ba.weight": layer["linear_attn.in_proj_ba.weight"],
    }


def tiled(values, after=0):
    """Three value heads for each of two key heads become three rounds of two."""
    heads = values[after:].reshape(2, 3, -1).swapaxes(0, 1)
    return np.concatenate([values[:after], heads.reshape(values[after:].shape)])


def tiled_delta_net(layer):
    tensors = delta_net(layer)
    return tensors | {
        "attn_qkv.weight": tiled(layer["linear_attn.in_proj_qkv.weight"], after=128),
        "attn_gate.weight": tiled(layer["linear_attn.in_proj_z.weight"]),
        "ssm_beta.weight": tiled(layer["linear_attn.in_proj_b.weight"]),
        "ssm_alpha.weight": tiled(layer["linear_attn.in_proj_a.weight"]),
        "ssm_conv1d.weight": tiled(tensors["ssm_conv1d.weight"], after=128),
        "ssm_a": tiled(tensors["ssm_a"]),
        "ssm_dt.bias": tiled(tensors["ssm_dt.bias"]),
        "ssm_out.weight": tiled(tensors["ssm_out.weight"].T).T,
    }


def hybrid(architecture, linear_attention, feed_forward, keys, config, source):
    def layer_tensors(layer, index):
        return (attention(layer) if index % 2 else linear_attention(layer)) | feed_forward(layer)

    tensors = decoder_tensors(config, source, layer_tensors, "post_attention_norm")
    tensors |= {name: 1 + value for name, value in tensors.items() if "norm" in name and "ssm" not in name}
    return architecture, grouped_keys(config, 1e-6, size=64, rotary=16) | HYBRID_KEYS | keys, tensors


SECTIONS = {"rope.dimension_sections": [3, 3, 2, 0]}
qwen35 = partial(hybrid, "qwen35", tiled_delta_net, mlp, SECTIONS)
qwen35_moe = partial(
    hybrid, "qwen35moe", tiled_delta_net, with_shared_expert, SHARED_KEYS | SECTIONS | {"feed_forward_length": 64}
)
VL_KEYS = {"rope.dimension_sections": [6, 5, 5, 0], "n_deepstack_layers": 1}


def stream_gate(source, name, module):
    names = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
    names = {f"{name}_{part}": stored for part, stored in (names | {"inject": "block_inject_weight"}).items()}
    return weights(source, names, f"{module}.")


def qwen4(config, source):
    def layer_tensors(layer, index):
        tensors = with_shared_expert(layer) | stream_gate(layer, "hc_attn", "attn_hyper_connection")
        tensors |= stream_gate(layer, "hc_ffn", "mlp_hyper_connection")
        if index == 0:
            names = {"ple_key": "key_proj", "ple_value": "value_proj"}
            names |= {f"ple_norm_{name}": f"norm_{name}" for name in ("key", "query", "conv")}
            tensors["ple_conv1d.weight"] = layer["ple.conv1d.weight"][:, 0]
            return tensors | tiled_delta_net(layer) | weights(layer, names, "ple.")
        fused = layer["self_attn.indexer.index_qk_proj.weight"]
        tensors |= {"indexer.q_proj.weight": fused[:-32], "indexer.k_proj.weight": fused[-32:]}
        norms = {"indexer.q_norm": "q_layernorm", "indexer.k_norm": "k_layernorm"}
        return tensors | attention(layer) | weights(layer, norms, "self_attn.indexer.")

    ngrams = "model.layers.0.ple.ple_embedding"
    shards = [source[f"{ngrams}.ngram_embedding.shard_{number}.weight"] for number in range(12)]
    tensors = {
        **weights(source, {"token_embd": "model.embed_tokens", "output": "lm_head"}),
        **stream_gate(source, "output_hc", "model.hyper_connection_mixer"),
        **layers(config, source, layer_tensors),
        "per_layer_token_embd.weight": np.concatenate(shards),
    }
    tensors |= {name: 1 + value for name, value in tensors.items() if "norm" in name and "ssm" not in name}
    keys = {
        **grouped_keys({**config, "intermediate_size": 64}, 1e-6, size=64, rotary=16),
        **HYBRID_KEYS,
        **SHARED_KEYS,
        **indexer_keys(32, 40),
        "rope.dimension_sections": [3, 3, 2, 0],
        "attention.compress_ratios": [0, 4],
        "hyper_connection.count": 3,
        "hyper_connection.low_rank": 160,
        "embedding_length_per_layer_input": 32,
        "ple.layers": [0],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 2,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": 6,
        "ple.layer_multipliers": source[f"{ngrams}.layer_multipliers"].tolist(),
        "ple.head_vocab_sizes": [101, 103, 107, 109],
        "ple.head_offsets": [0, 101, 204, 311],
    }
    return "qwen4exp", keys, tensors


EXPECTED = {
    "qwen2": partial(qwen, "qwen2", 16, mlp, {}),
    "qwen2-moe": partial(qwen, "qwen2moe", 16, with_shared_expert, SHARED_KEYS),
    "qwen3": partial(qwen, "qwen3", 32, mlp, {}),
    "qwen3-moe": partial(qwen, "qwen3moe", 32, partial(experts, count=12), expert_keys(3, 64)),
    "qwen3-next": partial(hybrid, "qwen3next", fused_delta_net, with_shared_expert, SHARED_KEYS),
    "qwen3-vl": unwrapped(partial(qwen, "qwen3vl", 32, mlp, VL_KEYS)),
    "qwen3-vl-moe": unwrapped(
        partial(qwen, "qwen3vlmoe", 32, partial(experts, count=12), expert_keys(3, 96) | VL_KEYS)
    ),
    "qwen3-omni": unwrapped(
        partial(
            qwen, "qwen3vlmoe", 32, partial(experts, count=12), expert_keys(3, 96) | VL_KEYS | {"n_deepstack_layers": 0}
        )
    ),
    "qwen3.5": unwrapped(qwen35),
    "qwen3.5-moe": unwrapped(qwen35_moe),
    "qwen3.5-moe-wrapped": unwrapped(qwen35_moe),
    "qwen3.5-wrapped": unwrapped(qwen35),
    "qwen4-exp-wrapped": unwrapped(qwen4),
    "qwen4-moe": qwen4,
}
