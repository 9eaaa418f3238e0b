"""Tensors as a table with a row for each kind, which is the same tensor of every layer."""

import re
from collections import Counter
from collections.abc import Sequence

from convert.cli.streams import printable
from convert.result import TensorInfo, bits_per_weight
from convert.units import format_size


def print_kinds(tensors: Sequence[TensorInfo]) -> None:
    kinds: dict[str, list[TensorInfo]] = {}
    for tensor in tensors:
        kinds.setdefault(printable(re.sub(r"\bblk\.\d+\.", "blk.*.", tensor.name)), []).append(tensor)
    width = max(map(len, kinds), default=0)
    for kind, members in kinds.items():
        counts = Counter(tensor.type for tensor in members).most_common()
        types = ", ".join(f"{count} {type_}" for type_, count in counts)
        size = format_size(sum(tensor.size for tensor in members))
        print(f"{kind:{width}}  {bits_per_weight(members):5.2f} bpw  {size:>10}  {types}")
