"""Llama 4's attention in chunks, with a temperature in place of RoPE in every fourth layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from arch.base.component import Part
from arch.base.config import DecoderConfig, Layers, NonNegative, Positions, unsupported
from arch.base.output import Remark, exact_only_up_to
from arch.parts.layers import all_but_every, layers_of

_PERIOD = 4
_CHUNK = 8192  # also the positions in a step of the temperature
_TEMPERATURE = 0.1


class ChunkConfig(DecoderConfig):
    no_rope_layers: list[int] | None = None  # despite its name, 1 stands for RoPE
    no_rope_layer_interval: Layers = _PERIOD
    attention_chunk_size: Positions | None = _CHUNK
    layer_types: list[Literal["chunked_attention", "full_attention"]] | None = None
    attn_temperature_tuning: bool | int = True
    floor_scale: Positions = _CHUNK
    attn_scale: NonNegative = _TEMPERATURE

    ignores_rotary_fraction = True


@dataclass(frozen=True)
class Chunks(Part):
    config: ChunkConfig

    def __post_init__(self) -> None:
        config = self.config
        key = "no_rope_layer_interval"
        if config.num_hidden_layers < _PERIOD:
            reason = "llama.cpp aborts without a layer of full attention, and only every fourth is one"
            raise unsupported("num_hidden_layers", config.num_hidden_layers, reason)
        rotated = all_but_every(config.no_rope_layer_interval, config.num_hidden_layers)
        if config.no_rope_layers:
            key = "no_rope_layers"
            rotated = [index for index, has_rope in enumerate(config.per_layer(key, config.no_rope_layers)) if has_rope]
        if rotated != self._chunked:
            raise unsupported(key, getattr(config, key), "llama.cpp leaves RoPE out of every fourth layer")

    @property
    def _chunked(self) -> list[int]:
        return all_but_every(_PERIOD, self.config.num_hidden_layers)

    def remarks(self) -> Iterator[Remark]:
        cause = "llama.cpp fixes this model's chunks and temperature as they were published"
        for key, tokens in sorted(self._departures(), key=lambda departure: departure[1]):  # the first flag counts
            if tokens < self.config.max_position_embeddings:
                yield exact_only_up_to(tokens, f"{key} is {getattr(self.config, key)!r:.60}, but {cause}")

    def _departures(self) -> Iterator[tuple[str, int]]:
        """Each key that differs from the runtime's value, and how many tokens pass before that shows."""
        config = self.config
        chunk = min(config.attention_chunk_size or _CHUNK, _CHUNK)
        if config.attention_chunk_size != _CHUNK:
            yield "attention_chunk_size", chunk
        elif config.layer_types:
            kinds = config.per_layer("layer_types", config.layer_types)
            if layers_of("chunked_attention", kinds) != self._chunked:
                yield "layer_types", chunk
        if not config.attn_temperature_tuning:
            yield "attn_temperature_tuning", _CHUNK - 1
        elif config.floor_scale != _CHUNK:
            yield "floor_scale", min(config.floor_scale, _CHUNK) - 1
        elif config.attn_scale != _TEMPERATURE:
            yield "attn_scale", _CHUNK - 1
