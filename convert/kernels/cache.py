"""numba's cache of compiled kernels, made harmless: what cannot be loaded or saved is compiled again."""

from contextlib import suppress
from typing import Any

from numba.core.caching import FunctionCache


class _ForgivingCache(FunctionCache):  # type: ignore[misc]  # numba has no type information
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            # The public method would first load all of numba's compiler, which takes longer than importing it.
            return self._load_overload(sig, target_context)
        except Exception:  # unpickling a file that a power cut has emptied or torn can raise anything
            with suppress(OSError):
                self.flush()  # saving reads the index, so it must be sound by then
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):  # a full disk, or an index that could not be mended
            super().save_overload(sig, data)


def enable_cache(dispatcher: Any) -> None:
    with suppress(RuntimeError):  # there is no writable folder for it
        dispatcher._cache = _ForgivingCache(dispatcher.py_func)
