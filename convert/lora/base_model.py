"""The base model of an adapter that is exported. Its config implies every shape, so its weights may be absent."""

from functools import cached_property
from pathlib import Path

from arch.matching.binding import Aliases, Mtp, expected_shapes, outputs_of
from arch.matching.naming import plain_names
from arch.registry.choice import load_family_despite_biases
from arch.repack import Shape, Source
from convert.arrays import Scratch
from convert.containers.jsonfile import read_object
from convert.containers.stored import StoredTensor
from convert.errors import InputError
from convert.fileio import user_path
from convert.lora.adapter import Adapter
from convert.lora.export import MERGE_INSTEAD
from convert.lora.merge import is_trained_whole
from convert.lora.names import EMBEDDING, HEAD, plain_name
from convert.remarks import Remarks
from convert.sources.adapters import ADAPTER_CONFIG
from convert.sources.checkpoint import Checkpoint, open_checkpoint
from convert.sources.derived import have_same_values
from convert.sources.shards import read_tensors
from convert.sources.store import Store
from convert.sources.weights import FLOAT_DTYPES, PlainWeight, Weight


class BaseModel:
    def __init__(self, source: str | Path, adapter: Adapter) -> None:
        self._source, self._adapter = source, adapter
        self.checkpoint = _open(source)
        self.family, _ = load_family_despite_biases(self.checkpoint.config)  # no factor depends on a bias
        self.scales: dict[str, list[float]] = {}  # those that have been read
        layout = self._layout()
        self.outputs = outputs_of(self.family, layout, Mtp.OMIT)
        self.shapes = expected_shapes(self.family, layout)

    def check_saved_copy(self, name: str, key: str, remarks: Remarks) -> None:
        """llama.cpp cannot replace a tensor. But PEFT also saves copies of embeddings that it has not trained."""
        copy, config, plain = self._adapter.weights[key], self.family.config, plain_name(name)
        if plain in (EMBEDDING, HEAD) and copy.shape == (config.vocab_size, config.hidden_size):
            pair = self._stored_pair
            own = pair.get(plain) or (next(iter(pair.values()), None) if config.tie_word_embeddings else None)
            if own and own.format in FLOAT_DTYPES:
                if have_same_values(copy, own):
                    return
            elif not is_trained_whole(self._adapter, name):
                remarks.warn(
                    f"{key} is taken for an unchanged copy of the base's, and left out; {self._source} has no "
                    "unquantised weights to compare it with, so give --base a folder that has them to be sure"
                )
                return
        raise InputError(f"{key} replaces a whole tensor (modules_to_save), which llama.cpp cannot do. {MERGE_INSTEAD}")

    def read_scales(self, source: Source) -> list[float]:
        tensor = self._tensors.get(source.name)
        if not tensor or tensor.shape != source.shape or tensor.dtype not in FLOAT_DTYPES:
            raise InputError(
                f"the factors on the experts' down_proj must be multiplied by {source.name}, which {self._source} "
                "lacks. Give --base the model with its weights."
            )
        self.scales[source.name] = PlainWeight(tensor).f32_rows(0, 1, Scratch())[0].tolist()
        return self.scales[source.name]

    @cached_property
    def is_tied(self) -> bool:
        """Whether the embedding is the head too. Where both are stored, the GGUF file has both."""
        return self.family.config.tie_word_embeddings and len(self._stored_pair) < 2

    def _layout(self) -> dict[str, Shape]:
        """Names that choose among the layouts which the family reads. Their shapes do not count."""
        names = [
            self.family.layer_prefix.format(index) + name
            for index in range(self.family.config.num_hidden_layers)
            for name in self.family.untransposed_names
        ]
        if any(plain_name(target.name) in (EMBEDDING, HEAD) for target in self._adapter.targets) and not self.is_tied:
            names += [EMBEDDING, HEAD]
        return dict.fromkeys(names, ())

    @cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        """The base's tensors as stored, since those that are needed are seldom quantised; none if unreadable."""
        try:
            stored, _ = read_tensors(self.checkpoint.store, Remarks(quiet=True))
        except InputError:
            return {}
        return {name: stored[stored_name] for name, stored_name in plain_names(stored).stored.items()}

    @cached_property
    def _stored_pair(self) -> dict[str, Weight]:
        """The embedding and the head, as far as they can be found."""
        tensors = self._tensors
        aliases = Aliases(self.family, {name: tensor.shape for name, tensor in tensors.items()})
        pair = {name: tensors[found] for name in (EMBEDDING, HEAD) if (found := aliases.stored_name(name))}
        is_shared = len(pair) == 2 and pair[HEAD].is_alias_of(pair[EMBEDDING])
        if is_shared and self.family.config.tie_word_embeddings:
            del pair[HEAD]
        return {name: PlainWeight(tensor) for name, tensor in pair.items()}


def _open(source: str | Path) -> Checkpoint:
    folder = user_path(source)
    if (folder / ADAPTER_CONFIG).exists() and (folder / "config.json").exists():  # a copy beside the adapter
        return Checkpoint(Store(folder), read_object(folder / "config.json"))
    return open_checkpoint(source, headers_only=True)
