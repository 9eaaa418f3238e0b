"""GLM-4.5, 4.5V, 4.7-Flash, 5 and 5.3-Flash."""

from functools import partial

import numpy as np

from tests.families.expected.common import attention, decoder_keys, decoder_tensors, grouped_keys, mlp, unwrapped
from tests.families.expected.mechanisms import (
    DSA_KEYS,
    SINKHORN_KEYS,
    indexer,
    indexer_keys,
    kda,
    latent_attention,
    latent_keys,
    mixture,
    mixture_keys,
    mla_moe,
    sinkhorn,
)


def glm5(*has_indexer):
    more = DSA_KEYS | {"attention.indexer.types": list(has_indexer)}
    return partial(mla_moe, architecture="glm-dsa", epsilon=1e-5, more=more)


def glm45(config, source):
    tensors = decoder_tensors(
        config, source, lambda layer, index: attention(layer) | mixture(layer, index > 0), "post_attention_norm"
    )
    return "glm4moe", grouped_keys(config, 1e-5, size=32, rotary=16) | mixture_keys(2, True, 1.0), tensors


def glm45v(config, source):
    architecture, keys, tensors = glm45(config, source)
    return architecture, keys | {"rope.dimension_sections": [2, 3, 3, 0]}, tensors


def glm5_next(config, source):
    def layer_tensors(layer, index):
        if index == 0:
            decay = {"ssm_a": -np.exp(layer["self_attn.A_log"])}
            return sinkhorn(layer) | kda(layer) | decay | mlp(layer)
        pool = {
            f"indexer_compressor_{name}.weight": layer.get(f"self_attn.indexer.index_kpool_compress_{name}")
            for name in ("gate", "ape")
        }
        return sinkhorn(layer) | latent_attention(config, layer) | indexer(layer) | pool | mixture(layer, True)

    keys = {
        **decoder_keys({**config, "rope_theta": None}, 1e-5),
        **latent_keys(config),
        **mixture_keys(2, True, 2.5),
        **SINKHORN_KEYS,
        **indexer_keys(128, 40),
        "attention.head_count_kv": [0, 1, 1],
        "attention.indexer.types": [True, True, False],
        "attention.indexer.kpool": 4,
        "attention.indexer.kpool_select_tail": True,
        "attention.layer_norm_epsilon": 1e-6,
        "ssm.conv_kernel": 4,
        "kda.head_dim": 32,
        "kda.gate_lower_bound": -3.0,
    }
    del keys["rope.freq_base"]
    return "glm5-next", keys, decoder_tensors(config, source, layer_tensors)


EXPECTED = {
    "glm-4.5": glm45,
    "glm-4.5v": unwrapped(glm45v),
    "glm-4.7-flash": partial(mla_moe, scale=1.8, epsilon=1e-5),
    "glm-5": glm5(True, True, True),
    "glm-5-shared": glm5(True, False, True),
    "glm-5.3-flash": unwrapped(glm5_next),
}
