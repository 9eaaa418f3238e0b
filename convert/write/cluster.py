"""A plan carried out on a Dask cluster whose machines share the source and the output folder.

Each task writes one file, under a name of its own for every attempt, and only the client renames it. So a worker that
was given up for lost can do no harm if it goes on.
"""

import pickle
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from convert.containers.stored import LocalFile
from convert.errors import StorageError, UsageError, public_errors
from convert.plan.plan import Plan
from convert.remarks import Remarks
from convert.sources.weights import Weight
from convert.threads import OnProgress, thread_count
from convert.version import __version__
from convert.write.staging import Staging, open_staging
from convert.write.writer import threads_for, write

_CONNECT_SECONDS = 30
RETRIES = 2


@contextmanager
def write_on_cluster(
    plans: Sequence[Plan], address: str, threads: int | None, progress: OnProgress | None, remarks: Remarks
) -> Iterator[list[Staging]]:
    """The plans are published if the block ends well. `threads` is per task; by default, each worker's cores."""
    own_threads = thread_count(threads)
    stagings = []
    with client_of(address, remarks) as client, ExitStack() as stack:
        for plan in plans:
            if len(plan.files) == 1:
                remarks.note("the output is one file, and so one task; add --split-max-size to use several machines")
            staging = stack.enter_context(open_staging(plan, own_threads, remarks, by_files=True))
            for done in _run_tasks(client, staging, threads):
                if progress:
                    progress(done, staging.total)
            staging.confirm_source(staging.done, own_threads)
            stagings.append(staging)
        yield stagings
        for staging in stagings:
            staging.publish()


@contextmanager
def client_of(address: str, remarks: Remarks) -> Iterator[Any]:
    import distributed

    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except ValueError:
        raise UsageError(f"--scheduler {address} is not an address. Write it like tcp://host:8786.") from None
    except OSError:
        raise StorageError(f"no Dask scheduler answers at {address}. Start it, and run the command again.") from None
    with client:
        if not client.nthreads():
            remarks.note(f"the cluster at {address} has no workers yet; waiting for one")
        try:
            yield client
        except (distributed.KilledWorker, distributed.CancelledError) as error:
            raise StorageError(f"the cluster lost a task for good ({error!s:.200}). Run again to continue.") from None
        except ImportError as error:
            raise UsageError(f"a worker lacks a package ({error}). Install moe2gguf {__version__} on each.") from None


def _run_tasks(client: Any, staging: Staging, threads: int | None) -> Iterator[int]:
    """Yield the bytes of tensor data that are done."""
    import distributed

    files, done = staging.plan.files, staging.total
    tasks = {}
    for number, file in enumerate(files):
        if file.tensors and not staging.is_whole(number):
            # As bytes, so that Dask does not search a plan for its own objects.
            job = pickle.dumps(_plan_of_one_file(staging, number))
            tasks[client.submit(_write_one_file, __version__, job, threads, pure=False, retries=RETRIES)] = number
            done -= staging.data_sizes[number]
    yield done
    for future in distributed.as_completed(tasks, loop=client.loop):
        path, warnings, checksum = future.result()
        for warning in warnings:
            staging.warn(warning)
        number = tasks[future]
        staging.adopt(number, Path(path), checksum)
        done += staging.data_sizes[number]
        yield done


def _plan_of_one_file(staging: Staging, number: int) -> Plan:
    """Without its header, which the client writes last."""
    plan, file = staging.plan, staging.plan.files[number]
    names = {source.name for tensor in file.tensors for source in tensor.repacker.sources()}
    weights = {name: plan.weights[name] for name in names}
    files = (replace(file, header=b""),)
    return replace(plan, path=staging.workers_folder.absolute(), files=files, weights=weights, source_files=())


def _write_one_file(version: str, job: bytes, threads: int | None) -> tuple[str, list[str], int]:
    """On a worker. Return the path of the finished file, any warnings, and the checksum of its source values."""
    plan: Plan = pickle.loads(job)
    check_worker(version, [plan.path.parent], plan.weights)
    path, remarks = plan.path / uuid.uuid4().hex, Remarks(quiet=True)
    own_plan = replace(plan, path=path, files=(replace(plan.files[0], path=path),))
    with public_errors():
        checksum = write(own_plan, threads_for([own_plan], threads), None, remarks)
    return str(path), remarks.warnings, checksum


def check_worker(version: str, folders: Sequence[Path], weights: Mapping[str, Weight]) -> None:
    """On a worker: that it has the client's version, and sees its files."""
    if version != __version__:
        raise UsageError(f"a worker has moe2gguf {__version__}, and the client {version}. Install the same on all.")
    files = {weight.stored.file for weight in weights.values()}
    paths = [*folders, *(file.path for file in files if isinstance(file, LocalFile))]
    if unseen := [path for path in paths if not path.exists()]:
        raise StorageError(f"a worker cannot see {unseen[0]}. Mount the source and output at the same paths on each.")
