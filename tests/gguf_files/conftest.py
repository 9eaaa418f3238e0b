import shutil
from functools import cache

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


@pytest.fixture(scope="session")
def converted(published, tmp_path_factory):
    """A family's F32 file, which tests must not change, or a copy of it in the given folder."""

    @cache
    def shared(family):
        return hf2gguf(published(family), tmp_path_factory.mktemp("gguf") / "model.gguf", outtype="f32").paths[0]

    return lambda family, folder=None: (
        shutil.copyfile(shared(family), folder / "model.gguf") if folder else shared(family)
    )
