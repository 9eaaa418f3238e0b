"""Families that other packages register."""

import logging
from dataclasses import dataclass, field
from inspect import isabstract

from arch.base.config import DecoderConfig
from arch.base.family import Family, FamilyType
from arch.base.runtime import Runtime

_GROUP = "moe2gguf.families"


@dataclass
class Plugins:
    families: list[FamilyType] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def load_plugins() -> Plugins:
    """One broken plug-in does not keep the others from working."""
    from importlib.metadata import entry_points  # slow, and most conversions never get here

    plugins = Plugins()
    for entry in sorted(entry_points(group=_GROUP), key=lambda entry: entry.name):
        try:
            plugins.families.append(_checked(entry.load()))
        except Exception as error:  # another package's code may raise anything
            package = entry.dist.name if entry.dist else "its package"
            plugins.failures.append(
                f"The plug-in {entry.name} = {entry.value} in {_GROUP} is broken ({type(error).__name__}: {error}). "
                f"Repair or uninstall {package}."
            )
    return plugins


def working_plugins() -> list[FamilyType]:
    """The families that load. Each broken plug-in is logged as a warning."""
    plugins = load_plugins()
    for failure in plugins.failures:
        logging.getLogger(__name__).warning(failure)
    return plugins.families


def _checked(family: object) -> FamilyType:
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise TypeError("it is not a subclass of arch.Family")
    if isabstract(family):
        raise TypeError("it does not define parts()")
    for attribute in ("architectures", "model_types"):
        names = getattr(family, attribute, None)
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"{attribute} is not a list of names")
    if not isinstance(getattr(family, "gguf_architecture", None), str):
        raise TypeError("gguf_architecture is not a name")
    config_type = getattr(family, "config_type", None)
    if not (isinstance(config_type, type) and issubclass(config_type, DecoderConfig)):
        raise TypeError("config_type is not a subclass of arch.DecoderConfig")
    if not isinstance(family.runtime, Runtime):
        raise TypeError("runtime is not an arch.Runtime")
    return family
