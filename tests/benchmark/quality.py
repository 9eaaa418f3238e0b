"""The table and the plot of docs/quantising.md: `python -m tests.benchmark.quality FOLDER --native BIN`.

Each preset of llama-quantize is compared with our file of no more bytes. Finished files in FOLDER are used again.
The files in `writings` are model-written. The other texts are parts of Python and of the tests' own packages.
"""

import argparse
import inspect
import json
import subprocess
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics

from convert import evaluate, hf2gguf
from tests.support.real import GRANITE, SMOLLM, small_mla

WRITINGS = Path(__file__).with_name("writings")
LIBRARY = (
    *("argparse", "asyncio.base_events", "calendar", "csv", "difflib", "email.message", "fractions", "ftplib"),
    *("gzip", "http.client", "ipaddress", "logging.handlers", "pickle", "statistics", "tarfile", "threading"),
)
PACKAGES = (
    *("jinja2.compiler", "numpy.lib._function_base_impl", "click.core", "pydantic.fields", "yaml.scanner"),
    *("rich.table", "sympy.core.mul", "networkx.classes.graph"),
)
EVALUATED_TOKENS = {"Granite": 7168, "SmolLM2": 7168, "Small MLA": None}
RUNS = (  # the model, the tokens of calibration, and the presets
    ("Granite", 21_000, ("Q4_K_M", "Q3_K_M", "Q2_K")),
    ("Granite", 2_000, ("Q3_K_M",)),
    ("Small MLA", 100_000, ("Q4_K_M", "Q3_K_M", "IQ3_XXS", "Q2_K", "IQ2_M")),
    ("Small MLA", 2_000, ("Q3_K_M",)),
    ("SmolLM2", 21_000, ("Q4_K_M", "Q2_K")),
)


def passages(modules, length, count):
    """Evenly spread over each module's source. The modules take turns."""
    sources = [inspect.getsource(import_module(module)) for module in modules]
    steps = [(source, len(source) // (count + 1)) for source in sources]
    return [source[step * (number + 1) :][: min(length, step)] for number in range(count) for source, step in steps]


def write_texts(folder):
    """The paths of the texts to calibrate on, and of those of other sources to evaluate on."""
    paragraphs = (WRITINGS / "prose.txt").read_text(encoding="utf-8").split("\n\n")
    records = map(json.loads, (WRITINGS / "chats.jsonl").read_text(encoding="utf-8").splitlines())
    chats = ["\n\n".join(str(turn.get("content") or "") for turn in record["messages"]) for record in records]
    texts = {
        "cal-prose": paragraphs[::2] + chats[::2],
        "cal-reference": dict.fromkeys(" ".join(topics[topic].split())[:3000] for topic in sorted(topics)),
        "cal-code": passages(LIBRARY, 2000, 8),
        "other-prose": paragraphs[1::2] + chats[1::2],
        "other-code": passages(PACKAGES, 1400, 2),
    }
    paths = [folder / f"{name}.txt" for name in texts]
    for path, parts in zip(paths, texts.values(), strict=True):
        path.write_text("\n\n".join(parts), encoding="utf-8")
    return paths[:3], paths[3:]


def compare(name, tokens, presets, home, native):
    """For each preset, the quality of llama-quantize's file and of ours. Both have the same imatrix."""
    source = {"Granite": lambda: GRANITE, "SmolLM2": lambda: SMOLLM, "Small MLA": small_mla}[name]()
    (calibration, other), folder, files = write_texts(home), home / f"{name} {tokens}", []
    options = {"calibrate": calibration, "tokens": tokens}
    if not (whole := home / f"{name}.gguf").exists():
        hf2gguf(source, whole, outtype="bf16")
    for preset in presets:
        ours, theirs = folder / f"ours-{preset}.gguf", folder / f"theirs-{preset}.gguf"
        if not ours.exists():
            size = hf2gguf(source, ours, outtype=preset, rounding="nearest", dry_run=True, **options).size
            hf2gguf(source, ours, target_size=size - 1000, **options)  # their header is a little shorter
        if not theirs.exists():
            (imatrix,) = folder.glob("*-imatrix.gguf")
            command = [native / "llama-quantize", "--imatrix", imatrix, whole, theirs, preset]
            subprocess.run(command, check=True, capture_output=True)
        files += [theirs, ours]
    found = evaluate(files, source, other, tokens=EVALUATED_TOKENS[name]).files
    return list(zip(presets, found[::2], found[1::2], strict=True))


def draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure((11, 3.6), layout="constrained")
    for axes, (name, rows) in zip(figure.subplots(1, len(results)), results.items(), strict=True):
        for side, label in ((1, "llama-quantize"), (2, "moe2gguf")):
            sizes, divergences = zip(*((row[side].size / 1e6, row[side].kl_mean) for row in rows), strict=True)
            axes.semilogy(sizes, divergences, "o-", label=label)
        for preset, theirs, _ in rows:
            axes.annotate(preset, (theirs.size / 1e6, theirs.kl_mean), (4, 4), textcoords="offset points", fontsize=8)
        axes.set(title=name, xlabel="Size in MB", ylabel="KL divergence", xmargin=0.15, ymargin=0.12)
        axes.grid(which="both", alpha=0.25)
        axes.legend()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--native", type=Path, required=True, help="the folder of llama-quantize")
    options, results = parser.parse_args(), {}
    options.folder.mkdir(exist_ok=True)
    for name, tokens, presets in RUNS:
        rows = compare(name, tokens, presets, options.folder, options.native)
        results.setdefault(name, rows)
        for preset, theirs, ours in rows:
            assert ours.size <= theirs.size
            figures = [f"{each.kl_mean:.3g} ± {each.kl_mean_error:.1g}" for each in (theirs, ours)]
            figures += [f"{ours.kl_mean / theirs.kl_mean:.2f}", f"{theirs.kl_p99:.2f}, {ours.kl_p99:.2f}"]
            print(f"| {name} | {tokens:,} | {preset} | {theirs.size / 1e6:.3g} | {' | '.join(figures)} |", flush=True)
    draw(results, options.folder / "target-size.png")


if __name__ == "__main__":
    main()
