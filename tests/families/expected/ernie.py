"""ERNIE 4.5 MoE."""

from tests.families.expected.common import attention, decoder_tensors, expert_keys, grouped_keys
from tests.families.expected.mechanisms import mixture


def ernie(config, source):
    def layer_tensors(layer, index):
        tensors = attention(layer) | mixture(layer, index > 0)
        if index > 0:
            tensors["exp_probs_b.bias"] = layer["mlp.moe_statics.e_score_correction_bias"][0]
        return tensors

    keys = {
        **expert_keys(3, 32),
        "leading_dense_block_count": 1,
        "interleave_moe_layer_step": 1,
        "expert_shared_count": 2,
        "expert_shared_feed_forward_length": 64,
    }
    return "ernie4_5-moe", grouped_keys(config, 1e-5) | keys, decoder_tensors(config, source, layer_tensors)


EXPECTED = {"ernie-4.5-moe": ernie}
