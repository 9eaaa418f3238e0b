"""Compiling side by side, in the first run.

numba compiles one kernel at a time in a process. So another process, which runs this module, puts the I-quants'
kernel into numba's cache while this one compiles the K-quants'.
"""

import os
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type

from convert.arrays import F32, Scratch
from convert.kernels.bits import COMPILING, awaits_caching
from convert.kernels.blocks import i_quants, k_quants
from convert.kernels.blocks.decoder import decode_blocks
from convert.kernels.blocks.tile import SUPER_BLOCK
from convert.kernels.encode import encode
from convert.remarks import doing


def compile_side_by_side(types: Collection[Type], threads: int) -> None:
    """Whatever this leaves out, or the other process fails at, is compiled when it is first called."""
    families = (k_quants, i_quants)
    if (
        threads < 2
        or not sys.executable
        or not all(awaits_caching(each.quantise) and each.FORMATS.keys() & types for each in families)
    ):
        return
    # The other process must find this copy of the package. -P keeps a checkpoint's folder off its import path.
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-P", "-m", __name__]
    with (
        suppress(OSError),
        doing(COMPILING),
        subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as other,
    ):
        try:
            for type_ in set(types) - i_quants.FORMATS.keys():
                encode(np.ones((1, SUPER_BLOCK), F32), type_, Scratch())
            other.wait()
        finally:
            other.kill()


if __name__ == "__main__":
    blocks = encode(np.ones((1, SUPER_BLOCK), F32), Type.IQ3_XXS, Scratch())
    decode_blocks(blocks.reshape(1, -1), Type.IQ3_XXS, Scratch())
    os._exit(0)  # taking numba apart would keep the first process waiting
