"""Parsing and --help: the options of `specs` as typer's parameters, under headings and with an example."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from convert.errors import UsageError
from convert.specs import OPTIONS, SPECS
from convert.specs.declaration import Option, flag_of, options_of

Command = Callable[..., None]
Keywords = dict[str, Any]  # as the Python calls take them

# Flags of llama.cpp's converters, and why we have no such flag.
LACKING_FLAGS = {
    "--bigendian": "files are little-endian; gguf-convert-endian can swap one afterwards",
    "--sentence-transformers-dense-modules": "of an embedding model's modules, only the pooling is converted",
    "--fuse-gate-up-exps": "gate and up are written as two tensors",
    "--fuse-qkv": "Q, K and V are written as three tensors",
    "--ple-only": "all tensors go into one model",
    "--no-ple": "all tensors go into one model",
}
MACHINE_FLAGS = dict.fromkeys(
    ("--vram", "--ram", "--ctx-size"), "a release takes sizes in --types, and `info` tells which size fits a machine"
)
_HEADINGS = {keyword: vars(spec)["heading"] for spec in SPECS for keyword in options_of(spec)}


def with_options(keywords: Collection[str]) -> Callable[[Command], Command]:
    """Give a command these options. It receives them together as its first argument."""
    declared = {keyword: each for keyword, each in OPTIONS.items() if keyword in keywords}

    def extend(command: Command) -> Command:
        _, *own = inspect.signature(command).parameters.values()
        added = [
            parameter
            for keyword, each in declared.items()
            for parameter in _parameters(keyword, each, _HEADINGS[keyword])
        ]

        @functools.wraps(command)
        def extended(**given: Any) -> None:
            taken = {keyword: _take(keyword, each, given) for keyword, each in declared.items()}
            command({keyword: value for keyword, value in taken.items() if value is not None}, **given)

        extended.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        extended.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
        return extended

    return extend


def _parameters(keyword: str, declared: Option, heading: str) -> Iterator[inspect.Parameter]:
    for switch in declared.switches:
        yield _parameter(
            f"{keyword}_{switch.value}", bool, typer.Option(*switch.flags, help=switch.help, rich_help_panel=heading)
        )
    if not declared.switches:
        # The default is only shown. A release must be able to tell it from a value that is given.
        help_ = f"{declared.help} Default: {declared.default}." if isinstance(declared.default, str) else declared.help
        flag = typer.Option(flag_of(keyword), metavar=declared.metavar, help=help_, rich_help_panel=heading)
        yield _parameter(keyword, declared.typed_as, flag)


def _parameter(name: str, type_: Any, flag: Any) -> inspect.Parameter:
    annotation: object = Annotated[bool, flag] if type_ is bool else Annotated[type_ | None, flag]
    default = False if type_ is bool else None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _take(keyword: str, declared: Option, given: Keywords) -> Any:
    """Remove an option's parameters from `given`, and return its value."""
    if not declared.switches:
        return given.pop(keyword)
    chosen = [switch for switch in declared.switches if given.pop(f"{keyword}_{switch.value}")]
    if len(chosen) > 1:
        raise UsageError(f"{' and '.join(switch.flags[0] for switch in chosen)} exclude each other. Give one of them.")
    return chosen[0].value if chosen else None


def command_class(example: str, ignored: Collection[str] = (), lacking: Collection[str] = ()) -> type[TyperCommand]:
    """`ignored` and `lacking` are flags that users bring from llama.cpp's scripts or from our other commands."""

    class Grouped(TyperCommand):
        def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
            for flag in (argument.partition("=")[0] for argument in args):
                if flag in lacking:
                    raise UsageError(f"{flag} is not supported: {(LACKING_FLAGS | MACHINE_FLAGS)[flag]}. Leave it out.")
            args = [argument for argument in args if argument not in ignored]
            # Of an option that takes one file, the parser would keep only the last.
            _, _, given = self.make_parser(ctx).parse_args(list(args))
            for parameter in given:
                if parameter.metavar == "FILE" and not parameter.multiple and given.count(parameter) > 1:
                    raise UsageError(f"{parameter.opts[0]} is given twice, and takes only one file. Leave one out.")
            return super().parse_args(ctx, args)

        def format_options(self, ctx: Any, formatter: Any) -> None:
            groups: dict[str, list[tuple[str, str]]] = {}
            for parameter in self.get_params(ctx):
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                if record := parameter.get_help_record(ctx):
                    groups.setdefault(getattr(parameter, "rich_help_panel", None) or usual, []).append(record)
            for heading, records in groups.items():
                with formatter.section(heading):
                    formatter.write_dl(records)

        def format_epilog(self, ctx: Any, formatter: Any) -> None:
            with formatter.section("Example"):
                formatter.write(f"  moe2gguf {example}\n")  # unwrapped, so that it can be copied

    return Grouped


class CommandList(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """In a narrow terminal a summary is wrapped. typer would cut it off."""
        with formatter.section("Commands"):
            formatter.write_dl([(name, command.help) for name, command in self.commands.items()])
