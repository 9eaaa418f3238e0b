"""glibc keeps the memory of freed tensors under 32 MB, and reuses it so poorly that the peak can grow by half."""

import ctypes
import platform


def return_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
