"""What the user asks for in the way of types, checked."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from gguf import GGMLQuantizationType as Type

from convert.errors import UsageError
from convert.plan.presets import PRESETS

OUTTYPES = ("auto", "f32", "f16", "bf16", "q8_0", *PRESETS)
RECIPES = ("moe",)

_ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
_TENSOR_TYPES = {type_.name.lower(): type_ for type_ in (Type.F32, Type.F16, Type.BF16, Type.Q8_0, *PRESETS.values())}


@dataclass(frozen=True)
class TypeChoice:
    outtype: str = "auto"  # one of OUTTYPES
    fp8_as_q8: bool = False
    keeps_nvfp4: bool = True  # older runtimes ignore some of its second scales
    recipe: str | None = None
    pure: bool = False
    patterns: tuple[tuple[re.Pattern[str], Type], ...] = ()  # the first that is found in a name decides
    output_type: Type | None = None
    embedding_type: Type | None = None

    def __post_init__(self) -> None:
        if self.outtype not in OUTTYPES:
            raise UsageError(f"--outtype {self.outtype} is not supported. Choose from {', '.join(OUTTYPES)}.")
        if self.recipe and self.recipe not in RECIPES:
            raise UsageError(f"--recipe {self.recipe} is not known. Choose from {', '.join(RECIPES)}.")
        if self.recipe and self.outtype not in PRESETS:
            raise UsageError("--recipe needs a type below 8 bits for the experts. Add one, such as --outtype q4_k_m.")
        if self.recipe and self.pure:
            raise UsageError("--recipe and --pure exclude each other. Give one of them.")


def parse_outtype(text: str) -> str:
    return _ALIASES.get(text.lower(), text.lower())


def parse_type(text: str, option: str) -> Type:
    if text.lower() not in _TENSOR_TYPES:
        raise UsageError(f"{option}: {text!r} is not a type for a tensor. Choose from {', '.join(_TENSOR_TYPES)}.")
    return _TENSOR_TYPES[text.lower()]


def parse_patterns(given: str | Iterable[str] | Mapping[str, str]) -> tuple[tuple[re.Pattern[str], Type], ...]:
    if isinstance(given, Mapping):
        given = [f"{pattern}={type_}" for pattern, type_ in given.items()]
    return tuple(map(_parse_pattern, [given] if isinstance(given, str) else given))


def _parse_pattern(text: str) -> tuple[re.Pattern[str], Type]:
    pattern, _, type_ = text.rpartition("=")
    if not pattern:
        raise UsageError(f"--tensor-type {text} is not PATTERN=TYPE. Write it like ffn_down=q6_k.")
    try:
        return re.compile(pattern, re.IGNORECASE), parse_type(type_, "--tensor-type")
    except (re.error, OverflowError) as error:
        raise UsageError(f"--tensor-type {text}: {error}. Mend the regular expression.") from None
