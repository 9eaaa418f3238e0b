"""Routed experts, in each layout that checkpoints store them in, and their router's matrix."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from arch.base.component import Part
from arch.base.config import unsupported
from arch.base.output import Metadata, Output, Role
from arch.base.scope import Inventory, Replacements, Scope, merge
from arch.errors import ArchError
from arch.parts.layers import EVERY_LAYER
from arch.parts.mlp import PROJECTIONS
from arch.repack import Concat, Repacker, Source, stack

NUMBERED_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}
ALL_EXPERTS_USED = "every token uses all experts, whose softmax weights already sum to 1"
# Where a linear layer for each expert lies. Tools that quantise only such layers "linearise" stacks of experts into
# them: llm-compressor in the first two ways, ModelOpt in the third, and Unsloth in the last.
_LINEAR_LAYERS = ("{{}}.{}_proj", "experts.{{}}.{}_proj", "{}_proj.{{}}", "{}_projs.{{}}")


def expert_names(block: str) -> Replacements:
    """The replacement table of the experts under `block`: fused, stacked and one by one (`{}` is the number)."""
    within = f"{block}." if block else ""
    fused = f"{within}experts.gate_up_proj"
    table: dict[str, tuple[str, ...]] = {"ffn_gate_up_exps.weight": (fused, f"{fused}.weight")}
    for projection in PROJECTIONS:
        stacked = f"{within}experts.{projection}_proj"
        mlx = f"{within}switch_mlp.{projection}_proj.weight"
        table[f"ffn_{projection}_exps.weight"] = (stacked, f"{stacked}.weight", mlx)
    for projection in (*PROJECTIONS, "gate_up"):
        table[f"ffn_{projection}_exp"] = tuple(f"{within}experts.{each.format(projection)}" for each in _LINEAR_LAYERS)
    return table


def numbered_expert_names(block: str) -> Replacements:
    """`expert_names`, after Mixtral's w1, w2 and w3. transformers renames those on loading, and may save either."""
    numbered = {f"ffn_{projection}_exp": f"{block}.experts.{{}}.{name}" for projection, name in NUMBERED_NAMES.items()}
    return merge(numbered, expert_names(block))


MIXTRAL_NAMES = merge({"ffn_gate_inp": "block_sparse_moe.gate"}, numbered_expert_names("block_sparse_moe"))


@dataclass(frozen=True)
class RoutedExperts(Part):
    hidden: int
    width: int
    count: int
    used: int
    layers: Container[int] = EVERY_LAYER
    _: KW_ONLY
    latent: int | None = None  # the size of the experts' input and output, if only the router sees `hidden`

    adapted: ClassVar[Sequence[str]] = (
        "ffn_gate_inp",
        "ffn_gate_exps",
        "ffn_up_exps",
        "ffn_gate_up_exps",
        "ffn_down_exps",
    )
    scaled: ClassVar[Sequence[str]] = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
    replacements = {"ffn_gate_inp": "mlp.gate", **expert_names("mlp")}

    def __post_init__(self) -> None:
        if not 0 < self.used <= self.count:
            reason = f"there are only {self.count} experts" if self.used else "a token needs at least one expert"
            raise unsupported("num_experts_per_tok", self.used, reason)

    @property
    def input_size(self) -> int:
        return self.latent or self.hidden

    def metadata(self) -> Metadata:
        return {
            "expert_count": self.count,
            "expert_used_count": self.used,
            "expert_feed_forward_length": self.width,
        }

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index not in self.layers:
            return
        yield layer.copy("ffn_gate_inp.weight", Role.ROUTER, self.count, self.hidden)
        yield from self._gate_and_up(layer)
        yield layer.output("ffn_down_exps.weight", Role.EXPERT_DOWN, self._projection(layer, "down"))

    def _gate_and_up(self, layer: Scope) -> Iterator[Output]:
        for projection in ("gate", "up"):
            yield layer.output(f"ffn_{projection}_exps.weight", Role.EXPERT, self._projection(layer, projection))

    def _projection(self, layer: Scope, projection: str) -> Repacker:
        """All experts' matrices as [experts, out, in]. Names tell the layout; shapes cannot."""
        shape = (self.input_size, self.width) if projection == "down" else (self.width, self.input_size)
        if projection != "down" and (fused := self._fused(layer)):
            start = 0 if projection == "gate" else self.width
            return fused.slice(1, start, start + self.width)
        if any(layer.has(f"ffn_{other}_exps.weight") for other in (*PROJECTIONS, "gate_up")):
            return layer.source(f"ffn_{projection}_exps.weight", self.count, *shape)
        return self._one_by_one(layer, f"ffn_{projection}_exp.weight", *shape)

    def _fused(self, layer: Scope) -> Repacker | None:
        """Gate and up as one matrix for each expert, if they are stored so."""
        shape = (2 * self.width, self.input_size)
        if layer.has("ffn_gate_up_exps.weight"):
            return layer.source("ffn_gate_up_exps.weight", self.count, *shape)
        if has_linear_layers(layer, "gate_up"):
            return self._one_by_one(layer, "ffn_gate_up_exp.weight", *shape)
        return None

    def _one_by_one(self, layer: Scope, name: str, *shape: int) -> Repacker:
        """The stack of a tensor that each expert has of its own."""
        templates = layer.candidates(name)
        template = next((each for each in templates if each.format(0) in layer.inventory), templates[0])
        return stack([Source(template.format(expert), shape) for expert in range(self.count)])


def has_linear_layers(layer: Scope, *projections: str) -> bool:
    """Whether the experts have a linear layer each for any of these projections."""
    templates = (each for projection in projections for each in layer.candidates(f"ffn_{projection}_exp.weight"))
    return any(template.format(0) in layer.inventory for template in templates)


def untransposed_experts(experts: RoutedExperts, inventory: Inventory) -> dict[str, Repacker]:
    """For a publisher who stores fused experts as [in, out]. As in transformers, only their shapes can tell."""
    shapes = {"gate_up_proj": (2 * experts.width, experts.hidden), "down_proj": (experts.hidden, experts.width)}
    restored: dict[str, Repacker] = {}
    for name, stored in inventory.items():
        block, _, projection = name.rpartition(".")
        wanted = shapes.get(projection) if block.endswith(".experts") else None
        if wanted and stored[1:] != wanted and stored[1:] == wanted[::-1]:
            restored[name] = Source(name, stored).transpose()
    square = [projection for projection, (rows, columns) in shapes.items() if rows == columns]
    if restored and square:
        raise ArchError(
            f"{min(restored)} is stored as [in, out], but the experts' {square[0]} is square, and transformers takes "
            "that for [out, in]. Save both as [out, in]."
        )
    return restored


class FusedExperts(RoutedExperts):
    """Gate and up are written as one tensor."""

    def _gate_and_up(self, layer: Scope) -> Iterator[Output]:
        fused = self._fused(layer) or Concat((self._projection(layer, "gate"), self._projection(layer, "up")), axis=1)
        yield layer.output("ffn_gate_up_exps.weight", Role.EXPERT, fused)


class UngatedExperts(RoutedExperts):
    """Experts that have only an up and a down projection."""

    def _gate_and_up(self, layer: Scope) -> Iterator[Output]:
        yield layer.output("ffn_up_exps.weight", Role.EXPERT, self._projection(layer, "up"))


@dataclass(frozen=True)
class LatentProjections(Part):
    """The way into and out of the experts' latent space, if they have one. llama.cpp applies no adapter to it."""

    experts: RoutedExperts
    # Each GGUF architecture has its own names for these.
    key: str
    down: str
    up: str

    def metadata(self) -> Metadata:
        return {self.key: self.experts.latent} if self.experts.latent else {}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        experts = self.experts
        if experts.latent and index in experts.layers:
            yield layer.copy(f"{self.down}.weight", Role.MLP, experts.latent, experts.hidden)
            yield layer.copy(f"{self.up}.weight", Role.MLP, experts.hidden, experts.latent)
