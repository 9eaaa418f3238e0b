"""Waits with a limit, so that a hang fails one test and does not stop the suite."""

import select
import subprocess
from contextlib import contextmanager
from functools import partial

# Far above what any wait needs on a busy machine, and below the limit of a whole test in pyproject.toml.
WAIT_SECONDS = 600

run_program = partial(subprocess.run, timeout=WAIT_SECONDS)


@contextmanager
def running_program(command, **options):
    """A process that does not outlive the block."""
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(WAIT_SECONDS)
            finally:
                process.kill()


def ask(process, line):
    """The answer of a process that prints one line for each line that it reads."""
    print(line, file=process.stdin, flush=True)
    assert select.select([process.stdout], [], [], WAIT_SECONDS)[0], f"no answer to {line}"
    return process.stdout.readline()
