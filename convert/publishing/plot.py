"""Divergence against size, as a picture."""

import io
import re
import warnings
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from convert.errors import UsageError

Point = tuple[str, int, float, float, float]  # a file's name and size, its mean divergence, that mean's error, its tail

# Without these keys a file would hold the time at which it was drawn.
_METADATA = {".png": {}, ".svg": {"Date": None}, ".pdf": {"CreationDate": None}}
_SMALLEST = 1e-7  # a logarithmic axis has no zero
_MARKERS = "osD^vPX"
_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)


def check_plot_format(path: Path) -> None:
    if path.suffix.lower() not in _METADATA:
        raise UsageError(f"--plot {path}: its ending must be one of {', '.join(_METADATA)}.")


def draw_plot(points: Sequence[Point], suffix: str) -> bytes:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    names, sizes, means, errors, tails = zip(*sorted(points, key=lambda point: point[1]), strict=True)
    unit, divisor = ("GB", 1e9) if max(sizes) >= 2e9 else ("MB", 1e6)
    places = [size / divisor for size in sizes]
    heights, tail_heights = ([max(value, _SMALLEST) for value in values] for values in (means, tails))
    common, labels = _shortened(names)
    # A name is text: dollar signs in it are no formula, and a letter that the font lacks is no cause for a warning.
    with rc_context({"text.parse_math": False, "svg.hashsalt": ""}), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(8, 5), dpi=150, layout="constrained")
        axes = figure.subplots()
        for number, label in enumerate(labels):
            style: dict[str, Any] = {
                "color": f"C{number % 10}",
                "marker": _MARKERS[number % len(_MARKERS)],
                "linestyle": "none",
            }
            axes.errorbar(places[number], heights[number], errors[number], capsize=3, label=f" {label}", **style)
            axes.plot(places[number], tail_heights[number], fillstyle="none", **style)
        axes.set(title=common, xlabel=f"Size in {unit}", yscale="log")
        axes.set_ylabel("KL divergence: mean (filled), 99th percentile (hollow)")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(tail_heights) < 1e4 * min(heights) else (1,)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
        axes.grid(alpha=0.3)
        figure.legend(loc="outside right upper")
        picture = io.BytesIO()
        figure.savefig(picture, format=suffix.lower()[1:], metadata=_METADATA[suffix.lower()])
    return picture.getvalue()


def _shortened(names: Sequence[str]) -> tuple[str, list[str]]:
    """The words that all names start with, and what is left of each."""
    stems = [_ENDING.sub("", name.encode(errors="replace").decode()) for name in names]
    columns = zip(*(stem.split("-")[:-1] for stem in stems), strict=False)
    common = "-".join(words[0] for words in takewhile(lambda words: len(set(words)) == 1, columns))
    return common, [stem.removeprefix(common).lstrip("-") for stem in stems]
