"""dots1 and dots3-note."""

import numpy as np

from tests.families.expected.common import decoder_keys, decoder_tensors, grouped_keys, weights
from tests.families.expected.mechanisms import (
    indexer,
    latent_attention,
    latent_keys,
    layered_indexer_keys,
    mixture,
    mixture_keys,
    ungrouped_attention,
)


def dots1(config, source):
    tensors = decoder_tensors(
        config, source, lambda layer, index: ungrouped_attention(layer) | mixture(layer, index > 0)
    )
    return "dots1", grouped_keys(config, 1e-6, kv_heads=8) | mixture_keys(2, True, 1.0), tensors


def dots3(config, source):
    def in_halves(tensor):
        heads = tensor.reshape(-1, 64, *tensor.shape[1:])
        return np.concatenate([heads[:, 0:16:2], heads[:, 1:16:2], heads[:, 16:]], axis=1).reshape(tensor.shape)

    def layer_tensors(layer, index):
        sliding = {key.removeprefix("swa_"): value for key, value in config.items() if key.startswith("swa_")}
        tensors = latent_attention(sliding if index == 1 else config, layer) | mixture(layer, index > 0)
        for name in ("attn_q_a_norm.weight", "attn_kv_a_norm.weight"):
            tensors[name] = tensors[name] * np.float32(np.sqrt(96 / len(tensors[name])))
        if index != 1:
            tensors |= {name: each if "proj" in name else in_halves(each) for name, each in indexer(layer).items()}
        return tensors | weights(layer, {"attn_gate": "g_proj", "attn_k_norm": "k_rope_only_layernorm"}, "self_attn.")

    keys = {
        **decoder_keys(config, 1e-5),
        **latent_keys(config),
        **mixture_keys(2, True, 1.0),
        **layered_indexer_keys(22, 64, 20, True, False, True),
        "attention.head_count": [3, 2, 3],
        "attention.sliding_window": 10,
        "attention.sliding_window_pattern": [False, True, False],
        "attention.kv_lora_rank_swa": 192,
        "attention.key_length_swa": 208,
        "attention.value_length_swa": 192,
        "attention.key_length_mla_swa": 80,
        "attention.value_length_mla_swa": 32,
        "rope.freq_base_swa": 500.0,
    }
    return "dots3note", keys, decoder_tensors(config, source, layer_tensors)


EXPECTED = {
    "dots1": dots1,
    "dots3-note": dots3,
}
