"""Architectures that no family writes, and that `llama-quantize`'s presets treat in a way of their own."""

from arch.runtime import Runtime

OTHER_ARCHITECTURES = {
    "deci": Runtime(layers_of_70b=80),
    "falcon": Runtime(has_lean_presets=True),
    "jais2": Runtime(layers_of_70b=68),
    "olmo": Runtime(layers_of_70b=80),
}
