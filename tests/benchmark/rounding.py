"""The whole command with error feedback, beside the same with plain rounding, and its memory as everything grows."""

import sys
from dataclasses import replace

from tests.benchmark.calibrating import TOKENS, long_text
from tests.benchmark.measure import PROGRAM, Case

MAX_RATIO, MAX_MEGABYTES, MAX_MEGABYTES_FOR_V3 = 4, 3000, 6000
SECONDS_FOR_A_LAYER = 45  # with calibrating, 58 such layers then take an hour
ONLY_ROUNDING = """
import sys, time
from convert import hf2gguf

source, text, outfile, device = sys.argv[1:]
options, times = {"outtype": "iq2_m", "calibrate": text, "tokens": 131_072, "device": device}, []
hf2gguf(source, outfile, **options, progress=lambda *_: times.append(time.perf_counter()))
print(time.perf_counter() - times[0])
"""


def converting(bench, name, kind, tokens, *options):
    text = ["--calibrate", long_text(bench), "--tokens", tokens]
    command = [*PROGRAM, "hf2gguf", bench.checkpoint(kind), *text, "--outfile", bench.outfile, *options]
    return Case(name, command, max_megabytes=MAX_MEGABYTES, rounds=1)


def rounding_cases(bench):
    for wanted in (("--target-size", "3bpw"), ("--outtype", "q4_k_m")):
        nearest = converting(
            bench, f"{wanted[1]} with `--rounding nearest`", "bf16", 4 * TOKENS, *wanted, "--rounding", "nearest"
        )
        nearest.preparation = converting(bench, "", "small", TOKENS, *wanted).command  # which compiles the kernels
        yield nearest
        yield replace(converting(bench, wanted[1], "bf16", 4 * TOKENS, *wanted), baseline=nearest, max_ratio=MAX_RATIO)
    small_type = ("--outtype", "q2_k")
    yield converting(bench, "q2_k, 20,480 tokens", "bf16", 10 * TOKENS, *small_type)
    yield converting(bench, "q2_k, 10 times the layers, 2,048 tokens", "deep", TOKENS, *small_type)
    yield converting(bench, "q2_k, 10 times the experts, 2,048 tokens", "wide", TOKENS, *small_type)
    of_v3 = converting(bench, "q2_k, a layer of DeepSeek V3", "v3-layer", 4 * TOKENS, *small_type)
    yield replace(of_v3, max_megabytes=MAX_MEGABYTES_FOR_V3)


def gpu_rounding_cases(bench):
    if bench.device:
        arguments = [bench.checkpoint("whole-v3-layer"), long_text(bench), bench.outfile, bench.device]
        command = [sys.executable, "-c", ONLY_ROUNDING, *arguments]
        yield Case(
            "rounding a layer of DeepSeek V3", command, max_seconds=SECONDS_FOR_A_LAYER, times_itself=True, rounds=2
        )
