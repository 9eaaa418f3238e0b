import pytest

from fixtures.edit import load_tensors, save_tensors
from tests.support.hub import as_the_hub


@pytest.fixture
def hub(model, monkeypatch):
    """A Hub with a tiny model in three shards."""
    save_tensors(model, load_tensors(model), shards=3)
    with as_the_hub(model, monkeypatch) as hub:
        yield hub


@pytest.fixture
def small_spans(monkeypatch):
    """So that the tiny model takes some forty."""
    monkeypatch.setattr("convert.sources.hub.spool.SPAN_BYTES", 2**14)
