"""Dense layers and layers of experts, for families whose keys are not DeepSeek's."""

from collections.abc import Collection
from typing import ClassVar, Literal

from gguf import ExpertGatingFuncType as Gating

from arch.base.component import Keys, Part
from arch.base.config import DecoderConfig, Experts, Width
from arch.parts.experts import RoutedExperts
from arch.parts.layers import layers_except, layers_of, leading_count
from arch.parts.mlp import DenseMlp, SharedExperts, SilentSharedExpert
from arch.parts.routing import Routing


class ExpertLayersConfig(DecoderConfig):
    moe_intermediate_size: Width = 512
    num_experts: Experts = 256
    num_experts_per_tok: Experts = 8
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    dense_key: ClassVar[str] = "mlp_layer_types"  # to blame for the dense layers

    @property
    def dense_layers(self) -> Collection[int]:
        if self.mlp_layer_types is None:
            return [index for index in self.dense_by_default() if index < self.num_hidden_layers]
        return layers_of("dense", self.per_layer("mlp_layer_types", self.mlp_layer_types))

    def dense_by_default(self) -> Collection[int]:
        return [0]

    @property
    def dense_width(self) -> int:
        return self.intermediate_size

    @property
    def expert_width(self) -> int:
        return self.moe_intermediate_size


def expert_layers(
    config: ExpertLayersConfig,
    gating: Gating = Gating.SIGMOID,
    *,
    normalise: bool = True,
    scale: float = 1.0,
    has_bias: bool = True,
    groups: tuple[int, int] = (1, 1),
    shared_width: int | None = None,  # None where the runtime runs no shared expert, 0 where only the model has none
    dense_first: bool = True,  # whether the runtime needs the dense layers before the others
) -> list[Part]:
    hidden, dense = config.hidden_size, config.dense_layers
    count, used = config.num_experts, config.num_experts_per_tok
    experts = RoutedExperts(hidden, config.expert_width, count, used, layers_except(dense))
    parts: list[Part] = [
        DenseMlp(hidden, config.dense_width, dense),
        experts,
        Routing(experts, gating, normalise=normalise, scale=scale, has_bias=has_bias, groups=groups),
        Keys({"feed_forward_length": config.dense_width}),
    ]
    if dense_first:
        is_dense = [index in dense for index in range(config.num_hidden_layers)]
        parts.append(Keys({"leading_dense_block_count": leading_count(is_dense, config.dense_key, dense)}))
    if shared_width is not None:
        width = shared_width or config.expert_width
        # Runtimes take the width from its own key, or as a multiple of the experts'.
        shared_count = max(width // config.expert_width, 1)
        shared = SharedExperts if shared_width else SilentSharedExpert
        parts.append(shared(hidden, width, experts.layers))
        parts.append(Keys({"expert_shared_count": shared_count, "expert_shared_feed_forward_length": width}))
    return parts
