import pytest
import torch

from fixtures.families import RECIPES
from fixtures.quantised import SCHEMES, quantise_checkpoint
from tests.support.twins import require_producer


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """Widths that every packer takes: multiples of 32, and of 64 in the experts."""
    folder = tmp_path_factory.mktemp("source") / "model"
    sizes = {"moe_intermediate_size": 64, "qk_rope_head_dim": 32, "num_hidden_layers": 2}
    return RECIPES["deepseek-v3"].publish(folder, torch.bfloat16, **sizes)


@pytest.fixture
def quantise(source, tmp_path):
    """Gives the folders of a quantised checkpoint and of its dequantised twin."""

    def quantise(scheme, base=source, scheme_of=None):
        scheme = SCHEMES[scheme] if isinstance(scheme, str) else scheme
        require_producer(scheme)
        scheme_of = scheme_of or (lambda name: scheme if "_proj" in name and name.endswith("weight") else None)
        quantise_checkpoint(base, tmp_path / "model", tmp_path / "twin", scheme_of, scheme.config)
        return tmp_path / "model", tmp_path / "twin"

    return quantise
