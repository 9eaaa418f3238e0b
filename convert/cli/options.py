"""Options that several commands have."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand

from convert.errors import UsageError
from convert.specs import option as declarations

Command = Callable[..., None]
Keywords = dict[str, Any]  # as the Python calls take them

Threads = Annotated[int | None, Option(metavar="N", help="Default: one per core, and up to 16 for copying.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Verbose = Annotated[bool, Option("--verbose", help="Show each key and tensor, in a dry run too.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the plan; write nothing.")]


def with_options(*specs: type, only: Sequence[str] = ()) -> Callable[[Command], Command]:
    """Give a command the options that these specs declare. It receives them together as its first argument."""
    declared = {keyword: each for spec in specs for keyword, each in declarations.options_of(spec).items()}
    headings = {keyword: vars(spec)["heading"] for spec in specs for keyword in declarations.options_of(spec)}
    if only:
        declared = {keyword: declared[keyword] for keyword in only}

    def extend(command: Command) -> Command:
        _, *own = inspect.signature(command).parameters.values()
        added = [
            parameter
            for keyword, each in declared.items()
            for parameter in _parameters(keyword, each, headings[keyword])
        ]

        @functools.wraps(command)
        def extended(**given: Any) -> None:
            taken = {keyword: _take(keyword, each, given) for keyword, each in declared.items()}
            command({keyword: value for keyword, value in taken.items() if value is not None}, **given)

        extended.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        extended.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
        return extended

    return extend


def _parameters(keyword: str, declared: declarations.Option, heading: str) -> Iterator[inspect.Parameter]:
    for switch in declared.switches:
        yield _parameter(
            f"{keyword}_{switch.value}", bool, Option(*switch.flags, help=switch.help, rich_help_panel=heading)
        )
    if not declared.switches:
        # The default is only shown. A release must be able to tell it from a value that is given.
        help_ = f"{declared.help} Default: {declared.default}." if isinstance(declared.default, str) else declared.help
        flag = Option(declarations.flag_of(keyword), metavar=declared.metavar, help=help_, rich_help_panel=heading)
        yield _parameter(keyword, declared.typed_as, flag)


def _parameter(name: str, type_: Any, flag: Any) -> inspect.Parameter:
    annotation: object = Annotated[bool, flag] if type_ is bool else Annotated[type_ | None, flag]
    default = False if type_ is bool else None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _take(keyword: str, declared: declarations.Option, given: Keywords) -> Any:
    """Remove an option's parameters from `given`, and return its value."""
    if not declared.switches:
        return given.pop(keyword)
    chosen = [switch for switch in declared.switches if given.pop(f"{keyword}_{switch.value}")]
    if len(chosen) > 1:
        raise UsageError(f"{' and '.join(switch.flags[0] for switch in chosen)} exclude each other. Give one of them.")
    return chosen[0].value if chosen else None


# What all commands share: --help with the options under headings, and no file that is dropped in silence.


class GroupedCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Of an option that takes one file, the parser would keep only the last."""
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
