"""What is known of a GGUF architecture from its name alone, which is all that a GGUF file gives."""

from collections.abc import Sequence

from arch.base.family import Family, FamilyType
from arch.base.runtime import Runtime
from arch.drafts import GGUF_ARCHITECTURES as DRAFTS
from arch.families import BY_GGUF_ARCHITECTURE
from arch.ollama import DIALECTS
from arch.registry.plugins import load_plugins, working_plugins

# Architectures that no family writes, and that `llama-quantize`'s presets treat in a way of their own.
_OTHER_ARCHITECTURES = {
    "deci": Runtime(layers_of_70b=80),
    "falcon": Runtime(has_lean_presets=True),
    "jais2": Runtime(layers_of_70b=68),
    "olmo": Runtime(layers_of_70b=80),
}
# llama.cpp aborts on these unless flash attention is off. They are named here so that `info` loads no family.
WITHOUT_FLASH_ATTENTION = ("plm",)


def is_supported(architecture: str) -> bool:
    """Whether some family is written as this architecture."""
    if architecture in BY_GGUF_ARCHITECTURE or architecture in DRAFTS:
        return True
    return any(family.gguf_architecture == architecture for family in working_plugins())


def runtime_of(architecture: str) -> Runtime:
    """The facts that a family declares for this architecture. Those of an unknown one promise nothing."""
    if architecture in DIALECTS:
        return DIALECTS[architecture]
    if architecture in DRAFTS:
        return Runtime(in_b9222=False)
    families = _families_of(architecture)
    for family in families:
        if _declared_architecture(family) == architecture:
            return family.runtime
    if families:
        return families[0].runtime.of_derived_architecture()
    return _OTHER_ARCHITECTURES.get(architecture, Runtime())


def _families_of(architecture: str) -> Sequence[FamilyType]:
    """Plug-ins are imported only for an architecture that is not built in."""
    if architecture in BY_GGUF_ARCHITECTURE:
        return [BY_GGUF_ARCHITECTURE[architecture].load()]
    return [family for family in load_plugins().families if family.gguf_architecture == architecture]


def _declared_architecture(family: FamilyType) -> str | None:
    """The architecture that the family's `runtime` speaks of, which differs if only that attribute is inherited."""
    declarer = next(base for base in family.__mro__ if "runtime" in vars(base))
    return None if declarer is Family else getattr(declarer, "gguf_architecture", family.gguf_architecture)
