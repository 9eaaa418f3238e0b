"""MiniMax-01, M2 and M3."""

from tests.families.expected.common import (
    attention,
    decoder_tensors,
    expert_keys,
    grouped_keys,
    mixtral_experts,
    mlp,
    routing_keys,
    unwrapped,
    weights,
)
from tests.families.expected.mechanisms import layered_indexer_keys, mixture_keys


def minimax_01(recurrent, rotary):
    def layer_tensors(layer, index):
        names = {"attn_qkv": "qkv_proj", "attn_gate": "output_gate", "attn_norm_2": "norm", "attn_output": "out_proj"}
        return mixtral_experts(layer) | (weights(layer, names, "self_attn.") if recurrent[index] else attention(layer))

    def expected(config, source):
        keys = grouped_keys(config, 1e-5, size=48, rotary=rotary) | expert_keys(3, 96)
        keys |= {"residual_scale": 1.5, "attention.recurrent_layers": recurrent}
        return "minimax-01", keys, decoder_tensors(config, source, layer_tensors)

    return expected


def minimax_m2(config, source):
    def layer_tensors(layer, _):
        bias = layer["block_sparse_moe.e_score_correction_bias"]
        return attention(layer) | mixtral_experts(layer) | {"exp_probs_b.bias": bias}

    keys = grouped_keys(config, 1e-6, size=32, rotary=12) | expert_keys(3, 96) | routing_keys(2, True, 1.0)
    return "minimax-m2", keys, decoder_tensors(config, source, layer_tensors)


def minimax_m3(config, source):
    def layer_tensors(layer, index):
        if index == 0:
            return attention(layer) | mlp(layer)
        names = {f"indexer.{name}": f"index_{name}" for name in ("q_proj", "k_proj", "q_norm", "k_norm")}
        return {
            **attention(layer),
            **weights(layer, names, "self_attn."),
            **mixtral_experts(layer),
            **mlp(layer, "block_sparse_moe.shared_experts", "_shexp"),
            "exp_probs_b.bias": layer["block_sparse_moe.e_score_correction_bias"],
        }

    keys = {
        **grouped_keys(config, 1e-6, size=32, rotary=16),
        **mixture_keys(2, True, 2.0),
        **layered_indexer_keys(2, 24, 12, False, True, True),
        "feed_forward_length": 224,
        "attention.indexer.block_size": 4,
        "attention.indexer.local_blocks": 1,
    }
    tensors = decoder_tensors(config, source, layer_tensors)
    return "minimax-m3", keys, {name: value + 1 if "norm" in name else value for name, value in tensors.items()}


EXPECTED = {
    "minimax-01": minimax_01([True, True, False], rotary=48),
    "minimax-text-01": minimax_01([True, True, False, True, False], rotary=16),
    "minimax-m2": minimax_m2,
    "minimax-m3": unwrapped(minimax_m3),
}
