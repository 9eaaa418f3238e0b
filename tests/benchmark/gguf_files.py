"""A GGUF file as the source: copying it, beside `cat`."""

import json
import subprocess
import sys

from tests.benchmark.measure import MAX_MEGABYTES, Case, conversion

MAX_COPY_RATIO = 1.3


def gguf_cases(bench):
    folder, outfile = bench.checkpoint("bf16"), bench.outfile
    program = (sys.executable, "-m", "convert")
    whole, split = folder.with_suffix(".gguf"), folder.with_name(f"{folder.name}-split") / "model.gguf"
    preparation = conversion(folder, "bf16", whole)
    cat = Case("cat of GGUF", ["sh", "-c", 'cat "$1" > "$0"', outfile, whole], is_copy=True, preparation=preparation)

    def copying(name, *arguments, **settings):
        return Case(name, [*program, *arguments], cat, MAX_COPY_RATIO, MAX_MEGABYTES, **settings)

    yield cat
    yield copying("GGUF split", "gguf2gguf", whole, "--outfile", outfile, "--split-max-size", "1G")
    # A limit on tensors that is just over half of them gives two files, whatever their size.
    halves = ("--split-max-tensors", tensor_count(folder) // 2 + 1)
    first = split.with_name("model-00001-of-00002.gguf")
    yield copying(
        "GGUF merge",
        "gguf2gguf",
        first,
        "--outfile",
        outfile,
        preparation=[*conversion(folder, "bf16", split), *halves],
    )
    yield copying("GGUF edit", "edit", outfile, "--model-name", "Edited", before_each=["cp", whole, outfile])


def tensor_count(folder):
    command = [*conversion(folder, "bf16", folder), "--dry-run", "--json"]
    return len(json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["tensors"])
