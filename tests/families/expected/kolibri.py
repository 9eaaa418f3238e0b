"""Kolibri 1."""

from tests.families.expected.mechanisms import ROUTING_BIAS, SIGMOID, sandwich, windowed_keys, windowed_tensors


def kolibri(config, source):
    keys = windowed_keys(config, 1e-6, (SIGMOID, False, 1.0), dense=0, shared=96) | {"expert_shared_count": 1}
    names = sandwich("post_attn_norm", "post_attention_layernorm", "post_ffn_norm")
    names[ROUTING_BIAS] = "moe.router.expert_bias"
    return "kolibri1", keys, windowed_tensors(config, source, names, "mlp.shared_experts")


EXPECTED = {"kolibri-1": kolibri}
