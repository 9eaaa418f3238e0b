"""Python's collector of cycles, which can take half the time of importing, planning and compiling."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that builds many small objects, and drops few."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not gc.get_freeze_count():  # the round trip makes them old without a look at each
                gc.freeze()
                gc.unfreeze()
            gc.enable()
