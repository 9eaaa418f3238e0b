"""The tensors of Mistral's own format: other names, and rotary pairs that lie side by side."""

import re
from collections.abc import Collection

from arch.base.scope import Inventory
from arch.layouts import Restored
from arch.repack import Source, evens_then_odds, reorder_heads

_OUTSIDE_LAYERS = {"model.tok_embeddings": "model.embed_tokens", "model.output": "lm_head"}
_WITHIN_LAYERS = {
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention": "self_attn",
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "wq_a": "q_a_proj",
    "wq_b": "q_b_proj",
    "q_a_norm": "q_a_layernorm",
    "wkv_a_with_mqa": "kv_a_proj_with_mqa",
    "kv_a_norm": "kv_a_layernorm",
    "wkv_b": "kv_b_proj",
    "feed_forward": "mlp",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
    "qscale_weight": "weight_scale_inv",
    "qscale_act": "activation_scale",
}
# Beside latent attention, these lie directly in the layer.
_MIXTURE = ("gate", "experts", "shared_experts")
_LAYER = re.compile(r"(model\.layers\.\d+)\.(.*)")


def has_mistral_names(stored_names: Collection[str]) -> bool:
    """Other publishers use some of these names, but under `model.`."""
    return "tok_embeddings.weight" in stored_names and "layers.0.attention_norm.weight" in stored_names


def transformers_name(plain_name: str) -> str:
    if match := _LAYER.fullmatch(plain_name):
        parts = match[2].split(".")
        block = ["mlp"] if parts[0] in _MIXTURE else []
        # An indexer's wk and wq_b keep their names.
        kept = parts[parts.index("indexer") :][:2] if "indexer" in parts else []
        renamed = (part if part in kept else _WITHIN_LAYERS.get(part, part) for part in parts)
        return ".".join([match[1], *block, *renamed])
    module, _, parameter = plain_name.rpartition(".")
    return f"{_OUTSIDE_LAYERS.get(module, module)}.{_WITHIN_LAYERS.get(parameter, parameter)}"


def restore(inventory: Inventory, head_size: int) -> Restored:
    """Queries and keys whose heads rotate by halves. Latent attention has no k_proj, and keeps its pairs."""
    keys = [name for name in inventory if name.endswith(".self_attn.k_proj.weight")]
    queries = [name.replace(".k_proj.", ".q_proj.") for name in keys]
    restored = {}
    for name in keys + queries:
        shape = inventory.get(name, ())
        if len(shape) == 2 and shape[0] % head_size == 0:
            restored[name] = reorder_heads(Source(name, shape), evens_then_odds(head_size))
    return restored
