import itertools

import pytest

from fixtures.tokenizers import write_tiny_tokenizer
from tests.tokenizer.runtime import Runtime, write_gguf


@pytest.fixture
def tiny(tmp_path):
    write_tiny_tokenizer(tmp_path / "tiny")
    return tmp_path / "tiny"


@pytest.fixture
def llama(tmp_path):
    """Loads a `Vocabulary` into llama.cpp."""
    numbers = itertools.count()
    loaded = []

    def load(vocabulary):
        loaded.append(Runtime(write_gguf(vocabulary, tmp_path / f"{next(numbers)}.gguf")))
        return loaded[-1]

    yield load
    for runtime in loaded:
        runtime.close()
