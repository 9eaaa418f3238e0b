"""EXAONE-MoE."""

from tests.families.expected.mechanisms import ROUTING_BIAS, SIGMOID, windowed_keys, windowed_tensors


def exaone(config, source):
    keys = windowed_keys(config, 1e-5, (SIGMOID, True, 2.5), (True, True, True, False), dense=2, shared=64)
    names = {ROUTING_BIAS: "mlp.e_score_correction_bias"}
    return "exaone-moe", keys, windowed_tensors(config, source, names, "mlp.shared_experts")


EXPECTED = {"exaone-moe": exaone}
