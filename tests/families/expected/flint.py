"""Flint."""

from tests.families.expected.mechanisms import SIGMOID, windowed_keys, windowed_tensors


def flint(config, source):
    keys = windowed_keys(config, 1e-6, (SIGMOID, True, 1.0), dense=1, shared=96)
    keys["attention.rope_pattern"] = [True, False, True]
    names = {"attn_sinks.weight": "self_attn.softmax_offset"}
    return "flint", keys, windowed_tensors(config, source, names, "mlp.shared_expert")


EXPECTED = {"flint": flint}
