"""Gemma 4."""

from functools import partial

import numpy as np

from tests.families.expected.common import (
    attention,
    decoder_keys,
    decoder_tensors,
    expert_keys,
    mlp,
    unwrapped,
    weights,
)

LAYER_NAMES = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
LAYER_INPUT_NAMES = {
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}


def layer_tensors(layer, _):
    return {
        **attention(layer),
        **mlp(layer),
        **weights(layer, LAYER_NAMES),
        "layer_output_scale.weight": layer["layer_scalar"],
        "ffn_gate_inp.scale": layer.get("router.scale"),
        "ffn_gate_up_exps.weight": layer.get("experts.gate_up_proj"),
        "ffn_down_exps.weight": layer.get("experts.down_proj"),
        "ffn_down_exps.scale": layer.get("router.per_expert_scale"),
    }


def gemma(more, config, source):
    tensors = decoder_tensors(config, source, layer_tensors, "post_attention_norm")
    tensors |= weights(source, LAYER_INPUT_NAMES, "model.") | {"rope_freqs.weight": np.float32([1] * 8 + [1e30] * 24)}
    keys = decoder_keys({**config, "rope_theta": 1e6}, 1e-6) | {
        "rope.freq_base_swa": 1e4,
        "attention.sliding_window": 24,
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config["layer_types"]],
        "attention.shared_kv_layers": config.get("num_kv_shared_layers", 0),
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input", 0),
        "final_logit_softcapping": config.get("final_logit_softcapping", 0.0),
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: 64, f"{key}_swa": 32}
    return "gemma4", keys | more, tensors


mixture = partial(gemma, {"attention.head_count_kv": [2, 1], **expert_keys(3, 64)})
unified = partial(gemma, {"attention.head_count_kv": [2, 1]})

EXPECTED = {
    "gemma-4-moe": mixture,
    "gemma-4-moe-wrapped": unwrapped(mixture),
    "gemma-4-sharing": partial(
        gemma, {"attention.head_count_kv": [2] * 4, "feed_forward_length": [160, 160, 320, 320]}
    ),
    "gemma-4-unified": unified,
    "gemma-4-unified-wrapped": unwrapped(unified),
}
