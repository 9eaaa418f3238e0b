"""Checkpoint to K-quant in one pass, beside llama-quantize's step alone. Both use every core."""

import json
import random
import struct
import subprocess
from array import array
from math import prod

from tests.benchmark.measure import CORES, MAX_MEGABYTES, PROGRAM, Case, conversion

MAX_RATIO = 0.25
MAX_RATIO_FROM_GGUF = 1 / 6


def planned_tensors(folder):
    command = [*conversion(folder, "bf16", folder), "--dry-run", "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["tensors"]


def write_imatrix(folder, path):
    """In the legacy format, with columns as uneven as real ones."""
    layers = [each for each in planned_tensors(folder) if each["name"].startswith("blk.")]
    shapes = {each["name"].encode(): each["shape"] for each in layers if len(each["shape"]) > 1}
    generator = random.Random(0)
    with path.open("wb") as file:
        file.write(struct.pack("<i", len(shapes)))
        for name, shape in shapes.items():
            row = array("f", (generator.lognormvariate(0, 1.5) for _ in range(shape[-1])))
            values = row * prod(shape[:-2])
            file.write(struct.pack(f"<i{len(name)}sii", len(name), name, 1, len(values)) + values.tobytes())
    return path


def imatrix_of(folder):
    path = folder.with_suffix(".imatrix")
    return path if path.exists() else write_imatrix(folder, path)


def quantising_cases(bench):
    """llama-quantize takes minutes, so it runs once, and unless `every_baseline` is set only for Q4_K_M."""
    folder, whole, outfile = bench.checkpoint("bf16"), bench.gguf("bf16"), bench.outfile
    program = bench.program("llama-quantize")
    imatrix = ["--imatrix", imatrix_of(folder)]

    def peer(name, preset, options):
        command = [program, *options, whole, outfile, preset, CORES]
        return Case(f"`llama-quantize` {name}", command, rounds=1, is_copy=True) if program else None

    def ours(name, command, baseline, ratio=MAX_RATIO, **settings):
        return Case(name, command, baseline, baseline and ratio, MAX_MEGABYTES, is_copy=True, **settings)

    baseline = peer("Q4_K_M", "Q4_K_M", [])
    small = Case("the small checkpoint to Q4_K_M", conversion(bench.checkpoint("small"), "q4_k_m", outfile))
    from_gguf = [*PROGRAM, "gguf2gguf", "--outfile", outfile, "--outtype", "q4_k_m"]
    to_size = [*PROGRAM, "hf2gguf", folder, "--outfile", outfile, "--target-size", "2.5bpw", *imatrix]
    cases = [
        baseline,
        small,
        ours("BF16 to Q4_K_M", conversion(folder, "q4_k_m", outfile), baseline, small=small),
        ours("`gguf2gguf`, BF16 to Q4_K_M", [*from_gguf, whole], baseline, MAX_RATIO_FROM_GGUF),
        ours("`gguf2gguf`, Q8_0 to Q4_K_M", [*from_gguf, bench.gguf("q8_0"), "--allow-requantize"], baseline, rounds=2),
    ]
    for preset, options in (("Q5_K_M", []), ("Q6_K", []), ("Q4_K_M", imatrix), ("IQ2_M", imatrix)):
        name = f"{preset} with an imatrix" if options else preset
        baseline = peer(name, preset, options) if bench.every_baseline else None
        cases += [
            baseline,
            ours(f"BF16 to {name}", [*conversion(folder, preset, outfile), *options], baseline, rounds=2),
        ]
    cases.append(ours("BF16 to `--target-size 2.5bpw` with an imatrix", to_size, None, rounds=2))
    return [case for case in cases if case]
