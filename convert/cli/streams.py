"""Standard output and error that cannot stop a conversion, and text that cannot steer a terminal."""

import io
import os
import re
import shlex
import sys
from typing import Any

_STANDARD_ERROR = 2
# Control characters, line separators, changes of direction, and the stand-ins for bytes that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_STRAY_BYTES = range(0xDC80, 0xDD00)


class _Outlet(io.FileIO):
    """Drops what cannot be written."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)  # None is a full pipe that does not block
        except OSError as error:
            self.failure = error
            return len(data)


def protect_streams() -> None:
    # A closed descriptor would go to the next file that is opened, and a library's messages with it.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= _STANDARD_ERROR:
        pass
    os.close(spare)
    for descriptor, name in enumerate(("stdout", "stderr"), 1):
        stream = getattr(sys, name)
        # Windows' console is no plain file, and cannot fill up.
        if stream is getattr(sys, f"__{name}__") and not (sys.platform == "win32" and stream and stream.isatty()):
            outlet = io.BufferedWriter(_Outlet(descriptor, "w", closefd=False))
            encoding = stream.encoding if stream else "utf-8"
            setattr(sys, name, io.TextIOWrapper(outlet, encoding, "backslashreplace", line_buffering=True))


def output_failure() -> OSError | None:
    """Why standard output is incomplete, unless that is because its reader has left."""
    sys.stdout.flush()
    failure: OSError | None = getattr(getattr(getattr(sys.stdout, "buffer", None), "raw", None), "failure", None)
    return None if isinstance(failure, BrokenPipeError) else failure


def printable(text: object) -> str:
    """On one line, with escapes for what a terminal would act on or cannot show."""
    return _UNPRINTABLE.sub(_escape, str(text))


def printable_lines(text: object) -> str:
    """Lines after the first are indented, so that a name with a line break cannot pass for a message."""
    first, *rest = map(printable, str(text).split("\n"))
    return "\n".join([first, *(line if line.startswith(" ") else f"  {line}" for line in rest)])


def printable_command(command: str) -> str:
    """Words that need escapes are quoted as bash and zsh read them."""
    return " ".join(
        _dollar_quoted(word) if printable(word) != word else shlex.quote(word) for word in shlex.split(command)
    )


def _dollar_quoted(word: str) -> str:
    escaped = re.sub(rb"[^\w./-]", lambda match: b"\\x%02x" % ord(match[0]), os.fsencode(word))
    return f"$'{escaped.decode()}'"


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code & 0xFF:02x}" if code in _STRAY_BYTES else match[0].encode("unicode_escape").decode()
