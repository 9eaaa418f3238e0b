"""LoRA layers that were left inside a model when it was saved."""

import re
from collections import defaultdict

from convert.containers.stored import StoredTensor
from convert.errors import InputError
from convert.remarks import Remarks
from convert.sources.derived import is_all_zeros
from convert.sources.weights import PlainWeight

_LORA_TENSOR = re.compile(r"(.*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector|a|b)(\..*)?")


def without_lora_layers(tensors: dict[str, StoredTensor], remarks: Remarks) -> dict[str, StoredTensor]:
    """Factors whose product is zero are left out. Others are refused: only the adapter's config has their scale."""
    matches = [match for name in tensors if ".lora_" in name and (match := _LORA_TENSOR.fullmatch(name))]
    if not matches:
        return tensors
    example = tensors[matches[0].string].name
    if len(matches) == len(tensors):
        raise InputError(
            f"the weights are only a LoRA adapter's factors, such as {example}. Save the adapter with PEFT's "
            "save_pretrained, and convert its base model with --lora."
        )
    # By module and adapter: a layer may hold several.
    layers: dict[tuple[str, str | None], list[StoredTensor]] = defaultdict(list)
    for match in matches:
        layers[match[1], match[3]].append(tensors[match.string])
    for factors in layers.values():
        if not _changes_nothing(factors):
            raise InputError(
                f"the checkpoint holds an unmerged LoRA adapter: {len(matches):,} tensors, such as {factors[0].name}. "
                "Call merge_and_unload() before saving; or save the adapter alone, and convert its base model with "
                "--lora. If it is merged already, remove these tensors."
            )
    remarks.note(f"left out {len(matches):,} tensors (LoRA layers whose product is zero), such as {example}")
    dropped = {match.string for match in matches}
    return {name: tensor for name, tensor in tensors.items() if name not in dropped}


def _changes_nothing(factors: list[StoredTensor]) -> bool:
    if any(".lora_magnitude_vector" in factor.name for factor in factors):  # DoRA rescales rows whatever its factors
        return False
    return any(is_all_zeros(PlainWeight(factor)) for factor in factors)
