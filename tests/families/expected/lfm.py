"""LFM2-MoE."""

from tests.families.expected.common import attention, expert_keys, experts, grouped_keys, layers, routing_keys, weights


def lfm2_moe(config, source):
    def layer_tensors(layer, index):
        tensors = attention(layer) | weights(layer, {"attn_norm": "operator_norm", "ffn_norm": "ffn_norm"})
        if index:
            names = {"attn_q_norm": "q_layernorm", "attn_k_norm": "k_layernorm", "attn_output": "out_proj"}
            tensors |= weights(layer, names, "self_attn.") | {"exp_probs_b.bias": layer["feed_forward.expert_bias"]}
            return tensors | experts(layer, 12, "feed_forward", ("w1", "w3", "w2"))
        tensors |= weights(layer, {"ffn_gate": "w1", "ffn_up": "w3", "ffn_down": "w2"}, "feed_forward.")
        tensors |= weights(layer, {"shortconv.in_proj": "in_proj", "shortconv.out_proj": "out_proj"}, "conv.")
        return tensors | {"shortconv.conv.weight": layer["conv.conv.weight"][:, 0]}

    keys = grouped_keys(config, 1e-5, kv_heads=[0, 2]) | expert_keys(4, 32) | routing_keys(2, True, 1.0)
    keys |= {"shortconv.l_cache": 3, "leading_dense_block_count": 1}
    outer = weights(source, {"token_embd": "embed_tokens", "token_embd_norm": "embedding_norm"}, "model.")
    return "lfm2moe", keys, outer | layers(config, source, layer_tensors)


EXPECTED = {"lfm2-moe": lfm2_moe}
