"""The config and the GGUF keys of a model that is cut to its first layers."""

from collections.abc import Mapping
from typing import Any

# In config.json.
_LAYER_NUMBERS = ("dsa_layers", "full_attn_layers", "kda_layers", "ple_layer_ids")  # counted from 1
_PER_LAYER_SUFFIXES = (
    *("_types", "_ratios", "_list", "_block_type", "_per_layer", "_freq"),
    *("no_rope_layers", "kv_source_layers"),
)
# In a GGUF file.
_LAYER_COUNTS = ("block_count", "leading_dense_block_count", "hash_layer_count")
_LAYER_LISTS = ("attention.kv_source_layers", "attention.indexer.source_layers", "ple.layers")
_PER_NGRAM_LAYER = ("ple.layer_multipliers", "ple.head_offsets", "ple.head_vocab_sizes")


def cut_config(config: dict[str, Any], layers: int, total: int | None = None) -> dict[str, Any]:
    """The config of the first layers. A section without a layer count of its own has `total` layers."""
    total = config.get("num_hidden_layers", len(config.get("layers_block_type") or ()) or total)
    cut = dict(config)
    for key, value in config.items():
        if value is None:
            continue
        is_per_layer = isinstance(value, list) and key.endswith(_PER_LAYER_SUFFIXES)
        if isinstance(value, dict) and not key.startswith(("vision", "audio")):
            cut[key] = cut_config(value, layers, total)
        elif key in ("num_hidden_layers", "n_layers"):
            cut[key] = layers
        elif key == "hybrid_override_pattern":
            cut[key] = value[:layers]
        elif key == "num_kv_shared_layers" and total:  # counted from the end
            cut[key] = max(0, value - (total - layers))
        elif key in _LAYER_NUMBERS:
            cut[key] = [number for number in value if number <= layers]
        elif is_per_layer and total and len(value) >= total:
            cut[key] = value[:layers]
    return cut


def cut_keys(keys: Mapping[str, Any], layers: int) -> dict[str, Any]:
    """The keys that change when only the first layers are kept. All lack the architecture's prefix."""
    total = keys["block_count"]
    # Some lists have no entry for an MTP layer.
    per_layer_lengths = (total, total - keys.get("nextn_predict_layers", 0))
    changed: dict[str, Any] = {}
    for key, value in keys.items():
        if key in _LAYER_COUNTS:
            changed[key] = min(value, layers)
        elif key in _LAYER_LISTS:
            changed[key] = [index for index in value if index < layers]
        elif key in _PER_NGRAM_LAYER:
            kept = sum(index < layers for index in keys["ple.layers"])
            changed[key] = value[: len(value) // len(keys["ple.layers"]) * kept]
        elif key == "attention.indexer.candidate_source_layer":
            changed[key] = value if value < layers else -1
        elif key == "nextn_predict_layers":
            changed[key] = 0
        elif key == "attention.shared_kv_layers":  # counted from the end
            changed[key] = max(0, value - (total - layers))
        elif isinstance(value, list) and len(value) in per_layer_lengths and "sections" not in key:
            changed[key] = value[:layers]
    return changed
