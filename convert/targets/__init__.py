"""The runtimes that a file can be meant for."""

from arch.base.runtime import Description
from convert.errors import UsageError
from convert.specs import Request
from convert.targets.ollama import Ollama
from convert.targets.target import Compat, Target

__all__ = ["TARGETS", "Description", "Target", "target_of"]

TARGETS = {target.name: target for target in (Target(), Compat(), Ollama())}


def target_of(request: Request) -> Target:
    """The target that a request names, if it can load what is asked for."""
    if request.model.target not in TARGETS:
        raise UsageError(f"--target {request.model.target} is not known. Choose from {', '.join(TARGETS)}.")
    target = TARGETS[request.model.target]
    target.check(request)
    return target
