"""ZAYA1."""

import numpy as np

from tests.families.expected.common import decoder_tensors, expert_keys, grouped_keys, weights

ZAYA_MODULES = {
    "attn_q": "self_attn.qkv_proj.q_proj",
    "attn_k": "self_attn.qkv_proj.k_proj",
    "attn_output": "self_attn.o_proj",
    "ssm_conv1d": "self_attn.qkv_proj.conv_qk_depthwise",
    "cca_conv_grp": "self_attn.qkv_proj.conv_qk_grouped",
    "ffn_gate_inp": "mlp.gate.down_proj",
    "ffn_router_norm": "mlp.gate.router_mlp.norm",
    "ffn_router_fc1": "mlp.gate.router_mlp.fc1",
    "ffn_router_fc2": "mlp.gate.router_mlp.fc2",
    "ffn_router_out": "mlp.gate.router_mlp.out_proj",
}


def zaya_layer(layer, _):
    tensors = weights(layer, ZAYA_MODULES)
    tensors |= {f"{name}.bias": layer.get(f"{module}.bias") for name, module in ZAYA_MODULES.items()}
    for sublayer, module in (("attn", "attention"), ("ffn", "mlp")):
        output, stream = (f"post_{module}_residual_scale.{each}" for each in ("hidden_states", "residual"))
        tensors[f"{sublayer}_res_scale_hs.weight"] = layer[f"{output}_scale"]
        tensors[f"{sublayer}_resid_scale.weight"] = layer[f"{stream}_scale"]
        tensors[f"{sublayer}_resid_scale.bias"] = sum(
            layer[f"{x}_bias"] * layer[f"{x}_scale"] for x in (output, stream)
        )
    values = [layer[f"self_attn.qkv_proj.v_proj_{each}.weight"] for each in ("current", "delayed")]
    return tensors | {
        "attn_v.weight": np.concatenate(values),
        "ssm_conv1d.weight": tensors["ssm_conv1d.weight"][:, 0],
        "cca_conv_grp.weight": tensors["cca_conv_grp.weight"].reshape(6, 16, 16, 2).transpose(3, 0, 1, 2),
        "cca_temp.weight": layer["self_attn.qk_norm.temp"],
        "ffn_router_eda.weight": layer.get("mlp.gate.router_states_scale"),
        "exp_probs_b.bias": np.float32([*layer["mlp.gate.balancing_biases"][:12], -1]),
        "ffn_gate_up_exps.weight": layer["mlp.experts.gate_up_proj"],
        "ffn_down_exps.weight": layer["mlp.experts.down_proj"],
    }


def zaya(config, source):
    keys = grouped_keys({**config, "rope_theta": 500.0, "intermediate_size": 160}, 1e-5, rotary=8)
    tensors = decoder_tensors(config, source, zaya_layer) | {
        "res_scale_in.weight": source["model.input_hidden_states_scale"],
        "res_scale_in.bias": source["model.input_hidden_states_bias"],
    }
    return "zaya1", keys | expert_keys(1, 160) | {"ssm.conv_kernel": 2, "router_hidden_size": 40}, tensors


EXPECTED = {"zaya": zaya}
