"""What a warm cache and a RAM disk hide: a real disk, start-up, and the first run's compiling."""

import sys

from tests.benchmark.measure import MAX_MEGABYTES, Case, conversion

MAX_COLD_RATIO = 1.2
MAX_START_UP_SECONDS, MAX_COMPILING_SECONDS = 1, 5


def cold_cases(bench):
    folder = bench.checkpoint("bf16")
    output = folder.with_name("cold")
    settings = {"is_cold": True, "rounds": 3, "before_each": ["sh", "-c", 'rm -rf "$0" && mkdir "$0"', output]}
    command = ["sh", "-c", 'cp "$@" "$0" && sync', output, *sorted(folder.glob("*.safetensors"))]
    yield (copy := Case("cold cp and sync", command, **settings))
    for outtype in ("bf16", "q8_0"):
        command = conversion(folder, outtype, output / "out.gguf")
        yield Case(f"cold BF16 to {outtype}", command, copy, MAX_COLD_RATIO, MAX_MEGABYTES, **settings)


def start_up_cases(bench):
    """The checkpoint has a real model's tokenizer, and hardly any weights."""
    tiny, outfile = bench.checkpoint("tiny"), bench.outfile
    command = [sys.executable, "-c", "import gguf, jinja2, numba, pydantic.main, typer"]
    yield (imports := Case("importing the libraries", command))
    for outtype in ("bf16", "q4_0"):
        command = conversion(tiny, outtype, outfile)
        yield Case(f"start-up for {outtype}", command, imports, max_seconds=MAX_START_UP_SECONDS)
    command = ["env", f"NUMBA_CACHE_DIR={outfile.with_name('cache')}", *conversion(tiny, "q4_0", outfile)]
    most = MAX_START_UP_SECONDS + MAX_COMPILING_SECONDS
    yield Case("start-up and compiling for q4_0", command, imports, None, MAX_MEGABYTES, most, rounds=2)
