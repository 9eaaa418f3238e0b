"""Ling 2."""

from tests.families.expected.common import decoder_tensors, grouped_keys, weights
from tests.families.expected.mechanisms import ROUTING_BIAS, SIGMOID, mixture, mixture_keys

ATTENTION = {
    "attn_qkv": "query_key_value",
    "attn_output": "dense",
    "attn_q_norm": "query_layernorm",
    "attn_k_norm": "key_layernorm",
}


def bailing2(config, source, rotary=32):
    def layer_tensors(layer, index):
        bias = {ROUTING_BIAS: layer.get("mlp.gate.expert_bias")}
        return weights(layer, ATTENTION, "attention.") | mixture(layer, index > 0) | bias

    keys = grouped_keys(config, 1e-6, 32, rotary) | mixture_keys(SIGMOID, True, 2.5)
    keys |= {"expert_shared_count": 3, "expert_shared_feed_forward_length": 32}
    source = source | {"model.embed_tokens.weight": source["model.word_embeddings.weight"]}
    return "bailingmoe2", keys, decoder_tensors(config, source, layer_tensors)


def ling2(config, source):
    architecture, keys, tensors = bailing2(config, source, rotary=16)
    return architecture, keys | {"expert_group_count": 3, "expert_group_used_count": 2}, tensors


EXPECTED = {"ling-2": ling2}
