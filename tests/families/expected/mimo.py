"""MiMo-V2-Flash."""

from tests.families.expected.mechanisms import (
    ROUTING_BIAS,
    SIGMOID,
    head_counts,
    sliding_rope,
    windowed_keys,
    windowed_tensors,
)


def mimo(config, source):
    keys = windowed_keys(config, 1e-5, (SIGMOID, True, 1.0), (False, True, True)) | head_counts([8] * 3, [2, 4, 4])
    keys |= sliding_rope(1e4, 16) | {"rope.dimension_count": 16, "rope.freq_base": 5e6}
    keys |= {"attention.value_length": 24, "attention.value_scale": 0.707}
    names = {"attn_sinks.weight": "self_attn.attention_sink_bias", ROUTING_BIAS: "mlp.gate.e_score_correction_bias"}
    return "mimo2", keys, windowed_tensors(config, source, names)


EXPECTED = {"mimo-v2-flash": mimo}
