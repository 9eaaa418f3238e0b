"""Ling 3.0."""

import numpy as np

from tests.families.expected.common import decoder_keys, decoder_tensors
from tests.families.expected.mechanisms import gated_attention, gated_kda, kda_keys, latent_keys, mixture, mixture_keys


def ling(config, source):
    def layer_tensors(published, index):
        layer = {name.replace("attention.", "self_attn."): value for name, value in published.items()}
        tensors = mixture(layer, index > 0) | {"exp_probs_b.bias": layer.get("mlp.gate.expert_bias")}
        if index == 1:
            layer["self_attn.o_proj.weight"] = layer["self_attn.dense.weight"]
            return tensors | gated_attention(config, layer)
        gates = {"ssm_f_a": "f_proj", "ssm_g_a": "g_proj"}
        return tensors | gated_kda(layer, gates, np.exp(layer["self_attn.A_log"])[:, None])

    keys = decoder_keys(config, 1e-6) | latent_keys(config) | mixture_keys(2, True, 2.5) | kda_keys([0, 1, 0], 3)
    keys |= {"expert_group_count": 3, "expert_group_used_count": 2}
    keys |= {"swiglu_clamp_exp": [0, 0, 1], "swiglu_clamp_shexp": [0, 0.75, 0]}
    source = source | {"model.embed_tokens.weight": source["model.word_embeddings.weight"]}
    return "bailingmoe3", keys, decoder_tensors(config, source, layer_tensors)


EXPECTED = {"ling-3": ling}
