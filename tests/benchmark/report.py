"""A run's figures as tables: with their targets for the terminal, and without them for docs/benchmarks.md."""

import os
import platform
import re
from pathlib import Path

from tests.benchmark.measure import CORES, MAX_GROWTH

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
_VECTOR_SETS = {"avx512_bf16": "AVX-512 with BF16", "avx512f": "AVX-512", "avx2": "AVX2"}  # the widest first
_SECTION = re.compile(r"(?P<start><!-- bench: (?P<name>[\w-]+) -->\n).*?(?P<end><!-- end -->)", re.DOTALL)


def table(cases, *, with_targets):
    rows = [["Case", "Seconds", "Beside its peer or limit", "Peak MB", "Target"], ["---", "---:", "---", "---:", "---"]]
    for case in cases:
        seconds = "failed" if case.has_failed else f"{case.seconds:.2f}"
        megabytes = f"{case.megabytes:.0f}" if case.megabytes else ""
        rows.append([case.name, seconds, _comparison(case), megabytes, _target(case)])
    return "\n".join(f"| {' | '.join(row if with_targets else row[:-1])} |" for row in rows)


def _comparison(case):
    if not case.baseline or not case.is_measured:
        return ""
    if case.ratio < 0.5:
        return f"1/{1 / case.ratio:.1f} of {case.baseline.name}"
    return f"{case.ratio:.2f} times {case.baseline.name}"


def _target(case):
    limits = [
        case.max_ratio and f"{case.max_ratio:.3g} times",
        case.max_seconds and f"{case.max_seconds:g} s",
        case.max_megabytes and f"{case.max_megabytes} MB",
        case.small and f"{MAX_GROWTH} times the small one's memory",
    ]
    return f"{', '.join(filter(None, limits))}: {'met' if case.holds else 'MISSED'}" if any(limits) else ""


def machine(rounds):
    facts = dict(re.findall(r"^([\w ]+?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    gigabytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9
    flags = facts.get("flags", "").split()
    vectors = next((name for flag, name in _VECTOR_SETS.items() if flag in flags), platform.machine())
    cpu = f"{facts.get('model name', 'a CPU')} (family {facts.get('cpu family', 'unknown')}, {vectors})"
    return (
        f"The machine has {CORES} cores of {cpu} and {gigabytes:.0f} GB of memory, with {platform.system()} and "
        f"Python {platform.python_version()}.\nThe run had up to {rounds} rounds."
    )


def with_sections(page, sections):
    """The page with new contents between its marks. Each mark must get some, so that no two runs are mixed."""
    if differing := {match["name"] for match in _SECTION.finditer(page)} ^ sections.keys():
        raise ValueError(f"the page's marks and the run differ in {', '.join(sorted(differing))}")
    return _SECTION.sub(lambda match: f"{match['start']}{sections[match['name']]}\n{match['end']}", page)
