"""How a field of a spec declares an option: its flag, its Python keyword, its help and its parsing."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

SpecT = TypeVar("SpecT")


@dataclass(frozen=True)
class Switch:
    """A flag that gives an option one of its values."""

    flags: tuple[str, ...]
    value: str
    help: str


@dataclass(frozen=True)
class Option:
    help: str = ""
    typed_as: object = bool  # on the command line
    metavar: str | None = None
    parse: Callable[[Any, str], object] | None = None  # it is given the value and the flag
    switches: tuple[Switch, ...] = ()  # in place of a flag that takes a value; the first is the default
    default: object = None


def option(default: object, declaration: Option) -> Any:
    """A field whose name is the Python keyword. The flag is the same with dashes."""
    return field(default=default, metadata={"option": replace(declaration, default=default)})


def options_of(spec: Any) -> dict[str, Option]:
    return {each.name: each.metadata["option"] for each in fields(spec) if "option" in each.metadata}


def flag_of(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


def require_known(keywords: Mapping[str, Any], known: Iterable[str]) -> None:
    if unknown := keywords.keys() - set(known):
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")


def parse_spec(spec: type[SpecT], given: Mapping[str, Any]) -> SpecT:
    """None and the empty string stand for an option's default."""
    values = {}
    for keyword, declared in options_of(spec).items():
        if (value := given.get(keyword)) not in (None, ""):
            values[keyword] = declared.parse(value, flag_of(keyword)) if declared.parse else value
    return spec(**values)
