"""Which tensors are rounded with error feedback, and the keys by which a file says so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from arch.base.output import Metadata
from convert.containers.imatrix import Directions, Imatrix
from convert.model.model import Kind, Model
from convert.plan.imatrix import is_mtp, is_searched
from convert.plan.plan import PlannedTensor
from convert.plan.presets import layer_of

ROUNDING_PREFIX = "quantize.rounding."
_VERSION = 1  # of those keys
FEEDBACK_REVISION = 1  # raise it when the rounding's bytes change, so that earlier output is not kept
EMBEDDING = "token_embd.weight"
EMBEDDING_TURN, HEAD_TURN = -1, 2**31  # between them, a layer's turn is its number


@dataclass(frozen=True)
class LayerError:
    """The errors of a layer's matrices, as shares of their outputs: the root mean square, under each rounding."""

    layer: int | None  # None for the output head
    nearest: float
    feedback: float


def head_of(model: Model) -> str:
    return "output.weight" if any(each.name == "output.weight" for each in model.outputs) else EMBEDDING


def with_feedback(
    tensors: Sequence[PlannedTensor], model: Model, imatrix: Imatrix | None, *, is_mix: bool
) -> list[PlannedTensor]:
    """Give a turn to each matrix that is encoded in under 8 bits, but not in MTP layers, whose errors cost only speed.

    Directions come with the sensitivities, which a preset does without. It never takes them, so that its bytes
    do not depend on what else has been made from the imatrix.
    """
    head, own_keys = head_of(model), model.own_keys
    directions = (imatrix.directions if imatrix and is_mix else None) or {}

    def turn_of(tensor: PlannedTensor) -> int | None:
        if model.kind is not Kind.TEXT or not is_searched(tensor) or is_mtp(tensor.name, own_keys):
            return None
        if tensor.name == head:
            return HEAD_TURN
        if tensor.name == EMBEDDING and EMBEDDING in directions:
            return EMBEDDING_TURN
        return layer_of(tensor.name) if tensor.importance else None

    def directions_of(tensor: PlannedTensor) -> Directions | None:
        found = directions.get(tensor.name)
        outputs = tensor.shape[-1] if tensor.name == EMBEDDING else tensor.shape[-2]
        return found if found and found.stored.shape[0] == outputs else None

    turns = ((tensor, turn_of(tensor)) for tensor in tensors)
    return [
        tensor if turn is None else replace(tensor, feedback_turn=turn, directions=directions_of(tensor))
        for tensor, turn in turns
    ]


def feedback_digest(imatrix: Imatrix | None, tensors: Sequence[PlannedTensor]) -> str:
    """What else decides the bytes under feedback: the text, and the weights of earlier layers. Empty without it."""
    if not imatrix or all(tensor.feedback_turn is None for tensor in tensors):
        return ""
    row_gains = [tensor.directions.gain for tensor in tensors if tensor.directions]
    return repr([FEEDBACK_REVISION, *map(imatrix.calibration.get, ("fingerprint", "weights")), row_gains])


def rounding_keys(imatrix: Imatrix | None, tensors: Sequence[PlannedTensor]) -> Metadata:
    if not feedback_digest(imatrix, tensors):
        return {}
    return {f"{ROUNDING_PREFIX}version": _VERSION, f"{ROUNDING_PREFIX}method": "feedback"}


def has_feedback(keys: Mapping[str, Any]) -> bool:
    return keys.get(f"{ROUNDING_PREFIX}method") == "feedback"
