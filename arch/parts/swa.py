"""Sliding-window attention (SWA): in some layers or all, a token sees only the latest tokens.

In llama.cpp, see `n_swa` and `llama_kv_cache_iswa`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from arch.base.component import Part
from arch.base.config import Count, DecoderConfig, Positions, unsupported
from arch.base.output import Metadata, Remark, exact_only_up_to
from arch.parts.layers import layers_of

SWA_KEYS = ("attention.sliding_window", "attention.sliding_window_pattern")


class SwaConfig(DecoderConfig):
    sliding_window: Positions | Literal[0] | None = 4096

    ignores_rotary_fraction = True

    @property
    def sliding_layers(self) -> Sequence[int]:
        return range(self.num_hidden_layers)

    @property
    def window(self) -> int | None:
        """How many tokens a sliding layer sees, with the current one."""
        return self.sliding_window

    @property
    def window_pattern(self) -> list[bool]:
        """For each layer, whether it slides."""
        sliding = set(self.sliding_layers)
        return [index in sliding for index in range(self.num_hidden_layers)]


class MixedSwaConfig(SwaConfig):
    """For a model in which only some layers slide: by default, those from max_window_layers on."""

    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    max_window_layers: Count = 28

    @property
    def sliding_layers(self) -> Sequence[int]:
        if self.layer_types is None:
            return self.sliding_by_default()
        return layers_of("sliding_attention", self.per_layer("layer_types", self.layer_types))

    def sliding_by_default(self) -> Sequence[int]:
        return range(self.max_window_layers, self.num_hidden_layers)


@dataclass(frozen=True)
class LostSwa(Part):
    """The window of a model whose GGUF architecture always attends to every token."""

    config: SwaConfig
    is_enabled: bool = True

    def remarks(self) -> Iterator[Remark]:
        window = self.config.sliding_window
        if self.is_enabled and window and window < self.config.max_position_embeddings and self.config.sliding_layers:
            yield exact_only_up_to(window, f"sliding_window is {window}, but llama.cpp has no window for this model")


@dataclass(frozen=True)
class Swa(Part):
    """A window in the layers that the file lists."""

    config: MixedSwaConfig
    is_optional: bool = False  # whether the runtime can do without a sliding layer

    def __post_init__(self) -> None:
        config = self.config
        if not config.sliding_layers and not self.is_optional:
            reason = (
                f"llama.cpp needs a sliding layer among num_hidden_layers ({config.num_hidden_layers}) in this model"
            )
            raise unsupported("layer_types", config.layer_types, reason)
        if config.sliding_layers and not config.window:
            raise unsupported("sliding_window", config.sliding_window, "some of the layer_types slide")

    def metadata(self) -> Metadata:
        config = self.config
        if not (config.sliding_layers and config.window):
            return {}
        return {
            "attention.sliding_window": config.window,
            "attention.sliding_window_pattern": config.window_pattern,
        }
