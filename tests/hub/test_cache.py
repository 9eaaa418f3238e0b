"""Downloads into the Hub's cache, and converting from there when the Hub is down."""

import json

import pytest

from tests.support.command import BAD_INPUT, IO_FAILURE, convert, run
from tests.support.hub import COMMIT, REPO, from_hub


def go_down(hub, fault="hang up"):
    hub.hub_fault = lambda path: fault
    hub.requests.clear()


def snapshot(hub):
    return hub.folder.parent / "cache" / "models--org--tiny" / "snapshots" / COMMIT


@pytest.mark.parametrize("fault", ["hang up", 503, 522, "pause"])
def test_a_cached_model_converts_after_one_try(fault, hub):
    assert from_hub(hub, "--vocab-only")[0].returncode == from_hub(hub)[0].returncode == 0
    go_down(hub, fault)
    done, path = from_hub(hub)
    assert (done.returncode, len(hub.requests)) == (0, 1)
    assert "note: the Hub cannot be reached" in done.stderr
    assert path.read_bytes() == convert(hub.folder).read_bytes()


def test_headers_are_read_from_the_cache_too(hub):
    from_hub(hub, "--revision", "refs/pr/1")
    go_down(hub)
    assert run(REPO, "--dry-run", "--revision", "refs/pr/1").returncode == 0
    found = run(REPO, "--json", "--revision", "refs/pr/1", command="info")
    assert json.loads(found.stdout) == json.loads(run(hub.folder, "--json", command="info").stdout)
    assert run(REPO, "--dry-run").returncode == IO_FAILURE  # another revision


@pytest.mark.parametrize(
    "lost", ["*-00002-*", "*-00002-* *.index.json", "*.safetensors", "*.safetensors*", "config.json"]
)
def test_a_half_cached_model_says_so(lost, hub):
    from_hub(hub)
    for path in [path for pattern in lost.split() for path in snapshot(hub).glob(pattern)]:
        path.unlink()
    go_down(hub)
    for done in (from_hub(hub)[0], run(REPO, command="info")):
        assert (done.returncode, "only partly in the cache" in done.stderr) == (IO_FAILURE, True)


def test_a_half_cached_model_is_completed_through_a_passing_fault(hub):
    from_hub(hub, "--vocab-only")
    faults = [503]
    hub.hub_fault = lambda path: faults.pop() if faults else None
    done, _ = from_hub(hub)
    assert (done.returncode, "cannot be reached" in done.stderr) == (0, False)


def test_offline_mode_asks_nothing(hub, monkeypatch):
    from_hub(hub, "--vocab-only")
    go_down(hub)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert from_hub(hub, "--vocab-only")[0].returncode == 0
    done, _ = from_hub(hub)
    assert (done.returncode, "only partly in the cache" in done.stderr) == (BAD_INPUT, True)
    done, _ = from_hub(hub, repo="org/other")
    assert (done.returncode, "Unset HF_HUB_OFFLINE" in done.stderr) == (IO_FAILURE, True)
    assert not hub.requests


def test_an_uncached_model_names_the_failure(hub):
    go_down(hub)
    done, _ = from_hub(hub)
    assert (done.returncode, "the connection failed" in done.stderr) == (IO_FAILURE, True)
