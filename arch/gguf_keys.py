"""What llama.cpp asks of a GGUF file's keys, whatever the architecture."""

import re

from gguf import GGUFValueType as Kind

# llama.cpp refuses a file in which a key that it reads has another type. The first match decides.
_MODEL_KEY_TYPES = {
    r"epsilon|freq_base(_swa)?|_softcapping|expert_weights_scale|(logit|residual|embedding)_scale": Kind.FLOAT32,
    r"attention\.(scale|temperature_scale|clamp_kqv|max_alibi_bias)": Kind.FLOAT32,
    r"rope\.(scale_linear|scaling\.(factor|attn_factor|alpha|yarn_\w+_(factor|multiplier|fast|slow)))": Kind.FLOAT32,
    r"expert_weights_norm|attention\.causal|use_parallel_residual|rope\.scaling\.(finetuned|yarn_truncate)": Kind.BOOL,
    r"rope\.scaling\.type": Kind.STRING,
    r"_count(_kv|_swa)?|_length(_mla|_swa)?|_rank|_size|_layers|_token_id|top_k": Kind.UINT32,
    r"sliding_window|pooling_type|expert_gating_func": Kind.UINT32,
}
_COMMON_KEY_TYPES = {
    r"tokenizer\.ggml\.(\w+_token_id|token_type_count)|general\.(file_type|quantization_version)": Kind.UINT32,
    r"tokenizer\.ggml\.(add_\w+|remove_extra_whitespaces|clean_spaces)": Kind.BOOL,
    r"tokenizer\.(ggml\.(model|pre)|chat_template(\.\w+)?)|general\.(name|type)|adapter\.type": Kind.STRING,
    r"adapter\.lora\.alpha": Kind.FLOAT32,
}
_NEEDED = re.compile(r"tokenizer\.ggml\.(model|tokens|merges)|[^.]+\.(block_count|(embedding|context)_length)")
_SHAPING = re.compile(
    r"block_count|vocab_size|(embedding|feed_forward|key|value)_length|head_count|expert_(shared_)?count|lora_rank"
)


def expected_type(architecture: str, key: str) -> Kind | None:
    """The type in which llama.cpp reads a key, if that is known."""
    if key.startswith(f"{architecture}."):
        return next((kind for end, kind in _MODEL_KEY_TYPES.items() if re.search(f"({end})$", key)), None)
    return next((kind for whole, kind in _COMMON_KEY_TYPES.items() if re.fullmatch(whole, key)), None)


def is_structural(key: str) -> bool:
    """Whether the key says how to find the tensors or the other keys."""
    return key.startswith("split.") or key in ("general.alignment", "general.architecture")


def is_needed(architecture: str, key: str) -> bool:
    """Whether no model that has the key loads without it."""
    return key.startswith(("tokenizer.", f"{architecture}.")) and bool(_NEEDED.fullmatch(key))


def describes_shapes(architecture: str, key: str) -> bool:
    return key.startswith(f"{architecture}.") and bool(_SHAPING.search(key))
