"""Solar Open."""

from tests.families.expected.common import attention, decoder_tensors, grouped_keys, yarn_keys
from tests.families.expected.mechanisms import mixture, mixture_keys


def solar_open(config, source):
    tensors = decoder_tensors(
        config, source, lambda layer, _: attention(layer) | mixture(layer, True), "post_attention_norm"
    )
    keys = mixture_keys(2, True, 1.0) | yarn_keys() | {"leading_dense_block_count": 0}
    return "glm4moe", grouped_keys(config, 1e-5, size=32) | keys, tensors


EXPECTED = {"solar-open": solar_open}
