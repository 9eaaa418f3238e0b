"""Checkpoint to K-quant in one pass, beside llama-quantize's step alone. Both use every core."""

import json
import os
import random
import shutil
import struct
import subprocess
import sys
from array import array
from math import prod
from pathlib import Path

from tests.benchmark.measure import MAX_MEGABYTES, Case, conversion, program_of

MAX_RATIO = 0.25
MAX_RATIO_FROM_GGUF = 1 / 6
TOOLS = Path(__file__).parents[2] / ".tools" / "bin"


def write_imatrix(folder, path):
    """In the legacy format, with columns as uneven as real ones."""
    plan = subprocess.run([*conversion(folder, "bf16", path), "--dry-run", "--json"], capture_output=True, check=True)
    layers = [each for each in json.loads(plan.stdout)["tensors"] if each["name"].startswith("blk.")]
    shapes = {each["name"].encode(): each["shape"] for each in layers if len(each["shape"]) > 1}
    generator = random.Random(0)
    with path.open("wb") as file:
        file.write(struct.pack("<i", len(shapes)))
        for name, shape in shapes.items():
            row = array("f", (generator.lognormvariate(0, 1.5) for _ in range(shape[-1])))
            values = row * prod(shape[:-2])
            file.write(struct.pack(f"<i{len(name)}sii", len(name), name, 1, len(values)) + values.tobytes())
    return path


def quantising_cases(bench):
    """llama-quantize takes minutes, so it runs once, and unless `every_baseline` is set only for Q4_K_M."""
    folder, outfile, threads = bench.checkpoint("bf16"), bench.outfile, os.cpu_count()
    program = program_of("llama-quantize", bench.native) or program_of("llama-quantize", TOOLS)
    program = program or shutil.which("llama-quantize")
    print(f"llama-quantize is {program or 'not installed, so the K-quants have no time target; see --native'}")
    whole = folder.with_suffix(".gguf")
    preparation = conversion(folder, "bf16", whole)
    imatrix = ["--imatrix", write_imatrix(folder, folder.with_suffix(".imatrix"))]

    def peer(name, preset, options):
        command = [program, *options, whole, outfile, preset, threads]
        return Case(f"llama-quantize {name}", command, rounds=1, preparation=preparation) if program else None

    def ours(name, preset, options, baseline, **settings):
        command = [*conversion(folder, preset, outfile), *options, "--threads", threads]
        return Case(f"BF16 to {name}", command, baseline, baseline and MAX_RATIO, MAX_MEGABYTES, **settings)

    baseline = peer("Q4_K_M", "Q4_K_M", [])
    small = Case("small BF16 to Q4_K_M", conversion(bench.checkpoint("small"), "q4_k_m", outfile))
    command = [sys.executable, "-m", "convert", "gguf2gguf", whole, "--outfile", outfile, "--outtype", "q4_k_m"]
    ratio = baseline and MAX_RATIO_FROM_GGUF
    from_gguf = Case("GGUF to Q4_K_M", command, baseline, ratio, MAX_MEGABYTES, preparation=preparation)
    cases = [baseline, small, ours("Q4_K_M", "Q4_K_M", [], baseline, small=small), from_gguf]
    for preset, options in (("Q5_K_M", []), ("Q6_K", []), ("Q4_K_M", imatrix), ("IQ2_M", imatrix)):
        name = preset + " with an imatrix" * bool(options)
        baseline = peer(name, preset, options) if bench.every_baseline else None
        cases += [baseline, ours(name, preset, options, baseline, rounds=2)]
    return [case for case in cases if case]
