"""What each recipe's file must hold, worked out with numpy alone. The modules are named as in fixtures/families/.

A function takes the recipe's config and its tensors, and returns the GGUF architecture, keys and tensors.
"""

from importlib import import_module

from fixtures.families import SERIES

EXPECTED = {
    name: expected for series in SERIES for name, expected in import_module(f"{__name__}.{series}").EXPECTED.items()
}
