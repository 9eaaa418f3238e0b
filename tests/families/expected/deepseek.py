from functools import partial

import numpy as np

from tests.families.expected.common import (
    decoder_keys,
    decoder_tensors,
    expert_keys,
    experts,
    mlp,
    routing_keys,
    unwrapped,
    yarn_keys,
)


def latent_keys(config):
    return {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config["q_lora_rank"] or 0,
        "attention.kv_lora_rank": config["kv_lora_rank"],
        "attention.key_length": config["kv_lora_rank"] + config["qk_rope_head_dim"],
        "attention.value_length": config["kv_lora_rank"],
        "attention.key_length_mla": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
        "attention.value_length_mla": config["v_head_dim"],
        "rope.dimension_count": config["qk_rope_head_dim"],
    }


def latent_attention(config, layer):
    nope = config["qk_nope_head_dim"]
    by_head = layer["self_attn.kv_b_proj.weight"].reshape(config["num_attention_heads"], -1, config["kv_lora_rank"])
    return {
        "attn_q.weight": layer.get("self_attn.q_proj.weight"),
        "attn_q_a.weight": layer.get("self_attn.q_a_proj.weight"),
        "attn_q_a_norm.weight": layer.get("self_attn.q_a_layernorm.weight"),
        "attn_q_b.weight": layer.get("self_attn.q_b_proj.weight"),
        "attn_kv_a_mqa.weight": layer["self_attn.kv_a_proj_with_mqa.weight"],
        "attn_kv_a_norm.weight": layer["self_attn.kv_a_layernorm.weight"],
        "attn_k_b.weight": by_head[:, :nope].swapaxes(1, 2),
        "attn_v_b.weight": by_head[:, nope:],
        "attn_output.weight": layer["self_attn.o_proj.weight"],
    }


def mixture(layer, is_sparse):
    if not is_sparse:
        return mlp(layer)
    bias = layer.get("mlp.gate.e_score_correction_bias")
    return {"exp_probs_b.bias": bias, **experts(layer, 12), **mlp(layer, "mlp.shared_experts", "_shexp")}


def mixture_keys(gating, normalised, scale, width=32):
    layout = {"leading_dense_block_count": 1, "expert_shared_count": 2}
    return layout | expert_keys(4, width) | routing_keys(gating, normalised, scale)


def indexer(layer):
    names = {
        "attn_q_b.weight": "wq_b.weight",
        "attn_k.weight": "wk.weight",
        "k_norm.weight": "k_norm.weight",
        "k_norm.bias": "k_norm.bias",
        "proj.weight": "weights_proj.weight",
    }
    return {f"indexer.{name}": layer.get(f"self_attn.indexer.{stored}") for name, stored in names.items()}


def deepseek(config, source, *, architecture="deepseek2", gating=2, normalised=True, scale=2.5, epsilon=1e-6, more=()):
    def layer_tensors(layer, index):
        return latent_attention(config, layer) | indexer(layer) | mixture(layer, index > 0)

    keys = decoder_keys(config, epsilon) | latent_keys(config) | mixture_keys(gating, normalised, scale) | dict(more)
    return architecture, keys, decoder_tensors(config, source, layer_tensors)


def youtu(config, source):
    keys = {"leading_dense_block_count": 3, "expert_feed_forward_length": 224, "expert_shared_count": 0}
    tensors = decoder_tensors(config, source, lambda layer, _: latent_attention(config, layer) | mlp(layer))
    return "deepseek2", decoder_keys(config, 1e-6) | latent_keys(config) | keys, tensors


def minicpm3(config, source):
    def layer_tensors(layer, _):
        whole = {"attn_k_b.weight": None, "attn_v_b.weight": None}
        whole["attn_kv_b.weight"] = layer["self_attn.kv_b_proj.weight"]
        return latent_attention(config, layer) | whole | mlp(layer)

    keys = {
        "attention.head_count_kv": 3,
        "attention.q_lora_rank": 160,
        "attention.kv_lora_rank": 128,
        "attention.key_length": 80,
        "attention.value_length": 96,
        "rope.dimension_count": 16,
        "rope.scaling.type": "longrope",
        "rope.scaling.original_context_length": 256,
        "rope.scaling.attn_factor": 1.0,
    }
    tensors = decoder_tensors(config, source, layer_tensors)
    for length in ("long", "short"):
        tensors[f"rope_factors_{length}.weight"] = np.float32(config["rope_scaling"][f"{length}_factor"])
    return "minicpm3", decoder_keys(config, 1e-5) | keys, tensors


def yarn(log_multiplier, *scaling):
    return yarn_keys(*scaling) | {"rope.scaling.yarn_log_multiplier": log_multiplier}


def glm5(*has_indexer):
    more = SPARSE | {"attention.indexer.types": list(has_indexer)}
    return partial(deepseek, architecture="glm-dsa", epsilon=1e-5, more=more)


GROUPS = {"expert_group_count": 4, "expert_group_used_count": 2}
SPARSE = {
    **GROUPS,
    "attention.indexer.head_count": 14,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 20,
}
TEMPERATURE = {**yarn(0.1, 16.0, 16), "attention.temperature_scale": 0.3, "attention.temperature_length": 16}
mistral4 = partial(deepseek, architecture="mistral4", gating=1, scale=1.0, more=TEMPERATURE)

EXPECTED = {
    "glm-4.7-flash": partial(deepseek, scale=1.8, epsilon=1e-5),
    "deepseek-v3": partial(deepseek, more=yarn(0.1) | GROUPS),
    "deepseek-v2": partial(deepseek, gating=1, normalised=False, scale=3.0),
    "deepseek-v2-lite": partial(deepseek, gating=1, normalised=False, scale=1.0, more=yarn(0.0707)),
    "moonlight-square": deepseek,
    "deepseek-v3.2": partial(deepseek, architecture="deepseek32", more=yarn(0.1) | SPARSE),
    "glm-5": glm5(True, True, True),
    "glm-5-shared": glm5(True, False, True),
    "mistral-4": mistral4,
    "mistral-4-wrapped": unwrapped(mistral4),
    "youtu": youtu,
    "minicpm3": minicpm3,
}
