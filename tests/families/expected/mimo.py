"""MiMo-V2-Flash and V2.5."""

import numpy as np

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


def mimo_v2_5(config, source):
    split = dict(source)
    for index, kv_heads in enumerate([6, 2, 6]):
        prefix = f"model.layers.{index}.self_attn."
        shards = source[f"{prefix}qkv_proj.weight"].reshape(2, -1, 128)
        for name, rows in zip("qkv", np.split(shards, [6 * 48, 6 * 48 + kv_heads // 2 * 48], axis=1), strict=True):
            split[f"{prefix}{name}_proj.weight"] = rows.reshape(-1, 128)
    architecture, keys, tensors = mimo(config, split)
    keys |= head_counts([12] * 3, [6, 2, 6]) | sliding_rope(500.0, 16) | {"rope.freq_base": 20000.0}
    keys |= {"attention.sliding_window_pattern": [True, False, True], "attention.value_scale": 0.612}
    return architecture, keys, tensors


EXPECTED = {"mimo-v2-flash": mimo, "mimo-v2.5": mimo_v2_5}
