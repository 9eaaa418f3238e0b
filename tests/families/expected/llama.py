"""Llama and Llama 4."""

import numpy as np

from tests.families.expected.common import attention, decoder_tensors, experts, mlp, unwrapped
from tests.families.expected.mechanisms import SIGMOID, llama3_divisors, mistral, windowed_keys


def llama(config, source):
    architecture, keys, tensors = mistral(config, source)
    wavelengths = 2 * np.pi * 20000.0 ** (np.arange(0, 16, 2) / 16)
    smooth = np.clip((96 / wavelengths - 1) / (4 - 1), 0, 1)
    tensors["rope_freqs.weight"] = (1 / ((1 - smooth) / 8 + smooth)).astype(np.float32)
    return architecture, keys, tensors


def llama4(config, source):
    def layer_tensors(layer, index):
        if index % 2 == 0:
            return attention(layer) | mlp(layer, "feed_forward")
        turned = {name: tensor.swapaxes(1, 2) if tensor.ndim == 3 else tensor for name, tensor in layer.items()}
        routed = experts(turned, 12, "feed_forward", router="router")
        return attention(layer) | routed | mlp(layer, "feed_forward.shared_expert", "_shexp")

    keys = windowed_keys(config, 1e-5, (SIGMOID, False, 1.0), None, shared=32)
    keys |= {"feed_forward_length": 160, "expert_used_count": 2, "interleave_moe_layer_step": 2}
    return (
        "llama4",
        keys,
        decoder_tensors(config, source, layer_tensors) | {"rope_freqs.weight": llama3_divisors(48, 1)},
    )


EXPECTED = {
    "llama": llama,
    "llama-4": unwrapped(llama4),
}
