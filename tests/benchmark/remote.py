"""Requests, bytes and memory of `--remote` against a Hub on loopback: `python -m tests.benchmark.remote [OPTIONS]`."""

import subprocess
import sys
import tempfile
from pathlib import Path

from fixtures.hub_layouts import write_as_published
from tests.benchmark.measure import MAX_MEGABYTES
from tests.support.command import COMMAND, ENVIRONMENT
from tests.support.hub import REPO, environment_for, serving

MAX_REQUESTS_PER_GB = 100
# A child's peak starts from its parent's, so a small process stands between the Hub and the command.
_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_MANY_SMALL = {"num_hidden_layers": 3, "n_routed_experts": 128, "moe_intermediate_size": 768}
_FEW_LARGE = {"num_hidden_layers": 2, "n_routed_experts": 24, "moe_intermediate_size": 7168}
CASES = {
    "BF16, matrices of 3 MB": ("bf16", _MANY_SMALL),
    "BF16, fused experts": ("fused", _MANY_SMALL),
    "FP8, matrices of 1.6 MB": ("fp8", _MANY_SMALL),
    "FP8, matrices of 15 MB": ("fp8", _FEW_LARGE),
    "int4, matrices of 0.8 MB": ("int4", _MANY_SMALL),
    "GPTQ, matrices of 0.8 MB": ("gptq", _MANY_SMALL),
}


def peak_of_conversion(hub, outfile):
    command = [*COMMAND, REPO, "--remote", "--outtype", "q8_0", "--outfile", outfile, *sys.argv[1:]]
    environment = ENVIRONMENT | environment_for(hub)
    done = subprocess.run([sys.executable, "-c", _PEAK, *command], env=environment, capture_output=True, check=True)
    return int(done.stdout.split()[-1]) / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main():
    print("| Source | GB | Requests a GB | Fetched / source | Peak MB |\n|---|---:|---:|---:|---:|")
    holds = True
    for name, (kind, sizes) in CASES.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = write_as_published(kind, Path(temporary, "model"), **sizes)
            with serving(folder) as hub:
                megabytes = peak_of_conversion(hub, Path(temporary, "out.gguf"))
            size = sum(path.stat().st_size for path in hub.shards())
        rate = len(hub.requests) / size * 1e9
        print(f"| {name} | {size / 1e9:.1f} | {rate:.0f} | {hub.served / size:.2f} | {megabytes:.0f} |", flush=True)
        holds = holds and rate <= MAX_REQUESTS_PER_GB and megabytes <= MAX_MEGABYTES
    sys.exit(not holds)


if __name__ == "__main__":
    main()
