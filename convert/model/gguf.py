"""A GGUF file, or the files of a split, as a model."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType

from arch.architectures import is_supported, runtime_of
from arch.gguf_keys import key_problems
from arch.gguf_layouts import layout_problem
from arch.gguf_roles import role_of
from arch.output import Output
from convert.containers.gguf_file import SPLIT_KEYS, unsplit_name
from convert.containers.gguf_model import ModelFiles, read_any_layout, read_raw_rows
from convert.errors import InputError
from convert.model.edits import with_edits
from convert.model.general import printable
from convert.model.gguf_weights import weights_of, with_stacked_experts
from convert.model.index_tables import check_hash_ranges, check_routing_table
from convert.model.model import Loaded, Model, Origin
from convert.remarks import Remarks
from convert.sources.store import Store
from convert.specs import KeySpec

_TYPE_NAMES = {each.name.removeprefix("MOSTLY_").removeprefix("ALL_") for each in (*Type, *LlamaFileType)}
# As in `-Q4_K_M`, `.fp16` and `-UD-Q4_K_XL`.
_TYPE_IN_NAME = re.compile(rf"[-._](UD-)?({'|'.join(sorted(_TYPE_NAMES))}|FP16|FP32)(_X?[SML])?$", re.IGNORECASE)
_CARD_KEYS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
    "language": "general.languages",
}


def load_gguf(path: Path, spec: KeySpec, remarks: Remarks) -> Loaded:
    files = read_any_layout(path)
    _note_what_is_left_out(files, remarks)
    architecture = files.architecture
    supported = is_supported(architecture)
    has_scales = any(name.endswith(".scale") for name in files.tensors)  # only then is it worth importing a family
    weights = weights_of(files.tensors, runtime_of(architecture).own_scales if has_scales else ())
    weights = with_stacked_experts(weights, files.own_keys.get("expert_count"), remarks)
    if problem := layout_problem(architecture, files.own_keys, weights):
        remarks.note(f"the output keeps the input's layout: {problem}")
    outputs = []
    for name, weight in weights.items():
        role = role_of(architecture, name, weight.listed_shape, is_supported=supported)
        outputs.append(Output(name, role, weight.source.reshape(*weight.listed_shape)))
    keys = {key: typed for key, typed in files.files[0].typed_keys.items() if key not in SPLIT_KEYS}
    model = Model(keys, tuple(outputs), weights, has_types=True)
    loaded = with_edits(Loaded(model, _origin(path, files, spec)), spec, remarks)
    for problem in (*key_problems(loaded.model.typed_keys), *index_problems(files)):
        remarks.warn(problem)
    return loaded


def index_problems(files: ModelFiles) -> Iterator[str]:
    """Stored indices that do not fit the experts or the rows that they choose among."""
    keys = files.own_keys
    experts, offsets, sizes = map(keys.get, ("expert_count", "ple.head_offsets", "ple.head_vocab_sizes"))
    for name, tensor in files.tensors.items():
        try:
            if name.endswith(".ffn_gate_tid2eid.weight") and isinstance(experts, int):
                if tensor.type != Type.I32 or len(tensor.shape) != 2:
                    yield f"{name} is {tensor.type.name} {list(tensor.shape)}, but llama.cpp needs a matrix of I32"
                elif tensor.size:
                    table = read_raw_rows(tensor, range(tensor.shape[0])).view(np.int32)
                    yield from filter(None, [check_routing_table(name, table, experts)])
            elif name == "per_layer_token_embd.weight" and (heads := min(map(_count_of_integers, (offsets, sizes)))):
                ranges = keys["ple.head_offsets"][:heads], keys["ple.head_vocab_sizes"][:heads]
                check_hash_ranges("ple.head_offsets and ple.head_vocab_sizes", *ranges, tensor.shape[0])
        except InputError as error:
            yield str(error)


def _count_of_integers(value: object) -> int:
    return len(value) if isinstance(value, list) and all(isinstance(each, int) for each in value) else 0


def front_matter_of(keys: Mapping[str, Any]) -> dict[str, Any]:
    """What a file's keys hold of its model card."""
    urls = (str(url) for key, url in keys.items() if re.fullmatch(r"general\.base_model\.\d+\.repo_url", key))
    bases = [url.removeprefix("https://huggingface.co/") for url in urls]
    return {field: keys[key] for field, key in _CARD_KEYS.items() if key in keys} | {"base_model": bases}


def _note_what_is_left_out(files: ModelFiles, remarks: Remarks) -> None:
    known = {*files.keys, *SPLIT_KEYS, "general.alignment"}
    if unread := [key for file in files.files for key in file.keys if key not in known]:
        remarks.note(
            f"left out {len(unread)} keys of a split's later files, which no runtime reads, such as {unread[0]}"
        )
    if files.has_stale_split_keys:
        remarks.note("left out the keys split.*, since the input is whole")
    for file in files.files:
        if file.trailing_size:
            remarks.note(f"left out {file.trailing_size:,} bytes that follow the tensors of {file.file.name}")


def _origin(path: Path, files: ModelFiles, spec: KeySpec) -> Origin:
    name = unsplit_name(path)
    stem = printable(_TYPE_IN_NAME.sub("", name)) or "Model"
    # In the Hub's cache, a split often lies in a folder of its own within the snapshot.
    snapshot = next((store for store in map(Store, path.absolute().parents) if store.revision), None)
    sources = tuple(file.file for file in files.files)
    return Origin(
        model_id=snapshot.model_id if snapshot else stem,
        revision=snapshot.revision if snapshot else None,
        title=spec.model_name or stem,
        stem=stem,
        folder=path.parent,
        output_folder=Path() if snapshot else path.parent,
        files=sources,
        inputs=(*(file.path for file in sources), *spec.files),
        settings_digest="",
        stamp=" ".join(file.stamp for file in sources),
        file_name=f"{name}.gguf",
    )
