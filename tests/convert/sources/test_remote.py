"""`--remote` against a Hub of our own."""

import pytest

from fixtures.edit import load_tensors, save_tensors
from tests.support.command import BAD_INPUT, IO_FAILURE, USAGE, convert, run
from tests.support.hub import COMMIT, REPO, serving


@pytest.fixture
def hub(model, monkeypatch):
    save_tensors(model, load_tensors(model), shards=3)
    with serving(model) as hub:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("convert.sources.http.BACKOFF_SECONDS", (0.001,) * 7)
        monkeypatch.setenv("HF_TOKEN", "secret")
        yield hub


def remote(hub, *options, repo=REPO):
    path = hub.folder.parent / "remote.gguf"
    return run(repo, "--remote", "--outfile", path, "--model-name", "Tiny", *options), path


def test_the_bytes_of_a_local_run_from_one_commit(hub):
    _, path = remote(hub, "--revision", "refs/pr/1")
    assert path.read_bytes() == convert(hub.folder).read_bytes()
    first, *rest = (path for is_storage, path, _ in hub.requests if not is_storage)
    assert first.endswith("/revision/refs/pr/1")
    assert all(COMMIT in path for path in rest)
    assert sum(path.endswith(".safetensors") for path in rest) == 3


def test_the_token_stays_with_the_hub(hub):
    remote(hub)
    sent = {(is_storage, headers.get("Authorization")) for is_storage, _, headers in hub.requests}
    assert sent == {(False, "Bearer secret"), (True, None)}


@pytest.mark.parametrize("fault", ["drop", "hang up", "throttle", "fail", "shift", "short", "long", "expire", "stall"])
def test_passing_faults_are_retried(fault, hub, monkeypatch):
    if fault == "stall":
        monkeypatch.setattr("convert.sources.http.TIMEOUT_SECONDS", (5, 0.3))
    hub.fault = lambda number: fault if number in (2, 8, 40, 41, 90) else None
    done, path = remote(hub)
    assert done.returncode == 0, done.stderr
    assert path.read_bytes() == convert(hub.folder).read_bytes()


@pytest.mark.parametrize(("fault", "cause"), [("ignore", "ignores Range"), ("throttle", "429"), ("shift", "range")])
def test_lasting_faults_are_errors(fault, cause, hub):
    hub.fault = lambda number: fault if number > 30 else None
    done, path = remote(hub)
    assert (done.returncode, path.exists()) == (IO_FAILURE, False)
    assert cause in done.stderr


def test_a_lost_connection_is_resumed(hub):
    hub.fault = lambda number: "hang up" if number > 100 else None
    assert remote(hub, "--threads", 1)[0].returncode == IO_FAILURE
    hub.fault = lambda number: None
    hub.requests.clear()
    done, path = remote(hub)
    assert "resuming" in done.stderr
    assert len(hub.requests) < 60
    assert path.read_bytes() == convert(hub.folder).read_bytes()


def test_a_dry_run_of_a_hub_id_reads_only_headers(hub):
    assert run(REPO, "--dry-run").returncode == 0
    ends = [int(headers["Range"].split("-")[1]) for is_storage, _, headers in hub.requests if is_storage]
    assert 0 < max(ends) < 10_000


def test_unknown_names(hub):
    done, _ = remote(hub, "--revision", "nope")
    assert (done.returncode, "no such revision" in done.stderr) == (BAD_INPUT, True)
    done, _ = remote(hub, repo="org/other")
    assert (done.returncode, "org/other is neither" in done.stderr) == (BAD_INPUT, True)
    assert remote(hub, repo=hub.folder)[0].returncode == USAGE
