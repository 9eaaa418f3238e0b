import numpy as np

from tests.families.expected.common import (
    attention,
    decoder_tensors,
    expert_keys,
    experts,
    grouped_keys,
    mlp,
    routing_keys,
    unwrapped,
    weights,
    yarn_keys,
)

SOFTMAX, SIGMOID = 1, 2
ROUTING_BIAS = "exp_probs_b.bias"


def common_keys(config, epsilon, routing, pattern=(True, False, True), dense=None, shared=None):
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


def heads(queries, keys):
    return {"attention.head_count": queries, "attention.head_count_kv": keys}


def tensors(config, source, names, shared=None, router="gate"):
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


def mimo(config, source):
    keys = common_keys(config, 1e-5, (SIGMOID, True, 1.0), (False, True, True)) | heads([8] * 3, [2, 4, 4])
    keys |= sliding_rope(1e4, 16) | {"rope.dimension_count": 16, "rope.freq_base": 5e6}
    keys |= {"attention.value_length": 24, "attention.value_scale": 0.707}
    names = {"attn_sinks.weight": "self_attn.attention_sink_bias", ROUTING_BIAS: "mlp.gate.e_score_correction_bias"}
    return "mimo2", keys, tensors(config, source, names)


def laguna(config, source):
    keys = common_keys(config, 1e-6, (SIGMOID, True, 2.5), dense=1, shared=96) | heads([6, 4, 6], [2] * 3)
    keys |= sliding_rope(500.0, 48) | yarn_keys() | {"rope.dimension_count": 24, "rope.scaling.yarn_beta_fast": 2.0}
    keys["rope.scaling.attn_factor"] = float(1 / (1 + 0.1 * np.log(4)))
    names = {"attn_gate.weight": "self_attn.g_proj.weight", ROUTING_BIAS: "mlp.experts.e_score_correction_bias"}
    return "laguna", keys, tensors(config, source, names, "mlp.shared_expert")


def step(config, source):
    def layer_tensors(layer, index):
        made = attention(layer) | weights(layer, {"attn_gate": "self_attn.g_proj", "ffn_gate_inp": "moe.gate"})
        if index == 0:
            return made | mlp(layer)
        made |= mlp(layer, "moe", "_exps") | mlp(layer, "share_expert", "_shexp")
        return made | {ROUTING_BIAS: layer["moe.router_bias"]}

    keys = common_keys(config, 1e-5, (SIGMOID, True, 3.0), shared=96) | heads([6, 4, 6], [2] * 3)
    keys |= sliding_rope(500.0, 48) | {"rope.freq_base": 20000.0}
    keys |= {"swiglu_clamp_exp": [0, 0, np.float32(0.7)], "swiglu_clamp_shexp": [np.float32(0.9), 0.5, 0]}
    made = decoder_tensors(config, source, layer_tensors)
    made = {name: tensor + 1 if name.endswith("norm.weight") else tensor for name, tensor in made.items()}
    return "step35", keys, made | {"rope_freqs.weight": np.pad(llama3_divisors(24, 4), (0, 12), constant_values=1)}


def flint(config, source):
    keys = common_keys(config, 1e-6, (SIGMOID, True, 1.0), dense=1, shared=96)
    keys["attention.rope_pattern"] = [True, False, True]
    names = {"attn_sinks.weight": "self_attn.softmax_offset"}
    return "flint", keys, tensors(config, source, names, "mlp.shared_expert")


def kolibri(config, source):
    keys = common_keys(config, 1e-6, (SIGMOID, False, 1.0), dense=0, shared=96) | {"expert_shared_count": 1}
    names = sandwich("post_attn_norm", "post_attention_layernorm", "post_ffn_norm")
    names[ROUTING_BIAS] = "moe.router.expert_bias"
    return "kolibri1", keys, tensors(config, source, names, "mlp.shared_experts")


def beam(config, source):
    keys = common_keys(config, 1e-6, (SIGMOID, True, 2.5), dense=1) | sliding_rope(500.0, 48)
    keys |= {"rope.freq_base": 500.0, "expert_group_count": 4, "expert_group_used_count": 2}
    keys |= {"attention.temperature_scale": 0.1, "attention.temperature_length": 2048, "final_logit_softcapping": 3.0}
    names = sandwich("post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")
    names |= {"attn_gate.weight": "self_attn.gate_proj.weight", "attn_gate.bias": "self_attn.gate_bias"}
    return "beam", keys, tensors(config, source, names | {ROUTING_BIAS: "mlp.gate.e_score_correction_bias"})


def cohere(config, source):
    keys = common_keys(config, 1e-5, (SIGMOID, True, 1.0), (False, True, False), dense=1, shared=64)
    keys["attention.layer_norm_epsilon"] = keys.pop("attention.layer_norm_rms_epsilon")
    keys |= {"feed_forward_length": 160, "logit_scale": 0.25}
    return "cohere2moe", keys, tensors(config, source, {}, "mlp.shared_experts")


def llama4(config, source):
    def layer_tensors(layer, index):
        if index % 2 == 0:
            return attention(layer) | mlp(layer, "feed_forward")
        turned = {name: tensor.swapaxes(1, 2) if tensor.ndim == 3 else tensor for name, tensor in layer.items()}
        routed = experts(turned, 12, "feed_forward", router="router")
        return attention(layer) | routed | mlp(layer, "feed_forward.shared_expert", "_shexp")

    keys = common_keys(config, 1e-5, (SIGMOID, False, 1.0), None, shared=32)
    keys |= {"feed_forward_length": 160, "expert_used_count": 2, "interleave_moe_layer_step": 2}
    return (
        "llama4",
        keys,
        decoder_tensors(config, source, layer_tensors) | {"rope_freqs.weight": llama3_divisors(48, 1)},
    )


def mellum(config, source):
    keys = common_keys(config, 1e-6, (SOFTMAX, True, 1.0)) | sliding_rope(500.0, 48) | yarn_keys()
    return "mellum", keys, tensors(config, source, {})


def afmoe(config, source):
    keys = common_keys(config, 1e-5, (SIGMOID, True, 2.5), (True, True, True, False), dense=2, shared=64)
    names = sandwich("post_attention_layernorm", "pre_mlp_layernorm", "post_mlp_layernorm")
    names |= {"attn_gate.weight": "self_attn.gate_proj.weight", ROUTING_BIAS: "mlp.expert_bias"}
    return "afmoe", keys, tensors(config, source, names, "mlp.shared_experts", "router.gate")


def exaone(config, source):
    keys = common_keys(config, 1e-5, (SIGMOID, True, 2.5), (True, True, True, False), dense=2, shared=64)
    names = {ROUTING_BIAS: "mlp.e_score_correction_bias"}
    return "exaone-moe", keys, tensors(config, source, names, "mlp.shared_experts")


EXPECTED = {
    "mimo-v2-flash": mimo,
    "laguna": laguna,
    "step-3.7": step,
    "flint": flint,
    "kolibri-1": kolibri,
    "beam": beam,
    "cohere2-moe": cohere,
    "llama-4": unwrapped(llama4),
    "mellum": mellum,
    "afmoe": afmoe,
    "exaone-moe": exaone,
}
