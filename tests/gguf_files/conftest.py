import shutil

import pytest
import torch

from convert import hf2gguf


@pytest.fixture(scope="session")
def _converted(published, tmp_path_factory):
    source = published("glm-4.7-flash", torch.bfloat16)
    return hf2gguf(source, tmp_path_factory.mktemp("gguf") / "Tiny-BF16.gguf", model_name="Tiny").paths[0]


@pytest.fixture
def file(_converted, tmp_path):
    """A tiny BF16 GLM-4.7-Flash of the test's own, alone in its folder."""
    return shutil.copyfile(_converted, tmp_path / _converted.name)
