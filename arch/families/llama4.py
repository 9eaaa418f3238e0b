"""Llama 4: chunked attention, and experts that are weighted before they compute."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from arch.base.component import Keys, Part
from arch.base.config import (
    Count,
    Experts,
    Heads,
    Layers,
    NonNegative,
    Positions,
    Positive,
    VocabularySize,
    Width,
    aliased,
    unsupported,
)
from arch.base.family import Family
from arch.base.memory import Memory
from arch.base.output import Remark, exact_only_up_to
from arch.base.runtime import Runtime
from arch.base.scope import Inventory
from arch.families import listed
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.layers import all_but_every, layers_of
from arch.parts.mlp import mlp_names
from arch.parts.moe import MoeConfig, expert_names, moe_block
from arch.parts.rope import COMMON_KINDS, Rope
from arch.repack import Repacker, Source

# llama.cpp has these built in.
_PERIOD = 4  # the last of every so many layers has full attention and no RoPE
_CHUNK = 8192  # also the positions in a step of the temperature
_TEMPERATURE = 0.1


class Llama4Config(MoeConfig):
    no_rope_layers: list[int] | None = None  # despite its name, 1 stands for RoPE
    no_rope_layer_interval: Layers = _PERIOD
    attention_chunk_size: Positions | None = _CHUNK
    layer_types: list[Literal["chunked_attention", "full_attention"]] | None = None
    attn_temperature_tuning: bool | int = True
    floor_scale: Positions = _CHUNK
    attn_scale: NonNegative = _TEMPERATURE

    vocab_size: VocabularySize = 202048
    hidden_size: Width = 5120
    intermediate_size: Width = 8192
    intermediate_size_mlp: Width = 16384
    num_hidden_layers: Layers = 48
    num_attention_heads: Heads = 40
    num_key_value_heads: Heads | None = 8
    head_dim: Width | None = 128
    max_position_embeddings: Positions = 131072
    rms_norm_eps: NonNegative = 1e-5
    rope_theta: Positive = 500000.0
    use_qk_norm: bool = True
    num_experts: Experts = aliased(16, "num_local_experts")
    num_experts_per_tok: Experts = 1
    moe_layers: list[Count] | None = None
    interleave_moe_layer_step: Layers = 1

    ignores_rotary_fraction = True

    @property
    def moe_step(self) -> int:
        if self.moe_layers is None:
            return self.interleave_moe_layer_step
        sparse = sorted({index for index in self.moe_layers if index < self.num_hidden_layers})
        step = min(sparse, default=self.num_hidden_layers) + 1
        if sparse != list(range(step - 1, self.num_hidden_layers, step)):
            raise unsupported("moe_layers", self.moe_layers, "llama.cpp needs experts in every so many layers")
        return step

    @property
    def dense_layers(self) -> Collection[int]:
        return all_but_every(self.moe_step, self.num_hidden_layers)

    @property
    def dense_width(self) -> int:
        return self.intermediate_size_mlp

    @property
    def expert_width(self) -> int:
        return self.intermediate_size


@dataclass(frozen=True)
class ChunkedAttention(Part):
    """Chunked attention (`LLAMA_SWA_TYPE_CHUNKED`), with a temperature in place of RoPE in every fourth layer."""

    config: Llama4Config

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


class Llama4Memory(Memory):
    def window(self, layer: int) -> int:
        """llama.cpp fixes the chunks, unless a window of 0 turns them off."""
        is_chunked = self.number("attention.sliding_window", default=1) and (layer + 1) % _PERIOD
        return _CHUNK if is_chunked else 0


@listed
class Llama4(Family[Llama4Config]):
    runtime = Runtime(
        memory=Llama4Memory,
        in_b9222=True,
        in_ollama="absent",
        adapters="with_head",
        needed_keys=("interleave_moe_layer_step",),
    )
    config_type = Llama4Config
    required_settings = {"attention_bias": False}
    holds_experts_transposed = True
    replacements = {
        "ffn_gate_inp": "feed_forward.router",
        **mlp_names("feed_forward"),
        **mlp_names("feed_forward.shared_expert", "_shexp"),
        **expert_names("feed_forward"),
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        runtime_has_norm = config.num_experts != 128
        if config.use_qk_norm != runtime_has_norm:
            reason = "llama.cpp has that norm unless num_local_experts is 128"
            raise unsupported("use_qk_norm", config.use_qk_norm, reason)
        return (
            Decoder(config),
            Rope(config, kinds=(*COMMON_KINDS, "llama3")),
            GroupedAttention(config),
            ChunkedAttention(config),
            *moe_block(config, normalise=False, has_bias=False, shared_width=config.expert_width, dense_first=False),
            Keys({"interleave_moe_layer_step": config.moe_step}),
        )

    def restore(self, inventory: Inventory) -> Mapping[str, Repacker]:
        fused = (".experts.gate_up_proj", ".experts.down_proj")
        return {
            name: Source(name, shape).transpose()
            for name, shape in inventory.items()
            if name.endswith(fused) and len(shape) == 3
        }
