"""The command that runs a file."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from arch.drafts import speculation_flags
from arch.projectors import is_projector
from arch.runtimes.architectures import WITHOUT_FLASH_ATTENTION
from convert.plan.placement import Placement
from convert.plan.presets import layer_of

_USUAL_BETAS = (32, 1)
_THE_MODEL = "MODEL.gguf"  # for a file that runs only beside one
_LONGEST_OLLAMA_NAME = 80


def flags_in_keys(architecture: str, own_keys: Mapping[str, Any]) -> tuple[str, ...]:
    """The run flags that a file's own keys call for: llama.cpp reads YaRN's betas for only a few architectures."""
    flags = ("--flash-attn", "off") if architecture in WITHOUT_FLASH_ATTENTION else ()
    fast, slow = (own_keys.get(f"rope.scaling.yarn_beta_{end}") for end in ("fast", "slow"))
    if isinstance(fast, float) and isinstance(slow, float) and (fast, slow) != _USUAL_BETAS:
        return (*flags, "--yarn-beta-fast", f"{fast:g}", "--yarn-beta-slow", f"{slow:g}")
    return flags


def server_command(
    path: Path,
    keys: Mapping[str, Any],
    tensors: Sequence[str],
    run_flags: Sequence[str] = (),
    placement: Placement | None = None,
) -> str | None:
    """None for a file that nothing runs. `run_flags` are those that the model needs, each with its value."""
    file = str(path.absolute())
    kind = keys.get("general.type")
    layers = {layer for layer in map(layer_of, tensors) if layer >= 0}
    if not tensors or kind == "imatrix":
        return None
    if is_projector(keys):
        words = [_THE_MODEL, "--mmproj", file]
    elif kind == "adapter":
        words = [_THE_MODEL, "--lora", file]
    elif speculation := speculation_flags(keys, tensors):
        words = [_THE_MODEL, *speculation, "--model-draft", file]
    elif layers and 0 not in layers:
        words = [_THE_MODEL, "--spec-type", "draft-mtp", "--model-draft", file]
    else:
        words = [file]
    if placement:
        words += placement.flags
    for flag, value in zip(run_flags[::2], run_flags[1::2], strict=True):
        if flag not in words:
            words += [flag, value]
    return shlex.join(["llama-server", "--model", *words])


def ollama_command(path: Path, modelfile: Path) -> str:
    name = re.sub(r"[^\w.-]+", "-", path.stem.lower(), flags=re.ASCII)[-_LONGEST_OLLAMA_NAME:].strip(".-")
    return shlex.join(["ollama", "create", name or "model", "--file", str(modelfile.absolute())])
