import shutil
from functools import cache
from types import SimpleNamespace

import pytest

from convert import hf2gguf
from fixtures.towers import TOWERS
from tests.support.vision import load_reference


@pytest.fixture(scope="session")
def multimodal(tmp_path_factory):
    """A tower's checkpoint, its text file and projector in F32, and transformers' model. Tests must not change them."""

    @cache
    def build(name):
        recipe, home = TOWERS[name], tmp_path_factory.mktemp(name)
        folder = recipe.publish(home / "model")
        (text,) = hf2gguf(folder, home / "text.gguf", outtype="f32").paths
        result = hf2gguf(folder, home / "mmproj.gguf", mmproj=True, outtype="f32", strict=True)
        return SimpleNamespace(
            recipe=recipe,
            folder=folder,
            text=text,
            projector=result.paths[0],
            notes=result.notes,
            reference=load_reference(recipe, folder),
        )

    return build


@pytest.fixture
def own_copy(multimodal, tmp_path):
    """A tower's checkpoint of the test's own."""
    return lambda name: shutil.copytree(multimodal(name).folder, tmp_path / "model")
