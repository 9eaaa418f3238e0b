"""Checkpoint to K-quant in one pass, beside llama-quantize's step alone. Both use every core."""

import json
import os
import random
import shutil
import struct
import subprocess
from array import array
from math import prod
from pathlib import Path

from tests.benchmark.measure import MAX_MEGABYTES, Case, conversion, program_of

MAX_RATIO = 0.25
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


def quantising_cases(folder, outfile, every_baseline, native):
    """llama-quantize takes minutes, so it runs once, and unless `every_baseline` is set only for Q4_K_M."""
    program = program_of("llama-quantize", native) or program_of("llama-quantize", TOOLS)
    program = program or shutil.which("llama-quantize")
    print(f"llama-quantize is {program or 'not installed, so the K-quants have no time target; see --native'}")
    threads = os.cpu_count()
    unquantised = folder.with_suffix(".gguf")
    imatrix = ["--imatrix", write_imatrix(folder, folder.with_suffix(".imatrix"))]
    cases = []
    for preset, options in (("Q4_K_M", []), ("Q5_K_M", []), ("Q6_K", []), ("Q4_K_M", imatrix)):
        name, baseline = preset + " with an imatrix" * bool(options), None
        if program and (every_baseline or not cases):
            command = [program, *options, unquantised, outfile, preset, threads]
            preparation = conversion(folder, "bf16", unquantised)
            baseline = Case(f"llama-quantize {name}", command, rounds=1, preparation=preparation)
            cases.append(baseline)
        command = [*conversion(folder, preset, outfile), *options, "--threads", threads]
        cases.append(Case(f"BF16 to {name}", command, baseline, baseline and MAX_RATIO, MAX_MEGABYTES))
    command = [*conversion(folder, "iq2_m", outfile), *imatrix, "--threads", 2]
    return [*cases, Case("BF16 to IQ2_M", command, max_megabytes=MAX_MEGABYTES, rounds=1)]
