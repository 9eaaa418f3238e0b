"""What all drafts share: how they fit their target, and the embedding and head that they may borrow from it."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

from arch.base.config import DecoderConfig, Layers, VocabularySize, Width, unsupported
from arch.base.family import Family
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.scope import Inventory, Scope
from arch.errors import ArchError
from arch.parts.decoder import Decoder
from arch.repack import Repacker, Source

# The architectures whose graphs hand a draft their layers' inputs (`t_layer_inp`). llama.cpp aborts for any other.
_SERVING_TARGETS = """bailingmoe3 clover-moe deepseek4 deepseek41 flint gemma4 gpt-oss granite granite_swa granitehybrid
    granitemoe k2-horizon lfm2 lfm2moe llama mimo2 minicpm minimax-01 minimax-m2 minimax-m3 mistral-large4 muse-spark
    nemotron_h nemotron_h_moe qwen3 qwen35 qwen35moe qwen3moe qwen3next qwen3vl qwen4exp zaya1"""


class DraftConfig(DecoderConfig):
    vocab_size: VocabularySize  # the target's
    draft_vocab_size: VocabularySize | None = None  # how many of those tokens it can propose
    target_hidden_size: Width | None = None
    num_target_layers: Layers | None = None
    has_embed_tokens: bool = True
    mlp_bias: bool = False

    @property
    def head_rows(self) -> int:
        return self.draft_vocab_size or self.vocab_size

    @property
    def target_width(self) -> int:
        return self.target_hidden_size or self.hidden_size


ConfigT = TypeVar("ConfigT", bound=DraftConfig, covariant=True)


def section_of(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    """The keys of a section that are not null."""
    section = config.get(key) or {}
    if not isinstance(section, Mapping):
        raise ArchError(f"config.json: {key} is {section!r:.60}, but an object is needed. Correct the config.")
    return {name: value for name, value in section.items() if value is not None}


def with_layer_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """The `speculators` format keeps the keys of the layers in a section."""
    return {**config, **section_of(config, "transformer_layer_config")}


def named_target(config: Mapping[str, Any]) -> str | None:
    """The model that a draft in the `speculators` format was trained for."""
    name = section_of(section_of(config, "speculators_config"), "verifier").get("name_or_path")
    return name if isinstance(name, str) else None


class Draft(Family[ConfigT]):
    """A family whose keys also depend on the target, of which only the config is known."""

    required_settings: ClassVar[Mapping[str, object]] = {"attention_bias": False, "mlp_bias": False}
    # The targets that also hand over the output of their last layer.
    targets_with_last_output: ClassVar[Collection[str]]

    def __init__(self, config: ConfigT, target: Family[DecoderConfig]) -> None:
        super().__init__(config)
        self.target = target
        if config.head_rows > config.vocab_size:
            raise unsupported("draft_vocab_size", config.head_rows, f"vocab_size is only {config.vocab_size}")
        if mismatch := next(self._mismatches(), None):
            raise ArchError(
                f"the draft does not fit this target: {mismatch}. Give --target-model-dir the model that the draft was "
                "trained for, which its model card names."
            )

    @property
    @abstractmethod
    def target_layers(self) -> Sequence[int]:
        """The target's layers whose inputs it reads. One past the last stands for the last one's output."""

    def tokenizer_keys(self) -> Metadata:
        """The `tokenizer.*` keys that it has beyond the target's."""
        return {}

    def tensor_keys(self, names: Collection[str]) -> Metadata:
        """Whole keys that tell which tensors the file has."""
        return {}

    def _mismatches(self) -> Iterator[str]:
        ours, theirs = self.config, self.target.config
        if ours.target_width != theirs.hidden_size:
            yield f"it reads states of {ours.target_width} values, but the target's hidden_size is {theirs.hidden_size}"
        if ours.vocab_size != theirs.vocab_size:
            yield f"its vocab_size is {ours.vocab_size}, but the target's is {theirs.vocab_size}"
        depth = theirs.num_hidden_layers
        # Some trainers count the layers that are read.
        if ours.num_target_layers not in (None, depth, len(self.target_layers)):
            yield f"its num_target_layers is {ours.num_target_layers}, but the target has {depth} layers"
        if not all(0 <= layer <= depth for layer in self.target_layers):
            yield f"it reads the inputs of the layers {list(self.target_layers)!s:.100}, but the target has {depth}"

    def remarks(self) -> Iterator[Remark]:
        target = self.target.gguf_architecture
        if target not in _SERVING_TARGETS.split():
            yield Remark(
                f"llama.cpp's {target} does not hand its hidden states to a draft, so llama-server stops when it is "
                "given this one; the file needs a build that does"
            )
        elif self.target.config.num_hidden_layers in self.target_layers and target not in self.targets_with_last_output:
            yield Remark(
                f"the draft reads the output of the target's last layer, which llama.cpp's {target} is not known to "
                "hand over; the file needs a build that does"
            )

    def restore(self, inventory: Inventory) -> Mapping[str, Repacker]:
        """Trainers save with and without `model.`, and EAGLE-3's authors call their one layer `midlayer`."""
        renamed: dict[str, Repacker] = {}
        for name, shape in inventory.items():
            usual = name if name.startswith(("model.", "lm_head.")) else f"model.{name}"
            usual = usual.replace("model.midlayer.", "model.layers.0.")
            if usual != name:
                renamed[usual] = Source(name, shape)
        return renamed

    def repack(self, output: Output) -> Output:
        return replace(output, takes_scale=False)  # so NVFP4 with a second scale is decoded

    def ignored(self) -> Mapping[str, str]:
        rules = {r"model\.(t2d|verifier_(lm_head|norm)\.weight)": "used only in training"}
        return rules if self.config.has_embed_tokens else {**rules, r"model\.embed_tokens\.weight": "has_embed_tokens"}


@dataclass(frozen=True)
class DraftDecoder(Decoder):
    """llama.cpp takes the target's embedding and head for a draft that has none.

    A head may have rows for only the commonest tokens. The table `d2t` then tells which.
    """

    config: DraftConfig

    replacements = {**Decoder.replacements, "d2t": "model.d2t"}

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        config, hidden = self.config, self.config.hidden_size
        can_borrow = hidden == config.target_width
        is_reduced = config.head_rows < config.vocab_size
        has_embedding = (config.has_embed_tokens and model.has("token_embd.weight")) or not can_borrow
        embedding = model.source("token_embd.weight", config.vocab_size, hidden)
        if has_embedding:
            yield model.output("token_embd.weight", Role.EMBEDDING, embedding)
        yield model.copy("output_norm.weight", Role.NORM, hidden)
        if has_embedding and config.tie_word_embeddings and not is_reduced and not model.has("output.weight"):
            yield model.output("output.weight", Role.OUTPUT, embedding)
        elif model.has("output.weight") or is_reduced or not can_borrow:
            yield model.copy("output.weight", Role.OUTPUT, config.head_rows, hidden)
        if is_reduced or model.has("d2t"):
            yield model.copy("d2t", Role.TOKEN_IDS, config.head_rows)
