"""One module per group of related families. Each lists its own in `FAMILIES`."""

from collections.abc import Iterator
from importlib import import_module

from arch.family import FamilyType

_MODULES = (
    "deepseek",
    "deepseek_v4",
    "dots",
    "ernie",
    "gemma",
    "glm",
    "glm5_next",
    "gpt_oss",
    "granite",
    "hunyuan",
    "kimi",
    "llama",
    "minicpm",
    "minimax",
    "mistral",
    "olmoe",
    "qwen",
    "qwen_hybrid",
    "qwen4",
    "youtu",
)


def builtin_families(likely: str = "") -> Iterator[FamilyType]:
    """Modules are imported as they are reached, to keep start-up short: those named like `likely` come first."""
    for module in sorted(_MODULES, key=lambda module: module[:3] != likely[:3].lower()):
        yield from import_module(f"{__name__}.{module}").FAMILIES
