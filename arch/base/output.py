"""What a family produces: tensors with roles, metadata, and remarks for the user."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from arch.repack import Repacker


class Uint64s(list[int]):
    """An array that is written as UINT64."""


class Int32(int):
    """A number that is written as INT32."""


# Written as BOOL, UINT32, FLOAT32 and STRING; in other arrays, integers are INT32.
Value = bool | int | float | str | Sequence[bool] | Sequence[int] | Sequence[float] | Sequence[str]
Metadata = dict[str, Value]


class Role(Enum):
    """What a tensor does. This decides whether it stays F32; only llama-quantize's presets go by names."""

    EMBEDDING = auto()
    OUTPUT = auto()
    ATTENTION = auto()
    ATTENTION_VALUE = auto()
    ATTENTION_OUTPUT = auto()
    MLP = auto()
    MLP_DOWN = auto()
    EXPERT = auto()
    EXPERT_DOWN = auto()
    ROUTER = auto()
    NORM = auto()
    BIAS = auto()
    CONSTANT = auto()  # any other small tensor that llama.cpp needs in F32
    INDEX = auto()  # whole numbers, such as a routing table
    TOKEN_IDS = auto()  # whole numbers that llama.cpp needs in 64 bits


class Feed(Enum):
    """What llama.cpp multiplies a matrix by."""

    AS_STORED = auto()  # what transformers multiplies its source by, in the order of the repacker's columns
    NORMALISED = auto()  # the same at a root mean square of 1, where transformers divides the product instead
    QUERY_HEADS = auto()  # the part of each head's query that is not rotated
    ATTENDED_LATENT = auto()  # each head's average of the latents that it attends to


@dataclass(frozen=True)
class Output:
    """One tensor of the GGUF file."""

    name: str
    role: Role
    repacker: Repacker
    # llama.cpp loads an adapter or a `.scale` tensor for any matrix, and ignores it unless its graph applies it.
    takes_adapter: bool = False
    takes_scale: bool = False
    feed: Feed = Feed.AS_STORED
    feed_scale: float = 1.0  # how much larger that input is in llama.cpp than in transformers

    @property
    def module(self) -> str:
        """The name without its layer and `.weight`, such as `attn_q` or `indexer.proj`."""
        return re.sub(r"^blk\.\d+\.", "", self.name).removesuffix(".weight")

    def scaled(self, factor: float) -> "Output":
        return replace(self, repacker=self.repacker.scale(factor))

    def plus_one(self) -> "Output":
        """For a norm that is stored as its distance from one."""
        return replace(self, repacker=self.repacker.add(1))


@dataclass(frozen=True)
class Remark:
    """A line for the user. It is a warning if the file may compute something else than the checkpoint."""

    text: str
    is_warning: bool = True
    run_flags: tuple[str, ...] = ()  # of llama.cpp, which make up for it


def exact_only_up_to(tokens: int, cause: str) -> Remark:
    """The warning for a file that computes something else once the text is longer than this."""
    text = f"{cause}: the file is exact only up to {tokens} tokens, so run it with --ctx-size {tokens}"
    return Remark(text, run_flags=("--ctx-size", str(tokens)))
