"""An adapter's folder, read from headers alone."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from arch.naming import without_training_wrappers
from arch.repack import Repacker, Source
from convert.containers.jsonfile import read_object
from convert.containers.pytorch_file import read_pytorch
from convert.containers.safetensors_file import read_safetensors
from convert.containers.stored import LocalFile
from convert.errors import InputError
from convert.lora.config import AdapterConfig, Scaling, parse_adapter_config
from convert.lora.names import part_beside_the_text_model, split_prefix
from convert.remarks import Remarks
from convert.sources.weights import PlainWeight, Weight

KEY_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight)?")
_WRAPPER = ".base_layer"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model", "hy.tiktoken", "tekken.json")

Selection = Callable[[Mapping[str, Weight]], dict[str, Weight]]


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

    @property
    def has_tokenizer(self) -> bool:
        has_vocabulary = any((self.folder / name).exists() for name in _VOCABULARIES)
        return has_vocabulary and (self.folder / "tokenizer_config.json").exists()


def read_adapter(folder: Path, remarks: Remarks, *, select: Selection | None = None) -> Adapter:
    """`select` chooses among the tensors. Without it, those on a vision tower and the like go, with a note."""
    config_path = folder / "adapter_config.json"
    if not config_path.is_symlink() and not config_path.exists():
        raise InputError(f"{folder} has no adapter_config.json. Give the folder in which PEFT saved the adapter.")
    document = read_object(config_path)
    if "lora_parameters" in document:
        raise InputError(f"{folder} is an adapter from mlx-lm. Merge it with mlx_lm.fuse, and convert the result.")
    config = parse_adapter_config(document, config_path)
    scaling = Scaling(config, config_path)
    path, pickled = folder / "adapter_model.safetensors", folder / "adapter_model.bin"
    file = LocalFile(pickled if pickled.exists() and not path.exists() else path)
    stored = read_pytorch(file, remarks) if file.path.suffix == pickled.suffix else read_safetensors(file)
    weights: dict[str, Weight] = {tensor.name: PlainWeight(tensor) for tensor in stored}
    if not weights:
        raise InputError(f"{file.name} holds no tensors. Save the adapter again.")
    weights = select(weights) if select else _on_the_text_model(weights, file.name, remarks)
    factors: dict[str, dict[str, Source]] = {}
    saved = {}
    for key, weight in weights.items():
        weight.check()
        if 0 in weight.shape or not weight.shape:
            raise InputError(f"{file.name}: {key} is empty. Gather the adapter's shards before saving it.")
        name = without_training_wrappers(key).removeprefix(KEY_PREFIX)
        if match := _FACTOR.fullmatch(name):
            earlier = factors.setdefault(match[1], {}).setdefault(match[2], Source(key, weight.shape))
            if earlier.name != key:
                raise InputError(f"{file.name}: {earlier.name} and {key} are one factor. Remove the stale one.")
        elif "lora_" in name:
            raise InputError(f"{file.name}: {key} cannot be applied. Merge the adapter with PEFT.")
        elif ".original_module." not in name:  # the frozen twin of a module that is saved whole
            saved[re.sub(r"\.(base_layer|modules_to_save(\.default)?)\b", "", name)] = key
    targets = tuple(_targets(factors, config, scaling, file.name))
    return Adapter(folder, document, config, file, weights, targets, saved)


def report_left_out(file_name: str, by_part: Mapping[str, Sequence[str]], remarks: Remarks, *, is_all: bool) -> None:
    """Note the keys that lie on parts which the GGUF file lacks. Refuse an adapter that has no others."""
    if is_all and by_part:
        raise InputError(
            f"{file_name} changes only what the GGUF file leaves out: {' and '.join(by_part)}, such as "
            f"{min(map(min, by_part.values()))}. Use the base model without this adapter; factors on a tower go "
            "into its projector, with --mmproj."
        )
    for part, keys in by_part.items():
        remarks.note(f"left out {len(keys):,} tensors of the adapter ({part}), such as {min(keys)}")


def _on_the_text_model(weights: Mapping[str, Weight], file_name: str, remarks: Remarks) -> dict[str, Weight]:
    kept: dict[str, Weight] = {}
    left_out: dict[str, list[str]] = {}
    for key, weight in weights.items():
        if part := part_beside_the_text_model(key):
            left_out.setdefault(part, []).append(key)
        else:
            kept[key] = weight
    report_left_out(file_name, left_out, remarks, is_all=not kept)
    return kept


def _targets(
    factors: Mapping[str, Mapping[str, Source]], config: AdapterConfig, scaling: Scaling, file_name: str
) -> Iterator[Target]:
    # The config may know a parameter under another prefix than its key has.
    targeted = {split_prefix(name)[1] for name in config.target_parameters}
    for wrapped, found in factors.items():
        module = wrapped.replace(_WRAPPER, "")
        a, b = (found.get(side) or found.get(f"embedding_{side}") for side in "AB")
        magnitude = found.get("magnitude_vector")
        if not a or not b or config.use_dora != bool(magnitude):
            needed = "lora_A, lora_B and lora_magnitude_vector" if config.use_dora else "lora_A and lora_B"
            raise InputError(f"{file_name}: by its config, {module} must have just {needed}. Save the adapter again.")
        parameter = _parameter(wrapped, factors, targeted)
        is_parameter = parameter != "weight" or _ends_with_any(f"{module}.weight", targeted)
        rank, scale = scaling.rank_and_scale(f"{module}.{parameter}" if is_parameter else module)
        fits = len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1] and a.shape[0] % rank == 0
        if not fits or (parameter == "weight" and a.shape[0] != rank):
            raise InputError(
                f"{file_name}: the factors of {module} are {list(a.shape)} and {list(b.shape)}, which do not fit the "
                f"rank {rank}. Use the adapter_config.json that was saved with them."
            )
        yield Target(module, parameter, a, b, rank, scale, "embedding_A" in found, is_parameter, magnitude)


def _parameter(wrapped: str, factors: Mapping[str, object], targeted: set[str]) -> str:
    """Keys do not name an expert parameter. PEFT wraps them in the module's order, so the first lies deepest."""
    module = wrapped.replace(_WRAPPER, "")
    if not module.endswith(".experts"):
        return "weight"
    if f"{module}{_WRAPPER}" in factors:
        return "down_proj" if wrapped == module else "gate_up_proj"
    return "gate_up_proj" if _ends_with_any(f"{module}.gate_up_proj", targeted) else "down_proj"


def _ends_with_any(name: str, endings: set[str]) -> bool:
    parts = name.split(".")
    return any(".".join(parts[start:]) in endings for start in range(len(parts)))
