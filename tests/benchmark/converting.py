"""Checkpoints of every format to 16 or 8 bits, beside `cat`."""

import shlex

from tests.benchmark.measure import MAX_MEGABYTES, Case, conversion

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


def cat_case(bench):
    return Case("`cat`", ["sh", "-c", 'cat "$@" > "$0"', bench.outfile, *bench.shards()], is_copy=True)


def converting_cases(bench):
    large, small, outfile = bench.checkpoint("bf16"), bench.checkpoint("small"), bench.outfile
    yield (cat := cat_case(bench))
    for outtype in ("bf16", "f16", "q8_0"):
        yield (twin := Case(f"the small checkpoint to {outtype}", conversion(small, outtype, outfile)))
        ratio = MAX_RATIO if outtype == "q8_0" else MAX_16_BIT_RATIO
        yield Case(
            f"`hf2gguf`, BF16 to {outtype}", conversion(large, outtype, outfile), cat, ratio, MAX_MEGABYTES, small=twin
        )
        if bench.peer:
            command = [*shlex.split(bench.peer), large, "--outtype", outtype, "--outfile", outfile]
            yield Case(f"the peer, BF16 to {outtype}", command, cat, rounds=1)
    fp8 = bench.checkpoint("fp8")
    for outtype in ("bf16", "q8_0"):
        yield Case(f"FP8 to {outtype}", conversion(fp8, outtype, outfile), cat, MAX_RATIO, MAX_MEGABYTES)
    yield Case("int4 to Q4_0", conversion(bench.checkpoint("int4"), "auto", outfile), cat, None, MAX_MEGABYTES)
    yield Case("NF4 to bf16", conversion(bench.checkpoint("nf4"), "bf16", outfile), cat, MAX_RATIO, MAX_MEGABYTES)


def format_cases(bench):
    yield (cat := cat_case(bench))
    for kind, name in OTHER_FORMATS.items():
        command = conversion(bench.checkpoint(kind), "bf16", bench.outfile)
        yield Case(f"{name} to bf16", command, cat, max_megabytes=MAX_MEGABYTES, rounds=2)
