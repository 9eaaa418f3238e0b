"""A GGUF file as the source: copying it, beside `cat`."""

from tests.benchmark.measure import MAX_MEGABYTES, PROGRAM, Case, conversion
from tests.benchmark.quantising import planned_tensors

MAX_COPY_RATIO = 1.2


def gguf_cases(bench):
    folder, whole, outfile = bench.checkpoint("bf16"), bench.gguf("bf16"), bench.outfile
    yield (cat := Case("`cat`", ["sh", "-c", 'cat "$1" > "$0"', outfile, whole], is_copy=True))

    def copying(name, *arguments, **settings):
        return Case(name, [*PROGRAM, *arguments], cat, MAX_COPY_RATIO, MAX_MEGABYTES, **settings)

    yield copying("`gguf2gguf`, splitting", "gguf2gguf", whole, "--outfile", outfile, "--split-max-size", "1G")
    if program := bench.program("llama-gguf-split"):
        yield Case("`llama-gguf-split`", [program, "--split-max-size", "1G", whole, outfile], cat, rounds=2)
    # A limit on tensors that is just over half of them gives two files, whatever their size.
    halves = ("--split-max-tensors", len(planned_tensors(folder)) // 2 + 1)
    splitting = [*conversion(folder, "bf16", bench.data / "split" / "model.gguf"), *halves]
    first = bench.data / "split" / "model-00001-of-00002.gguf"
    yield copying("`gguf2gguf`, merging", "gguf2gguf", first, "--outfile", outfile, preparation=splitting)
    # Freeing the old file is part of an edit.
    in_place = ["cp", whole, outfile]
    command = ["sh", "-c", 'cat "$0" > "$0.new" && mv "$0.new" "$0"', outfile]
    yield (replacing := Case("`cat` and `mv` over the file", command, is_copy=True, before_each=in_place))
    command = [*PROGRAM, "edit", outfile, "--model-name", "Edited"]
    yield Case("`edit`", command, replacing, MAX_COPY_RATIO, MAX_MEGABYTES, before_each=in_place)
    command = [*PROGRAM, "gguf2gguf", bench.gguf("q4_k_m"), "--outfile", outfile, "--outtype", "bf16"]
    yield Case("`gguf2gguf`, Q4_K_M to bf16", command, cat, max_megabytes=MAX_MEGABYTES, rounds=2)
