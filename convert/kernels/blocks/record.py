"""The record: what a search has chosen for a tile, as rows of 32-bit words with a lane for each block.

These are the numbers of its first rows of each kind.
"""

from convert.kernels.blocks.tile import LANES

# From a grid, four codes to a word. From a codebook, a word for each point.
CODES = 0
# A row for each group, with the bits of an F16 number or a multiple of the unit.
SCALES = 64
OFFSETS = 80
# The bits of an F16 number each.
SCALE_UNIT = 96
OFFSET_UNIT = 97

ROWS = 98
RECORD = ROWS * LANES

# The lowest byte of a multiple has it with its sign. From this bit on, it is counted from the lowest multiple.
UNSIGNED_BIT = 8
# The lowest bits of a point say which weights are negative. Then come its number, and whether it is shifted down.
NUMBER_BIT = 16
SHIFT_BIT = 30
