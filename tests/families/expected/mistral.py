"""Mistral, Ministral 3, Mixtral, Mistral 4 and Mistral Large 4."""

from functools import partial

import numpy as np

from tests.families.expected.common import (
    decoder_keys,
    decoder_tensors,
    expert_keys,
    experts,
    grouped_keys,
    layers,
    mixtral_experts,
    mlp,
    unwrapped,
    weights,
    yarn_keys,
)
from tests.families.expected.mechanisms import (
    indexer,
    latent_keys,
    layered_indexer_keys,
    mistral,
    mixture_keys,
    mla_moe,
    mla_yarn_keys,
    paired_attention,
)

TEMPERATURE = {**mla_yarn_keys(0.1, 16.0, 16), "attention.temperature_scale": 0.3, "attention.temperature_length": 16}
mistral4 = partial(mla_moe, architecture="mistral4", gating=1, scale=1.0, more=TEMPERATURE)


def ministral3(config, source):
    tensors = decoder_tensors(config, source, lambda layer, _: paired_attention(layer, 32) | mlp(layer))
    # The runtime multiplies by YaRN's gain, which equal mscales cancel.
    keys = {"rope.scaling.attn_factor": float(1 / (1 + 0.1 * np.log(16))), "attention.temperature_scale": 0.3}
    return "mistral3", grouped_keys(config, 1e-5, 32) | yarn_keys(16.0, 16) | keys, tensors


def mixtral(config, source):
    tensors = decoder_tensors(config, source, lambda layer, _: paired_attention(layer) | mixtral_experts(layer))
    return "llama", grouped_keys(config, 1e-5) | expert_keys(3, 96), tensors


def mistral_large4(config, source):
    """The checkpoint has Mistral's own names."""

    def layer_tensors(layer, index):
        by_head, keys = layer["attention.wkv_b.weight"].reshape(3, -1, 128), 48 if index % 2 else 32
        names = {"attn_norm": "attention_norm", "ffn_norm": "ffn_norm"}
        own = {"attn_q": "wq", "attn_kv_a_mqa": "wkv_a_with_mqa", "attn_kv_a_norm": "kv_a_norm", "attn_output": "wo"}
        block, suffix = ("shared_experts", "_shexp") if index else ("feed_forward", "")
        names |= {f"ffn_{name}{suffix}": f"{block}.w{number}" for number, name in enumerate(("gate", "down", "up"), 1)}
        tensors = weights(layer, names) | weights(layer, own, "attention.")
        tensors |= {"attn_k_b.weight": by_head[:, :keys].swapaxes(1, 2), "attn_v_b.weight": by_head[:, keys:]}
        tensors |= indexer({name.replace("attention.", "self_attn."): value for name, value in layer.items()})
        for kind, letter in (("weight", "s"), ("bias", "b")):
            tensors[f"attn_ssmax.{kind}"] = layer[f"attention.ssmax_scaling.{letter}"]
            tensors[f"indexer.ssmax.{kind}"] = layer.get(f"attention.indexer.ssmax_scaling.{letter}")
            tensors[f"indexer.q_norm.{kind}"] = layer.get(f"attention.indexer.q_input_norm.{kind}")
        in_block = {f"mlp.{name}": value for name, value in layer.items()}
        return tensors | (experts(in_block, 12, names=("w1", "w3", "w2")) if index else {})

    keys = {
        **decoder_keys({**config, "rope_theta": 20000.0}, 1e-5),
        **latent_keys({**config, "q_lora_rank": None}),
        **mixture_keys(1, True, 1.0),
        **layered_indexer_keys(22, 64, 20, True, True, False, True),
        **yarn_keys(),
        "rope.scaling.attn_factor": 1 / (1 + 0.1 * np.log(4)),
        "attention.layer_norm_epsilon": 1e-6,
        "attention.rope_pattern": [True, False, True, False],
        "attention.kv_source_map": [0, 1, 2, 1],
        "final_logit_softcapping": 3.0,
    }
    tensors = weights(source, {"token_embd": "tok_embeddings", "output_norm": "norm", "output": "output"})
    tensors["rope_freqs.weight"] = np.exp(-source["lerope.alpha"])
    return "mistral-large4", keys, tensors | layers(config, source, layer_tensors, "layers")


EXPECTED = {
    "ministral-3": ministral3,
    "ministral-3-wrapped": unwrapped(ministral3),
    "mistral": mistral,
    "mistral-4": mistral4,
    "mistral-4-wrapped": unwrapped(mistral4),
    "mistral-large-4": mistral_large4,
    "mistral-wrapped": unwrapped(mistral),
    "mixtral": mixtral,
}
