from functools import cache
from types import SimpleNamespace

import pytest

from convert import hf2gguf
from fixtures.drafts import publish_target
from tests.drafts.driver import reference_target
from tests.support.runtime import tokens


@pytest.fixture(scope="session")
def target_of(tmp_path_factory):
    """A target's checkpoint and F32 file, and what it hands a draft in transformers. Tests must not change them."""

    @cache
    def build(recipe):
        home = tmp_path_factory.mktemp("target")
        folder = publish_target(home / "target", recipe)
        (file,) = hf2gguf(folder, home / "target.gguf", outtype="f32").paths
        return SimpleNamespace(folder=folder, file=file, reference=reference_target(folder, tokens()))

    return build


@pytest.fixture
def target(target_of):
    return target_of("qwen3-moe")
