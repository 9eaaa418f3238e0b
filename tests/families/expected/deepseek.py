from functools import partial

from tests.families.expected.common import decoder_keys, decoder_tensors, experts, mlp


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


def sparse_mlp(config, layer):
    return {
        "ffn_gate_inp.weight": layer["mlp.gate.weight"],
        "exp_probs_b.bias": layer.get("mlp.gate.e_score_correction_bias"),
        **experts(layer, config["n_routed_experts"]),
        **mlp(layer, "mlp.shared_experts", "_shexp"),
    }


def deepseek2(config, source, *, gating, normalised, scale, epsilon=1e-6, more=()):
    def layer_tensors(layer, index):
        return latent_attention(config, layer) | (sparse_mlp(config, layer) if index else mlp(layer))

    keys = {
        **decoder_keys(config, epsilon),
        **latent_keys(config),
        "leading_dense_block_count": 1,
        "expert_count": 12,
        "expert_used_count": 4,
        "expert_shared_count": 2,
        "expert_feed_forward_length": 32,
        "expert_gating_func": gating,
        "expert_weights_norm": normalised,
        "expert_weights_scale": scale,
        **dict(more),
    }
    return "deepseek2", keys, decoder_tensors(config, source, layer_tensors)


def yarn(log_multiplier):
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 4.0,
        "rope.scaling.original_context_length": 64,
        "rope.scaling.attn_factor": 1.0,
        "rope.scaling.yarn_log_multiplier": log_multiplier,
        "rope.scaling.yarn_beta_fast": 32.0,
        "rope.scaling.yarn_beta_slow": 1.0,
    }


GROUPS = {"expert_group_count": 4, "expert_group_used_count": 2}
EXPECTED = {
    "glm-4.7-flash": partial(deepseek2, gating=2, normalised=True, scale=1.8, epsilon=1e-5),
    "deepseek-v3": partial(deepseek2, gating=2, normalised=True, scale=2.5, more=yarn(0.1) | GROUPS),
    "deepseek-v2": partial(deepseek2, gating=1, normalised=False, scale=3.0),
    "deepseek-v2-lite": partial(deepseek2, gating=1, normalised=False, scale=1.0, more=yarn(0.0707)),
    "moonlight-square": partial(deepseek2, gating=2, normalised=True, scale=2.5),
}
