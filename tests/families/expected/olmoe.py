"""OLMoE."""

from tests.families.expected.common import decoder_tensors, expert_keys, experts, grouped_keys
from tests.families.expected.mechanisms import ungrouped_attention


def olmoe(config, source):
    tensors = decoder_tensors(
        config, source, lambda layer, _: ungrouped_attention(layer, "attn_k_norm.weight") | experts(layer, 12)
    )
    return "olmoe", grouped_keys(config, 1e-5, kv_heads=8) | expert_keys(3, 96), tensors


EXPECTED = {"olmoe": olmoe}
