"""The errors that callers see. Each kind has its own exit code."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from arch.errors import ArchError
from tokenizer import TokenizerError


class ConvertError(Exception):
    """A failure whose message names the cause and the fix."""

    exit_code = 1


class UsageError(ConvertError):
    """The options are wrong."""

    exit_code = 2


class InputError(ConvertError):
    """The checkpoint is damaged, inconsistent or unsupported."""

    exit_code = 3


class StrictError(InputError):
    """--strict met a warning."""


class SourceChangedError(InputError):
    """A file that is being read was written to or moved. Its bytes may still be the same."""


class StorageError(ConvertError):
    """A disk or the network failed. The same call may succeed later."""

    exit_code = 4


class UnwritableValueError(Exception):
    """Values that a file must not hold. Whoever catches it knows the tensor's name, and puts that first."""

    def in_a_scale(self) -> Self:
        self.args = (f"has a scale that {self}",)
        return self


class OverflowingValueError(UnwritableValueError):
    """A finite value that a type cannot hold. The fix depends on the job's options."""

    def __init__(self, magnitude: float, type_name: str) -> None:
        super().__init__(f"holds a magnitude of {magnitude:g}, which overflows {type_name}")
        self.type_name = type_name


@contextmanager
def public_errors() -> Iterator[None]:
    """Turn the errors of the layers below into ours."""
    try:
        yield
    except (ArchError, TokenizerError) as error:
        raise InputError(str(error)) from error
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        raise StorageError(f"{place}{error.strerror or error}. Mend that and run the command again.") from error
