"""What more threads cost: their memory, and the time that each holds the GIL.

As a program, it converts on one thread, prints that thread's seconds and saves those that held the GIL.
The calls below are known to release the GIL. All other time counts as holding it, and that covers the writer's lock.
"""

import os
import sys
import threading
import time
from functools import wraps
from pathlib import Path

from tests.benchmark.measure import Case, conversion
from tests.benchmark.quantising import imatrix_of

MAX_SHARE = 0.02


def thread_cases(bench):
    folder, outfile = bench.checkpoint("bf16"), bench.outfile
    small, imatrix = bench.checkpoint("small"), imatrix_of(folder)
    for wanted, most in (("2.5bpw", MAX_SHARE), ("q4_k_m", MAX_SHARE), ("q6_k", MAX_SHARE), ("q8_0", None)):
        figures = bench.data / f"{wanted}-seconds.txt"
        command = [sys.executable, "-m", __name__, small, folder, wanted, outfile, imatrix, figures]
        yield (whole := Case(f"one thread's work for {wanted}", command, times_itself=True, rounds=1, is_copy=True))
        yield Case("of that, holding the GIL", ["cat", figures], whole, most, times_itself=True, rounds=1)
    for name, source in (("BF16", folder), ("FP8", bench.checkpoint("fp8"))):
        for threads in (2, 8):
            command = [*conversion(source, "q4_k_m", outfile), "--threads", threads]
            yield Case(f"{name} to Q4_K_M on {threads} threads", command, rounds=1, is_copy=True)


def time_calls(owner, name, seconds):
    function = getattr(owner, name)

    @wraps(function)
    def timed(*arguments, **keywords):
        started = time.perf_counter()
        result = function(*arguments, **keywords)
        if threading.current_thread().name.startswith("writer"):
            seconds.append(time.perf_counter() - started)
        return result

    setattr(owner, name, timed)


def main(small, folder, wanted, outfile, imatrix, figures):
    from dataclasses import replace

    import xxhash
    from gguf import GGMLQuantizationType as Type

    from convert import hf2gguf
    from convert.kernels import encode
    from convert.kernels.blocks import encoder, i_quants, k_quants
    from convert.write.writer import _Run

    released, working = [], []
    for name in ("open", "close", "fstat", "preadv", "pwrite"):
        time_calls(os, name, released)
    kernels = [(k_quants, "quantise"), (i_quants, "quantise"), (encoder, "_normalise"), (encode, "to_q8_0")]
    for owner, name in ((xxhash, "xxh3_64"), *kernels):
        time_calls(owner, name, released)
    encode._KERNELS[Type.Q8_0] = replace(encode._KERNELS[Type.Q8_0], kernel=encode.to_q8_0)
    time_calls(_Run, "_work", working)
    options = {"target_size": wanted} if wanted.endswith("bpw") else {"outtype": wanted}
    hf2gguf(small, outfile, outtype=options.get("outtype", "q8_0"), threads=1)  # which loads the kernels
    released.clear()
    hf2gguf(folder, outfile, **options, imatrix=imatrix, threads=1)
    Path(figures).write_text(f"{working[-1] - sum(released)}\n")
    print(working[-1])


if __name__ == "__main__":
    main(*sys.argv[1:])
