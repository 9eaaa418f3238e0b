"""Laguna."""

import numpy as np

from tests.families.expected.common import yarn_keys
from tests.families.expected.mechanisms import (
    ROUTING_BIAS,
    SIGMOID,
    head_counts,
    sliding_rope,
    windowed_keys,
    windowed_tensors,
)


def laguna(config, source):
    keys = windowed_keys(config, 1e-6, (SIGMOID, True, 2.5), dense=1, shared=96) | head_counts([6, 4, 6], [2] * 3)
    keys |= sliding_rope(500.0, 48) | yarn_keys() | {"rope.dimension_count": 24, "rope.scaling.yarn_beta_fast": 2.0}
    keys["rope.scaling.attn_factor"] = float(1 / (1 + 0.1 * np.log(4)))
    names = {"attn_gate.weight": "self_attn.g_proj.weight", ROUTING_BIAS: "mlp.experts.e_score_correction_bias"}
    return "laguna", keys, windowed_tensors(config, source, names, "mlp.shared_expert")


EXPECTED = {"laguna": laguna}
