"""How a field of a spec declares an option: its flag, its Python keyword, its help and its parsing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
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
    default: object
    help: str
    typed_as: object  # on the command line
    metavar: str | None
    parse: Callable[[Any, str], object] | None  # it is given the value and the flag
    switches: tuple[Switch, ...]  # in place of a flag that takes a value; the first is the default


def option(
    default: object,
    help: str = "",
    typed_as: object = bool,
    metavar: str | None = None,
    parse: Callable[[Any, str], object] | None = None,
    switches: tuple[Switch, ...] = (),
) -> Any:
    """A field whose name is the Python keyword. The flag is the same with dashes."""
    return field(default=default, metadata={"option": Option(default, help, typed_as, metavar, parse, switches)})


def options_of(spec: Any) -> dict[str, Option]:
    return {each.name: each.metadata["option"] for each in fields(spec) if "option" in each.metadata}


def flag_of(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


def parse_spec(spec: type[SpecT], given: Mapping[str, Any]) -> SpecT:
    """None and the empty string stand for an option's default."""
    values = {}
    for keyword, declared in options_of(spec).items():
        if (value := given.get(keyword)) not in (None, ""):
            values[keyword] = declared.parse(value, flag_of(keyword)) if declared.parse else value
    return spec(**values)
