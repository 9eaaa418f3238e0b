"""DeepSeek V2 to V4.1, and Moonlight."""

from functools import partial

import numpy as np

from tests.families.expected.common import expert_keys, experts, grouped_keys, layers, routing_keys, weights, yarn_keys
from tests.families.expected.mechanisms import (
    DSA_KEYS,
    GROUP_KEYS,
    SINKHORN_KEYS,
    indexer_keys,
    mla_moe,
    mla_yarn_keys,
    sinkhorn,
)


def compressor(layer, name, module):
    names = {f"{name}_kv": "wkv", f"{name}_gate": "wgate", f"{name}_norm": "norm"}
    return weights(layer, names, f"{module}.") | {f"{name}_ape.weight": layer.get(f"{module}.ape")}


def v4_layer(layer, _):
    names = {
        "attn_norm": "attn_norm",
        "ffn_norm": "ffn_norm",
        "attn_q_a": "attn.wq_a",
        "attn_q_a_norm": "attn.q_norm",
        "attn_q_b": "attn.wq_b",
        "attn_kv": "attn.wkv",
        "attn_kv_a_norm": "attn.kv_norm",
        "attn_output_a": "attn.wo_a",
        "attn_output_b": "attn.wo_b",
        "indexer.attn_q_b": "attn.indexer.wq_b",
        "indexer.attn_k": "attn.indexer.wk",
        "indexer.k_norm": "attn.indexer.k_norm",
        "indexer.proj": "attn.indexer.weights_proj",
        "ffn_gate_shexp": "ffn.shared_experts.w1",
        "ffn_down_shexp": "ffn.shared_experts.w2",
        "ffn_up_shexp": "ffn.shared_experts.w3",
    }
    table = layer.get("ffn.gate.tid2eid")
    return {
        **weights(layer, names),
        **sinkhorn(layer),
        **compressor(layer, "attn_compressor", "attn.compressor"),
        **compressor(layer, "indexer_compressor", "attn.indexer.compressor"),
        **experts(layer, 12, "ffn", ("w1", "w3", "w2")),
        "attn_sinks.weight": layer["attn.attn_sink"],
        "exp_probs_b.bias": layer.get("ffn.gate.bias"),
        "ffn_gate_tid2eid.weight": None if table is None else table.astype(np.int32),
    }


def deepseek_v4(config, source):
    tensors = weights(source, {"token_embd": "embed", "output_norm": "norm", "output": "head"})
    tensors |= {f"output_{name.replace('_head', '')}.weight": source[name] for name in source if "hc_head" in name}
    keys = {
        **grouped_keys({**config, "intermediate_size": 32}, 1e-6, size=64, rotary=16, kv_heads=1),
        **yarn_keys(8.0),
        **SINKHORN_KEYS,
        **indexer_keys(128, 20),
        **expert_keys(3, 32),
        **routing_keys(4, True, config.get("routed_scaling_factor", 1.5)),
        "expert_shared_count": 1,
        "hash_layer_count": 1,
        "attention.q_lora_rank": 160,
        "attention.output_group_count": 2,
        "attention.output_lora_rank": 112,
        "attention.sliding_window": 24,
        "attention.compress_ratios": [0, 4, 128],
        "attention.compress_rope_freq_base": 50000.0,
    }
    del keys["rope.scaling.attn_factor"]
    return "deepseek4", keys, tensors | layers(config, source, v4_layer, "layers")


def deepseek_v41(config, source):
    _, keys, tensors = deepseek_v4(config, source)
    for index in (1, 3):
        engram = f"layers.{index}.engram"
        tensors[f"blk.{index}.engram_kv.weight"] = source[f"{engram}.wkv.weight"]
        tensors[f"blk.{index}.engram_gate.weight"] = source[f"{engram}.q_weight"] * source[f"{engram}.k_weight"]
    tensors["per_layer_token_embd.weight"] = np.concatenate([source[f"layers.{n}.engram.embed.weight"] for n in (1, 3)])
    primes = [101, 103, 107, 109, 113, 127, 131, 137, 139, 149, 151, 157]
    multipliers = [2 * np.random.default_rng(seed).integers(0, 2**62 // 245, 4) + 1 for seed in (10007, 30021)]
    keys |= {
        **indexer_keys(32, 14),
        "attention.layer_norm_rms_epsilon": 1e-20,
        "hash_layer_count": 0,
        "attention.sliding_window": 10,
        "attention.compress_ratios": [0, 2, 2, 1, 1],
        "attention.kv_source_layers": [1, 3],
        "attention.indexer.source_layers": [1, 3, 4],
        "attention.indexer.candidate_source_layer": 3,
        "attention.indexer.candidate_top_k_blocks": 4,
        "attention.indexer.candidate_block_size": 5,
        "embedding_length_per_layer_input": 32,
        "ple.layers": [1, 3],
        "ple.ngram_size": 4,
        "ple.heads_per_ngram": 2,
        "ple.layer_multipliers": np.concatenate(multipliers).tolist(),
        "ple.head_vocab_sizes": primes,
        "ple.head_offsets": np.cumsum([0, *primes[:-1]]).tolist(),
        "engram.pad_token_id": 70,
        "engram.token_map": [
            *range(66),  # up to the backtick, with the capitals at 34 to 59
            *range(34, 60),  # the small letters
            *range(66, 174),  # up to the tab, which is 173
            *(173, 174, 175, 173),  # line feed to carriage return
            *range(176, 194),
            173,  # the space
            *range(194, 229),
            *(34 + ord(letter) - ord("a") for letter in "etaoinshrdlcumwfgypbvkjxqz"),  # letters after a space
            *range(229, 245),
        ],
    }
    return "deepseek41", keys, tensors


EXPECTED = {
    "deepseek-v2": partial(mla_moe, gating=1, normalised=False, scale=3.0),
    "deepseek-v2-lite": partial(mla_moe, gating=1, normalised=False, scale=1.0, more=mla_yarn_keys(0.0707)),
    "deepseek-v3": partial(mla_moe, more=mla_yarn_keys(0.1) | GROUP_KEYS),
    "deepseek-v3.2": partial(mla_moe, architecture="deepseek32", more=mla_yarn_keys(0.1) | DSA_KEYS),
    "deepseek-v4": deepseek_v4,
    "deepseek-v4.1": deepseek_v41,
    "moonlight-square": mla_moe,
}
