"""Mellum."""

from tests.families.expected.common import yarn_keys
from tests.families.expected.mechanisms import SOFTMAX, sliding_rope, windowed_keys, windowed_tensors


def mellum(config, source):
    keys = windowed_keys(config, 1e-6, (SOFTMAX, True, 1.0)) | sliding_rope(500.0, 48) | yarn_keys()
    return "mellum", keys, windowed_tensors(config, source, {})


EXPECTED = {"mellum": mellum}
