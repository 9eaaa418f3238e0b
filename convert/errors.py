"""The errors that callers see. Each kind has its own exit code."""

from collections.abc import Iterator
from contextlib import contextmanager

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
    """Values that a file must not hold. The writer puts the tensor's name before the message."""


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
