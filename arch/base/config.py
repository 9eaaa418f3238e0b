"""Typed views of config.json. Defaults are those of the transformers config classes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from arch.errors import ArchError

# llama.cpp's own limits on layers and experts; the others are far above any real model.
MAX_LAYERS = 512
MAX_EXPERTS = 1024
MAX_HEADS = 4096
MAX_WIDTH = 2**20
FLOAT32_MAX = 3.4e38

T = TypeVar("T")


def _no_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("a number is needed")
    return value


Count = Annotated[int, Field(ge=0, le=MAX_WIDTH), BeforeValidator(_no_bool)]
Width = Annotated[int, Field(gt=0, le=MAX_WIDTH), BeforeValidator(_no_bool)]
Heads = Annotated[int, Field(gt=0, le=MAX_HEADS), BeforeValidator(_no_bool)]
Experts = Annotated[int, Field(gt=0, le=MAX_EXPERTS), BeforeValidator(_no_bool)]
Layers = Annotated[int, Field(gt=0, le=MAX_LAYERS), BeforeValidator(_no_bool)]
VocabularySize = Annotated[int, Field(gt=0, lt=2**31), BeforeValidator(_no_bool)]  # the tokenizer has the limit
Positions = Annotated[int, Field(gt=0, lt=2**32), BeforeValidator(_no_bool)]
Positive = Annotated[float, Field(ge=1 / FLOAT32_MAX, le=FLOAT32_MAX), BeforeValidator(_no_bool)]
NonNegative = Annotated[float, Field(ge=0, le=FLOAT32_MAX), BeforeValidator(_no_bool)]


class Section(BaseModel):
    """A JSON object of config.json. Null means the default, unless the key's type admits None."""

    model_config = ConfigDict(frozen=True, defer_build=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        nullable = {key for key, field in cls.model_fields.items() if type(None) in get_args(field.annotation)}
        return {key: value for key, value in values.items() if value is not None or key in nullable}

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = "; ".join(_describe(problem) for problem in error.errors()[:10])
            raise ArchError(f"config.json: {problems}. Correct the config.") from None

    @classmethod
    def spellings(cls, key: str) -> str:
        """A key for a message, under every name that config.json may give it."""
        aliases = cls.model_fields[key].validation_alias if key in cls.model_fields else None
        if not isinstance(aliases, AliasChoices):
            return key
        paths = (each.path if isinstance(each, AliasPath) else [each] for each in aliases.choices)
        return " / ".join(".".join(map(str, path)) for path in paths)


def _describe(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"{key} is missing"
    return f"{key} is {problem['input']!r:.60} ({problem['msg'].removeprefix('Value error, ').lower()})"


def aliased(default: Any, *names: str) -> Any:
    """A field that goes by several names. Of those present, the first wins. A default of `...` means none."""
    return Field(default, validation_alias=AliasChoices(*names))


def unsupported(key: str, value: object, reason: str) -> ArchError:
    """The refusal of one config value."""
    return ArchError(f"config.json: {key} = {value!r:.80} cannot be converted: {reason}.")


def missing(key: str) -> ArchError:
    """The refusal of a config that lacks a key."""
    return ArchError(f"config.json: {key} is missing. Add it.")


def differing_settings(section: Section | None, expected: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """The keys that the section gives another value than expected, each with that value. Null counts as not given."""
    for key, expected_value in expected.items():
        value = getattr(section, key, None)
        if value not in (None, expected_value):
            yield key, value


class RopeSection(Section):
    """`rope_scaling` in transformers 4, `rope_parameters` in 5."""

    model_config = ConfigDict(extra="allow")

    rope_type: str | None = None
    type: str = "default"
    rope_theta: Positive | None = None
    partial_rotary_factor: Positive | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Positions | None = None
    attention_factor: Positive | None = None
    mscale: NonNegative | None = None
    mscale_all_dim: NonNegative | None = None
    beta_fast: NonNegative | None = None
    beta_slow: NonNegative | None = None
    truncate: bool | None = True
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    short_factor: list[Positive] | None = None
    long_factor: list[Positive] | None = None
    alpha: NonNegative | None = None
    llama_4_scaling_beta: NonNegative | None = None
    mrope_section: list[Count] | None = None
    # In place of all those, a section for each kind of layer: DeepSeek V4's and Gemma's.
    main: Self | None = None
    compress: Self | None = None
    sliding_attention: Self | None = None
    full_attention: Self | None = None

    @property
    def kind(self) -> str:
        return self.rope_type or self.type

    @property
    def scales_nothing(self) -> bool:
        """Whether it names a kind of scaling, and computes what the default kind does."""
        if self.factor != 1 or self.attention_factor not in (None, 1):
            return False
        if self.kind == "longrope":
            return {*(self.short_factor or ()), *(self.long_factor or ())} == {1}
        return self.kind in ("linear", "yarn", "llama3")


class DecoderConfig(Section):
    """The keys that every family has, with Llama's defaults."""

    model_config = ConfigDict(extra="allow")

    vocab_size: VocabularySize = 32000
    hidden_size: Width = 4096
    intermediate_size: Width = 11008
    num_hidden_layers: Layers = 32
    num_attention_heads: Heads = 32
    num_key_value_heads: Heads | None = None
    head_dim: Width | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Positions = 2048
    rms_norm_eps: NonNegative = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False

    rope_theta: Positive = 10000.0
    rope_scaling: RopeSection | None = None
    rope_parameters: RopeSection | None = None
    partial_rotary_factor: Positive | None = None
    original_max_position_embeddings: Positions | None = None

    is_causal: bool = True
    auto_map: dict[str, Any] | None = None

    # Whether the transformers class passes over partial_rotary_factor as long as RoPE is not scaled.
    ignores_rotary_fraction: ClassVar[bool] = False

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def token_count(self) -> int:
        """How many tokens the file lists. Where llama.cpp allows it, the embedding may have more rows."""
        return self.vocab_size

    @property
    def rotary_fraction(self) -> float:
        return self.partial_rotary_factor or 1.0

    @classmethod
    def known_keys(cls) -> set[str]:
        """The keys of config.json that it reads, under all their names."""
        return {name.partition(".")[0] for key in cls.model_fields for name in cls.spellings(key).split(" / ")}

    def why_no_effect(self, key: str) -> str | None:
        """Why the value of a family's required setting computes what the required one does, if it does."""
        return None

    def per_layer(self, key: str, values: Sequence[T]) -> Sequence[T]:
        """The entries of a key that has one for each layer. Those of MTP layers may follow."""
        if len(values) < self.num_hidden_layers:
            raise unsupported(key, values, f"num_hidden_layers is {self.num_hidden_layers}")
        return values[: self.num_hidden_layers]
