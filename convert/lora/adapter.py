"""A PEFT LoRA or DoRA adapter, read from headers alone, and its modules' names, whatever wrapped the model."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from arch.matching.naming import outer_and_inner, without_training_wrappers
from arch.repack import Repacker, Source
from convert.containers.jsonfile import read_object
from convert.containers.stored import WeightFile, read_bytes
from convert.errors import InputError
from convert.lora.config import AdapterConfig, Scaling, parse_adapter_config
from convert.remarks import Remarks
from convert.sources.adapters import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    holds_an_adapter,
    open_adapter_file,
    read_adapter_tensors,
)
from convert.sources.checkpoint import Checkpoint
from convert.sources.store import Store
from convert.sources.weights import PlainWeight, Weight

KEY_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight)?")
_WRAPPER = ".base_layer"
_UNGATED_EXPERTS = ".mixer.experts"  # in transformers, these have up_proj where others have gate_up_proj
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model", "hy.tiktoken", "tekken.json")
_COMPARED_BYTES = 2**22

Selection = Callable[[Mapping[str, Weight]], dict[str, Weight]]

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

_TOWER = re.compile(r"vision|visual|audio|image|video|projector|aligner|patch_merge|talker|\bvit\b")
_PATH_TO_DECODER = re.compile(r"(.*?)(?<![^.])(layers\.\d|embed_tokens\b|lm_head\b)")
# Not `score`: an adapter with that was trained to classify, and is refused.
_VALUE_HEADS = ("v_head", "value_head", "reward_head", "critic_head")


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

    def factors(self, expert: int, *, flip: bool) -> tuple[Repacker, Repacker]:
        """B and A of one matrix or, with `flip`, the factors of its transpose."""
        b: Repacker = self.b
        a: Repacker = self.a
        if self.experts > 1:
            b = b.slice(1, expert, b.shape[1], self.experts)
            a = a.slice(0, expert * self.rank, (expert + 1) * self.rank)
        return (a.transpose(), b.transpose()) if flip else (b, a)


@dataclass(frozen=True)
class Adapter:
    folder: Path
    document: Mapping[str, Any]
    config: AdapterConfig
    file: WeightFile
    weights: Mapping[str, Weight]  # by key
    targets: tuple[Target, ...]
    saved: Mapping[str, str]  # the keys of whole tensors, by the name of the tensor that each replaces
    is_own: bool  # whether the source itself holds it

    @property
    def has_tokenizer(self) -> bool:
        has_vocabulary = any((self.folder / name).exists() for name in _VOCABULARIES)
        return has_vocabulary and (self.folder / "tokenizer_config.json").exists()


Scaled = Sequence[tuple[Adapter, float]]


def read_adapters(
    checkpoint: Checkpoint, given: Sequence[tuple[Path, float]], remarks: Remarks, *, select: Selection | None = None
) -> Scaled:
    """The adapters to merge, with their scales. The source's own comes first, unless it is among those given."""
    own = checkpoint.adapter
    _report_unusable(checkpoint, remarks)
    listed = []
    for folder, scale in given:
        store = Store(folder)
        listed.append((store, scale, own is not None and is_same_adapter(own, store)))
    if own and not any(is_own for *_, is_own in listed):
        listed.insert(0, (own, 1.0, True))
        if own is checkpoint.store:
            remarks.note(
                "the adapter beside the weights is merged, as transformers applies it; if they include it already, "
                "move it away or give its folder as --lora FOLDER=0"
            )
        else:
            remarks.note(f"the source is an adapter, which is merged into its base model {checkpoint.store.model_id}")
    return [(_read(store, remarks, select, is_own=is_own), scale) for store, scale, is_own in listed]


def _report_unusable(checkpoint: Checkpoint, remarks: Remarks) -> None:
    store = checkpoint.source
    if checkpoint.params and store.has("lora.safetensors"):
        raise InputError(
            f"{store.folder} holds Mistral's lora.safetensors, which cannot be applied. Merge it with "
            "mistral-finetune, or move it away to convert the base model."
        )
    if store.has(ADAPTER_CONFIG) and not checkpoint.adapter:
        remarks.warn(
            f"{store.folder} has {ADAPTER_CONFIG} but no {ADAPTER_WEIGHTS[0]}, so no adapter is merged; add that "
            "file, or remove the config if the weights include the adapter"
        )


def is_same_adapter(first: Store, second: Store) -> bool:
    """Whether they hold the same file of weights, or copies of it."""
    if first.folder.resolve() == second.folder.resolve():
        return True
    if not holds_an_adapter(first) or not holds_an_adapter(second):
        return False
    ours, theirs = open_adapter_file(first), open_adapter_file(second)
    if ours.size != theirs.size:
        return False
    spans = ((start, min(_COMPARED_BYTES, ours.size - start)) for start in range(0, ours.size, _COMPARED_BYTES))
    return all(read_bytes(ours, *span) == read_bytes(theirs, *span) for span in spans)


def read_adapter(folder: Path, remarks: Remarks, *, select: Selection | None = None) -> Adapter:
    """`select` chooses among the tensors. Without it, those on a vision tower and the like go, with a note."""
    return _read(Store(folder), remarks, select, is_own=False)


def _read(store: Store, remarks: Remarks, select: Selection | None, *, is_own: bool) -> Adapter:
    folder, config_path = store.folder, store.folder / ADAPTER_CONFIG
    if not store.has(ADAPTER_CONFIG):
        raise InputError(f"{folder} has no {ADAPTER_CONFIG}. Give the folder in which PEFT saved the adapter.")
    document = read_object(config_path)
    if "lora_parameters" in document:
        raise InputError(f"{folder} is an adapter from mlx-lm. Merge it with mlx_lm.fuse, and convert the result.")
    config = parse_adapter_config(document, config_path)
    scaling = Scaling(config, config_path)
    file = open_adapter_file(store)
    weights: dict[str, Weight] = {tensor.name: PlainWeight(tensor) for tensor in read_adapter_tensors(file, remarks)}
    if not weights:
        raise InputError(f"{file.name} holds no tensors. Save the adapter again.")
    weights = select(weights) if select else _on_the_text_model(weights, file.name, remarks, is_own=is_own)
    factors, saved = _factors_and_saved(weights, file.name)
    targets = tuple(_targets(factors, config, scaling, file.name))
    return Adapter(folder, document, config, file, weights, targets, saved, is_own)


def _factors_and_saved(
    weights: Mapping[str, Weight], file_name: str
) -> tuple[dict[str, dict[str, Source]], dict[str, str]]:
    """The factors by module and kind (A, B, ...), and the keys of whole tensors by the names that they replace."""
    factors: dict[str, dict[str, Source]] = {}
    saved = {}
    for key, weight in weights.items():
        weight.check()
        if 0 in weight.shape or not weight.shape:
            raise InputError(f"{file_name}: {key} is empty. Gather the adapter's shards before saving it.")
        name = without_training_wrappers(key).removeprefix(KEY_PREFIX)
        if match := _FACTOR.fullmatch(name):
            earlier = factors.setdefault(match[1], {}).setdefault(match[2], Source(key, weight.shape))
            if earlier.name != key:
                raise InputError(f"{file_name}: {earlier.name} and {key} are one factor. Remove the stale one.")
        elif "lora_" in name:
            raise InputError(f"{file_name}: {key} cannot be applied. Merge the adapter with PEFT.")
        elif ".original_module." not in name:  # the frozen twin of a module that is saved whole
            saved[re.sub(r"\.(base_layer|modules_to_save(\.default)?)\b", "", name)] = key
    return factors, saved


def report_left_out(
    file_name: str, by_part: Mapping[str, Sequence[str]], remarks: Remarks, *, must_refuse: bool
) -> None:
    """Note the keys that lie on parts which the GGUF file lacks, or refuse an adapter that has only such keys."""
    if must_refuse and by_part:
        raise InputError(
            f"{file_name} changes only what the GGUF file leaves out: {' and '.join(by_part)}, such as "
            f"{min(map(min, by_part.values()))}. Use the base model without this adapter; factors on a tower go "
            "into its projector, with --mmproj."
        )
    for part, keys in by_part.items():
        remarks.note(f"left out {len(keys):,} tensors of the adapter ({part}), such as {min(keys)}")


def _on_the_text_model(
    weights: Mapping[str, Weight], file_name: str, remarks: Remarks, *, is_own: bool
) -> dict[str, Weight]:
    kept: dict[str, Weight] = {}
    left_out: dict[str, list[str]] = {}
    for key, weight in weights.items():
        if part := part_beside_the_text_model(key):
            left_out.setdefault(part, []).append(key)
        else:
            kept[key] = weight
    report_left_out(file_name, left_out, remarks, must_refuse=not kept and not is_own)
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
        is_embedding = "embedding_A" in found
        yield Target(module, parameter, a, b, rank, scale, is_embedding, is_parameter, magnitude)


def _parameter(wrapped: str, factors: Mapping[str, object], targeted: set[str]) -> str:
    """The parameter that a pair of factors changes, which their keys do not name.

    PEFT wraps the experts' parameters in the module's order, so the first lies deepest.
    """
    module = wrapped.replace(_WRAPPER, "")
    if not module.endswith(".experts"):
        return "weight"
    first = "up_proj" if module.endswith(_UNGATED_EXPERTS) else "gate_up_proj"
    if f"{module}{_WRAPPER}" in factors:
        return "down_proj" if wrapped == module else first
    return first if _ends_with_any(f"{module}.{first}", targeted) else "down_proj"


def _ends_with_any(name: str, endings: set[str]) -> bool:
    parts = name.split(".")
    return any(".".join(parts[start:]) in endings for start in range(len(parts)))


def split_prefix(name: str) -> tuple[str, str]:
    """A name's path to the text model, such as `model.language_model.`, and the rest of it."""
    name = without_training_wrappers(name)
    path = _PATH_TO_DECODER.match(name)
    is_to_text = path and not _TOWER.search(path[1]) and "mtp" not in path[1]
    return outer_and_inner(name, path[1] if path and is_to_text else "")


def plain_name(name: str) -> str:
    """The name as a text-only model has it: `model.layers.0...` or `lm_head.weight`."""
    inner = split_prefix(name)[1]
    return inner if inner.partition(".")[0] == "lm_head" else f"model.{inner}"


def part_beside_the_text_model(name: str) -> str | None:
    """What the name belongs to, if that is something which no GGUF file of ours holds."""
    outermost = split_prefix(name)[1].partition(".")[0]
    if outermost in _VALUE_HEADS:
        return "a value head"
    return "vision and other non-text parts" if _TOWER.search(outermost) else None
