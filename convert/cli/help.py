"""What all commands share: --help with the options under headings, and no file that is dropped in silence."""

from typing import Any

from typer.core import TyperCommand

from convert.errors import UsageError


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
