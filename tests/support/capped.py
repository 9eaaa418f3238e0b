"""A command in a process of its own, under caps on memory and work. It fails on a traceback."""

import os
import resource
import subprocess
import sys
from types import SimpleNamespace

from tests.support.command import ENVIRONMENT
from tests.support.waiting import run_program

MAX_MEGABYTES = 400
# Far above what any of these commands needs, so that only one that would never end meets them.
_ADDRESS_SPACE = 3 * 2**30
_CPU_SECONDS = 120
# A child's peak starts from its parent's, so a small process stands between pytest and the command.
_MEASURE = """
import os, sys
report, command = int(sys.argv[1]), sys.argv[2:]
_, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ), 0)
os.write(report, b"%d %d" % (os.waitstatus_to_exitcode(status), usage.ru_maxrss * 1024 // 10**6))
"""


def run_capped(*arguments, env=None, prepare=lambda: None, **streams):
    """`prepare` runs in the child. `streams` replace its stdout and stderr, which are otherwise kept as bytes."""

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (_ADDRESS_SPACE, _ADDRESS_SPACE))
        resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        prepare()

    reading, writing = os.pipe()
    command = [
        sys.executable,
        "-S",
        "-c",
        _MEASURE,
        str(writing),
        sys.executable,
        "-m",
        "convert",
        *map(str, arguments),
    ]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    done = run_program(command, env=ENVIRONMENT | (env or {}), preexec_fn=limit, pass_fds=[writing], **streams)
    os.close(writing)
    with os.fdopen(reading) as report:
        code, megabytes = map(int, report.read().split())
    assert b"Traceback" not in (done.stderr or b""), done.stderr
    assert megabytes <= MAX_MEGABYTES
    return SimpleNamespace(returncode=code, stdout=done.stdout, stderr=done.stderr)
