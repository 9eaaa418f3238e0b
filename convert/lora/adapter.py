"""An adapter's folder, read from headers alone."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from arch.repack import Repacker, Source
from convert.errors import InputError, UsageError
from convert.fileio import user_path
from convert.lora.config import AdapterConfig, parse_adapter_config
from convert.remarks import Remarks
from convert.sources.jsonfile import read_object
from convert.sources.pytorch_file import read_pytorch
from convert.sources.safetensors_file import read_safetensors
from convert.sources.stored import LocalFile
from convert.sources.weights import PlainWeight, Weight

WeightedPath = str | Path | tuple[str | Path, float]

KEY_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight)?")
_WRAPPER = ".base_layer"


@dataclass(frozen=True)
class Target:
    """The factors on one parameter. Over all experts, A is [experts * rank, in] and B is [out, rank * experts]."""

    module: str
    parameter: str  # "weight", or an expert tensor's name such as gate_up_proj
    a: Source
    b: Source
    rank: int
    scale: float
    is_embedding: bool
    is_parameter: bool  # whether PEFT targets it through target_parameters
    magnitude: Source | None  # DoRA's

    @property
    def name(self) -> str:
        return f"{self.module}.{self.parameter}"

    @property
    def experts(self) -> int:
        return self.a.shape[0] // self.rank

    def factors(self, expert: int) -> tuple[Repacker, Repacker]:
        """B and A of one matrix."""
        if self.experts == 1:
            return self.b, self.a
        first = expert * self.rank
        return self.b.slice(1, expert, self.b.shape[1], self.experts), self.a.slice(0, first, first + self.rank)


@dataclass(frozen=True)
class Adapter:
    folder: Path
    document: Mapping[str, Any]
    config: AdapterConfig
    file: LocalFile
    weights: Mapping[str, Weight]  # by key
    targets: tuple[Target, ...]
    saved: Mapping[str, str]  # the keys of whole tensors, by the name of the tensor that each replaces


def parse_weighted(argument: WeightedPath, option: str) -> tuple[Path, float]:
    """`PATH`, `PATH=NUMBER` or a pair. A folder whose own name holds an equals sign is taken whole."""
    path, number = argument if isinstance(argument, tuple) else (argument, 1.0)
    if isinstance(argument, str) and "=" in argument and not Path(argument).exists():
        path, _, text = argument.rpartition("=")
        try:
            number = float(text)
        except ValueError:
            raise UsageError(f"{option} {argument}: {text!r} is not a number. Give FOLDER or FOLDER=NUMBER.") from None
    if not math.isfinite(number):
        raise UsageError(f"{option} {path}={number}: the number must be finite.")
    return user_path(path), float(number)


def read_adapter(folder: Path, remarks: Remarks) -> Adapter:
    config_path = folder / "adapter_config.json"
    if not config_path.is_symlink() and not config_path.exists():
        raise InputError(f"{folder} has no adapter_config.json. Give the folder in which PEFT saved the adapter.")
    document = read_object(config_path)
    config = parse_adapter_config(document, config_path)
    path, pickled = folder / "adapter_model.safetensors", folder / "adapter_model.bin"
    file = LocalFile(pickled if pickled.exists() and not path.exists() else path)
    stored = read_pytorch(file, remarks) if file.path.suffix == pickled.suffix else read_safetensors(file)
    weights: dict[str, Weight] = {tensor.name: PlainWeight(tensor) for tensor in stored}
    if not weights:
        raise InputError(f"{file.name} holds no tensors. Save the adapter again.")
    factors: dict[str, dict[str, Source]] = {}
    saved = {}
    for key, weight in weights.items():
        weight.check()
        if 0 in weight.shape or not weight.shape:
            raise InputError(f"{file.name}: {key} is empty. Gather the adapter's shards before saving it.")
        name = key.removeprefix(KEY_PREFIX)
        if match := _FACTOR.fullmatch(name):
            factors.setdefault(match[1], {})[match[2]] = Source(key, weight.shape)
        elif "lora_" in name:
            raise InputError(f"{file.name}: {key} cannot be applied. Merge the adapter with PEFT.")
        elif ".original_module." not in name:  # the frozen twin of a module that is saved whole
            saved[re.sub(r"\.(base_layer|modules_to_save(\.default)?)\b", "", name)] = key
    return Adapter(folder, document, config, file, weights, tuple(_targets(factors, config, file.name)), saved)


def _targets(factors: Mapping[str, Mapping[str, Source]], config: AdapterConfig, file_name: str) -> Iterator[Target]:
    for wrapped, found in factors.items():
        module = wrapped.replace(_WRAPPER, "")
        a, b = (found.get(side) or found.get(f"embedding_{side}") for side in "AB")
        magnitude = found.get("magnitude_vector")
        if not a or not b or config.use_dora != bool(magnitude):
            needed = "lora_A, lora_B and lora_magnitude_vector" if config.use_dora else "lora_A and lora_B"
            raise InputError(f"{file_name}: by its config, {module} must have just {needed}. Save the adapter again.")
        parameter = _parameter(wrapped, factors, config)
        is_parameter = any(f".{module}.{parameter}".endswith(f".{each}") for each in config.target_parameters)
        is_parameter |= parameter != "weight"
        path = f"{module}.{parameter}" if is_parameter else module
        rank = config.rank(path)
        fits = len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1] and a.shape[0] % rank == 0
        if not fits or (parameter == "weight" and a.shape[0] != rank):
            raise InputError(
                f"{file_name}: the factors of {module} are {list(a.shape)} and {list(b.shape)}, which do not fit the "
                f"rank {rank}. Use the adapter_config.json that was saved with them."
            )
        yield Target(module, parameter, a, b, rank, config.scale(path), "embedding_A" in found, is_parameter, magnitude)


def _parameter(wrapped: str, factors: Mapping[str, object], config: AdapterConfig) -> str:
    """Keys do not name an expert parameter. PEFT wraps them in the module's order, so the first lies deepest."""
    module = wrapped.replace(_WRAPPER, "")
    if not module.endswith(".experts"):
        return "weight"
    if f"{module}{_WRAPPER}" in factors:
        return "down_proj" if wrapped == module else "gate_up_proj"
    targets_gate_up = any(f".{module}.gate_up_proj".endswith(f".{each}") for each in config.target_parameters)
    return "gate_up_proj" if targets_gate_up else "down_proj"
