"""Prose and code that every Python has, in two halves: `python -m tests.benchmark.texts calibration.txt other.txt`."""

import argparse
import inspect
import sys
import textwrap
from itertools import cycle
from pathlib import Path
from pydoc_data.topics import topics

PASSAGE = 2000  # characters


def write_text(path, half):
    """Every other topic of the language reference, each followed by a passage of one module's source."""
    prose = list(dict.fromkeys(" ".join(topics[name].split())[: 2 * PASSAGE] for name in sorted(topics)))[half::2]
    source = inspect.getsource((argparse, inspect)[half])
    code = (source[start : start + PASSAGE] for start in range(0, len(source), PASSAGE))
    pieces = (f"{textwrap.fill(topic, 400)}\n\n{passage}\n\n" for topic, passage in zip(prose, cycle(code)))
    path.write_text("".join(pieces), encoding="utf-8")
    return path


if __name__ == "__main__":
    for number, name in enumerate(sys.argv[1:]):
        write_text(Path(name), number)
