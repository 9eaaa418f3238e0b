import gc
import shutil
from functools import cache

import pytest
import torch
import transformers

from fixtures.families import RECIPES

torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def pytest_collection_finish():
    gc.freeze()  # or each collection walks the millions of objects that torch and transformers have made


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """The folder of a recipe's checkpoint, built once. Tests must not change it."""

    @cache
    def build(name, dtype=torch.float32):
        return RECIPES[name].publish(tmp_path_factory.mktemp(name) / "model", dtype)

    return build


@pytest.fixture
def model(published, tmp_path):
    """A tiny BF16 GLM-4.7-Flash of the test's own."""
    return shutil.copytree(published("glm-4.7-flash", torch.bfloat16), tmp_path / "model")
