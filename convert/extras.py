"""The packages that only some jobs need."""

import sys
from collections.abc import Mapping, Sequence
from enum import Enum
from importlib import metadata
from importlib.util import find_spec

from convert.errors import UsageError

# By module: the distribution, and the oldest version that works. pip does not enforce the bounds of an extra that was
# not asked for, and with older ones the results are wrong in silence: before 5.25.1, transformers hides some products.
OLDEST = {
    "torch": ("torch", "2.6"),
    "transformers": ("transformers", "5.25.1"),
    "llama_cpp": ("llama-cpp-python", "0.3.38"),
}


class Extra(Enum):
    """An extra of this package, and the modules that it brings."""

    TRANSFORMERS = ("torch", "transformers")
    LLAMA = ("llama_cpp",)
    PLOT = ("matplotlib",)
    DASK = ("distributed",)

    @property
    def is_installed(self) -> bool:
        return all(map(find_spec, self.value))


def require_extras(needs: Mapping[str, Sequence[Extra]]) -> None:
    """`needs` has the extras of each job or option. All that is missing is named at once."""
    problems: list[str] = []
    lacking: dict[str, None] = {}
    for job, extras in needs.items():
        found = {module: (extra, _lack_of(module)) for extra in extras for module in extra.value}
        lacking |= {extra.name.lower(): None for extra, lack in found.values() if lack}
        if lacks := [lack for _, lack in found.values() if lack]:
            problems.append(f"{job} needs {' and '.join(lacks)}")
    if problems:
        raise UsageError(f"{'; '.join(problems)}. In moe2gguf's folder run `pip install '.[{','.join(lacking)}]'`.")


def _lack_of(module: str) -> str | None:
    if not find_spec(module):
        return module
    if module in OLDEST and (version := _too_old_version(module)):
        return f"{' '.join(OLDEST[module])} or later, and {version} is installed"
    return None


def _too_old_version(module: str) -> str | None:
    from packaging.version import Version

    distribution, oldest = OLDEST[module]
    installed = (each.version for each in metadata.distributions(name=distribution))
    version = getattr(sys.modules.get(module), "__version__", None) or next(installed, oldest)
    return str(version) if Version(version).release < Version(oldest).release else None
