"""Pausing Python's garbage collector, which can take half the time of planning and compiling.

Only calls and the command line pause it, never an import, and they leave it as they found it.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_caller_has_frozen = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that builds many small objects, and drops few."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            _age_all_objects()
            gc.enable()


def _age_all_objects() -> None:
    """Freezing and thawing makes them old without a look at each. It would also thaw what the caller has frozen."""
    global _caller_has_frozen
    # Counting walks every frozen object, so a yes is remembered.
    _caller_has_frozen = _caller_has_frozen or gc.get_freeze_count() > 0
    if not _caller_has_frozen:
        gc.freeze()
        gc.unfreeze()
