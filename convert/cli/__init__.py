"""The command line."""

import atexit
import gc
import sys

from convert.collector import collector_paused


def main() -> None:
    with collector_paused():  # importing makes many objects, and no garbage
        from convert.cli.commands import app
        from convert.cli.console import printable_lines, protect_output, signals_as_interrupts
        from convert.errors import ConvertError

    protect_output()
    atexit.register(gc.freeze)  # or Python searches all that was imported for cycles, only to exit
    try:
        with signals_as_interrupts():
            app()
    except ConvertError as error:
        print(f"error: {printable_lines(error)}", file=sys.stderr)
        sys.exit(error.exit_code)
