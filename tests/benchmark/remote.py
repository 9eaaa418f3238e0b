"""`--remote` against a Hub on loopback, beside the same conversion from a local folder.

As a program, it serves FOLDER and converts it to OUTFILE. It prints the seconds and the peak, and fails if that takes
too many requests or bytes.
"""

import subprocess
import sys
from pathlib import Path

from tests.benchmark.measure import MAX_MEGABYTES, Case, conversion

MAX_REQUESTS_PER_GB, MAX_FETCHED = 100, 1.01
_MANY_SMALL = {"num_hidden_layers": 3, "n_routed_experts": 128, "moe_intermediate_size": 768}
_FEW_LARGE = {"num_hidden_layers": 2, "n_routed_experts": 24, "moe_intermediate_size": 7168}
SOURCES = {
    "BF16, matrices of 3 MB": ("bf16", _MANY_SMALL),
    "BF16, fused experts": ("fused", _MANY_SMALL),
    "FP8, matrices of 1.6 MB": ("fp8", _MANY_SMALL),
    "FP8, matrices of 15 MB": ("fp8", _FEW_LARGE),
    "int4, matrices of 0.8 MB": ("int4", _MANY_SMALL),
    "GPTQ, matrices of 0.8 MB": ("gptq", _MANY_SMALL),
}
_WRITING = """
import pathlib, sys
from fixtures.hub_layouts import write_as_published
if not (folder := pathlib.Path(sys.argv[1])).exists():
    write_as_published({!r}, folder, **{!r})
"""
# A child's peak starts from its parent's, so a small process stands between the Hub and the command.
_MEASURING = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6)
"""


def remote_cases(bench):
    for number, (name, (kind, sizes)) in enumerate(SOURCES.items()):
        folder = bench.data / f"remote-{number}"
        preparation = [sys.executable, "-c", _WRITING.format(kind, sizes), folder]
        command = conversion(folder, "q8_0", bench.outfile)
        yield (local := Case(name, command, rounds=1, preparation=preparation, is_copy=True))
        command = [sys.executable, "-m", __name__, folder, bench.outfile]
        yield Case("the same with `--remote`", command, local, None, MAX_MEGABYTES, times_itself=True, rounds=1)


def main(folder, outfile):
    from tests.support.command import ENVIRONMENT
    from tests.support.hub import REPO, environment_for, serving

    command = [*conversion(REPO, "q8_0", outfile), "--remote"]
    with serving(Path(folder)) as hub:
        subprocess.run([sys.executable, "-c", _MEASURING, *command], env=ENVIRONMENT | environment_for(hub), check=True)
    size = sum(path.stat().st_size for path in hub.shards())
    if len(hub.requests) > MAX_REQUESTS_PER_GB * size / 1e9 or hub.served > MAX_FETCHED * size:
        sys.exit(f"{len(hub.requests)} requests fetched {hub.served:,} bytes of {size:,}")


if __name__ == "__main__":
    main(*sys.argv[1:])
