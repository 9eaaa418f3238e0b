"""AFMoE."""

from tests.families.expected.mechanisms import ROUTING_BIAS, SIGMOID, sandwich, windowed_keys, windowed_tensors


def afmoe(config, source):
    keys = windowed_keys(config, 1e-5, (SIGMOID, True, 2.5), (True, True, True, False), dense=2, shared=64)
    names = sandwich("post_attention_layernorm", "pre_mlp_layernorm", "post_mlp_layernorm")
    names |= {"attn_gate.weight": "self_attn.gate_proj.weight", ROUTING_BIAS: "mlp.expert_bias"}
    return "afmoe", keys, windowed_tensors(config, source, names, "mlp.shared_experts", "router.gate")


EXPECTED = {"afmoe": afmoe}
