"""What each recipe's file must hold, worked out with numpy alone.

A function takes the recipe's config and its tensors, and returns the GGUF architecture, keys and tensors.
"""

from importlib import import_module
from pkgutil import iter_modules

_MODULES = [import_module(f"{__name__}.{each.name}") for each in iter_modules(__path__) if each.name != "common"]
EXPECTED = {name: expected for module in _MODULES for name, expected in module.EXPECTED.items()}
