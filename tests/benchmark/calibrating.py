"""Calibrating beside llama-imatrix, beside a busy process and on a GPU, and its memory as everything grows."""

import sys
from dataclasses import replace

from tests.benchmark.checking import evaluation
from tests.benchmark.measure import CORES, PROGRAM, Case
from tests.benchmark.texts import write_text

MAX_MEGABYTES = 2000
TOKENS, CONTEXT, LONG_CONTEXT = 2048, 512, 32768
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TINY_MODEL = f"""
import pathlib, sys
from fixtures.families import RECIPES
RECIPES["glm-4.7-flash"].publish(pathlib.Path(sys.argv[1]), max_position_embeddings={LONG_CONTEXT})
"""


def calibrating(bench, name, source, tokens, *options):
    text = write_text(bench.data / "text.txt", 0)
    command = [*PROGRAM, "calibrate", source, "--text", text, "--tokens", tokens, "--outfile", bench.outfile, *options]
    return Case(name, command, max_megabytes=MAX_MEGABYTES, rounds=1)


def with_llama_imatrix(bench, tokens):
    """Its case if it is there, and then ours."""
    large = bench.checkpoint("bf16")
    ours = calibrating(bench, f"`calibrate`, {tokens:,} tokens", large, tokens)
    if not (path := bench.program("llama-imatrix")):
        return [ours]
    options = ["-c", CONTEXT, "--chunks", tokens // CONTEXT, "-t", CORES, "--no-ppl"]
    command = [path, "-m", bench.gguf("bf16"), "-f", bench.data / "text.txt", "-o", bench.outfile, *options]
    peer = Case(f"`llama-imatrix`, {tokens:,} tokens", command, rounds=1)
    return [peer, replace(ours, baseline=peer, max_ratio=0.5)]


def calibrating_cases(bench):
    checkpoint, tiny = bench.checkpoint, bench.data / "tiny-mla"
    for tokens in (TOKENS, 4 * TOKENS, 10 * TOKENS):
        yield from with_llama_imatrix(bench, tokens)
    yield calibrating(bench, "`calibrate --sensitivity`, 4,096 tokens", checkpoint("bf16"), 2 * TOKENS, "--sensitivity")
    yield calibrating(bench, "10 times the layers, 2,048 tokens", checkpoint("deep"), TOKENS)
    yield calibrating(bench, "10 times the experts, 2,048 tokens", checkpoint("wide"), TOKENS)
    yield replace(
        calibrating(bench, "a layer of DeepSeek V3, 8,192 tokens", checkpoint("v3-layer"), 8192), max_megabytes=None
    )
    long_context = calibrating(
        bench, f"a tiny model, one chunk of {LONG_CONTEXT:,} tokens", tiny, LONG_CONTEXT, "--context", LONG_CONTEXT
    )
    yield replace(long_context, preparation=[sys.executable, "-c", TINY_MODEL, tiny])
    yield (matrix := after_start_up(bench, "Granite, 21,000 tokens", GRANITE, "cpu", 21_000))
    sensitivities = after_start_up(bench, "Granite's sensitivities", GRANITE, "cpu", 2 * TOKENS, "sensitivity")
    yield replace(sensitivities, baseline=matrix, max_ratio=1)


def neighbour_cases(bench):
    """A busy process takes one core of those that there are, and may cost a tenth more than that."""
    large = calibrating(bench, "`calibrate`", bench.checkpoint("bf16"), 4 * TOKENS)
    small = calibrating(bench, "`calibrate` of the small checkpoint", bench.checkpoint("small"), 8 * TOKENS)
    for alone in (large, small, Case("`evaluate`", evaluation(bench, bench.checkpoint("bf16")), rounds=1)):
        command = [sys.executable, "-m", "tests.benchmark.beside_a_busy_process", *alone.command]
        yield alone
        yield Case("the same beside a busy process", command, alone, 1.1 * CORES / max(0.5, CORES - 1), rounds=1)


def gpu_cases(bench):
    if not bench.device:
        return
    layer = bench.checkpoint("v3-layer")
    matrix = after_start_up(bench, "a layer of DeepSeek V3, 131,072 tokens", layer, bench.device, 131_072)
    sensitivities = after_start_up(bench, "its sensitivities", layer, bench.device, 2 * TOKENS, "sensitivity")
    yield replace(matrix, max_seconds=5, rounds=3)
    yield replace(sensitivities, max_seconds=8, rounds=3)


def long_text(bench):
    text = write_text(bench.data / "long-text.txt", 0)
    text.write_text(text.read_text() * 6)
    return text


def after_start_up(bench, name, source, device, tokens, *more):
    text = long_text(bench)
    command = [
        sys.executable,
        "-m",
        "tests.benchmark.after_start_up",
        source,
        text,
        bench.outfile,
        device,
        tokens,
        *more,
    ]
    return Case(name, command, times_itself=True, rounds=1)
