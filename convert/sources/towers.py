"""A checkpoint's vision tower: its settings, and its weights by name."""

from dataclasses import replace
from typing import Any

from arch.errors import ArchError
from arch.registry.choice import load_family_despite_biases
from arch.towers import TOWERS, pixtral, tower_type
from arch.towers.audio import AudioEncoder
from arch.towers.binding import has_audio
from arch.towers.config import ImageSettings
from arch.towers.tower import AnyTower
from convert.containers.jsonfile import read_object
from convert.containers.stored import StoredTensor, WeightFile
from convert.errors import InputError
from convert.remarks import Remarks
from convert.sources.adapters import without_lora_layers
from convert.sources.checkpoint import Checkpoint
from convert.sources.formats import assemble, may_be_codes
from convert.sources.formats.settings import read_settings
from convert.sources.shards import read_tensors
from convert.sources.store import Store
from convert.sources.weights import Weight


def open_tower(checkpoint: Checkpoint) -> AnyTower:
    config, images = checkpoint.config, None
    if not checkpoint.describes_a_tower:
        raise InputError(
            f"{checkpoint.config_name} describes no vision tower, so there is no projector to write. If this model "
            "was tuned without its tower, take the projector from its base model."
        )
    if checkpoint.params:
        config, images = pixtral.from_params(checkpoint.params)
    if (found := tower_type(config)) is None:
        known = ", ".join(model_type for tower in TOWERS for model_type in tower.model_types)
        raise InputError(
            f"config.json: the tower of the model_type {config.get('model_type')!s:.100} is not supported. Projectors "
            f"can be written for {known}."
        )
    text, _ = load_family_despite_biases(checkpoint.config)
    return found.load(config, images or _read_image_settings(checkpoint.store), text)


def _read_image_settings(store: Store) -> ImageSettings:
    """As in transformers, the processor's own file comes first."""
    if (section := _processor_section(store, "image_processor")) is not None:
        return ImageSettings.of(section, "processor_config.json")
    if store.has("preprocessor_config.json"):
        return ImageSettings.of(read_object(store.folder / "preprocessor_config.json"), "preprocessor_config.json")
    raise InputError(
        f"{store.folder} has no image settings: neither preprocessor_config.json, nor an image_processor in "
        "processor_config.json. Copy that file from the base model, or save the processor beside the model."
    )


def _processor_section(store: Store, key: str) -> dict[str, Any] | None:
    if not store.has("processor_config.json"):
        return None
    section = read_object(store.folder / "processor_config.json").get(key)
    return section if isinstance(section, dict) else None


def open_audio(checkpoint: Checkpoint, tower: AnyTower, remarks: Remarks) -> AudioEncoder | None:
    """The audio tower, if any. One that libmtmd cannot run is left out, so that the projector serves for images."""
    section, store = checkpoint.config.get("audio_config"), checkpoint.store
    if tower.audio_type is None or not isinstance(section, dict):
        return None
    features = _processor_section(store, "feature_extractor")
    if features is None and store.has("preprocessor_config.json"):
        features = read_object(store.folder / "preprocessor_config.json")
    try:
        return tower.audio_type(section, features or {}, tower.text_width)
    except ArchError as error:
        remarks.warn(f"the projector has no audio tower, since {error}".removesuffix("."))
        return None


def read_tower_weights(
    checkpoint: Checkpoint, tower: AnyTower, remarks: Remarks
) -> tuple[dict[str, Weight], tuple[WeightFile, ...]]:
    """The weights under the tower's plain names, and the checkpoint's files."""
    stored, files = read_tensors(checkpoint.store, remarks, mistral_format=checkpoint.mistral_format)
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in stored.items():
        if (plain := tower.plain_name(name)) in tensors:
            raise InputError(f"{tensors[plain].name} and {name} are both {plain}. Remove the stale one.")
        if plain:
            tensors[plain] = tensor if tensor.shape else replace(tensor, shape=(1,))
    if all(has_audio([name]) for name in tensors):
        raise InputError(
            f"{checkpoint.config_name} describes a vision tower, but the weights have none: the model was saved "
            "without it. Take the projector from its base model."
        )
    settings = read_settings(checkpoint.config, checkpoint.store.folder)
    if not any(may_be_codes(*each) for each in tensors.items()):
        settings = replace(settings, method="")  # quantisers mostly leave the tower alone, so this is nothing stale
    return assemble(without_lora_layers(tensors, remarks), settings, remarks), files
