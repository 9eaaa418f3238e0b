"""Kills, power cuts, full disks and rival runs lose nothing and harm nothing."""

import errno
import itertools
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import threading
from collections import Counter
from concurrent import futures

import pytest

from convert import StorageError, fileio, hf2gguf
from convert.write import writer
from convert.write.writer import Queue
from fixtures.edit import editing_json, editing_tensors
from fixtures.quantised import SCHEMES, quantise_checkpoint
from tests.support.command import IO_FAILURE, convert, run, run_process
from tests.support.interrupting import before_writing_piece, clean_run, command, contents, interrupt
from tests.support.waiting import WAIT_SECONDS

SPLIT = ("--split-max-tensors", 20)
SYSTEM_CALLS = ("pwrite", "fsync", "ftruncate", "replace", "unlink", "rmdir")
CHUNKS_PER_RECORD = 4
CHUNKS_IN_FLIGHT = 3


def replace_timer_and_threads(generator):
    """In a child: the one worker finishes chunks out of order, as several would, and pauses for each record."""
    take, in_flight, taken = Queue.take, [], itertools.count()
    workers_turn, recorders_turn = threading.Semaphore(0), threading.Semaphore(0)

    def take_out_of_order(queue):
        number = next(taken)
        if number % CHUNKS_PER_RECORD == 0:
            if number:
                recorders_turn.release()
            assert workers_turn.acquire(timeout=WAIT_SECONDS)
        if not in_flight:
            in_flight.extend(filter(None, (take(queue) for _ in range(CHUNKS_IN_FLIGHT))))
            generator.shuffle(in_flight)
        return in_flight.pop() if in_flight else {}

    def wait_for_pause(workers, seconds):
        workers[0].add_done_callback(lambda _: recorders_turn.release())
        workers_turn.release()
        assert recorders_turn.acquire(timeout=WAIT_SECONDS)
        return futures.wait(workers, 0)

    Queue.take, writer.wait = take_out_of_order, wait_for_pause


def run_until_power_cut(arguments, staging, fatal_call):
    """In a child: die at one system call, in the middle if it is a write, and lose the data that was not synced."""
    replace_timer_and_threads(random.Random(str(fatal_call)))
    calls, lock, synced = Counter(), threading.Lock(), {}

    def sabotaged(name, call):
        def wrapper(*arguments, **options):
            with lock:
                calls[name] += 1
                if (name, calls[name]) == fatal_call:
                    if name == "pwrite":
                        call(arguments[0], arguments[1][: len(arguments[1]) // 2], arguments[2])
                    for part in staging.glob("*.part"):
                        part.write_bytes(synced.get(part, b""))
                    os.kill(os.getpid(), signal.SIGKILL)
                for part in staging.glob("*.part") if name == "fsync" else ():
                    if os.path.samestat(part.stat(), os.fstat(arguments[0])):
                        synced[part] = part.read_bytes()
                return call(*arguments, **options)

        return wrapper

    for name in SYSTEM_CALLS:
        setattr(os, name, sabotaged(name, getattr(os, name)))
    run(*arguments, "--threads", 1)


def kill_points(file_count, seed):
    """Every step of publishing, and seeded writes of data and of the journal before it."""
    last_steps = [(name, count) for name in ("replace", "ftruncate") for count in range(1, file_count + 1)]
    fixed = [*last_steps, ("unlink", 1), ("rmdir", 1), ("pwrite", 1), *(("fsync", count) for count in range(1, 8))]
    return fixed + [("pwrite", count) for count in random.Random(seed).sample(range(2, 130), 50 - len(fixed))]


@pytest.mark.parametrize("options", [(), SPLIT], ids=["single", "split"])
def test_fifty_power_cuts_lose_nothing(options, model, tmp_path):
    expected = clean_run(model, tmp_path / "clean", *options)
    earlier = clean_run(model, tmp_path / "earlier", *options, "--outtype", "f16")
    output, resumed_midway = tmp_path / "output", 0
    for point in kill_points(len(expected), len(options)):
        shutil.rmtree(output, ignore_errors=True)
        shutil.copytree(tmp_path / "earlier", output)
        arguments = (command(model, output, *options), output / "out.gguf.partial", point)
        child = multiprocessing.get_context("fork").Process(target=run_until_power_cut, args=arguments, daemon=True)
        child.start()
        child.join(WAIT_SECONDS)
        assert child.exitcode == -signal.SIGKILL, point

        found = contents(output)
        parts = [part.read_bytes() for part in output.glob("*.partial/*.part")]
        assert all(not part.startswith(b"GGUF") or part in expected.values() for part in parts), point
        if found not in (earlier, expected):
            # Between the renames of a split: the new files all exist, and the mixture cannot be loaded.
            assert set(expected.values()) <= {*found.values(), *parts}, point
            assert min(expected) not in found, point

        done = run(*command(model, output, *options))
        resumed_midway += "resuming" in done.stderr and ": 0 B of" not in done.stderr
        assert contents(output) == expected, point
        assert len(list(output.iterdir())) == len(expected), point
    assert resumed_midway > 25


@pytest.mark.parametrize("options", [(), SPLIT], ids=["single", "split"])
@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EIO])
def test_a_failed_write_keeps_the_old_file_and_the_work(number, options, model, tmp_path, monkeypatch):
    earlier = clean_run(model, tmp_path / "output", *options, "--outtype", "f16")
    done = interrupt(command(model, tmp_path / "output", *options), OSError(number, os.strerror(number)))
    assert (done.returncode, contents(tmp_path / "output")) == (IO_FAILURE, earlier)
    assert os.strerror(number) in done.stderr

    expected = clean_run(model, tmp_path / "clean", *options)
    written, pwrite = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *arguments: written.append(len(arguments[1])) or pwrite(*arguments))
    assert "resuming" in run(*command(model, tmp_path / "output", *options, "--threads", 3)).stderr
    assert contents(tmp_path / "output") == expected
    assert sum(written) < 0.7 * sum(map(len, expected.values()))


def test_a_real_limit_on_file_size(model, tmp_path):
    arguments = command(model, tmp_path / "output")
    done = run_process(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6)))
    assert (done.returncode, contents(tmp_path / "output")) == (IO_FAILURE, {})
    assert "resuming" in run(*arguments).stderr
    assert contents(tmp_path / "output") == clean_run(model, tmp_path / "clean")


def test_short_reads_and_writes(model, monkeypatch):
    expected = convert(model).read_bytes()
    pwrite, preadv = os.pwrite, os.preadv
    monkeypatch.setattr(os, "pwrite", lambda file, data, offset: pwrite(file, data[:1001], offset))
    monkeypatch.setattr(os, "preadv", lambda file, buffers, offset: preadv(file, [buffers[0][:777]], offset))
    assert convert(model).read_bytes() == expected


def test_data_whose_sync_failed_is_written_again(model, tmp_path, monkeypatch):
    def losing(path):
        path.write_bytes(bytes(path.stat().st_size))
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with monkeypatch.context() as patch:
        patch.setattr(fileio, "sync_file", losing)
        assert run(*command(model, tmp_path / "output")).returncode == IO_FAILURE
    assert clean_run(model, tmp_path / "output") == clean_run(model, tmp_path / "clean")


def test_ctrl_c_keeps_the_work(model, tmp_path, monkeypatch):
    waiting, handled = threading.Event(), threading.Event()

    def on_interrupt(*arguments):
        handled.set()
        raise KeyboardInterrupt

    def press_ctrl_c():
        # Ctrl-C inside the thread pool's own start-up would test Python, not the writer.
        assert waiting.wait(WAIT_SECONDS)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert handled.wait(WAIT_SECONDS)

    previous = signal.signal(signal.SIGINT, on_interrupt)
    with monkeypatch.context() as patch:
        before_writing_piece(patch, 60, press_ctrl_c)
        patch.setattr(writer, "wait", lambda *arguments: waiting.set() or futures.wait(*arguments))
        done = run(*command(model, tmp_path / "output", "--threads", 1))
    signal.signal(signal.SIGINT, previous)
    assert (done.returncode, contents(tmp_path / "output")) == (130, {})
    again = run(*command(model, tmp_path / "output")).stderr
    assert "resuming" in again
    assert ": 0 B of" not in again
    assert contents(tmp_path / "output") == clean_run(model, tmp_path / "clean")


def change_weights(model, staging):
    before = (model / "model.safetensors").stat()
    with editing_tensors(model) as tensors:
        tensors["model.embed_tokens.weight"] *= 2
    os.utime(model / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "weights": (change_weights, ()),
    "config": (
        lambda model, _: (model / "config.json").write_text(
            (model / "config.json").read_text()[:-1] + ', "rope_interleave": false}'
        ),
        (),
    ),
    "type": (lambda *_: None, ("--outtype", "f16")),
    "split": (lambda *_: None, SPLIT),
    "lost part": (lambda _, staging: (staging / "00001.part").unlink(), ()),
    "cut part": (lambda _, staging: os.truncate(staging / "00001.part", 50_000), ()),
    "later version": (lambda _, staging: (staging / "journal").write_text('{"version": 3}'), ()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_starts_afresh(name, model, tmp_path):
    change, options = CHANGES[name]
    interrupt(command(model, tmp_path / "output"))
    change(model, tmp_path / "output" / "out.gguf.partial")
    assert "starting afresh" in run(*command(model, tmp_path / "output", *options)).stderr
    assert contents(tmp_path / "output") == clean_run(model, tmp_path / "clean", *options)


def test_a_second_run_on_the_same_output_is_turned_away(model, tmp_path):
    rivals = []

    def start_rival(done, total):
        if not rivals:
            rivals.append(run_process(*command(model, tmp_path / "output", "--outtype", "f16", *SPLIT)))

    hf2gguf(model, tmp_path / "output" / "out.gguf", model_name="Tiny", progress=start_rival)

    assert rivals[0].returncode == IO_FAILURE
    assert "another run is writing" in rivals[0].stderr
    assert contents(tmp_path / "output") == clean_run(model, tmp_path / "clean")


def test_a_source_folder_that_comes_back_is_resumed(model, tmp_path):
    def unmount(done, total):
        if model.exists():
            model.rename(tmp_path / "away")

    with pytest.raises(StorageError):
        hf2gguf(model, tmp_path / "out.gguf", progress=unmount)
    (tmp_path / "away").rename(model)
    assert "resuming" in hf2gguf(model, tmp_path / "out.gguf").notes[0]


def test_a_changed_quantisation_file_starts_afresh(model, tmp_path):
    scheme, source, model = SCHEMES["gptq"], model, tmp_path / "gptq"
    quantise_checkpoint(source, model, tmp_path / "twin", lambda name: "q_a_proj" in name and scheme, scheme.config)
    with editing_json(model / "config.json") as config:
        settings = config.pop("quantization_config")
    (model / "quantize_config.json").write_text(json.dumps(settings))
    interrupt(command(model, tmp_path / "output"))
    (model / "quantize_config.json").write_text(json.dumps({**settings, "checkpoint_format": "gptq_v2"}))
    assert "starting afresh" in run(*command(model, tmp_path / "output")).stderr
