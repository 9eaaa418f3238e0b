"""The package's result, and its spelling as GGUF keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gguf import Keys

from tokenizer.chat_templates import template_keys
from tokenizer.findings import Findings

MetadataValue = str | bool | int | list[str] | list[int] | list[float]

SUPPRESS_TOKENS = "tokenizer.ggml.suppress_tokens"  # gguf 0.19 does not have this key.
_NO_TEMPLATE = "there is no chat template, so llama.cpp will fall back on ChatML"


@dataclass(frozen=True)
class Vocabulary:
    """Everything that llama.cpp needs to tokenise, stop and format a chat as the source does."""

    model: str
    """llama.cpp's name for the algorithm: `gpt2` (byte-level BPE), `llama` (SentencePiece) or `gemma4`."""
    pre: str
    tokens: tuple[str, ...] = field(repr=False)
    token_types: tuple[int, ...] = field(repr=False)
    scores: tuple[float, ...] = field(repr=False)
    merges: tuple[str, ...] = field(repr=False)
    special_ids: Mapping[str, int]
    """By GGUF's name for the role: `bos`, `eos`, `eot`, `padding`, ..."""
    add_bos: bool
    add_eos: bool
    add_space_prefix: bool
    chat_templates: Mapping[str, str] = field(repr=False)
    """By name; the main one is `default`."""
    needs_template: bool
    """Whether the model is known to be a chat model."""
    suppressed_ids: tuple[int, ...]
    """The tokens that must never be generated."""
    findings: Findings

    # A missing template is reported from here, because a caller may still supply one from another folder.
    @property
    def warnings(self) -> tuple[str, ...]:
        if self.chat_templates or not self.needs_template:
            return tuple(self.findings.warnings)
        advice = f"{_NO_TEMPLATE}, which is not this chat model's format; give one with --chat-template FILE"
        return (*self.findings.warnings, advice)

    @property
    def notes(self) -> tuple[str, ...]:
        if self.chat_templates or self.needs_template:
            return tuple(self.findings.notes)
        return (*self.findings.notes, f"{_NO_TEMPLATE}; for a chat model, give one with --chat-template FILE")

    def metadata(self) -> dict[str, MetadataValue]:
        """The `tokenizer.*` keys, in a fixed order and without empty lists."""
        keys: dict[str, MetadataValue] = {
            Keys.Tokenizer.MODEL: self.model,
            Keys.Tokenizer.PRE: self.pre,
            Keys.Tokenizer.LIST: list(self.tokens),
            Keys.Tokenizer.TOKEN_TYPE: list(self.token_types),
            Keys.Tokenizer.SCORES: list(self.scores),
            Keys.Tokenizer.MERGES: list(self.merges),
            **{f"tokenizer.ggml.{role}_token_id": token_id for role, token_id in self.special_ids.items()},
            # Each of these has a default that depends on `model` or `pre`, so none is left out.
            Keys.Tokenizer.ADD_BOS: self.add_bos,
            Keys.Tokenizer.ADD_EOS: self.add_eos,
            Keys.Tokenizer.ADD_PREFIX: self.add_space_prefix,
            "tokenizer.ggml.clean_spaces": False,
            SUPPRESS_TOKENS: list(self.suppressed_ids),
            **template_keys(self.chat_templates),
        }
        return {key: value for key, value in keys.items() if value != []}
