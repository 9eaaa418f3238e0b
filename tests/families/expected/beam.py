"""Beam."""

from tests.families.expected.mechanisms import (
    ROUTING_BIAS,
    SIGMOID,
    sandwich,
    sliding_rope,
    windowed_keys,
    windowed_tensors,
)


def beam(config, source):
    keys = windowed_keys(config, 1e-6, (SIGMOID, True, 2.5), dense=1) | sliding_rope(500.0, 48)
    keys |= {"rope.freq_base": 500.0, "expert_group_count": 4, "expert_group_used_count": 2}
    keys |= {"attention.temperature_scale": 0.1, "attention.temperature_length": 2048, "final_logit_softcapping": 3.0}
    names = sandwich("post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")
    names |= {"attn_gate.weight": "self_attn.gate_proj.weight", "attn_gate.bias": "self_attn.gate_bias"}
    return "beam", keys, windowed_tensors(config, source, names | {ROUTING_BIAS: "mlp.gate.e_score_correction_bias"})


EXPECTED = {"beam": beam}
