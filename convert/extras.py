"""The packages that only some jobs need."""

from enum import Enum
from importlib.util import find_spec

from convert.errors import UsageError


class Extra(Enum):
    """An extra of this package, and the modules that it brings."""

    TRANSFORMERS = ("torch", "transformers", "greenlet")
    LLAMA = ("llama_cpp",)
    PLOT = ("matplotlib",)

    @property
    def is_installed(self) -> bool:
        return all(map(find_spec, self.value))


def require_extras(job: str, *extras: Extra) -> None:
    if missing := [name for extra in extras for name in extra.value if not find_spec(name)]:
        names = ",".join(extra.name.lower() for extra in extras)
        raise UsageError(f"{job} needs {missing[0]}. In moe2gguf's folder run `pip install '.[{names}]'`.")
