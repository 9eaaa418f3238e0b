"""A core of layers that runs several times, each pass with gated messages from the one before."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pydantic import ConfigDict

from arch.base.component import Part
from arch.base.config import MAX_LAYERS, DecoderConfig, Layers, Section, Width, unsupported
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.scope import Inventory, Scope
from arch.repack import Concat, Repacker, Source

# By the GGUF name of what is gated: transformers' name, and the publisher's.
_GATES = {"q": ("q", "attn"), "k": ("k", "k"), "v": ("v", "v"), "ffn": ("mlp", "mlp")}
_MATRICES = {"down": "down_proj", "gain": "message_gate_proj", "forget": "forget_gate_proj"}
_QUERIES = "model.message_input.query"
_PUBLISHED_QUERIES = ("model.middle_cycle_cross_pass_queries", "model.middle_cycle_cross_pass_kv_queries")
_GATE_EPSILON = 1e-6
_FLAT_KEYS = {
    "core_start": "loop_layer_index_start",
    "core_end": "loop_layer_index_end",
    "num_passes": "loop_num_passes",
    "gate_rank": "loop_gate_rank",
}


class _LoopSection(Section):
    model_config = ConfigDict(extra="allow")

    core_start: Layers | None = None
    core_end: Layers | None = None
    num_passes: Layers | None = None
    gate_rank: Width | None = None
    is_varloop: bool = False


class LoopConfig(DecoderConfig):
    """The publisher's `loop_config` outranks transformers' flat keys."""

    loop_config: _LoopSection = _LoopSection.model_construct()
    loop_layer_index_start: Layers = 6
    loop_layer_index_end: Layers = 18
    loop_num_passes: Layers = 3
    loop_gate_rank: Width = 64

    def loop_setting(self, name: str) -> tuple[str, int]:
        """The key that decides one of loop_config's settings, and its value."""
        nested = getattr(self.loop_config, name)
        return (f"loop_config.{name}", nested) if nested else (_FLAT_KEYS[name], getattr(self, _FLAT_KEYS[name]))


@dataclass(frozen=True)
class Loop(Part):
    config: LoopConfig
    block_size: int

    adapted = tuple(f"loop_{gate}_ctrl_{matrix}" for gate in _GATES for matrix in _MATRICES)
    replacements = {
        f"loop_{gate}_ctrl_{matrix}.weight": (
            f"{saved}_message_gate.{module}.weight",
            f"controllers.{published}.{matrix}_weight",
        )
        for gate, (saved, published) in _GATES.items()
        for matrix, module in _MATRICES.items()
    }

    def __post_init__(self) -> None:
        config, layers = self.config, self.config.num_hidden_layers
        for key, index in map(config.loop_setting, ("core_start", "core_end")):
            if index % self.block_size:
                raise unsupported(key, index, f"n_layers_per_attn_res_block ({self.block_size}) must divide it")
        if not self._core or self._core.stop > layers:
            start = config.loop_setting("core_start")[0]
            reason = f"it must lie after {start}, and within num_hidden_layers ({layers})"
            raise unsupported(*config.loop_setting("core_end"), reason)
        if layers + (self._passes - 1) * len(self._core) > MAX_LAYERS:
            raise unsupported(*config.loop_setting("num_passes"), f"llama.cpp runs at most {MAX_LAYERS} layers in all")

    def _value(self, name: str) -> int:
        return self.config.loop_setting(name)[1]

    @property
    def _core(self) -> range:
        return range(self._value("core_start"), self._value("core_end"))

    @property
    def _passes(self) -> int:
        return self._value("num_passes")

    def metadata(self) -> Metadata:
        return {
            "loop.start": self._core.start,
            "loop.end": self._core.stop,
            "loop.count": self._passes,
            "loop.gate_rank": self._value("gate_rank"),
            # All that this changes in llama.cpp is that it allows a single pass.
            "loop.varying": self.config.loop_config.is_varloop or self._passes == 1,
        }

    def remarks(self) -> Iterator[Remark]:
        config = self.config
        if config.rms_norm_eps != _GATE_EPSILON and self._passes > 1:
            yield Remark(
                f"rms_norm_eps is {config.rms_norm_eps:g}, but llama.cpp uses {_GATE_EPSILON:g} in the loop's gates: "
                "logits differ slightly"
            )
        for name, flat in _FLAT_KEYS.items():
            key, value = config.loop_setting(name)
            if flat in config.model_fields_set and getattr(config, flat) != value:
                yield Remark(f"{flat} is overruled: transformers and the file take {value} from {key}. Set it there.")
        for name in config.loop_config.model_extra or ():
            yield Remark(f"loop_config.{name:.60} is unknown: transformers ignores it, and so does the file")

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index not in self._core:
            return
        hidden, rank, position = self.config.hidden_size, self._value("gate_rank"), self._core.index(index)
        queries = Source(_QUERIES, (len(self._core), len(_GATES), hidden)).slice(0, position, position + 1)
        yield layer.output("loop_msg_query.weight", Role.CONSTANT, queries.reshape(len(_GATES), hidden))
        for gate in _GATES:
            yield layer.copy(f"loop_{gate}_ctrl_down.weight", Role.CONSTANT, rank, 2 * hidden)
            yield layer.copy(f"loop_{gate}_ctrl_gain.weight", Role.CONSTANT, hidden, rank)
            yield layer.copy(f"loop_{gate}_ctrl_forget.weight", Role.CONSTANT, hidden, rank)


def joined_message_queries(inventory: Inventory) -> dict[str, Repacker]:
    """The publisher has one tensor with each layer's queries for Q and the MLP, and another with those for K and V."""
    shape, other = (inventory.get(name, ()) for name in _PUBLISHED_QUERIES)
    if shape != other or len(shape) != 2 or shape[0] % 2:
        return {}
    outer, inner = (Source(name, shape).reshape(shape[0] // 2, 2, shape[1]) for name in _PUBLISHED_QUERIES)
    return {_QUERIES: Concat((outer.slice(1, 0, 1), inner, outer.slice(1, 1, 2)), axis=1)}


def repeated_layers(key: Callable[[str], int]) -> int:
    return max(0, key("loop.count") - 1) * max(0, key("loop.end") - key("loop.start"))
