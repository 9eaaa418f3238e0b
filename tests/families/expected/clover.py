"""Clover."""

from tests.families.expected.qwen import SHARED_KEYS, hybrid, tiled_delta_net, with_shared_expert


def clover(config, source):
    config = {**config, "rope_theta": 20000.0, "intermediate_size": 64}
    keys = SHARED_KEYS | {"expert_shared_count": 1}
    return hybrid("clover_moe", tiled_delta_net, with_shared_expert, keys, config, source)


EXPECTED = {"clover": clover}
