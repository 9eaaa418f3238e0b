"""Calibrating and evaluating a checkpoint that stays on the Hub."""

import re
import signal
import stat
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from convert import StorageError, calibrate, evaluate, fileio, hf2gguf, release
from fixtures.edit import load_tensors, save_tensors
from fixtures.families import RECIPES
from tests.calibration.texts import CONTEXT
from tests.support.command import ENVIRONMENT
from tests.support.files import read_raw_tensors
from tests.support.hub import REPO, as_the_hub, environment_for
from tests.support.waiting import run_program

LAYERS = 8
KILLED_HALF_WAY = f"""
import os, signal, sys
from convert import hf2gguf

def progress(done, total):
    if done > 0.45 * total:
        os.kill(os.getpid(), signal.SIGKILL)

hf2gguf(sys.argv[1], sys.argv[2], calibrate=sys.argv[3], remote=True, target_size="7bpw", context={CONTEXT}, threads=1,
        calibration_progress=progress)
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = RECIPES["glm-4.7-flash"].publish(tmp_path / "model", torch.bfloat16, num_hidden_layers=LAYERS)
    save_tensors(folder, load_tensors(folder), shards=3)
    with as_the_hub(folder, monkeypatch) as hub:
        hub.size = sum(path.stat().st_size for path in hub.shards())
        yield hub


def bytes_under(folder):
    """With files that have been deleted and are still open."""
    links = (path for path in Path("/proc/self/fd").iterdir() if path.exists() and folder in path.readlink().parents)
    sizes = {}
    for path in (*links, *folder.rglob("*")):
        with suppress(OSError):
            status = path.stat()
            sizes[status.st_ino] = min(status.st_size, 512 * status.st_blocks) * stat.S_ISREG(status.st_mode)
    return sum(sizes.values())


@pytest.fixture
def peak(tmp_path, monkeypatch):
    """Of the disk space under `out`, as found at each write."""
    found, write_at = [0], fileio.write_at

    def watching(*arguments):
        write_at(*arguments)
        with suppress(OSError):
            found.append(bytes_under(tmp_path / "out"))

    monkeypatch.setattr(fileio, "write_at", watching)
    return found


def stated(notes):
    words = re.search(r"fetches about ([\d.]+) MB, and needs at most ([\d.]+) MB of disk in all", " ".join(notes))
    return float(words[1]) * 1e6, float(words[2]) * 1e6


# A size adds the way back, and a sample of rows, which in so small a model are all of them.
@pytest.mark.parametrize(("options", "fetches"), [({"outtype": "q4_0"}, 2), ({"target_size": "7bpw"}, 4)])
def test_it_gives_the_local_tensors_within_the_stated_traffic_and_disk(options, fetches, hub, text, peak, tmp_path):
    options = {"calibrate": text, "context": CONTEXT, **options}
    local = hf2gguf(hub.folder, tmp_path / "local" / "m.gguf", **options)
    traffic, disk = stated(hf2gguf(REPO, tmp_path / "out" / "m.gguf", remote=True, dry_run=True, **options).notes)
    assert not (tmp_path / "out").exists()
    hub.served = 0

    result = hf2gguf(REPO, tmp_path / "out" / "m.gguf", remote=True, **options)

    assert read_raw_tensors(*result.paths) == read_raw_tensors(*local.paths)
    assert read_raw_tensors(result.imatrix) == read_raw_tensors(local.imatrix)
    assert traffic == pytest.approx(fetches * hub.size, rel=0.05)
    assert hub.served == pytest.approx(traffic, rel=0.25)
    assert result.size < max(peak) <= disk
    assert not (tmp_path / "cache").exists()


def test_two_layers_lie_on_disk_and_are_fetched_in_a_few_requests(hub, text, peak, tmp_path):
    result = calibrate(REPO, text, tmp_path / "out" / "imatrix.gguf", remote=True, context=CONTEXT)

    assert max(peak) < 2.5 * hub.size / (LAYERS - 1) + result.path.stat().st_size * 2
    assert hub.served < 1.1 * hub.size
    assert sum(is_storage for is_storage, _, _ in hub.requests) < 5 * LAYERS


def test_a_kill_costs_no_second_fetch_of_the_finished_layers(hub, text, tmp_path):
    outfile, options = tmp_path / "out" / "m.gguf", {"calibrate": text, "context": CONTEXT, "target_size": "7bpw"}
    command = [sys.executable, "-c", KILLED_HALF_WAY, REPO, outfile, text]
    assert run_program(command, env=ENVIRONMENT | environment_for(hub)).returncode == -signal.SIGKILL
    hub.served, served = 0, []

    result = hf2gguf(REPO, outfile, remote=True, calibration_progress=lambda *_: served.append(hub.served), **options)

    assert any(note.startswith("resuming after layer") for note in result.notes)
    assert served[-1] < 1.6 * hub.size  # the rest of the way there, and the way back
    assert read_raw_tensors(outfile) == read_raw_tensors(*hf2gguf(hub.folder, tmp_path / "local.gguf", **options).paths)
    assert not list(outfile.parent.glob("*.partial"))


def test_a_finished_matrix_is_known_by_its_commit_or_else_by_its_checksums(hub, text, tmp_path):
    first = calibrate(REPO, text, f"{tmp_path}/out/", remote=True, context=CONTEXT).path
    for commit, fetches in ((hub.commit, 0), ("d" * 40, 1)):
        hub.commit, hub.served = commit, 0
        again = calibrate(REPO, text, f"{tmp_path}/out/", remote=True, context=CONTEXT)
        assert (again.path, again.notes[0][:4], hub.served > hub.size / 2) == (first, "kept", bool(fetches))
    assert calibrate(hub.folder, text, first, context=CONTEXT).notes[0].startswith("kept")


def test_a_hub_that_fails_costs_no_finished_layer(hub, text, tmp_path):
    outfile = tmp_path / "out" / "imatrix.gguf"

    def fail_later(done, total):
        if done > total / 3:
            hub.fault = lambda _: 503

    with pytest.raises(StorageError):
        calibrate(REPO, text, outfile, remote=True, context=CONTEXT, progress=fail_later)
    hub.fault = lambda _: None
    assert calibrate(REPO, text, outfile, remote=True, context=CONTEXT).notes[0].startswith("resuming after layer")


def test_evaluate_and_release(hub, text, tmp_path):
    made = release(REPO, tmp_path / "out", types="q4_0", remote=True, calibrate=text, evaluate=text, context=CONTEXT)
    hub.served = 0

    remote, local = (
        evaluate(made.paths, source, text, context=CONTEXT, remote=source == REPO) for source in (REPO, hub.folder)
    )

    assert remote.files[0].kl_mean == local.files[0].kl_mean == made.types[0].quality.kl_mean
    assert hub.served < 1.1 * hub.size
