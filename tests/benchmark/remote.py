"""Requests, bytes and memory of `--remote` against a Hub on loopback: `python -m tests.benchmark.remote`."""

import sys
import tempfile
from pathlib import Path

from fixtures.hub_layouts import write_as_published
from tests.benchmark.measure import MAX_MEGABYTES, run_once
from tests.support.hub import REPO, environment_for, serving

MAX_REQUESTS_PER_GB = 100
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


def main():
    print("| Source | GB | Requests a GB | Fetched / source | Peak MB |\n|---|---:|---:|---:|---:|")
    holds = True
    for name, (kind, sizes) in CASES.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder, output = write_as_published(kind, Path(temporary, "model"), **sizes), Path(temporary, "out")
            with serving(folder) as hub:
                settings = [f"{key}={value}" for key, value in environment_for(hub).items()]
                command = ["env", *settings, sys.executable, "-m", "convert", "hf2gguf", REPO, "--remote"]
                _, megabytes = run_once([*command, "--outtype", "q8_0", "--outfile", output / "out.gguf"], output)
            size = sum(path.stat().st_size for path in hub.shards())
        rate = len(hub.requests) / size * 1e9
        print(f"| {name} | {size / 1e9:.1f} | {rate:.0f} | {hub.served / size:.2f} | {megabytes:.0f} |", flush=True)
        holds = holds and rate <= MAX_REQUESTS_PER_GB and megabytes <= MAX_MEGABYTES
    sys.exit(not holds)


if __name__ == "__main__":
    main()
