"""The package's result, and its spelling as GGUF keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field

MetadataValue = str | bool | int | list[str] | list[int] | list[float]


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
    warnings: tuple[str, ...]
    notes: tuple[str, ...]

    def metadata(self) -> dict[str, MetadataValue]:
        """The `tokenizer.*` keys, in a fixed order and without empty lists."""
        ggml: dict[str, MetadataValue] = {
            "model": self.model,
            "pre": self.pre,
            "tokens": list(self.tokens),
            "token_type": list(self.token_types),
            "scores": list(self.scores),
            "merges": list(self.merges),
            **{f"{role}_token_id": token_id for role, token_id in self.special_ids.items()},
            # Each of these has a default that depends on `model` or `pre`, so none is left out.
            "add_bos_token": self.add_bos,
            "add_eos_token": self.add_eos,
            "add_space_prefix": self.add_space_prefix,
            "clean_spaces": False,
        }
        keys = {f"tokenizer.ggml.{key}": value for key, value in ggml.items()}
        if "default" in self.chat_templates:
            keys["tokenizer.chat_template"] = self.chat_templates["default"]
        names = sorted(self.chat_templates.keys() - {"default"})
        keys |= {f"tokenizer.chat_template.{name}": self.chat_templates[name] for name in names}
        keys["tokenizer.chat_templates"] = names
        return {key: value for key, value in keys.items() if value != []}
