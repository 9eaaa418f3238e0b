import pytest

from tests.calibration.texts import CONTEXT, write_letters


@pytest.fixture
def text(tmp_path):
    """Four chunks of CONTEXT tokens, and a few more."""
    return write_letters(tmp_path / "text.txt", 4 * CONTEXT + 5)


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    """torch's threads spin while they wait, which is slow beside other tests."""
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)
