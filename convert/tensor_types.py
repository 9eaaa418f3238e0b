"""What there is to know about each ggml type, and about each value of --outtype. It needs no compiled code."""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import cast

from gguf import GGML_QUANT_SIZES, LlamaFileType
from gguf import GGMLQuantizationType as Type


class _NewerType(IntEnum):
    """Types of ggml that gguf 0.19 does not name."""

    Q2_0 = 42
    F8_E4M3 = 43


Q2_0, F8_E4M3 = cast(Type, _NewerType.Q2_0), cast(Type, _NewerType.F8_E4M3)
_BLOCKS = {Q2_0: (64, 18), F8_E4M3: (1, 1), **GGML_QUANT_SIZES}  # the weights in a block, and its bytes
TYPES_BY_NUMBER = {int(type_): type_ for type_ in _BLOCKS}
FLOAT_TYPES = (Type.F64, Type.F32, Type.F16, Type.BF16)
ACTIVATION_TYPES = (Type.Q8_1, Type.Q8_K)


class Encoder(Enum):
    """The module of `convert.kernels` that writes a type."""

    FLOATS = auto()
    Q8_0 = auto()
    BLOCKS = auto()


@dataclass(frozen=True)
class TensorType:
    encoder: Encoder | None = None  # None for a type that is only read or moved
    fallback: Type = Type.F16  # where its blocks do not divide a row
    needs_imatrix: bool = False
    half_fields: tuple[int, ...] = ()  # byte offsets of a block's F16 fields, if only those can be NaN or infinite
    revision: int = 0  # raise it when the encoder's bytes change, so that earlier output is not kept
    imatrix_revision: int = 0  # added to it where the encoder has an importance matrix


_IQ = TensorType(Encoder.BLOCKS, fallback=Type.IQ4_NL, half_fields=(0,), revision=1)
_COARSE_IQ = TensorType(Encoder.BLOCKS, fallback=Type.IQ4_NL, needs_imatrix=True, half_fields=(0,), revision=1)
_TABLE = {
    Type.F32: TensorType(Encoder.FLOATS),
    Type.F16: TensorType(Encoder.FLOATS),
    Type.BF16: TensorType(Encoder.FLOATS),
    Type.Q8_0: TensorType(Encoder.Q8_0, half_fields=(0,)),
    Type.Q4_0: TensorType(Encoder.BLOCKS, half_fields=(0,)),
    Type.Q4_1: TensorType(Encoder.BLOCKS, half_fields=(0, 2), imatrix_revision=1),
    Type.Q5_0: TensorType(Encoder.BLOCKS, half_fields=(0,), imatrix_revision=1),
    Type.Q5_1: TensorType(Encoder.BLOCKS, half_fields=(0, 2), imatrix_revision=1),
    Type.Q2_K: TensorType(Encoder.BLOCKS, fallback=Type.Q4_0, half_fields=(80, 82)),
    Type.Q3_K: TensorType(Encoder.BLOCKS, fallback=Type.Q4_0, half_fields=(108,), imatrix_revision=1),
    Type.Q4_K: TensorType(Encoder.BLOCKS, fallback=Type.Q5_0, half_fields=(0, 2)),
    Type.Q5_K: TensorType(Encoder.BLOCKS, fallback=Type.Q5_1, half_fields=(0, 2)),
    Type.Q6_K: TensorType(Encoder.BLOCKS, fallback=Type.Q8_0, half_fields=(208,)),
    Type.IQ1_S: _COARSE_IQ,
    Type.IQ1_M: TensorType(Encoder.BLOCKS, fallback=Type.IQ4_NL, needs_imatrix=True, revision=1),
    Type.IQ2_XXS: _COARSE_IQ,
    Type.IQ2_XS: _COARSE_IQ,
    Type.IQ2_S: _COARSE_IQ,
    Type.IQ3_XXS: _COARSE_IQ,
    Type.IQ3_S: _IQ,
    Type.IQ4_NL: TensorType(Encoder.BLOCKS, half_fields=(0,), revision=1),
    Type.IQ4_XS: _IQ,
    Type.MXFP4: TensorType(Encoder.BLOCKS),
    Type.Q1_0: TensorType(half_fields=(0,)),
    Q2_0: TensorType(Encoder.BLOCKS, fallback=Type.Q4_0, half_fields=(0,)),
    Type.TQ1_0: TensorType(half_fields=(52,)),
    Type.TQ2_0: TensorType(half_fields=(64,)),
}
ENCODABLE = tuple(type_ for type_, facts in _TABLE.items() if facts.encoder)

# llama-quantize's presets, each with the type of the tensors that none of its rules speaks of.
PRESETS = {
    **{name: Type[name.upper()] for name in ("q4_0", "q4_1", "q5_0", "q5_1")},
    **dict.fromkeys(("q2_k", "q2_k_s"), Type.Q2_K),
    **dict.fromkeys(("q3_k_s", "q3_k_m", "q3_k_l"), Type.Q3_K),
    **dict.fromkeys(("q4_k_s", "q4_k_m"), Type.Q4_K),
    **dict.fromkeys(("q5_k_s", "q5_k_m"), Type.Q5_K),
    **{name: Type[name.upper()] for name in ("q6_k", "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs")},
    "iq2_s": Type.IQ2_XS,
    "iq2_m": Type.IQ2_S,
    "iq3_xxs": Type.IQ3_XXS,
    **dict.fromkeys(("iq3_xs", "iq3_s", "iq3_m"), Type.IQ3_S),
    "iq4_nl": Type.IQ4_NL,
    "iq4_xs": Type.IQ4_XS,
    "mxfp4_moe": Type.MXFP4,
}
OUTTYPES = ("auto", "f32", "f16", "bf16", "q8_0", *PRESETS)
_SHORT_OUTTYPES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
# The value of general.file_type, for each outtype and for each type that `auto` may come to.
FILE_TYPES = {
    "f32": LlamaFileType.ALL_F32,
    "q2_0": 41,  # which gguf 0.19 does not name
    "mxfp4": LlamaFileType.MOSTLY_MXFP4_MOE,
    **{name: LlamaFileType[f"MOSTLY_{name.upper()}"] for name in ("f16", "bf16", "q8_0", "nvfp4", *PRESETS)},
}


def facts_of(type_: Type) -> TensorType:
    return _TABLE.get(type_, TensorType())


def revision_of(type_: Type, *, has_imatrix: bool) -> int:
    facts = facts_of(type_)
    return facts.revision + (facts.imatrix_revision if has_imatrix else 0)


def block_size(type_: Type) -> int:
    return _BLOCKS[type_][0]


def row_size(type_: Type, columns: int) -> int:
    """In bytes."""
    block, block_bytes = _BLOCKS[type_]
    return columns // block * block_bytes


def bits_per_weight(type_: Type) -> float:
    block, block_bytes = _BLOCKS[type_]
    return 8 * block_bytes / block


def fitted(type_: Type, columns: int) -> Type:
    """`type_`, or what stands in for it where its blocks do not divide a row."""
    candidates = (type_, facts_of(type_).fallback, Type.F16)
    return next(each for each in candidates if columns % block_size(each) == 0)


def full_outtype(name: str) -> str:
    return _SHORT_OUTTYPES.get(name.lower(), name.lower())
