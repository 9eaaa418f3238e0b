"""KL divergence against size, as a picture."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from convert.containers.gguf_file import unsplit_name
from convert.errors import UsageError
from convert.fileio import valid_utf8
from convert.units import format_size

# Without these keys a file would hold the time at which it was drawn.
_METADATA = {".png": {}, ".svg": {"Date": None}, ".pdf": {"CreationDate": None}}
_SMALLEST = 1e-7  # a logarithmic axis has no zero
UNQUANTISED_BITS = 12
# Where a label may stand, in points from its marker, with the side of the label that faces it. The best comes first.
_PLACES = [(x, y, side) for y in (7, -9, 20, -22, 33, -35) for x, side in ((7, "left"), (-7, "right"))]


@dataclass(frozen=True)
class Point:
    label: str
    size: int
    bits_per_weight: float
    kl_mean: float
    kl_mean_error: float

    def beats(self, other: "Point") -> bool:
        return self.size <= other.size and self.kl_mean < other.kl_mean


def check_plot_format(path: Path) -> None:
    if path.suffix.lower() not in _METADATA:
        raise UsageError(f"--plot {path}: its ending must be one of {', '.join(_METADATA)}.")


def short_labels(paths: Sequence[Path]) -> tuple[str, list[str]]:
    """The words that all names start with, and what is left of each. Folders tell equal names apart."""
    stems = [valid_utf8(unsplit_name(path)) for path in paths]
    columns = zip(*(stem.split("-")[:-1] for stem in stems), strict=False)
    common = "-".join(words[0] for words in takewhile(lambda words: len(set(words)) == 1, columns))
    labels = [stem.removeprefix(common).lstrip("-") for stem in stems]
    return common, _with_folders(paths, labels)


def _with_folders(paths: Sequence[Path], labels: Sequence[str]) -> list[str]:
    """Each label that occurs twice gets the innermost folder that its twins do not all share."""
    distinct = []
    for path, label in zip(paths, labels, strict=True):
        twins = [each.parent.parts for each, other in zip(paths, labels, strict=True) if other == label]
        folders = (part for part in reversed(path.parent.parts) if not all(part in twin for twin in twins))
        name = f"{next(folders, path.parent.name)}/{label}" if len(twins) > 1 else label
        distinct.append(valid_utf8(name))
    return distinct


def draw_plot(name: str, points: Sequence[Point], suffix: str, description: str = "") -> bytes:
    """`description` goes into a PNG file's metadata."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    # A 16-bit file lies so far to the right and below that it would squeeze all others into a corner.
    quantised = [point for point in points if point.bits_per_weight < UNQUANTISED_BITS]
    shown = sorted(quantised if len(quantised) > 1 else points, key=lambda point: point.size)
    best = [point for point in shown if not any(other.beats(point) for other in shown)]
    unit, divisor = ("GB", 1e9) if shown[-1].size >= 2e9 else ("MB", 1e6)
    places = {point: (point.size / divisor, max(point.kl_mean, _SMALLEST)) for point in shown}
    heights = [height for _, height in places.values()]
    # A name is text: dollar signs in it are no formula, and a letter that the font lacks is no cause for a warning.
    with rc_context({"text.parse_math": False, "svg.hashsalt": ""}), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(8, 5), dpi=150, layout="constrained")
        axes = figure.subplots()
        frontier = [places[point] for point in best]
        axes.plot([x for x, _ in frontier], [y for _, y in frontier], color="C0", alpha=0.4)
        for point, place in places.items():
            axes.errorbar(*place, point.kl_mean_error, marker="o", capsize=3, color="C0" if point in best else "0.55")
        axes.set(title=f"{name:.60}: quality against size" if name else "Quality against size", yscale="log")
        axes.set(xlabel=f"Size in {unit}", ylabel="Mean KL divergence from the source (lower is better)")
        axes.margins(0.12)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(heights) < 1e4 * min(heights) else (1,)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("{x:g}" if max(heights) < 4 * min(heights) else "")
        axes.grid(alpha=0.3)
        figure.supxlabel(_caption(points, shown, best), fontsize="small", color="0.35", wrap=True)
        _label(axes, places)
        picture = io.BytesIO()
        suffix = suffix.lower()
        metadata = {"Description": description} if description else _METADATA[suffix]
        figure.savefig(picture, format=suffix[1:], metadata=metadata)
    return picture.getvalue()


def _caption(points: Sequence[Point], shown: Sequence[Point], best: Sequence[Point]) -> str:
    sentences = []
    if len(best) < len(shown):
        sentences.append("Grey: a file that is no larger is closer to the source.")
    for point in points:
        if point not in shown:
            sentences.append(f"Not shown: {point.label}, {format_size(point.size)}, {point.kl_mean:.2g}.")
    return "  ".join(sentences)


def _label(axes: Any, places: dict[Point, tuple[float, float]]) -> None:
    """Each label takes the first place in which it covers no marker and no other label."""
    from matplotlib.transforms import Bbox

    axes.figure.draw_without_rendering()
    taken = [Bbox([corner, corner]).padded(8) for corner in axes.transData.transform(list(places.values()))]
    for point, place in places.items():
        label = axes.annotate(point.label, place, (0, 0), textcoords="offset points", va="center", in_layout=False)
        for x, y, side in _PLACES:
            label.set(position=(x, y), ha=side)
            box = label.get_window_extent()
            if not box.count_overlaps(taken) and axes.bbox.x0 < box.x0 and box.x1 < axes.bbox.x1:
                break
        taken.append(box)
