"""The packages that only some jobs need."""

from importlib.util import find_spec

from convert.errors import UsageError

_MODULES = {"llama": ("llama_cpp",), "plot": ("matplotlib",), "transformers": ("torch", "transformers", "greenlet")}


def require_extras(job: str, *extras: str) -> None:
    if missing := [name for extra in extras for name in _MODULES[extra] if not find_spec(name)]:
        raise UsageError(f"{job} needs {missing[0]}. In moe2gguf's folder run `pip install '.[{','.join(extras)}]'`.")
