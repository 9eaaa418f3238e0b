"""What a checkpoint says of its tokens: the `Source` that any format is read into, and the config files' `Settings`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from gguf import TokenType
from pydantic import BeforeValidator

from tokenizer.files import Schema, is_present, read_json


class AddedToken(Schema):
    """A token that is matched in the raw text, before any splitting or merging."""

    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


@dataclass(frozen=True)
class Addition:
    """One file's claim that an added token has this id."""

    path: Path
    id: int
    token: AddedToken


@dataclass(frozen=True)
class ByteLevelBpe:
    pre: str
    merges: Sequence[str]


@dataclass(frozen=True)
class SentencePieceBpe:
    scores: dict[int, float]
    add_space_prefix: bool


@dataclass(frozen=True)
class LineBpe:
    """BPE by rank over whole lines, as Gemma 4 has it."""

    merges: Sequence[str]
    visible: Sequence[str]
    """Special tokens that must show in generated text."""


Algorithm = ByteLevelBpe | SentencePieceBpe | LineBpe


@dataclass(frozen=True)
class Source:
    path: Path
    algorithm: Algorithm
    ids: dict[str, int]
    """The base vocabulary."""
    types: dict[int, TokenType] = field(default_factory=dict)
    """Only for tokens that are not NORMAL."""
    additions: Sequence[Addition] = ()
    reserved: range = range(0)
    """Ids that are control tokens even where no file names them."""
    roles: dict[str, int] = field(default_factory=dict)
    """The `bos`, `eos`, `unknown` and `padding` ids, where the file itself gives them."""
    prefix: Sequence[int] = ()
    suffix: Sequence[int] = ()
    """The ids that the file puts around every text."""
    add_bos_by_default: bool = False
    heeds_add_eos: bool = True
    """Whether the library that reads this file applies the `add_eos_token` of tokenizer_config.json."""
    pad_text: str | None = None
    """The token that the file itself pads batches with."""


@dataclass(frozen=True)
class Settings:
    folder: Path
    tokenizer_class: str
    model_type: str
    needs_template: bool
    """Whether this is a chat model whose publisher ships no chat template."""
    fixes_mistral_regex: bool
    """Whether transformers puts the split rule of tekken.json in place of the one in tokenizer.json."""
    add_bos: bool | None
    add_eos: bool | None
    add_prefix_space: bool | None
    space_after_special: bool
    additions: list[Addition]
    role_texts: dict[str, str]
    """The tokens that the tokenizer's config names as `bos`, `eos`, `unknown` and `padding`."""
    special_texts: list[str]
    """Those, and every other token that it lists as special."""
    pad_texts: list[str]
    """Every token that some config file names as `pad_token`."""
    role_ids: dict[str, list[int]]
    """The `bos` and `padding` ids of the model's configs, the most trusted first."""
    stop_ids: dict[int, str]
    """Every stop id of the model's configs, with the name of a file that gives it."""
    stop_strings: tuple[str, ...]
    suppressed_ids: tuple[int, ...]
    suppresses_padding: bool
    """Whether the rows that have no token are known to win in sampling."""
    chat_template: object


def _as_list(value: object) -> object:
    if isinstance(value, dict):
        value = list(value.values())
    return [item for item in value if item is not None] if isinstance(value, list | tuple) else [value]


def _content(value: object) -> object:
    return value.get("content", value) if isinstance(value, dict) else value


_TokenText = Annotated[str, BeforeValidator(_content)]
_TokenTexts = Annotated[tuple[_TokenText, ...], BeforeValidator(_as_list)]
_Ids = Annotated[tuple[int, ...], BeforeValidator(_as_list)]


class _TokenizerConfig(Schema):
    """tokenizer_config.json; special_tokens_map.json holds a subset of the same keys."""

    tokenizer_class: str = ""
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool = True
    fix_mistral_regex: bool = False
    bos_token: _TokenText = ""
    eos_token: _TokenText = ""
    unk_token: _TokenText = ""
    pad_token: _TokenText = ""
    additional_special_tokens: _TokenTexts = ()
    extra_special_tokens: _TokenTexts = ()
    added_tokens_decoder: dict[int, AddedToken] | None = None
    chat_template: Any = None

    def roles(self) -> dict[str, str]:
        texts = {
            "bos": self.bos_token,
            "eos": self.eos_token,
            "unknown": self.unk_token,
            "padding": self.pad_token,
        }
        return {role: text for role, text in texts.items() if text}


class _AddedTokensFile(Schema):
    ids: dict[str, int]


class _ModelConfig(Schema):
    """config.json, its `text_config`, or generation_config.json."""

    model_type: str = ""
    architectures: Any = None
    transformers_version: Any = None
    bos_token_id: _Ids = ()
    eos_token_id: _Ids = ()
    pad_token_id: _Ids = ()
    stop_strings: _TokenTexts = ()
    suppress_tokens: _Ids = ()
    text_config: "_ModelConfig | None" = None


def read_settings(folder: Path, model_config: Mapping[str, Any]) -> Settings:
    config = _TokenizerConfig.read_optional(folder / "tokenizer_config.json")
    token_map = _TokenizerConfig.read_optional(folder / "special_tokens_map.json")
    generation = _ModelConfig.read_optional(folder / "generation_config.json")
    model = _ModelConfig.parse(dict(model_config), folder / "config.json")
    text_model = model.text_config or model

    # As in transformers, `added_tokens_decoder` marks a config that supersedes the two older files.
    if config.added_tokens_decoder is None:
        role_texts = config.roles() | token_map.roles()
        additions = _read_added_tokens(folder / "added_tokens.json")
    else:
        role_texts = token_map.roles() | config.roles()
        additions = [
            Addition(folder / "tokenizer_config.json", token_id, token)
            for token_id, token in config.added_tokens_decoder.items()
        ]
    special_texts = list(role_texts.values())
    for file in (config, token_map):
        special_texts += file.additional_special_tokens + file.extra_special_tokens

    has_generation_config = is_present(folder / "generation_config.json")
    configs = [("generation_config.json", generation), ("config.json", text_model), ("config.json", model)]
    return Settings(
        folder=folder,
        tokenizer_class=config.tokenizer_class.removesuffix("Fast"),
        model_type=text_model.model_type or model.model_type,
        needs_template=_needs_template(model),
        fixes_mistral_regex=config.fix_mistral_regex and _is_early_mistral(model),
        add_bos=config.add_bos_token,
        add_eos=config.add_eos_token,
        add_prefix_space=config.add_prefix_space,
        space_after_special=config.legacy,
        additions=additions,
        role_texts=role_texts,
        special_texts=list(dict.fromkeys(special_texts)),
        pad_texts=[file.pad_token for file in (config, token_map) if file.pad_token],
        role_ids={
            "bos": [token_id for _, file in configs for token_id in file.bos_token_id],
            "padding": [token_id for _, file in configs for token_id in file.pad_token_id],
        },
        stop_ids={token_id: name for name, file in configs for token_id in file.eos_token_id},
        stop_strings=generation.stop_strings,
        suppressed_ids=generation.suppress_tokens if has_generation_config else model.suppress_tokens,
        suppresses_padding=_is_minimax_01(text_model),
        chat_template=config.chat_template,
    )


def _needs_template(model: _ModelConfig) -> bool:
    """The prompt formats of DeepSeek V3.2 and V4, and of Kimi K3, are published only as Python code."""
    names = f"{model.model_type} {model.architectures}".lower().replace("_", "")
    return any(name in names for name in ("deepseekv32", "deepseekv4", "kimik3"))


def _is_minimax_01(model: _ModelConfig) -> bool:
    """Its spare rows are zeros, which get in the way of sampling. Early configs of M2 have the same model_type."""
    is_m2 = "MiniMaxM2" in str(model.architectures)
    return model.model_type in ("minimax", "minimax_text_01", "minimax_m1") and not is_m2


def _is_early_mistral(model: _ModelConfig) -> bool:
    is_mistral = model.model_type in ("mistral", "mistral3", "ministral", "pixtral", "voxtral")
    return is_mistral and str(model.transformers_version or "4.").startswith("4.")


def _read_added_tokens(path: Path) -> list[Addition]:
    if not is_present(path):
        return []
    ids = _AddedTokensFile.parse({"ids": read_json(path)}, path).ids
    return [Addition(path, token_id, AddedToken(content=text)) for text, token_id in ids.items()]
