"""Calibrating beside llama-imatrix, and its memory with ten times the layers, experts or tokens."""

import os
import sys
from dataclasses import replace

from tests.benchmark.measure import Case, conversion, program_of
from tests.benchmark.texts import write_text

MAX_MEGABYTES = 2000
TOKENS, CONTEXT = 2048, 512


def calibrating_cases(bench):
    checkpoint, outfile = bench.checkpoint, bench.outfile
    large = checkpoint("bf16")
    program, text = (sys.executable, "-m", "convert"), write_text(bench.data / "text.txt", 0)
    whole, threads = large.with_suffix(".gguf"), str(len(os.sched_getaffinity(0)))
    preparation, peer = conversion(large, "bf16", whole), None
    if path := program_of("llama-imatrix", bench.native):
        options = ["-c", CONTEXT, "--chunks", TOKENS // CONTEXT, "-t", threads, "--no-ppl"]
        command = [path, "-m", whole, "-f", text, "-o", outfile, *options]
        yield (peer := Case("llama-imatrix", command, rounds=2, preparation=preparation))
    else:
        print("--native names no folder with llama-imatrix, so calibrating is not compared with it")

    def calibrating(name, folder, tokens=TOKENS, baseline=None):
        command = [*program, "calibrate", folder, "--text", text, "--tokens", tokens, "--outfile", outfile]
        return Case(name, command, baseline, baseline and 1, MAX_MEGABYTES, rounds=1)

    yield replace(calibrating("calibrate", large, baseline=peer), rounds=2)
    both_ways = calibrating("calibrate --sensitivity", large, 2 * TOKENS)
    yield replace(both_ways, command=[*both_ways.command, "--sensitivity"])
    yield calibrating("calibrate, 10 x tokens", large, 10 * TOKENS)
    yield calibrating("calibrate, 10 x layers", checkpoint("deep"))
    yield calibrating("calibrate, 10 x experts", checkpoint("wide"))
    yield replace(calibrating("calibrate, a layer of DeepSeek V3", checkpoint("v3-layer"), 8192), max_megabytes=None)
    # Not with BF16, where most of the peak would be the pages of the file that llama.cpp maps.
    q4_0 = large.with_name("q4_0.gguf")
    command = [*program, "evaluate", q4_0, "--source", large, "--text", text, "--tokens", TOKENS]
    yield Case("evaluate Q4_0", command, rounds=1, preparation=conversion(large, "q4_0", q4_0))
