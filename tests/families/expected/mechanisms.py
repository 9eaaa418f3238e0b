"""The keys and tensors of mechanisms that several families share, such as MLA, DSA, SWA, SSM and mHC."""

import numpy as np

from tests.families.expected.common import (
    attention,
    decoder_keys,
    decoder_tensors,
    expert_keys,
    experts,
    grouped_keys,
    mlp,
    routing_keys,
    weights,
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


def mla_moe(config, source, *, architecture="deepseek2", gating=2, normalised=True, scale=2.5, epsilon=1e-6, more=()):
    def layer_tensors(layer, index):
        return latent_attention(config, layer) | indexer(layer) | mixture(layer, index > 0)

    keys = decoder_keys(config, epsilon) | latent_keys(config) | mixture_keys(gating, normalised, scale) | dict(more)
    return architecture, keys, decoder_tensors(config, source, layer_tensors)


def mla_yarn_keys(log_multiplier, *scaling):
    return yarn_keys(*scaling) | {"rope.scaling.yarn_log_multiplier": log_multiplier}


GROUP_KEYS = {"expert_group_count": 4, "expert_group_used_count": 2}
DSA_KEYS = {
    **GROUP_KEYS,
    "attention.indexer.head_count": 14,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 20,
}


def paired(weight, head_size=16):
    halves = weight.reshape(-1, 2, head_size // 2, weight.shape[-1])
    return np.stack([halves[:, 0], halves[:, 1]], axis=2).reshape(weight.shape)


def paired_attention(layer, head_size=16):
    rotated = {f"attn_{each}.weight": paired(layer[f"self_attn.{each}_proj.weight"], head_size) for each in "qk"}
    return attention(layer) | rotated


def mistral(config, source):
    tensors = decoder_tensors(config, source, lambda layer, _: paired_attention(layer) | mlp(layer))
    return "llama", grouped_keys(config, 1e-6), tensors


def kda(layer):
    modules = {f"ssm_conv1d_{each}": f"{each}_conv1d" for each in "qkv"}
    modules |= {f"ssm_{each}": f"{each}_proj" for each in ("f_a", "f_b", "g_a", "g_b")}
    modules |= {"ssm_beta": "b_proj", "ssm_norm": "o_norm"}
    return {
        **attention(layer),
        **{f"{name}.weight": layer[f"self_attn.{module}.weight"] for name, module in modules.items()},
        "ssm_a": -np.exp(layer["self_attn.A_log"].reshape(-1, 1)),
        "ssm_dt.bias": layer["self_attn.dt_bias"],
    }


def ungrouped_attention(layer, *names):
    tensors = attention(layer)
    for name in ("attn_k.weight", "attn_v.weight", *names):
        tensors[name] = np.concatenate([head for head in np.split(tensors[name], 2) for _ in range(4)])
    return tensors


def gated_kda(layer, gates, decay):
    modules = {f"attn_{each}": f"{each}_proj" for each in "qkv"} | {"attn_output": "o_proj"}
    modules |= {f"ssm_conv1d_{each}": f"{each}_conv1d" for each in "qkv"}
    modules |= {"ssm_beta": "b_proj", "ssm_norm": "o_norm", **gates}
    return weights(layer, modules, "self_attn.") | {"ssm_a": decay, "ssm_dt.bias": layer["self_attn.dt_bias"]}


def gated_attention(config, layer):
    return latent_attention(config, layer) | {"attn_gate.weight": layer["self_attn.g_proj.weight"]}


def kda_keys(kv_heads, kernel):
    return {
        "attention.head_count_kv": kv_heads,
        "ssm.conv_kernel": kernel,
        "kda.head_dim": 32,
        "kda.gate_lower_bound": -3.0,
    }


def unrotated(keys):
    return {key: value for key, value in keys.items() if not key.startswith("rope.")}


def mamba_keys(inner, rank):
    return {"ssm.conv_kernel": 4, "ssm.inner_size": inner, "ssm.state_size": 16, "ssm.time_step_rank": rank}


def mamba(layer, module):
    return weights(layer, {"ssm_in": "in_proj", "ssm_out": "out_proj"}, f"{module}.") | {
        "ssm_conv1d.weight": layer[f"{module}.conv1d.weight"][:, 0],
        "ssm_conv1d.bias": layer[f"{module}.conv1d.bias"],
        "ssm_a": -np.exp(layer[f"{module}.A_log"]),
        "ssm_d": layer[f"{module}.D"],
    }


def mamba2(layer, module, groups):
    tensors = mamba(layer, module)
    return tensors | {
        "ssm_a": tensors["ssm_a"][:, None],
        "ssm_d": tensors["ssm_d"][:, None],
        "ssm_dt.bias": layer[f"{module}.dt_bias"],
        "ssm_norm.weight": np.stack(np.split(layer[f"{module}.norm.weight"], groups)),
    }


SOFTMAX, SIGMOID = 1, 2
ROUTING_BIAS = "exp_probs_b.bias"


def windowed_keys(config, epsilon, routing, pattern=(True, False, True), dense=None, shared=None):
    keys = grouped_keys({"rope_theta": 20000.0, "intermediate_size": 32, **config}, epsilon, 48)
    keys |= expert_keys(3, 32) | routing_keys(*routing)
    if pattern:
        keys |= {"attention.sliding_window": 10, "attention.sliding_window_pattern": list(pattern)}
    if dense is not None:
        keys["leading_dense_block_count"] = dense
    if shared:
        keys |= {"expert_shared_count": shared // 32, "expert_shared_feed_forward_length": shared}
    return keys


def sliding_rope(base, dimensions):
    return {"rope.freq_base_swa": base, "rope.dimension_count_swa": dimensions}


def head_counts(queries, keys):
    return {"attention.head_count": queries, "attention.head_count_kv": keys}


def windowed_tensors(config, source, names, shared=None, router="gate"):
    """`names` has the tensors that only the family has, or names in its own way."""

    def layer_tensors(layer, _):
        made = attention(layer) | {name: layer.get(stored) for name, stored in names.items()}
        if "mlp.up_proj.weight" in layer:
            return made | mlp(layer)
        return made | experts(layer, 12, router=router) | (mlp(layer, shared, "_shexp") if shared else {})

    return decoder_tensors(config, source, layer_tensors)


def sandwich(*stored):
    names = ("post_attention_norm", "ffn_norm", "post_ffw_norm")
    return {f"{name}.weight": f"{module}.weight" for name, module in zip(names, stored, strict=True)}


def llama3_divisors(dimensions, high):
    turns = 96 / (2 * np.pi * 20000.0 ** (np.arange(0, dimensions, 2) / dimensions))
    kept = np.interp(turns, [1, high], [0, 1])
    return (1 / (kept + (1 - kept) / 8)).astype(np.float32)


def layered_indexer_keys(heads, size, picked, *has_indexer):
    keys = {"head_count": heads, "key_length": size, "top_k": picked, "types": list(has_indexer)}
    return {f"attention.indexer.{key}": value for key, value in keys.items()}


SINKHORN_KEYS = {
    "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 20,
    "hyper_connection.epsilon": 1e-6,
    "swiglu_clamp_exp": 1.5,
    "swiglu_clamp_shexp": 1.5,
}


def indexer_keys(size, picked):
    return {"attention.indexer.head_count": 18, "attention.indexer.key_length": size, "attention.indexer.top_k": picked}


def sinkhorn(layer):
    return {f"{name}.weight": value for name, value in layer.items() if name.startswith("hc_")}
