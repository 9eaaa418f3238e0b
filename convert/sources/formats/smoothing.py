"""ModelOpt's AWQ and SmoothQuant multiply a layer's input by a vector, which is the same as scaling its columns."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from convert.arrays import Array, Scratch
from convert.containers.stored import StoredTensor
from convert.errors import InputError
from convert.sources.derived import WrappedWeight
from convert.sources.formats.companions import SCALE_DTYPES, Companions, expect, read_scales
from convert.sources.weights import Weight


@dataclass(frozen=True, slots=True)
class SmoothedWeight(WrappedWeight):
    factors: StoredTensor

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        values = self.base.f32_rows(start, stop, scratch)
        with np.errstate(all="ignore"):  # the encoder reports what is not finite
            values *= read_scales(self.factors, 0, 1, scratch)
        return values


def fold(weights: dict[str, Weight], tensors: Mapping[str, StoredTensor], companions: Companions) -> None:
    """Fold each `pre_quant_scale` into its weight, which must be among the quantised `weights`."""
    for name, factors in tensors.items():
        if not name.endswith("pre_quant_scale"):
            continue
        owner = name.rpartition(".")[0].removesuffix(".input_quantizer") + ".weight"
        if owner not in weights:
            raise InputError(
                f"{factors.name} scales the input of a layer that is not quantised, and it cannot be told whether "
                "the weight includes it. Convert the original checkpoint, or remove the tensor if the weight does."
            )
        weight = weights[owner]
        expect(factors, SCALE_DTYPES, weight.shape[-1:], weight.stored)
        weights[owner] = SmoothedWeight(weight.stored, weight, factors)
        companions.used.add(name)
