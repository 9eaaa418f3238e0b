"""The way back stays under its memory limit only if freed tensors leave the process."""

import mmap
import platform
from pathlib import Path

import pytest
import torch

from convert.layerwise.device import return_freed_memory


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is trimmed")
def test_memory_between_live_tensors_goes_back_to_the_system():
    tensors = [torch.ones(100_000, dtype=torch.uint8) for _ in range(2000)]
    full = resident_megabytes()
    tensors = tensors[19::20]
    return_freed_memory()
    assert full - resident_megabytes() > 150
    assert all(tensor.all() for tensor in tensors)
