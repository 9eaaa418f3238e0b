"""Each IQ encoder beside ggml's, on the same rows and threads. As a program, it prints the seconds of one of them."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from tests.benchmark.measure import CORES, MAX_MEGABYTES, Case

LEAST_SPEED_UPS = {
    **dict.fromkeys(("IQ3_S", "IQ3_XXS"), 6),
    **dict.fromkeys(("IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M"), 4),
    **dict.fromkeys(("IQ4_XS", "IQ4_NL"), 3),
}
SHAPE = (512, 2048)
MATRICES_PER_THREAD = 8


def encoder_cases(bench):
    for name, speed_up in LEAST_SPEED_UPS.items():
        command, settings = [sys.executable, "-m", __name__, name], {"times_itself": True, "rounds": 2}
        yield (peer := Case(f"ggml's {name}", [*command, "ggml"], **settings))
        yield Case(f"{name} encoder", [*command, "ours"], peer, 1 / speed_up, MAX_MEGABYTES, **settings)


def seconds_to_encode(name, whose):
    import numpy as np
    from gguf import GGMLQuantizationType as Type

    from convert.arrays import Scratch
    from convert.kernels.encode import encode

    generator = np.random.default_rng(0)
    rows = 0.02 * generator.standard_normal(SHAPE, np.float32)
    importance = generator.lognormal(0, 1.5, SHAPE[1]).astype(np.float32)
    if whose == "ggml":
        from tests.support.quantising import ggml_encode

    def run(rows):
        if whose == "ggml":
            ggml_encode(rows, Type[name], importance)
        else:
            encode(rows, Type[name], Scratch(), importance)

    run(rows[:1])  # both build their tables
    with ThreadPoolExecutor(CORES) as pool:
        started = time.perf_counter()
        list(pool.map(run, [rows] * MATRICES_PER_THREAD * CORES))
        return time.perf_counter() - started


if __name__ == "__main__":
    print(seconds_to_encode(*sys.argv[1:]))
