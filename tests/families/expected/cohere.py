"""Cohere2-MoE."""

from tests.families.expected.mechanisms import SIGMOID, windowed_keys, windowed_tensors


def cohere(config, source):
    keys = windowed_keys(config, 1e-5, (SIGMOID, True, 1.0), (False, True, False), dense=1, shared=64)
    keys["attention.layer_norm_epsilon"] = keys.pop("attention.layer_norm_rms_epsilon")
    keys |= {"feed_forward_length": 160, "logit_scale": 0.25}
    return "cohere2moe", keys, windowed_tensors(config, source, {}, "mlp.shared_experts")


EXPECTED = {"cohere2-moe": cohere}
