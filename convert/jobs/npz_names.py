"""The keys of an npz export, in the style of Meta's original checkpoints."""

import re

_MODEL = {"model.embed_tokens": "tok_embeddings", "model.norm": "norm", "lm_head": "output"}
_LAYER = {
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    "mlp": "feed_forward",
    "block_sparse_moe": "feed_forward",
}
_WITHIN = {
    "q_proj": "wq",
    "k_proj": "wk",
    "v_proj": "wv",
    "o_proj": "wo",
    "q_a_proj": "wq_a",
    "q_a_layernorm": "q_norm",
    "q_b_proj": "wq_b",
    "kv_a_proj_with_mqa": "wkv_a",
    "kv_a_layernorm": "kv_norm",
    "kv_b_proj": "wkv_b",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "router": "gate",
    "shared_expert": "shared_experts",
    "e_score_correction_bias": "score_bias",
}


def npz_key(name: str) -> str:
    """The key for a tensor's name. Any part of the name that the tables lack is kept."""
    name = name.removesuffix(".weight").replace(".router.layer", ".router")
    if match := re.fullmatch(r"model\.(layers\.\d+)\.(.*)", name):
        block, *within = match[2].split(".")
        return ".".join([match[1], _LAYER.get(block, block), *(_WITHIN.get(part, part) for part in within)])
    module = name.removesuffix(".bias")
    return _MODEL.get(module, module.removeprefix("model.")) + name.removeprefix(module)
