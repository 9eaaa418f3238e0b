"""How a router's scores choose and weigh the experts."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass

from arch.base.component import Part
from arch.base.config import unsupported
from arch.base.output import Metadata, Output, Role
from arch.base.scope import Scope
from arch.parts.experts import RoutedExperts


@dataclass(frozen=True)
class Routing(Part):
    """How experts are chosen and weighted, for GGUF architectures that read this from the file."""

    experts: RoutedExperts
    gating: int  # an ExpertGatingFuncType
    _: KW_ONLY
    normalise: bool
    scale: float = 1.0
    has_bias: bool = False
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
