"""The values of GGUF keys. An array's value is a list, and each item of an array of arrays is a typed value itself."""

import math
from dataclasses import dataclass, field
from typing import Any

from gguf import GGUFValue
from gguf import GGUFValueType as Kind

# As struct and numpy spell them.
NUMBER_FORMATS = {
    Kind.UINT8: "<B",
    Kind.INT8: "<b",
    Kind.UINT16: "<H",
    Kind.INT16: "<h",
    Kind.UINT32: "<I",
    Kind.INT32: "<i",
    Kind.UINT64: "<Q",
    Kind.INT64: "<q",
    Kind.FLOAT32: "<f",
    Kind.FLOAT64: "<d",
    Kind.BOOL: "<?",
}
STRAY_BYTES = "surrogateescape"  # a string need not be UTF-8


@dataclass
class StoredValue(GGUFValue):
    """A value with the bytes that it was read from, which keep even the payload of a NaN.

    `dataclasses.replace` leaves the bytes behind.
    """

    packed: bytes = field(default=b"", init=False, repr=False)


def json_value(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become strings."""
    if isinstance(value, GGUFValue):
        return json_value(value.value)
    if isinstance(value, list):
        return list(map(json_value, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
