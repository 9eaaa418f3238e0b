"""Muse Spark."""

import numpy as np

from tests.families.expected.common import (
    attention,
    decoder_tensors,
    expert_keys,
    experts,
    grouped_keys,
    routing_keys,
    unwrapped,
    weights,
)

MUSE_NORMS = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_pre_exp_norm": "mlp.pre_expert_norm",
    "ffn_post_exp_norm": "mlp.experts.post_expert_norm",
}
MUSE_MODULES = {
    "attn_gate": "self_attn.gate_proj",
    "ffn_latent_down": "mlp.pre_expert_proj",
    "ffn_latent_up": "mlp.post_expert_proj",
}


def muse_layer(layer, _):
    tensors = attention(layer) | experts(layer, 12) | weights(layer, MUSE_MODULES)
    tensors |= {name: norm + 1 for name, norm in weights(layer, MUSE_NORMS).items()}
    for name in ("attn_q.weight", "attn_k.weight"):
        tensors[name] = tensors[name].reshape(-1, 2, 8, 96).swapaxes(1, 2).reshape(-1, 96)
    for sublayer, module in (("attn", "attention"), ("ffn", "feedforward")):
        gate = layer[f"post_{module}_residual_gate.gate"] / 0.25
        beta, rest = 1 / (1 + np.exp(-gate)), 1 / (1 + np.exp(gate))
        tensors[f"{sublayer}_resid_alpha.weight"] = np.sqrt(np.maximum(rest * (1 + beta), 1e-3))
        tensors[f"{sublayer}_resid_beta.weight"] = beta
    return tensors | {
        "attn_q_norm.weight": np.full(16, 1.7, np.float32),
        "attn_k_norm.weight": np.ones(16, np.float32),
        "ffn_gate_inp.weight": layer["mlp.gate.weight"] * 0.6,
        "exp_probs_b.bias": layer["mlp.gate.e_score_correction_bias"],
    }


def muse(config, source):
    keys = grouped_keys({**config, "rope_theta": 500.0}, 1e-5) | {
        "rope.freq_base_swa": 500.0,
        "attention.sliding_window": 20,
        "attention.sliding_window_pattern": [True, False],
        "moe_latent_size": 128,
        "post_norm_epsilon": 1e-8,
        "logit_scale": 0.6,
        "final_logit_softcapping": 3.0,
        **expert_keys(3, 32),
        **routing_keys(2, True, 1.5),
    }
    return "muse-spark", keys, decoder_tensors(config, source, muse_layer)


EXPECTED = {"muse-spark": unwrapped(muse)}
