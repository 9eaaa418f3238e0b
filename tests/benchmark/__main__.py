"""`make bench`: whole commands beside `cat` and llama.cpp's tools. It exits with 1 on a failure or a missed target.

A run of all groups, beside all peers, also writes the tables of docs/benchmarks.md.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

from tests.benchmark import report
from tests.benchmark.bench import Bench
from tests.benchmark.calibrating import calibrating_cases, gpu_cases, neighbour_cases
from tests.benchmark.checking import evaluating_cases, release_cases, verifying_cases
from tests.benchmark.converting import converting_cases, format_cases
from tests.benchmark.encoders import encoder_cases
from tests.benchmark.gguf_files import gguf_cases
from tests.benchmark.in_python import python_cases
from tests.benchmark.measure import measure
from tests.benchmark.other_jobs import adapter_cases, job_cases, planning_cases
from tests.benchmark.quantising import quantising_cases
from tests.benchmark.remote import remote_cases
from tests.benchmark.rounding import gpu_rounding_cases, rounding_cases
from tests.benchmark.surroundings import cold_cases, start_up_cases
from tests.benchmark.threads import thread_cases

# A case and its baseline are in the same group. Each of these is a table of the page.
CPU_GROUPS = {
    "converting": converting_cases,
    "formats": format_cases,
    "cold": cold_cases,
    "quantising": quantising_cases,
    "encoders": encoder_cases,
    "threads": thread_cases,
    "start-up": start_up_cases,
    "planning": planning_cases,
    "gguf": gguf_cases,
    "verifying": verifying_cases,
    "release": release_cases,
    "jobs": job_cases,
    "adapters": adapter_cases,
    "remote": remote_cases,
    "python": python_cases,
    "evaluating": evaluating_cases,
    "calibrating": calibrating_cases,
    "neighbour": neighbour_cases,
    "rounding": rounding_cases,
}
GROUPS = CPU_GROUPS | {"gpu": gpu_cases, "gpu-rounding": gpu_rounding_cases}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS), help="the groups of cases to run")
    parser.add_argument("--only", default="", help="a regular expression for the names of the cases to run")
    parser.add_argument("--peer", help="another converter's command; it gets FOLDER --outtype TYPE --outfile FILE")
    parser.add_argument("--native", help="the folder of llama.cpp's programs, built for this machine")
    parser.add_argument("--device", help="an accelerator, such as cuda, for the groups gpu and gpu-rounding")
    parser.add_argument("--data", type=Path, help="keep the checkpoints here, and use them again")
    parser.add_argument("--ram-disk", default="/dev/shm", help="a tmpfs, where the output goes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--every-baseline", action="store_true", help="run llama-quantize for more than Q4_K_M")
    return parser.parse_args()


def run_group(name, bench, options):
    """Print the group's table, and return the cases that ran."""
    cases = list(GROUPS[name](bench))
    chosen = [case for case in cases if re.search(options.only, case.name)]
    cases = [case for case in cases if any(case in (each, each.baseline, each.small) for each in chosen)]
    measure(cases, options.rounds, bench.outfile.parent)
    if cases:
        print(f"\n## {name}\n\n{report.table(cases, with_targets=True)}\n", flush=True)
    return cases


def write_page(results, options):
    if options.only or not options.native or not options.peer or not all(map(results.get, CPU_GROUPS)):
        print(f"{report.PAGE.name} is left as it is: it takes a run of all groups, with --native and a peer")
        return
    sections = {name: report.table(results[name], with_targets=False) for name in CPU_GROUPS}
    sections["machine"] = report.machine(options.rounds)
    report.PAGE.write_text(report.with_sections(report.PAGE.read_text(), sections))
    print(f"wrote {report.PAGE}")


def main():
    options, results = parse_options(), {}
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory(dir=options.ram_disk) as ram_disk:
        outfile = Path(ram_disk) / "output" / "out.gguf"
        bench = Bench(
            options.data or Path(data), outfile, options.peer, options.native, options.every_baseline, options.device
        )
        for name in options.groups:
            results[name] = run_group(name, bench, options)
            if not options.data:
                bench.free_disk()
    write_page(results, options)
    sys.exit(0 if all(case.holds for cases in results.values() for case in cases) else 1)


if __name__ == "__main__":
    main()
