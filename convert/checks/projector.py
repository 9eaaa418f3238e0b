"""Whether a projector has what libmtmd needs, and what its checkpoint implies."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from arch.projectors import projector_type
from arch.towers import tower_of_projector
from arch.towers.tower import TowerType
from convert.checks.architecture import MOST_LAYERS
from convert.checks.source import is_same
from convert.containers.gguf_file import GgufFile
from convert.containers.gguf_model import ModelFiles
from convert.model.model import Model

_NUMBERS = (
    *("embedding_length", "feed_forward_length", "block_count", "projection_dim", "image_size", "patch_size"),
    *("attention.head_count", "attention.layer_norm_epsilon"),
)
# libmtmd computes nothing from these.
_UNREAD = (
    "vision.image_size",
    "vision.feed_forward_length",
    "vision.is_deepstack_layers",
    "audio.feed_forward_length",
    "audio.attention.layer_norm_epsilon",
)


def projector_problems(files: ModelFiles, tower: TowerType) -> Iterator[str]:
    keys = files.own_keys
    numbers = [*(f"vision.{key}" for key in _NUMBERS), *tower.needed_keys]
    missing = [key for key in numbers if not isinstance(keys.get(key), int | float)]
    for key in ("vision.image_mean", "vision.image_std"):
        if not isinstance(keys.get(key), list) or len(keys[key]) < 3:
            missing.append(key)
    if not keys.get("has_vision_encoder"):
        missing.append("has_vision_encoder")
    yield from (f"the key {files.architecture}.{key} is missing" for key in missing)
    if missing:
        return
    if "use_gelu" not in tower.unread_keys and keys.get("use_gelu") and keys.get("use_silu"):
        yield f"{files.architecture}.use_gelu and use_silu are both true"
    yield from (f"{name} is missing" for name in tower.needed_tensors if name not in files.tensors)
    yield from _layer_problems(files, tower, int(keys["vision.block_count"]))
    for name, tensor in files.tensors.items():
        if name.startswith(("v.", "mm.")) and tensor.type.name != "F32" and len(tensor.shape) == 1:
            yield f"{name} is {tensor.type.name}, but libmtmd needs vectors in F32"


def _layer_problems(files: ModelFiles, tower: TowerType, count: int) -> Iterator[str]:
    """libmtmd passes over most tensors that a layer lacks, and then computes something else."""
    layers = files.layers("v.blk.")
    usual = {f"{module}.weight" for module in tower.needed_in_layers}.union(*layers.values())
    yield from (f"v.blk.{index} lies past block_count ({count})" for index in layers if index >= count)
    for index in range(min(count, MOST_LAYERS)):
        lacking = sorted(usual.difference(layers.get(index, ())))
        yield from (f"v.blk.{index}.{name} is missing" for name in lacking)


def projector_key_problems(files: ModelFiles, model: Model) -> Iterator[str]:
    found_type, our_type = projector_type(files.keys), projector_type(model.keys)
    tower = tower_of_projector(our_type)
    if found_type != our_type or tower is None:
        yield f"the projector's type is {found_type}, but the source's is {our_type}"
        return
    found = _effective(files.own_keys, tower)
    not_compared = (*_UNREAD, *tower.unread_keys, "projector_type", "vision.projector_type")
    for key, value in _effective(model.own_keys, tower).items():
        if key not in not_compared and not is_same(found.get(key), value):
            shown = files.own_keys.get(key, "missing")
            yield f"{files.architecture}.{key} is {shown!s:.100}, but the source implies {value!s:.100}"


def _effective(keys: Mapping[str, Any], tower: TowerType) -> dict[str, Any]:
    """The values that libmtmd goes by."""
    values = {"use_gelu": False, "use_silu": False, **tower.assumed_keys, **keys}
    width, heads = values.get("vision.embedding_length"), values.get("vision.attention.head_count")
    if isinstance(width, int) and isinstance(heads, int) and heads:
        values.setdefault("vision.attention.head_count_kv", heads)
        values.setdefault("vision.attention.head_dim", width // heads)
    return values


def comparable(files: ModelFiles, model: Model) -> ModelFiles:
    """Leave out an audio tower that only another converter writes."""
    if model.own_keys.get("has_audio_encoder"):
        return files
    return ModelFiles(tuple(map(_without_audio, files.files)))


def _without_audio(file: GgufFile) -> GgufFile:
    kept = (tensor for tensor in file.tensors if not tensor.name.startswith(("a.", "mm.a.")))
    return replace(file, tensors=tuple(kept))
