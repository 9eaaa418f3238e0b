"""The packages that only some jobs need."""

import sys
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

    @property
    def is_installed(self) -> bool:
        return all(map(find_spec, self.value))


def require_extras(job: str, *extras: Extra) -> None:
    names = ",".join(extra.name.lower() for extra in extras)
    advice = f"In moe2gguf's folder run `pip install '.[{names}]'`."
    for module in (module for extra in extras for module in extra.value):
        if not find_spec(module):
            raise UsageError(f"{job} needs {module}. {advice}")
        if module in OLDEST and (version := _too_old_version(module)):
            raise UsageError(f"{job} needs {' '.join(OLDEST[module])} or later, and {version} is installed. {advice}")


def _too_old_version(module: str) -> str | None:
    from packaging.version import Version

    distribution, oldest = OLDEST[module]
    installed = (each.version for each in metadata.distributions(name=distribution))
    version = getattr(sys.modules.get(module), "__version__", None) or next(installed, oldest)
    return str(version) if Version(version).release < Version(oldest).release else None
