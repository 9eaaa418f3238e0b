"""MiniCPM3."""

import numpy as np

from tests.families.expected.common import decoder_keys, decoder_tensors, mlp
from tests.families.expected.mechanisms import latent_attention


def minicpm3(config, source):
    def layer_tensors(layer, _):
        whole = {"attn_k_b.weight": None, "attn_v_b.weight": None}
        whole["attn_kv_b.weight"] = layer["self_attn.kv_b_proj.weight"]
        return latent_attention(config, layer) | whole | mlp(layer)

    keys = {
        "attention.head_count_kv": 3,
        "attention.q_lora_rank": 160,
        "attention.kv_lora_rank": 128,
        "attention.key_length": 80,
        "attention.value_length": 96,
        "rope.dimension_count": 16,
        "rope.scaling.type": "longrope",
        "rope.scaling.original_context_length": 256,
        "rope.scaling.attn_factor": 1.0,
    }
    tensors = decoder_tensors(config, source, layer_tensors)
    for length in ("long", "short"):
        tensors[f"rope_factors_{length}.weight"] = np.float32(config["rope_scaling"][f"{length}_factor"])
    return "minicpm3", decoder_keys(config, 1e-5) | keys, tensors


EXPECTED = {"minicpm3": minicpm3}
