"""Maple."""

from tests.families.expected.common import expert_keys, grouped_keys
from tests.families.expected.mechanisms import windowed_tensors


def maple(config, source):
    keys = grouped_keys(config, 1e-6, 48, rotary=24) | expert_keys(3, 32) | {"swiglu_clamp_exp": 7.0}
    keys |= {"attention.sliding_window": 11, "attention.sliding_window_pattern": [True, False, True, True]}
    source = source | {"model.embed_tokens.weight": source["model.word_embeddings.weight"]}
    return "maple", keys, windowed_tensors(config, source, {})


EXPECTED = {"maple": maple}
