"""The command line."""

import atexit
import gc
import sys
from typing import Annotated

import typer

from convert.cli import export, gguf, hf2gguf, info, lora, publish, quality
from convert.cli.console import printable_lines, protect_streams, signals_as_interrupts
from convert.cli.options import GroupedCommand
from convert.errors import ConvertError
from convert.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("hf2gguf", cls=hf2gguf.Command)(hf2gguf.run)
for command in (
    gguf.gguf2gguf,
    gguf.edit,
    quality.calibrate,
    quality.evaluate,
    publish.verify,
    publish.release,
    info.info,
    lora.lora2gguf,
    lora.lora_merge,
    export.experts,
    export.hf2npz,
):
    app.command(cls=GroupedCommand)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"moe2gguf {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Convert Hugging Face MLA and MoE checkpoints to GGUF."""


def main() -> None:
    protect_streams()
    atexit.register(gc.freeze)  # or Python searches all that was imported for cycles, only to exit
    try:
        with signals_as_interrupts():
            app()
    except ConvertError as error:
        print(f"error: {printable_lines(error)}", file=sys.stderr)
        sys.exit(error.exit_code)
