"""The search for IQ1, IQ2 and IQ3, whose weights are stored 4 or 8 at a time as a point of a codebook."""

from convert.kernels.blocks.codebooks.formats import FORMATS, Format

__all__ = ["FORMATS", "Format"]
