"""Youtu."""

from tests.families.expected.common import decoder_keys, decoder_tensors, mlp
from tests.families.expected.mechanisms import latent_attention, latent_keys


def youtu(config, source):
    keys = {"leading_dense_block_count": 3, "expert_feed_forward_length": 224, "expert_shared_count": 0}
    tensors = decoder_tensors(config, source, lambda layer, _: latent_attention(config, layer) | mlp(layer))
    return "deepseek2", decoder_keys(config, 1e-6) | latent_keys(config) | keys, tensors


EXPECTED = {"youtu": youtu}
