"""`--remote` against a Hub of our own: resolving, the token, and faults."""

import pytest

from convert.sources.hub.waiting import Stop
from tests.support.command import BAD_INPUT, IO_FAILURE, USAGE, convert, run
from tests.support.hub import COMMIT, FORMER_NAME, REPO, from_hub

HEADER_READS = 6  # two for each shard


def assert_converts(hub, *options, repo=REPO):
    done, path = from_hub(hub, "--remote", "--threads", 8, *options, repo=repo)
    assert done.returncode == 0, done.stderr
    assert path.read_bytes() == convert(hub.folder).read_bytes()
    return done


@pytest.fixture
def pauses(monkeypatch):
    """The pauses that are asked for, which are then left out."""
    asked = []
    monkeypatch.setattr(Stop, "sleep", lambda self, seconds: asked.append(seconds))
    return asked


def test_each_shard_of_one_commit_is_resolved_once_and_without_a_range(hub, small_spans):
    assert_converts(hub, "--revision", "refs/pr/1")
    first, *rest = (path for is_storage, path, _ in hub.requests if not is_storage and REPO in path)
    assert first.endswith("/revision/refs/pr/1")
    assert all(COMMIT in path for path in rest)
    assert len(hub.resolutions()) == 3 < hub.reads / 5
    assert not any("Range" in headers for is_storage, _, headers in hub.requests if not is_storage)


def test_nothing_but_the_output_is_left(hub, tmp_path):
    assert from_hub(hub, "--remote")[0].returncode == 0
    assert {path.name for path in tmp_path.iterdir()} == {"model", "from-hub.gguf"}


def test_the_token_stays_with_the_hub(hub):
    assert_converts(hub)
    sent = {
        (is_storage, {name.lower(): value for name, value in headers.items()}.get("authorization"))
        for is_storage, _, headers in hub.requests
    }
    assert sent == {(False, "Bearer secret"), (True, None)}


def test_requests_go_through_the_librarys_session(hub, monkeypatch):
    from huggingface_hub import get_session

    monkeypatch.setitem(get_session().headers, "X-Own-Setting", "yes")
    assert_converts(hub)
    assert all("X-Own-Setting" in headers for _, _, headers in hub.requests)


def test_a_renamed_repository_is_followed(hub, small_spans):
    assert_converts(hub, repo=FORMER_NAME)
    assert len(hub.resolutions()) == 2 * 3


def test_a_mirror_that_does_not_redirect(hub):
    hub.is_mirror = True
    assert_converts(hub)
    assert not any(is_storage for is_storage, _, _ in hub.requests)
    assert hub.served == sum(path.stat().st_size for path in hub.shards())


def test_one_thread_renews_an_expired_signature_for_all(hub, small_spans):
    hub.fault = lambda number: "expire" if number == HEADER_READS + 2 else None
    assert_converts(hub)
    assert len(hub.resolutions()) == 2 * 3


def test_a_used_up_quota_is_waited_for(hub):
    hub.quota = 3
    assert_converts(hub)
    assert len(hub.resolutions()) > 3


@pytest.mark.parametrize("fault", ["drop", "hang up", "shift", "short", "long", "expire", 429, 503, *range(520, 525)])
def test_passing_faults_are_retried(fault, hub):
    hub.fault = lambda number: fault if number in (2, 5, 9, 10) else None
    assert_converts(hub)
    assert hub.reads >= HEADER_READS + 3 + 4


@pytest.mark.parametrize("place", ["/revision/", "/config.json", ".safetensors"])
@pytest.mark.parametrize("options", [["--remote"], []])
def test_faults_of_the_hub_itself_are_retried(place, options, hub):
    faults = [520, 524, 522]
    hub.hub_fault = lambda path: faults.pop() if place in path and faults else None
    done, _ = from_hub(hub, *options)
    assert (done.returncode, faults) == (0, []), done.stderr


def test_a_broken_reply_is_continued_and_not_repeated(hub):
    hub.fault = lambda number: "drop" if HEADER_READS < number < HEADER_READS + 5 else None
    assert_converts(hub)
    assert hub.served == sum(path.stat().st_size for path in hub.shards())


@pytest.mark.parametrize(("fault", "seconds"), [("pause", 300), ("pause until", 120)])
def test_the_pause_that_the_server_asks_for(fault, seconds, hub, pauses):
    hub.fault = lambda number: fault if number == HEADER_READS + 1 else None
    assert f"waiting {seconds} s" in assert_converts(hub).stderr
    assert pauses == [seconds]


@pytest.mark.parametrize("fault", ["stall", "stall in body", "trickle", "trickle in headers"])
def test_a_reply_that_never_ends_is_given_up(fault, hub, monkeypatch):
    monkeypatch.setattr("convert.sources.hub.http.TIMEOUT_SECONDS", (60, 0.5))
    monkeypatch.setattr("convert.sources.hub.http.BACKOFF_SECONDS", (0.001,) * 100)  # a slow machine only retries more
    hub.fault = lambda number: fault if number == HEADER_READS + 1 else None
    assert_converts(hub)


@pytest.mark.parametrize(
    ("fault", "cause"), [("ignore", "ignores Range"), (429, "429"), ("shift", "range"), ("expire", "403")]
)
def test_lasting_faults_are_errors(fault, cause, hub):
    hub.fault = lambda number: fault if number > HEADER_READS else None
    done, path = from_hub(hub, "--remote")
    assert (done.returncode, path.exists()) == (IO_FAILURE, False)
    assert cause in done.stderr
    assert "signature=" not in done.stderr


def lose_the_connection(hub):
    """Once three quarters of the weights are served. Return their size."""
    size = sum(path.stat().st_size for path in hub.shards())
    hub.fault = lambda number: "hang up" if hub.served > 0.75 * size else None
    assert from_hub(hub, "--remote", "--threads", 1)[0].returncode == IO_FAILURE
    hub.fault, hub.served = lambda number: None, 0
    return size


def test_a_lost_connection_is_resumed(hub, small_spans):
    size = lose_the_connection(hub)
    assert "resuming" in assert_converts(hub).stderr
    assert hub.served < 0.75 * size


def test_a_run_is_resumed_in_a_later_commit_with_the_same_weights(hub, small_spans):
    lose_the_connection(hub)
    hub.commit = "beef" * 10
    assert "resuming" in assert_converts(hub).stderr


def test_a_dry_run_of_a_hub_id_reads_only_headers(hub):
    assert run(REPO, "--dry-run").returncode == 0
    assert hub.served == sum(8 + int.from_bytes(path.read_bytes()[:8], "little") for path in hub.shards())
    assert hub.reads == HEADER_READS


@pytest.mark.parametrize("size", [0, 20, 20_000])
def test_a_truncated_shard_is_named(size, hub):
    shard = hub.shards()[1]
    shard.write_bytes(shard.read_bytes()[:size])
    done, _ = from_hub(hub, "--remote")
    assert (done.returncode, f"{shard.name} is truncated" in done.stderr) == (BAD_INPUT, True)


@pytest.mark.parametrize("options", [["--remote"], []])
def test_a_missing_or_gated_source_is_refused(options, hub):
    done, _ = from_hub(hub, *options, "--revision", "nope")
    assert (done.returncode, "no such revision" in done.stderr) == (BAD_INPUT, True)
    done, _ = from_hub(hub, *options, repo="org/other")
    assert (done.returncode, "org/other is neither" in done.stderr) == (BAD_INPUT, True)
    hub.is_gated = True
    done, _ = from_hub(hub, *options)
    assert (done.returncode, "is gated" in done.stderr) == (BAD_INPUT, True)
    assert from_hub(hub, "--remote", repo=hub.folder)[0].returncode == USAGE
