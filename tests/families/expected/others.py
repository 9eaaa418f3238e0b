import numpy as np

from tests.families.expected.common import (
    attention,
    decoder_keys,
    decoder_tensors,
    expert_keys,
    experts,
    grouped_keys,
    mixtral_experts,
    mlp,
    routing_keys,
    unwrapped,
    yarn_keys,
)
from tests.families.expected.deepseek import latent_attention, latent_keys, mixture, mixture_keys


def glm45(config, source):
    tensors = decoder_tensors(
        config, source, lambda layer, index: attention(layer) | mixture(layer, index > 0), "post_attention_norm"
    )
    return "glm4moe", grouped_keys(config, 1e-5, size=32, rotary=16) | mixture_keys(2, True, 1.0), tensors


def glm45v(config, source):
    architecture, keys, tensors = glm45(config, source)
    return architecture, keys | {"rope.dimension_sections": [2, 3, 3, 0]}, tensors


def delta_attention(layer):
    modules = {f"ssm_conv1d_{each}": f"{each}_conv1d" for each in "qkv"}
    modules |= {f"ssm_{each}": f"{each}_proj" for each in ("f_a", "f_b", "g_a", "g_b")}
    modules |= {"ssm_beta": "b_proj", "ssm_norm": "o_norm"}
    return {
        **attention(layer),
        **{f"{name}.weight": layer[f"self_attn.{module}.weight"] for name, module in modules.items()},
        "ssm_a": -np.exp(layer["self_attn.A_log"].reshape(-1, 1)),
        "ssm_dt.bias": layer["self_attn.dt_bias"],
    }


def kimi_linear(config, source):
    def layer_tensors(layer, index):
        tensors = latent_attention(config, layer) if index == 1 else delta_attention(layer)
        if index == 0:
            return tensors | mlp(layer, "block_sparse_moe")
        tensors["exp_probs_b.bias"] = layer["block_sparse_moe.gate.e_score_correction_bias"]
        return tensors | mixtral_experts(layer) | mlp(layer, "block_sparse_moe.shared_experts", "_shexp")

    keys = decoder_keys(config, 1e-5) | latent_keys(config) | mixture_keys(2, True, 2.446, width=64)
    keys |= {"attention.head_count_kv": [0, 1, 0], "ssm.conv_kernel": 4, "kda.head_dim": 32}
    del keys["rope.freq_base"]
    return "kimi-linear", keys, decoder_tensors(config, source, layer_tensors)


def ungrouped_attention(layer, *names):
    tensors = attention(layer)
    for name in ("attn_k.weight", "attn_v.weight", *names):
        tensors[name] = np.concatenate([head for head in np.split(tensors[name], 2) for _ in range(4)])
    return tensors


def olmoe(config, source):
    tensors = decoder_tensors(
        config, source, lambda layer, _: ungrouped_attention(layer, "attn_k_norm.weight") | experts(layer, 12)
    )
    return "olmoe", grouped_keys(config, 1e-5, kv_heads=8) | expert_keys(3, 96), tensors


def dots1(config, source):
    tensors = decoder_tensors(
        config, source, lambda layer, index: ungrouped_attention(layer) | mixture(layer, index > 0)
    )
    return "dots1", grouped_keys(config, 1e-6, kv_heads=8) | mixture_keys(2, True, 1.0), tensors


def gpt_oss(config, source):
    def layer_tensors(layer, _):
        gate_up, bias = layer["mlp.experts.gate_up_proj"], layer["mlp.experts.gate_up_proj_bias"]
        return attention(layer) | {
            "attn_sinks.weight": layer["self_attn.sinks"],
            "ffn_gate_inp.weight": layer["mlp.router.weight"],
            "ffn_gate_inp.bias": layer["mlp.router.bias"],
            "ffn_gate_exps.weight": gate_up[..., 0::2].mT,
            "ffn_gate_exps.bias": bias[:, 0::2],
            "ffn_up_exps.weight": gate_up[..., 1::2].mT,
            "ffn_up_exps.bias": bias[:, 1::2],
            "ffn_down_exps.weight": layer["mlp.experts.down_proj"].mT,
            "ffn_down_exps.bias": layer["mlp.experts.down_proj_bias"],
        }

    keys = grouped_keys(config, 1e-5, size=32) | expert_keys(3, 128) | yarn_keys() | {"attention.sliding_window": 10}
    return "gpt-oss", keys, decoder_tensors(config, source, layer_tensors, "post_attention_norm")


def minimax_m2(config, source):
    def layer_tensors(layer, _):
        bias = layer["block_sparse_moe.e_score_correction_bias"]
        return attention(layer) | mixtral_experts(layer) | {"exp_probs_b.bias": bias}

    keys = grouped_keys(config, 1e-6, size=32, rotary=12) | expert_keys(3, 96) | routing_keys(2, True, 1.0)
    return "minimax-m2", keys, decoder_tensors(config, source, layer_tensors)


def ernie(config, source):
    def layer_tensors(layer, index):
        tensors = attention(layer) | mixture(layer, index > 0)
        if index > 0:
            tensors["exp_probs_b.bias"] = layer["mlp.moe_statics.e_score_correction_bias"][0]
        return tensors

    keys = {
        **expert_keys(3, 32),
        "leading_dense_block_count": 1,
        "interleave_moe_layer_step": 1,
        "expert_shared_count": 2,
        "expert_shared_feed_forward_length": 64,
    }
    return "ernie4_5-moe", grouped_keys(config, 1e-5) | keys, decoder_tensors(config, source, layer_tensors)


def hunyuan(config, source):
    def layer_tensors(layer, _):
        return {
            **attention(layer),
            "attn_q_norm.weight": layer["self_attn.query_layernorm.weight"],
            "attn_k_norm.weight": layer["self_attn.key_layernorm.weight"],
            **experts(layer, 12, router="gate.wg"),
            **mlp(layer, "mlp.shared_mlp", "_shexp"),
        }

    keys = {
        **expert_keys(3, 96),
        "rope.freq_base": 20000 * 50 ** (32 / 30),
        "expert_shared_count": 1,
        "expert_shared_feed_forward_length": 96,
    }
    return "hunyuan-moe", grouped_keys(config, 1e-5, size=32) | keys, decoder_tensors(config, source, layer_tensors)


EXPECTED = {
    "glm-4.5": glm45,
    "glm-4.5v": unwrapped(glm45v),
    "kimi-linear": kimi_linear,
    "olmoe": olmoe,
    "gpt-oss": gpt_oss,
    "minimax-m2": minimax_m2,
    "dots1": dots1,
    "ernie-4.5-moe": ernie,
    "hunyuan-moe": hunyuan,
}
