"""`verify` beside one reading of its files, `release` beside hashing them, and `evaluate` beside llama-perplexity."""

import shlex
import sys

from tests.benchmark.measure import CORES, MAX_MEGABYTES, PROGRAM, Case, reading
from tests.benchmark.texts import write_text

MAX_READING_RATIO = 2
CHUNKS, CONTEXT = 8, 512
HASHING = """
import hashlib, pathlib, sys
for path in pathlib.Path(sys.argv[1]).glob("*.gguf"):
    hashlib.file_digest(path.open("rb"), "sha256")
"""


def verifying_cases(bench):
    for outtype in ("bf16", "q4_k_m"):
        path = bench.gguf(outtype)
        command = [*PROGRAM, "verify", path]
        yield (alone := reading(f"reading the {outtype} file", path))
        yield Case(f"`verify` of {outtype}", command, alone, max_megabytes=MAX_MEGABYTES)
        yield (both := reading(f"reading {outtype} and its source", path, *bench.shards()))
        command = [*command, "--source", bench.checkpoint("bf16")]
        yield Case(f"`verify --source` of {outtype}", command, both, MAX_READING_RATIO, MAX_MEGABYTES)
    yield Case("`verify --source --logits` of q4_k_m", [*command, "--logits"], rounds=1)


def release_cases(bench):
    def releasing(folder):
        return [*PROGRAM, "release", bench.checkpoint("bf16"), "--outdir", folder, "--types", "q8_0,q4_k_m"]

    finished = bench.data / "release"
    # A case's files are read beforehand if its command names them.
    files = [finished / f"Model-{name}.gguf" for name in ("Q8_0", "Q4_K_M")]
    yield (hashing := Case("one SHA-256 of its files", [sys.executable, "-c", HASHING, finished, *files]))
    hashing.preparation = releasing(finished)
    command = releasing(bench.outfile.with_name("release"))
    yield Case("`release` of q8_0 and q4_k_m", command, hashing, max_megabytes=MAX_MEGABYTES, is_copy=True, rounds=2)
    yield Case("`release` with nothing to do", releasing(finished), hashing, MAX_READING_RATIO, MAX_MEGABYTES)
    yield Case("`verify` of the release", [*PROGRAM, "verify", finished], hashing, MAX_READING_RATIO, MAX_MEGABYTES)


def evaluation(bench, source):
    text = write_text(bench.data / "text.txt", 0)
    return [
        *PROGRAM,
        "evaluate",
        bench.gguf("q4_k_m"),
        "--source",
        source,
        "--text",
        text,
        "--tokens",
        CHUNKS * CONTEXT,
    ]


def evaluating_cases(bench):
    """llama-perplexity runs twice: it saves the BF16 file's logits, and then compares the other file's with them."""
    from_gguf, peer = evaluation(bench, bench.gguf("bf16")), None
    if program := bench.program("llama-perplexity"):
        # Repacking the weights costs more than it gains on so short a text.
        options = ["-f", bench.data / "text.txt", "-c", CONTEXT, "--chunks", CHUNKS, "-t", CORES, "--no-repack"]
        run = shlex.join(map(str, [program, *options, "--kl-divergence-base", bench.outfile]))
        script = f'{run} -m "$0" && {run} -m "$1" --kl-divergence'
        command = ["sh", "-c", script, bench.gguf("bf16"), bench.gguf("q4_k_m")]
        yield (peer := Case("`llama-perplexity`", command, rounds=2, is_copy=True))
    yield Case("`evaluate` against the BF16 file", from_gguf, peer, peer and 1, rounds=2)
    yield Case("`evaluate` against the checkpoint", evaluation(bench, bench.checkpoint("bf16")), peer, rounds=1)
