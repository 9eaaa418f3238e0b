"""Experts that their publisher stores as `w13_weight`, whose rows alternate between gate and up, and `w2_weight`."""

from arch.base.scope import Inventory
from arch.parts.experts import FusedExperts
from arch.repack import Repacker, Source, evens_then_odds


class ScaledFusedExperts(FusedExperts):
    """For an architecture that applies a `.scale` tensor to the fused matrices too."""

    scaled = ("ffn_gate_up_exps", "ffn_down_exps")


def uninterleaved_experts(inventory: Inventory) -> dict[str, Repacker]:
    restored: dict[str, Repacker] = {}
    for name, shape in inventory.items():
        block, _, parameter = name.rpartition(".")
        if parameter == "w13_weight" and len(shape) == 3:
            restored[f"{block}.gate_up_proj"] = Source(name, shape).take(1, evens_then_odds(shape[1]))
        elif parameter == "w2_weight":
            restored[f"{block}.down_proj"] = Source(name, shape)
    return restored
