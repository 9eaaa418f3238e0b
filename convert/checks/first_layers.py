"""A model cut to its first layers, so that one too large for memory can still be run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from arch.repack import Source
from convert.containers.gguf_model import ModelFiles, read_raw_rows
from convert.containers.gguf_packing import pack_entries, pack_header
from convert.plan.plan import PlannedTensor
from convert.rows.ranges import row_ranges

_LAYER_COUNTS = ("block_count", "leading_dense_block_count", "hash_layer_count")
_LAYER_NUMBERS = ("full_attn_layers", "kda_layers", "ple_layer_ids")  # counted from 1


def cut_config(config: dict[str, Any], layers: int, total: int | None = None) -> dict[str, Any]:
    """Lists with an entry per layer are cut too."""
    total = config.get("num_hidden_layers", total)
    cut = dict(config)
    for key, value in config.items():
        if isinstance(value, dict) and not key.startswith(("vision", "audio")):
            cut[key] = cut_config(value, layers, total)
        elif key == "num_hidden_layers":
            cut[key] = layers
        elif key == "num_kv_shared_layers" and total:  # counted from the end
            cut[key] = max(0, value - (total - layers))
        elif key in _LAYER_NUMBERS:
            cut[key] = [number for number in value if number <= layers]
        elif isinstance(value, list) and key.endswith(("_types", "_ratios", "_list")) and total and len(value) >= total:
            cut[key] = value[:layers]
    return cut


def write_first_layers(model: ModelFiles, layers: int, path: Path) -> None:
    total, first = model.own_keys["block_count"], model.files[0]
    keys = {
        key: value for key, value in model.keys.items() if not key.startswith(("split.", "general.")) and value != []
    }
    keys = {"general.architecture": model.architecture, **keys}
    for key, value in model.own_keys.items():
        if key in _LAYER_COUNTS or key == "nextn_predict_layers":
            keys[f"{model.architecture}.{key}"] = min(value, layers) if key in _LAYER_COUNTS else 0
        elif key == "attention.shared_kv_layers":
            keys[f"{model.architecture}.{key}"] = max(0, value - (total - layers))
        elif isinstance(value, list) and len(value) == total and "sections" not in key:
            keys[f"{model.architecture}.{key}"] = value[:layers]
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
