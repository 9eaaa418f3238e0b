"""What each model family is: typed config, KV metadata, replacement table and repackers. No file I/O.

The names below are the whole public API, for packages that register a family of their own.
"""

from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.base.runtime import Runtime
from arch.errors import ArchError
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.mlp import DenseMlp
from arch.parts.moe import RoutedExperts
from arch.parts.rope import Rope
from arch.registry.choice import builtin_family

__all__ = [
    "ArchError",
    "Decoder",
    "DecoderConfig",
    "DenseMlp",
    "Family",
    "GroupedAttention",
    "Rope",
    "RoutedExperts",
    "Runtime",
    "builtin_family",
]
