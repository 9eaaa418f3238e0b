"""A Dask cluster of worker processes on loopback gives the bytes of one machine."""

import os
import signal
from contextlib import suppress

import pytest
from distributed import LocalCluster

from convert import InputError, hf2gguf, release
from fixtures.edit import editing_tensors
from tests.support.command import ENVIRONMENT

pytestmark = pytest.mark.xdist_group("cluster")
OPTIONS = {"outtype": "q8_0", "split_max_tensors": 6, "model_name": "Tiny"}


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "env": {"PYTHONPATH": ENVIRONMENT["PYTHONPATH"]}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        yield cluster


def contents(result):
    return [path.read_bytes() for path in result.paths]


def test_a_worker_is_killed_in_the_middle_of_a_file(cluster, model, tmp_path):
    output, killed = tmp_path / "cluster", tmp_path / "killed"

    def die_after_writing_a_chunk():
        """On each worker. Only the first to get there dies."""
        from convert.write.writer import Queue

        def finish(*arguments):
            Queue.finish = usual
            with suppress(FileExistsError):
                killed.touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
            usual(*arguments)

        usual, Queue.finish = Queue.finish, finish

    with cluster.get_client() as client:
        client.run(die_after_writing_a_chunk)
    result = hf2gguf(model, output / "m.gguf", scheduler=cluster.scheduler_address, **OPTIONS)

    assert killed.exists()
    assert contents(result) == contents(hf2gguf(model, tmp_path / "m.gguf", **OPTIONS))
    assert sorted(output.iterdir()) == list(result.paths)


@pytest.mark.parametrize("change", ["none", "touch", "weights"])
def test_an_interrupted_client_keeps_the_finished_files(change, cluster, model, tmp_path):
    seen = []

    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    options = {"scheduler": cluster.scheduler_address, **OPTIONS}
    with pytest.raises(KeyboardInterrupt):
        hf2gguf(model, tmp_path / "a.gguf", progress=interrupt, **options)
    if change != "none":
        with editing_tensors(model) as tensors:
            for tensor in tensors.values() if change == "weights" else ():
                tensor *= 2
    result = hf2gguf(model, tmp_path / "a.gguf", progress=lambda done, total: seen.append(done / total), **options)
    assert seen[0] == 0 if change == "weights" else seen[0] > 0.5
    assert contents(result) == contents(hf2gguf(model, tmp_path / "b.gguf", **OPTIONS))


def test_a_release_and_a_workers_refusal(cluster, model, tmp_path):
    options = {"types": "bf16,q8_0", "split_max_size": "1M"}
    there = release(model, tmp_path / "there", scheduler=cluster.scheduler_address, **options)
    assert contents(there) == contents(release(model, tmp_path / "here", **options))
    with editing_tensors(model) as tensors:
        tensors["lm_head.weight"][0, 0] = float("nan")
    with pytest.raises(InputError, match=r"lm_head\.weight"):
        hf2gguf(model, tmp_path / "bad.gguf", scheduler=cluster.scheduler_address, **OPTIONS)
    assert not list(tmp_path.glob("bad*.gguf"))
