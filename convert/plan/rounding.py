"""Which tensors are rounded with error feedback, and the keys by which a file says so."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from arch.base.output import Metadata
from convert.containers.imatrix import Imatrix
from convert.model.model import Kind, Model
from convert.plan.imatrix import is_mtp, is_searched
from convert.plan.plan import PlannedTensor
from convert.plan.presets import layer_of

ROUNDING_PREFIX = "moe2gguf.rounding."
_VERSION = 1  # of those keys
FEEDBACK_REVISION = 1  # raise it when the rounding's bytes change, so that earlier output is not kept
HEAD_TURN = 2**31


def head_of(model: Model) -> str:
    return "output.weight" if any(each.name == "output.weight" for each in model.outputs) else "token_embd.weight"


def with_feedback(tensors: Sequence[PlannedTensor], model: Model) -> list[PlannedTensor]:
    """All that is encoded in under 8 bits and multiplied by, but for MTP layers, whose errors cost only speed."""
    head, own_keys = head_of(model), model.own_keys

    def turn_of(tensor: PlannedTensor) -> int | None:
        if model.kind is not Kind.TEXT or not is_searched(tensor) or is_mtp(tensor.name, own_keys):
            return None
        if tensor.name == head:
            return HEAD_TURN
        return layer_of(tensor.name) if tensor.importance else None

    return [replace(tensor, feedback_turn=turn_of(tensor)) for tensor in tensors]


def feedback_digest(imatrix: Imatrix | None, tensors: Sequence[PlannedTensor]) -> str:
    """A tensor's bytes then also depend on the text, and on all the weights before it."""
    if not imatrix or all(tensor.feedback_turn is None for tensor in tensors):
        return ""
    return f"{FEEDBACK_REVISION} {imatrix.calibration.get('fingerprint')} {imatrix.calibration.get('weights')}"


def rounding_keys(imatrix: Imatrix | None, tensors: Sequence[PlannedTensor]) -> Metadata:
    if not feedback_digest(imatrix, tensors):
        return {}
    return {f"{ROUNDING_PREFIX}version": _VERSION, f"{ROUNDING_PREFIX}method": "feedback"}


def has_feedback(keys: Mapping[str, Any]) -> bool:
    return keys.get(f"{ROUNDING_PREFIX}method") == "feedback"
