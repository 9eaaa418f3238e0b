"""What a user asks for, parsed once into frozen values. The commands' options are generated from these."""

from convert.specs.request import (
    ALL_SPECS,
    GGUF_SPECS,
    HF2GGUF_SPECS,
    RELEASE_SPECS,
    CalibrationSpec,
    GgufSpec,
    KeySpec,
    ModelSpec,
    OutputSpec,
    Request,
    RunSpec,
    SourceSpec,
    SplitSpec,
    TextSpec,
    TypeSpec,
)

__all__ = [
    "ALL_SPECS",
    "GGUF_SPECS",
    "HF2GGUF_SPECS",
    "RELEASE_SPECS",
    "CalibrationSpec",
    "GgufSpec",
    "KeySpec",
    "ModelSpec",
    "OutputSpec",
    "Request",
    "RunSpec",
    "SourceSpec",
    "SplitSpec",
    "TextSpec",
    "TypeSpec",
]
