"""DeepSeek's mixture of experts, which many families took over: dense layers first, then routed and shared experts."""

from typing import ClassVar, Literal

from gguf import ExpertGatingFuncType as Gating

from arch.base.component import Keys, Part
from arch.base.config import Count, DecoderConfig, Experts, Positive, Width, aliased
from arch.parts.experts import RoutedExperts
from arch.parts.layers import layers_from, leading_count
from arch.parts.mlp import DenseMlp, SharedExperts, SilentSharedExpert
from arch.parts.routing import Routing

EXPERT_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")
# What transformers' sigmoid routers behave by, without reading the keys.
SIGMOID_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


class MixtureConfig(DecoderConfig):
    """The defaults are GLM-4.5's."""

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
    def dense_layers(self) -> int:
        is_counted = "first_k_dense_replace" in self.model_fields_set and not self.prefers_layer_types
        if self.mlp_layer_types is None or is_counted:
            return min(self.first_k_dense_replace, self.num_hidden_layers)
        kinds = self.per_layer("mlp_layer_types", self.mlp_layer_types)
        return leading_count([kind == "dense" for kind in kinds], "mlp_layer_types", kinds)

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


def routed_experts(config: MixtureConfig, latent: int | None = None) -> RoutedExperts:
    hidden, width = config.hidden_size, config.moe_intermediate_size
    count, used = config.n_routed_experts, config.num_experts_per_tok
    return RoutedExperts(hidden, width, count, used, layers_from(config.dense_layers), latent=latent)


def routing(config: MixtureConfig, experts: RoutedExperts, gating: Gating, *, has_bias: bool) -> Routing:
    scale = config.routed_scaling_factor
    return Routing(experts, gating, normalise=config.normalises, scale=scale, has_bias=has_bias, groups=config.groups)


def mixture(
    config: MixtureConfig, gating: Gating, *, latent: int | None = None, always_biased: bool = False
) -> tuple[Part, ...]:
    """Sigmoid gating comes with a bias on the choice of experts."""
    hidden, width, dense = config.hidden_size, config.moe_intermediate_size, config.dense_layers
    experts = routed_experts(config, latent)
    shared = SharedExperts if config.n_shared_experts else SilentSharedExpert
    shared_count = config.n_shared_experts or 1
    has_bias = always_biased or gating is Gating.SIGMOID
    return (
        DenseMlp(hidden, config.intermediate_size, range(dense)),
        experts,
        routing(config, experts, gating, has_bias=has_bias),
        shared(hidden, width * shared_count, experts.layers),
        Keys({"leading_dense_block_count": dense, "expert_shared_count": shared_count}),
    )
