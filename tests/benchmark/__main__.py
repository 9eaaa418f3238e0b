"""`make bench`: whole conversions beside `cat` and llama-quantize. It exits with 1 if a target is missed."""

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmark.calibrating import calibrating_cases
from tests.benchmark.encoders import encoder_cases
from tests.benchmark.gguf_files import gguf_cases
from tests.benchmark.locks import lock_cases
from tests.benchmark.measure import MAX_MEGABYTES, Case, conversion, measure, table
from tests.benchmark.other_jobs import job_cases, planning_cases
from tests.benchmark.quantising import quantising_cases
from tests.benchmark.surroundings import cold_cases, start_up_cases

MAX_RATIO = 2
MAX_16_BIT_RATIO = 1.2
# The name of a case, by the kind of its checkpoint. Their only target is memory.
OTHER_FORMATS = {
    "llm-int8": "LLM.int8",
    "int8": "int8",
    "gptq8": "8-bit GPTQ",
    "auto-round": "3-bit AutoRound",
    "mlx": "6-bit MLX",
    "modelopt": "ModelOpt blocks",
}
MAX_GROWTH = 1.25  # of peak memory, from the small checkpoint to the large one


def checkpoint(kind, data, builder="fixtures.large"):
    folder = data / kind
    if not (folder / "config.json").exists():
        subprocess.run([sys.executable, "-m", builder, kind, folder], check=True)
    print(f"{kind}: {sum(file.stat().st_size for file in folder.glob('*.safetensors')) / 1e9:.2f} GB")
    return folder


def build_cases(data, outfile, peer, every_baseline, native):
    """All cases, and the pairs of them whose peak memory must be alike."""
    large, small = checkpoint("bf16", data), checkpoint("small", data)
    cat = Case("cat", ["sh", "-c", 'cat "$@" > "$0"', outfile, *sorted(large.glob("*.safetensors"))])
    cases, pairs = [cat], []
    for outtype in ("bf16", "f16", "q8_0"):
        ratio = MAX_RATIO if outtype == "q8_0" else MAX_16_BIT_RATIO
        ours = Case(f"BF16 to {outtype}", conversion(large, outtype, outfile), cat, ratio, MAX_MEGABYTES)
        pairs.append((Case(f"small BF16 to {outtype}", conversion(small, outtype, outfile)), ours))
        cases.append(ours)
        if peer:
            command = [*shlex.split(peer), large, "--outtype", outtype, "--outfile", outfile]
            cases.append(Case(f"peer: BF16 to {outtype}", command, cat, rounds=1, may_fail=True))
    fp8, int4 = checkpoint("fp8", data), checkpoint("int4", data)
    for outtype in ("bf16", "q8_0"):
        cases.append(Case(f"FP8 to {outtype}", conversion(fp8, outtype, outfile), cat, MAX_RATIO, MAX_MEGABYTES))
    cases.append(Case("int4 to Q4_0", conversion(int4, "auto", outfile), cat, max_megabytes=MAX_MEGABYTES))
    nf4 = checkpoint("nf4", data)
    cases.append(Case("NF4 to bf16", conversion(nf4, "bf16", outfile), cat, MAX_RATIO, MAX_MEGABYTES))
    for kind, name in OTHER_FORMATS.items():
        command = conversion(checkpoint(kind, data), "bf16", outfile)
        cases.append(Case(f"{name} to bf16", command, cat, max_megabytes=MAX_MEGABYTES, rounds=2))
    cases += quantising_cases(large, outfile, every_baseline, native)
    cases += [*encoder_cases(), *lock_cases(large, outfile), *cold_cases(large)]
    cases += start_up_cases(checkpoint("tiny", data), outfile)
    ours = next(case for case in cases if case.name == "BF16 to Q4_K_M")
    pairs.append((Case("small BF16 to Q4_K_M", conversion(small, "q4_k_m", outfile)), ours))
    cases += gguf_cases(large, outfile, ours.baseline)
    cases += job_cases(large, outfile, cat)
    for kind in ("deepseek-v4", "qwen4"):
        command = conversion(checkpoint(kind, data, "fixtures.huge_tensors"), "auto", outfile)
        cases.append(Case(f"{kind} with huge tensors", command, max_megabytes=MAX_MEGABYTES, rounds=1))
    cases += planning_cases(data)
    cases += calibrating_cases(lambda kind: checkpoint(kind, data), data, outfile, native)
    return cases + [small for small, _ in pairs], pairs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="another converter's command; it gets FOLDER --outtype TYPE --outfile FILE")
    parser.add_argument("--native", help="the folder of llama-imatrix and llama-quantize, built for this machine")
    parser.add_argument("--data", type=Path, help="keep the checkpoints here, and use them again")
    parser.add_argument("--ram-disk", default="/dev/shm", help="where the output goes")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="a regular expression for the names of the cases to run")
    parser.add_argument("--every-baseline", action="store_true", help="run llama-quantize for more than Q4_K_M")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory(dir=options.ram_disk) as ram_disk:
        output = Path(ram_disk) / "output"
        cases, pairs = build_cases(
            options.data or Path(data), output / "out.gguf", options.peer, options.every_baseline, options.native
        )
        chosen = [case for case in cases if re.search(options.only, case.name)]
        cases = [case for case in cases if any(case in (each, each.baseline) for each in chosen)]
        measure(cases, options.rounds, output)
    cases = [case for case in cases if case.times]
    print("", *table(cases), "", sep="\n")
    growth = max(
        (large.megabytes / small.megabytes for small, large in pairs if small.times and large.times), default=0
    )
    if growth:
        print(f"Peak memory grows by a factor of at most {growth:.2f} from the small checkpoint; {MAX_GROWTH} may be.")
    sys.exit(0 if growth <= MAX_GROWTH and all(case.holds for case in cases) else 1)


main()
