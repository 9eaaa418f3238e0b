"""Time and peak memory of whole processes. This process stays small: a child's peak starts from its parent's."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

MAX_MEGABYTES = 400


class CommandError(Exception):
    pass


@dataclass
class Case:
    name: str
    command: list
    baseline: "Case | None" = None
    max_ratio: float | None = None
    max_megabytes: int | None = None
    rounds: int | None = None  # fewer than the others, for a slow command
    preparation: list | None = None  # a command that makes its input, and is not timed
    before_each: list | None = None  # the same, for a command that changes its input
    may_fail: bool = False  # if so, a failure only takes it out of the table
    times: list = field(default_factory=list)
    megabytes: float = 0

    @property
    def seconds(self):
        return min(self.times)

    @property
    def ratio(self):
        return self.seconds / self.baseline.seconds

    @property
    def holds(self):
        in_time = self.max_ratio is None or self.ratio <= self.max_ratio
        return in_time and (self.max_megabytes is None or self.megabytes <= self.max_megabytes)


def conversion(folder, outtype, outfile):
    return [sys.executable, "-m", "convert", "hf2gguf", folder, "--outtype", outtype, "--outfile", outfile]


def warm_cache(command):
    """Read the weights that a command names. All checkpoints together need not fit in the page cache."""
    paths = [argument for argument in command if isinstance(argument, Path)]
    paths += [other for path in paths if "-of-" in path.name for other in path.parent.glob("*-of-*.gguf")]
    buffer = bytearray(2**20)
    for path in (file for each in paths for file in (each, *each.glob("*.safetensors")) if file.is_file()):
        is_sparse = path.stat().st_blocks * 512 < path.stat().st_size / 2
        with path.open("rb", buffering=0) as file:
            while not is_sparse and file.readinto(buffer):
                pass


def run_once(command, output_folder, before=None):
    """Seconds and megabytes of a command that writes into `output_folder`, which is emptied first."""
    shutil.rmtree(output_folder, ignore_errors=True)
    output_folder.mkdir()
    if before:
        subprocess.run(before, check=True)
    warm_cache(command)
    # An installed package has its bytecode.
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            log.seek(0)
            raise CommandError(f"{command} failed:\n{log.read()[-2000:].decode(errors='replace')}")
    return seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure(cases, rounds, output_folder):
    """Cases take turns, so that a noisy minute hits all alike. A first, uncounted round compiles the kernels."""
    for case in cases:
        if case.preparation:
            run_once(case.preparation, output_folder)
        if case.rounds is None:
            run_once(case.command, output_folder, case.before_each)
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        for case in cases:
            if number >= (case.rounds or rounds):
                continue
            try:
                seconds, megabytes = run_once(case.command, output_folder, case.before_each)
            except CommandError as error:
                if not case.may_fail:
                    raise
                print(error, file=sys.stderr)
            else:
                print(f"{case.name}: {seconds:.2f} s, {megabytes:.0f} MB", file=sys.stderr)
                case.times.append(seconds)
                case.megabytes = max(case.megabytes, megabytes)


def table(cases):
    yield "| Case | Seconds | Ratio | Peak MB | Target |"
    yield "|---|---:|---:|---:|---|"
    for case in cases:
        ratio = f"{case.ratio:.3g} x {case.baseline.name}" if case.baseline else ""
        limits = [case.max_ratio and f"{case.max_ratio:.3g} x", case.max_megabytes and f"{case.max_megabytes} MB"]
        target = f"{', '.join(filter(None, limits))}: {'met' if case.holds else 'MISSED'}" if any(limits) else ""
        yield f"| {case.name} | {case.seconds:.2f} | {ratio} | {case.megabytes:.0f} | {target} |"
