"""A model's main dimensions, read leniently from any config.json or from GGUF keys."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

_CONFIG_KEYS = {
    "layers": ("num_hidden_layers", "n_layer", "num_layers", "n_layers"),
    "hidden_size": ("hidden_size", "n_embd", "d_model"),
    "attention_heads": ("num_attention_heads", "n_head", "n_heads"),
    "vocab_size": ("vocab_size",),
    "experts": ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts", "n_experts"),
    "experts_per_token": (
        "num_experts_per_tok",
        "num_experts_per_token",
        "moe_topk",
        "moe_top_k",
        "moe_k",
        "top_k_experts",
    ),
    "shared_experts": ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert"),
    "expert_width": ("moe_intermediate_size",),
    "q_lora_rank": ("q_lora_rank",),
    "kv_lora_rank": ("kv_lora_rank",),
    "max_context_length": (
        "max_position_embeddings",
        "n_positions",
        "max_sequence_length",
        "seq_length",
        "model_max_length",
        "sliding_window",
    ),
}
_GGUF_KEYS = {
    "layers": "block_count",
    "hidden_size": "embedding_length",
    "attention_heads": "attention.head_count",
    "vocab_size": "vocab_size",
    "experts": "expert_count",
    "experts_per_token": "expert_used_count",
    "shared_experts": "expert_shared_count",
    "expert_width": "expert_feed_forward_length",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "max_context_length": "context_length",
}
_F16_BYTES = 2


@dataclass(frozen=True)
class Dimensions:
    layers: int | None
    hidden_size: int | None
    attention_heads: int | None
    vocab_size: int | None
    experts: int | None
    experts_per_token: int | None
    shared_experts: int | None
    expert_width: int | None
    q_lora_rank: int | None
    kv_lora_rank: int | None
    max_context_length: int | None
    kv_cache_per_token: int | None  # bytes, at F16

    def completed_by(self, other: Self) -> Self:
        """These dimensions, with gaps filled from `other`. Its cache size wins, since GGUF keys tell that better."""
        missing = {name: getattr(other, name) for name, value in vars(self).items() if value is None}
        return replace(self, **missing | {"kv_cache_per_token": other.kv_cache_per_token})


def from_config(config: Mapping[str, Any]) -> Dimensions:
    inner = [config.get(key) for key in ("text_config", "llm_config", "language_config", "ffn_config")]
    sections = [section for section in (*inner, config) if isinstance(section, Mapping)]

    def first(*keys: str) -> int | None:
        return next(filter(None, (_count(section.get(key)) for key in keys for section in sections)), None)

    found = {name: first(*keys) for name, keys in _CONFIG_KEYS.items()}
    if found["experts"] == 1:
        found["experts"] = None
    heads, layers = found["attention_heads"] or 0, found["layers"] or 0
    if latent := found["kv_lora_rank"]:
        values = latent + (first("qk_rope_head_dim") or 0)
    else:
        head_size = first("head_dim") or (found["hidden_size"] or 0) // (heads or 1)
        values = 2 * (first("num_key_value_heads") or heads) * head_size
    return Dimensions(**found, kv_cache_per_token=_F16_BYTES * layers * values or None)


def from_keys(architecture: str, keys: Mapping[str, Any]) -> Dimensions:
    def value(key: str) -> int:
        return _count(keys.get(f"{architecture}.{key}")) or 0

    found = {name: value(key) or None for name, key in _GGUF_KEYS.items()}
    layers = value("block_count") - value("nextn_predict_layers")
    # A hybrid model's other layers keep a state that does not grow.
    kv_heads = keys.get(f"{architecture}.attention.head_count_kv")
    if isinstance(kv_heads, list):
        cached_heads = sum(_count(heads) or 0 for heads in kv_heads[:layers])
    else:
        attention_layers = layers // (value("full_attention_interval") or 1)
        cached_heads = attention_layers * (_count(kv_heads) or value("attention.head_count"))
    key_size = value("attention.key_length") or value("embedding_length") // (value("attention.head_count") or 1)
    value_size = 0 if value("attention.key_length_mla") else value("attention.value_length") or key_size
    cache = _F16_BYTES * cached_heads * (key_size + value_size)
    return Dimensions(**found | {"layers": layers or None}, kv_cache_per_token=cache or None)


def _count(value: Any) -> int | None:
    """A positive whole number, or the largest of a list that has one per layer."""
    numbers = value if isinstance(value, list) else [value]
    return max((int(each) for each in numbers if type(each) in (int, float) and 1 <= each < 2**63), default=None)
