"""A model cut to its first layers, so that one too large for memory can still be run."""

from dataclasses import replace
from pathlib import Path

from arch.first_layers import cut_keys
from arch.repack import Source
from convert.containers.gguf_model import ModelFiles, read_raw_rows
from convert.containers.gguf_packing import pack_entries, pack_header
from convert.plan.plan import PlannedTensor
from convert.rows.ranges import row_ranges


def write_first_layers(model: ModelFiles, layers: int, path: Path) -> None:
    first = model.files[0]
    keys = {"general.architecture": model.architecture}
    for key, value in model.keys.items():
        if not key.startswith(("split.", "general.")) and value != []:
            keys[key] = value
    keys |= {f"{model.architecture}.{key}": value for key, value in cut_keys(model.own_keys, layers).items()}
    kept = [
        each for name, each in model.tensors.items() if not name.startswith("blk.") or int(name.split(".")[1]) < layers
    ]
    planned = [PlannedTensor(each.name, each.type, Source(each.name, each.shape)) for each in kept]
    entries = pack_entries({key: replace(first.typed_keys[key], value=value) for key, value in keys.items()})
    header, offsets = pack_header(entries, planned)
    with path.open("wb") as file:
        file.write(header)
        for tensor, offset in zip(kept, offsets, strict=False):
            file.seek(offset)
            file.writelines(read_raw_rows(tensor, rows).data for rows in row_ranges(tensor.shape))
        file.truncate(offsets[-1])
