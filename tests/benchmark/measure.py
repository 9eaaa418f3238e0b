"""Time and peak memory of whole processes. This process stays small: a child's peak starts from its parent's."""

import mmap
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

MAX_MEGABYTES = 400
MAX_GROWTH = 1.25  # of peak memory, from the small checkpoint to the large one
HELD_MEBIBYTES = 6000  # a little more than the largest output
PROGRAM = (sys.executable, "-m", "convert")
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()


class CommandError(Exception):
    pass


@dataclass
class Case:
    name: str
    command: list
    baseline: "Case | None" = None
    max_ratio: float | None = None
    max_megabytes: int | None = None
    max_seconds: float | None = None  # only on a GPU, where there is no peer
    small: "Case | None" = None  # the same command on a small checkpoint, which must need about as much memory
    is_copy: bool = False  # its time, and that of cases beside it, goes into getting pages for the RAM disk
    is_cold: bool = False  # its input is not in the page cache, and its output goes to the same disk
    times_itself: bool = False  # its last line has the seconds that count, and perhaps the megabytes
    rounds: int | None = None  # fewer than the others, for a slow command
    preparation: list | None = None  # a command that makes its input, and is not timed
    before_each: list | None = None  # the same, for a command that changes its input
    times: list = field(default_factory=list)
    megabytes: float = 0
    has_failed: bool = False

    @property
    def seconds(self):
        return min(self.times)

    @property
    def ratio(self):
        return self.seconds / self.baseline.seconds

    @property
    def is_measured(self):
        """Whether it ran, and so did the cases that it is compared with."""
        return not any(case.has_failed for case in (self, self.baseline, self.small) if case)

    @property
    def holds(self):
        if not self.is_measured:
            return False
        in_time = self.max_ratio is None or self.ratio <= self.max_ratio
        in_time = in_time and (self.max_seconds is None or self.seconds <= self.max_seconds)
        in_memory = self.max_megabytes is None or self.megabytes <= self.max_megabytes
        in_memory = in_memory and (self.small is None or self.megabytes <= MAX_GROWTH * self.small.megabytes)
        return in_time and in_memory


def reading(name, *paths):
    """The limit of a command that has to read these files."""
    return Case(name, ["sh", "-c", 'cat "$@" > /dev/null', "sh", *paths])


def importing():
    """The limit of a command that has next to nothing to read."""
    return Case("importing", [sys.executable, "-c", "import numpy, pydantic, tokenizers, typer"])


def conversion(folder, outtype, outfile):
    return [*PROGRAM, "hf2gguf", folder, "--outtype", outtype, "--outfile", outfile]


def inputs_of(command):
    paths = [argument for argument in command if isinstance(argument, Path)]
    paths += [other for path in paths if "-of-" in path.name for other in path.parent.glob("*-of-*.gguf")]
    return [file for each in paths for file in (each, *each.glob("*.safetensors")) if file.is_file()]


def warm_cache(command):
    """Read the weights that a command names. All checkpoints together need not fit in the page cache."""
    buffer = bytearray(2**20)
    for path in inputs_of(command):
        is_sparse = path.stat().st_blocks * 512 < path.stat().st_size / 2
        with path.open("rb", buffering=0) as file:
            while not is_sparse and file.readinto(buffer):
                pass


def empty_cache(command):
    os.sync()
    for path in inputs_of(command):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def hold_pages(path):
    """Leave free memory that is quick to get, for as long as `path` exists.

    A virtual machine may give its host each 2 MB that lies free for two seconds, and is then slow to get it back. That
    would hit a command for its start-up, and spare `cat`. So memory is filled, and freed but for a page in each MB.
    """
    new = path.with_suffix(".new")
    with new.open("w+b") as file:
        file.writelines([bytes(2**20)] * HELD_MEBIBYTES)
        file.flush()
        new.replace(path)
        with mmap.mmap(file.fileno(), 0) as mapping:
            for start in range(0, len(mapping), 2**20):
                mapping.madvise(mmap.MADV_REMOVE, start + mmap.PAGESIZE, 2**20 - mmap.PAGESIZE)


def _peak_megabytes(usage):
    """0 where a child's peak cannot be told from that of this process."""
    import resource  # which Windows lacks

    own = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_maxrss * 1024 / 1e6 if usage.ru_maxrss > 1.05 * own.ru_maxrss else 0


def run_once(case, output_folder):
    """Seconds and megabytes of a case that writes into `output_folder`, which is emptied first."""
    if not case.is_cold:
        warm_cache(case.command)
    shutil.rmtree(output_folder, ignore_errors=True)
    output_folder.mkdir()
    if case.before_each:
        subprocess.run(case.before_each, check=True)
    if case.is_copy or (case.baseline and case.baseline.is_copy):
        hold_pages(output_folder.with_name("held"))
    if case.is_cold:
        empty_cache(case.command)
    # An installed package has its bytecode.
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, case.command)), stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        log.seek(0)
        if status:
            raise CommandError(f"{case.command} failed:\n{log.read()[-2000:].decode(errors='replace')}")
        megabytes = _peak_megabytes(usage)
        if case.times_itself:
            seconds, megabytes, *_ = *map(float, log.read().splitlines()[-1].split()), megabytes
    return seconds, megabytes


@contextmanager
def _noting_failure(case):
    """A failure ends its own case, and not a run that takes hours."""
    try:
        yield
    except CommandError as error:
        print(error, file=sys.stderr)
        case.has_failed = True


def measure(cases, rounds, output_folder):
    """Cases take turns, so that a noisy minute hits all alike. A first, uncounted round compiles the kernels."""
    for case in cases:
        with _noting_failure(case):
            if case.preparation:
                run_once(Case("preparation", case.preparation), output_folder)
            if case.rounds != 1:
                run_once(case, output_folder)
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        for case in cases:
            if case.has_failed or number >= (case.rounds or rounds):
                continue
            with _noting_failure(case):
                seconds, megabytes = run_once(case, output_folder)
                print(f"{case.name}: {seconds:.2f} s, {megabytes:.0f} MB", file=sys.stderr)
                case.times.append(seconds)
                case.megabytes = max(case.megabytes, megabytes)
