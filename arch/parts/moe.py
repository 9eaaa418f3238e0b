"""Mixture of experts (MoE): a router picks a few experts for each token. In llama.cpp, see `build_moe_ffn`.

`moe_block` gives the whole block. It is made of `RoutedExperts`, which reads every layout that checkpoints store
experts in, and of `Routing`.
"""

from abc import abstractmethod
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal

from gguf import ExpertGatingFuncType as Gating

from arch.base.component import Keys, Part
from arch.base.config import Count, DecoderConfig, Experts, Positive, Width, aliased, unsupported
from arch.base.output import Metadata, Output, Role
from arch.base.scope import Replacements, Scope, merge
from arch.parts.layers import EVERY_LAYER, layers_except, layers_from, layers_of, leading_count
from arch.parts.mlp import PROJECTIONS, DenseMlp, PaddedSharedExperts, SharedExperts, SilentSharedExpert
from arch.repack import Concat, Repacker, Source, stack

NUMBERED_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}
ALL_EXPERTS_USED = "every token uses all experts, whose softmax weights already sum to 1"
# Where a linear layer for each expert lies. Tools that quantise only such layers "linearise" stacks of experts into
# them: llm-compressor in the first two ways, ModelOpt in the third, and Unsloth in the last.
_LINEAR_LAYERS = ("{{}}.{}_proj", "experts.{{}}.{}_proj", "{}_proj.{{}}", "{}_projs.{{}}")
EXPERT_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")
# What transformers' sigmoid routers behave by, without reading the keys.
SIGMOID_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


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


class FusedExperts(RoutedExperts):
    """Gate and up are written as one tensor."""

    def _gate_and_up(self, layer: Scope) -> Iterator[Output]:
        fused = self._fused(layer) or Concat((self._projection(layer, "gate"), self._projection(layer, "up")), axis=1)
        yield layer.output("ffn_gate_up_exps.weight", Role.EXPERT, fused)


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


@dataclass(frozen=True)
class Routing(Part):
    """How experts are chosen and weighted, for GGUF architectures that read this from the file."""

    experts: RoutedExperts
    gating: int  # an ExpertGatingFuncType
    _: KW_ONLY
    normalise: bool = True
    scale: float = 1.0
    has_bias: bool = True  # on the choice of experts, and not on their weights
    groups: tuple[int, int] = (1, 1)  # how many groups of experts there are, and how many a token may use

    replacements = {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"}

    def __post_init__(self) -> None:
        groups, used = self.groups
        if used > groups:
            raise unsupported("topk_group", used, f"n_group is only {groups}")
        if used == groups:
            return
        per_group, remainder = divmod(self.experts.count, groups)
        if remainder or per_group < 2:
            raise unsupported("n_group", groups, "experts must form equal groups of two or more")
        if per_group * used < self.experts.used:
            raise unsupported("topk_group", used, "these groups hold fewer than num_experts_per_tok experts")

    def metadata(self) -> Metadata:
        metadata: Metadata = {
            "expert_gating_func": int(self.gating),
            "expert_weights_norm": self.normalise,
            "expert_weights_scale": self.scale,
        }
        groups, used = self.groups
        if used < groups:
            metadata |= {"expert_group_count": groups, "expert_group_used_count": used}
        return metadata

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if self.has_bias and index in self.experts.layers:
            yield layer.copy("exp_probs_b.bias", Role.BIAS, self.experts.count)


class BaseMoeConfig(DecoderConfig):
    """What `moe_block` asks of a config. Its two subclasses read the two usual sets of keys."""

    dense_key: ClassVar[str] = "mlp_layer_types"  # to blame for the dense layers

    @property
    @abstractmethod
    def dense_layers(self) -> Collection[int]: ...

    @property
    def dense_width(self) -> int:
        return self.intermediate_size

    @abstractmethod
    def routed_experts(self) -> RoutedExperts: ...


class MoeConfig(BaseMoeConfig):
    """The keys that transformers gives to most new models."""

    moe_intermediate_size: Width = 512
    num_experts: Experts = 256
    num_experts_per_tok: Experts = 8
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    @property
    def dense_layers(self) -> Collection[int]:
        if self.mlp_layer_types is None:
            return [index for index in self.dense_by_default() if index < self.num_hidden_layers]
        return layers_of("dense", self.per_layer("mlp_layer_types", self.mlp_layer_types))

    def dense_by_default(self) -> Collection[int]:
        return [0]

    @property
    def expert_width(self) -> int:
        return self.moe_intermediate_size

    def routed_experts(self) -> RoutedExperts:
        layers = layers_except(self.dense_layers)
        return RoutedExperts(self.hidden_size, self.expert_width, self.num_experts, self.num_experts_per_tok, layers)


class DeepseekMoeConfig(BaseMoeConfig):
    """DeepSeekMoE's keys, which many families took over, with GLM-4.5's defaults. The dense layers come first."""

    moe_intermediate_size: Width = 1408
    n_routed_experts: Experts = aliased(128, *EXPERT_COUNT_KEYS)
    n_shared_experts: Count | None = 1
    num_experts_per_tok: Experts = 8
    routed_scaling_factor: Positive = 1.0
    norm_topk_prob: bool | None = True
    n_group: Count | None = 1
    topk_group: Count | None = 1
    first_k_dense_replace: Count = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    # Whether mlp_layer_types outranks first_k_dense_replace where both are given.
    prefers_layer_types: ClassVar[bool] = False

    @property
    def dense_count(self) -> int:
        is_counted = "first_k_dense_replace" in self.model_fields_set and not self.prefers_layer_types
        if self.mlp_layer_types is None or is_counted:
            return min(self.first_k_dense_replace, self.num_hidden_layers)
        kinds = self.per_layer("mlp_layer_types", self.mlp_layer_types)
        return leading_count([kind == "dense" for kind in kinds], "mlp_layer_types", kinds)

    @property
    def dense_layers(self) -> range:
        return range(self.dense_count)

    def routed_experts(self) -> RoutedExperts:
        count, used = self.n_routed_experts, self.num_experts_per_tok
        return RoutedExperts(self.hidden_size, self.moe_intermediate_size, count, used, layers_from(self.dense_count))

    @property
    def shared_width(self) -> int:
        return (self.n_shared_experts or 0) * self.moe_intermediate_size

    @property
    def normalises(self) -> bool:
        return bool(self.norm_topk_prob)

    @property
    def groups(self) -> tuple[int, int]:
        """How many groups of experts there are, and how many of them a token may use."""
        groups = self.n_group or 1
        if self.topk_group is None or (groups, self.topk_group) == (1, 0):
            return groups, groups
        return groups, self.topk_group


def moe_block(
    config: BaseMoeConfig,
    gating: Gating = Gating.SIGMOID,
    *,
    normalise: bool = True,
    scale: float = 1.0,
    has_bias: bool = True,
    groups: tuple[int, int] = (1, 1),
    shared_width: int | None = None,  # None where the runtime runs no shared expert, 0 where only the model has none
    dense_first: bool = True,  # whether the runtime needs the dense layers before the others
) -> list[Part]:
    """Dense MLPs in some layers, and in the others a router, its experts and perhaps a shared expert."""
    dense = config.dense_layers
    experts = config.routed_experts()
    parts: list[Part] = [
        DenseMlp(config.hidden_size, config.dense_width, dense),
        experts,
        Routing(experts, gating, normalise=normalise, scale=scale, has_bias=has_bias, groups=groups),
        Keys({"feed_forward_length": config.dense_width}),
    ]
    if dense_first:
        is_dense = [index in dense for index in range(config.num_hidden_layers)]
        parts.append(Keys({"leading_dense_block_count": leading_count(is_dense, config.dense_key, dense)}))
    if shared_width is not None:
        shared = shared_experts(experts, shared_width)
        # Runtimes take the width from its own key, or as a multiple of the experts'.
        count = max(shared.width // experts.width, 1)
        parts += shared, Keys({"expert_shared_count": count, "expert_shared_feed_forward_length": shared.width})
    return parts


def deepseek_moe(config: DeepseekMoeConfig, gating: Gating, *, always_biased: bool = False) -> list[Part]:
    """The `moe_block` that DeepSeek's keys describe. Its runtimes know shared experts only by their count."""
    has_bias = always_biased or gating is Gating.SIGMOID
    scale = config.routed_scaling_factor
    block = moe_block(config, gating, normalise=config.normalises, scale=scale, has_bias=has_bias, groups=config.groups)
    experts = config.routed_experts()
    if not config.shared_width:
        return [*block, shared_experts(experts, 0), Keys({"expert_shared_count": 1})]
    return [
        *block,
        PaddedSharedExperts(experts.hidden, config.shared_width, experts.layers, routed_width=experts.width),
    ]


def shared_experts(experts: RoutedExperts, width: int) -> SharedExperts:
    """For a runtime that insists on a shared expert beside these. A width of 0 gives one of zeros."""
    kind = SharedExperts if width else SilentSharedExpert
    return kind(experts.hidden, width or experts.width, experts.layers)
