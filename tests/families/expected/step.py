"""Step 3.7."""

import numpy as np

from tests.families.expected.common import attention, decoder_tensors, mlp, weights
from tests.families.expected.mechanisms import (
    ROUTING_BIAS,
    SIGMOID,
    head_counts,
    llama3_divisors,
    sliding_rope,
    windowed_keys,
)


def step(config, source):
    def layer_tensors(layer, index):
        made = attention(layer) | weights(layer, {"attn_gate": "self_attn.g_proj", "ffn_gate_inp": "moe.gate"})
        if index == 0:
            return made | mlp(layer)
        made |= mlp(layer, "moe", "_exps") | mlp(layer, "share_expert", "_shexp")
        return made | {ROUTING_BIAS: layer["moe.router_bias"]}

    keys = windowed_keys(config, 1e-5, (SIGMOID, True, 3.0), shared=96) | head_counts([6, 4, 6], [2] * 3)
    keys |= sliding_rope(500.0, 48) | {"rope.freq_base": 20000.0}
    keys |= {"swiglu_clamp_exp": [0, 0, np.float32(0.7)], "swiglu_clamp_shexp": [np.float32(0.9), 0.5, 0]}
    made = decoder_tensors(config, source, layer_tensors)
    made = {name: tensor + 1 if name.endswith("norm.weight") else tensor for name, tensor in made.items()}
    return "step35", keys, made | {"rope_freqs.weight": np.pad(llama3_divisors(24, 4), (0, 12), constant_values=1)}


EXPECTED = {"step-3.7": step}
