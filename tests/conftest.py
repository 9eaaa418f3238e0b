import gc
import shutil
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import transformers

from convert import hf2gguf
from fixtures.families import RECIPES
from fixtures.towers import TOWERS
from tests.support.family_option import families_named, families_of_test
from tests.support.vision import load_reference

torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def pytest_addoption(parser):
    kinds = "a series such as glm, a recipe, a GGUF architecture or a transformers class"
    parser.addoption("--family", metavar="NAME", help=f"run only the tests about one family: {kinds}")


def pytest_configure(config):
    if name := config.getoption("family"):
        families_named(name)  # refuses an unknown name before any worker starts


def pytest_collection_modifyitems(config, items):
    if name := config.getoption("family"):
        is_kept = {item: bool(families_of_test(item) & families_named(name)) for item in items}
        config.hook.pytest_deselected(items=[item for item in items if not is_kept[item]])
        items[:] = filter(is_kept.get, items)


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
