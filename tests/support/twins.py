"""Comparing a quantised checkpoint with its dequantised twin."""

import numpy as np

from fixtures.quantised import PRODUCERS
from tests.support.command import convert
from tests.support.files import read_tensors
from tests.support.real import skip_or_fail

EXPERT = "model.layers.1.mlp.experts.10.up_proj"


def assert_same_values(path, twin, names=None):
    found, expected = read_tensors(path), read_tensors(convert(twin, "--outtype", "f32", name="twin.gguf"))
    for name in names or found | expected:
        np.testing.assert_array_equal(found[name], expected[name], err_msg=name, strict=True)


def require_producer(scheme):
    """The libraries that make these formats lie apart from the environment."""
    if scheme.config.get("quant_method") in ("gptq", "awq", "auto-round") and not PRODUCERS.exists():
        skip_or_fail("AutoGPTQ, AutoAWQ and AutoRound are absent; `make test` installs them")
