"""What a warm cache and a RAM disk hide: a real disk, start-up, and the first run's compiling."""

import sys

from tests.benchmark.measure import MAX_MEGABYTES, PROGRAM, Case, conversion
from tests.benchmark.quantising import imatrix_of

MAX_COLD_RATIO = 1.2
MAX_START_UP_RATIO, MAX_COMPILING_RATIO = 1.5, 9


def cold_cases(bench):
    folder = bench.checkpoint("bf16")
    output = folder.with_name("cold")
    settings = {"is_cold": True, "rounds": 2, "before_each": ["sh", "-c", 'rm -rf "$0" && mkdir "$0"', output]}
    command = ["sh", "-c", 'cp "$@" "$0" && sync', output, *bench.shards()]
    yield (copy := Case("`cp` and `sync`", command, **settings))
    for outtype in ("bf16", "q8_0"):
        command = conversion(folder, outtype, output / "out.gguf")
        yield Case(f"BF16 to {outtype}", command, copy, MAX_COLD_RATIO, MAX_MEGABYTES, **settings)


def start_up_cases(bench):
    """The checkpoint has a real model's tokenizer, and hardly any weights."""
    tiny, outfile = bench.checkpoint("tiny"), bench.outfile
    command = [sys.executable, "-c", "import gguf, jinja2, numba, pydantic.main, typer"]
    yield (imports := Case("importing with numba", command))
    yield Case("`--help`", [*PROGRAM, "--help"], imports)
    for outtype in ("bf16", "q4_0"):
        yield Case(f"to {outtype}", conversion(tiny, outtype, outfile), imports, MAX_START_UP_RATIO)
    without_cache = ["env", f"NUMBA_CACHE_DIR={outfile.with_name('cache')}"]
    command = [*without_cache, *conversion(tiny, "q4_0", outfile)]
    yield Case("to q4_0 in the first run", command, imports, MAX_COMPILING_RATIO, MAX_MEGABYTES, rounds=2)
    large = bench.checkpoint("bf16")
    sizing = [*PROGRAM, "hf2gguf", large, "--dry-run", "--target-size", "2.5bpw", "--imatrix", imatrix_of(large)]
    yield Case("choosing the BF16 checkpoint's types for 2.5bpw", sizing, imports)
    yield Case("the same in the first run", [*without_cache, *sizing], imports, None, MAX_MEGABYTES, rounds=2)
