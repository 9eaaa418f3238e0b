"""A checkpoint's vision tower as a model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from arch.base.output import Output, Role
from arch.errors import ArchError
from arch.projectors import ARCHITECTURE
from arch.towers.binding import bind_projector, has_audio
from arch.towers.tower import AnyTower
from convert.chat.problems import tokens_of
from convert.containers.gguf_packing import typed_keys
from convert.errors import InputError
from convert.lora.adapter import part_beside_the_text_model, read_adapter
from convert.lora.towers import read_tower_adapters, restore_and_merge
from convert.model import general
from convert.model.checkpoint import checkpoint_origin, load_checkpoint
from convert.model.model import Kind, LoadedModel, Model
from convert.remarks import Remarks
from convert.sources.checkpoint import Checkpoint
from convert.sources.towers import open_audio, open_tower, read_tower_weights
from convert.sources.weights import Weight, WrappedWeight
from convert.specs import ModelSpec, Request
from convert.targets import target_of


def load_projector(checkpoint: Checkpoint, request: Request, remarks: Remarks) -> LoadedModel:
    try:
        return _load(checkpoint, request, remarks)
    except ArchError as error:
        raise InputError(str(error.about(checkpoint.config_name) if checkpoint.params else error)) from None


def _load(checkpoint: Checkpoint, request: Request, remarks: Remarks) -> LoadedModel:
    tower = open_tower(checkpoint)
    remarks.add(tower.remarks())
    target_of(request).check_projector(remarks)
    overrides = general.overrides_of(request.keys)
    adapters = read_tower_adapters(checkpoint, request.model.lora, tower, remarks)
    for adapter, _ in adapters:
        if not adapter.weights and not adapter.is_own:
            remarks.note(f"the adapter {adapter.folder} has nothing on the tower")
    remarks.refuse_if_strict()

    stored, files = read_tower_weights(checkpoint, tower, remarks)
    weights = restore_and_merge(stored, tower, adapters)
    audio = open_audio(checkpoint, tower, remarks) if has_audio(weights) else None
    remarks.add(audio.remarks() if audio else ())
    binding = bind_projector(tower, audio, {name: weight.shape for name, weight in weights.items()})
    for reason, names in binding.ignored.items():
        remarks.note(f"left out {len(names):,} tensors ({reason}), such as {names[0]}")
    outputs = binding.outputs
    if tower.token_rows:
        text = _text_model(checkpoint, request)
        outputs = (*outputs, *_token_rows(tower, text))
        weights = {**text.weights, **weights}

    # A tower's size must not pass for the model's, so it is named without its tensors.
    about = general.describe_model(checkpoint, (), overrides, Remarks(quiet=True))
    described = {key: value for key, value in general.general_keys(about).items() if ".sampling." not in key}
    keys = general.opening_keys(ARCHITECTURE, "mmproj", described) | binding.metadata
    model = Model(typed_keys(keys), outputs, _used(weights, outputs), Kind.PROJECTOR)
    files += tuple(adapter.file for adapter, _ in adapters)
    return LoadedModel(model, checkpoint_origin(checkpoint, request, adapters, about, overrides, files, model.kind))


def _used(weights: dict[str, Weight], outputs: Sequence[Output]) -> dict[str, Weight]:
    """The weights that the outputs read. Quantised ones are decoded, as libmtmd would ignore their second scales."""
    used = {source.name: weights[source.name] for output in outputs for source in output.repacker.sources()}
    for weight in used.values():
        weight.check()
    return {name: WrappedWeight(weight.stored, weight) for name, weight in used.items()}


def _text_model(checkpoint: Checkpoint, request: Request) -> Model:
    """The checkpoint's text model, with those of the adapters that change it."""
    quiet = Remarks(quiet=True)
    lora = tuple(
        (folder, scale) for folder, scale in request.model.lora if read_adapter(folder, quiet, select=_on_text).weights
    )
    spec = ModelSpec(lora=lora, tokenizer_pre=request.model.tokenizer_pre)
    return load_checkpoint(checkpoint, replace(request, model=spec), quiet).model


def _on_text(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    return {key: weight for key, weight in weights.items() if not part_beside_the_text_model(key)}


def _token_rows(tower: AnyTower, text: Model) -> list[Output]:
    tokens = tokens_of(text.keys)
    embedding = next(output.repacker for output in text.outputs if output.role is Role.EMBEDDING)
    rows = []
    for name, token in tower.token_rows.items():
        if token not in tokens:
            raise InputError(f"the tokenizer has no token {token}, which images need. Use the base model's tokenizer.")
        row = tokens.index(token)
        rows.append(Output(name, Role.CONSTANT, embedding.slice(0, row, row + 1).reshape(embedding.shape[-1])))
    return rows
