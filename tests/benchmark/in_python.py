"""Each Python call beside its command, on the small checkpoint, where start-up counts the most.

As a program, it makes one call twice and prints the seconds of the second, as a pipeline of many calls would see them.
"""

import json
import shutil
import sys
import time
from pathlib import Path

from tests.benchmark.measure import PROGRAM, Case
from tests.benchmark.other_jobs import write_adapter
from tests.benchmark.texts import write_text


def python_cases(bench):
    model, gguf, out = bench.checkpoint("small"), bench.gguf("q4_k_m", "small"), bench.outfile
    adapter = write_adapter(model, bench.data / "small-adapter", "o_proj")
    text, folder = write_text(bench.data / "text.txt", 0), out.with_name("folder")

    def pair(command, function, *arguments, **options):
        flags = [each for name, value in options.items() for each in (f"--{name.replace('_', '-')}", value)]
        rounds = 1 if "text" in options else 2
        whole = Case(f"`{command}`", [*PROGRAM, command, *arguments, *flags], rounds=rounds)
        if command == "lora-merge":  # only the command takes the adapters one by one
            whole.command = [*PROGRAM, command, *(f"--adapter={each}" for each in arguments[0]), *flags]
        call = [sys.executable, "-m", __name__, out.parent, json.dumps([function, arguments, options], default=str)]
        return whole, Case(f"`convert.{function}()`", call, whole, 1, times_itself=True, rounds=1)

    yield from pair("hf2gguf", "hf2gguf", model, outfile=out, outtype="q4_k_m")
    yield from pair("gguf2gguf", "gguf2gguf", gguf, outfile=out, outtype="bf16")
    for case in pair("edit", "edit", out, model_name="Edited"):
        case.before_each = ["cp", gguf, out]
        yield case
    yield from pair("verify", "verify", gguf, source=model)
    yield from pair("info", "model_info", model)
    yield from pair("release", "release", model, outdir=folder, types="q8_0,q4_k_m")
    yield from pair("lora2gguf", "lora2gguf", adapter, base=model, outfile=out)
    yield from pair("lora-merge", "merge_loras", [adapter, adapter], output=folder)
    yield from pair("experts", "rewrite_experts", "fuse", model, folder)
    yield from pair("hf2npz", "hf2npz", model, outfile=out.with_suffix(".npz"))
    yield from pair("calibrate", "calibrate", model, text=text, outfile=out, tokens=2048)
    yield from pair("evaluate", "evaluate", gguf, source=model, text=text, tokens=2048)


def main(output_folder, call):
    import convert

    function, arguments, options = json.loads(call)
    shutil.copytree(output_folder, at_first := Path(output_folder).with_name("at-first"))
    for _ in range(2):
        shutil.rmtree(output_folder)
        shutil.copytree(at_first, output_folder)
        started = time.perf_counter()
        getattr(convert, function)(*arguments, **options)
        seconds = time.perf_counter() - started
    shutil.rmtree(at_first)
    print(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
