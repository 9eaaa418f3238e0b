"""The families with several residual streams."""

import numpy as np

from tests.families.expected.common import (
    attention,
    decoder_keys,
    decoder_tensors,
    expert_keys,
    experts,
    grouped_keys,
    layers,
    mlp,
    routing_keys,
    unwrapped,
    weights,
    yarn_keys,
)
from tests.families.expected.deepseek import indexer, latent_attention, latent_keys, mixture, mixture_keys
from tests.families.expected.others import delta_attention
from tests.families.expected.qwen import HYBRID_KEYS, SHARED_KEYS, tiled_delta_net, with_shared_expert

SINKHORN_KEYS = {
    "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 20,
    "hyper_connection.epsilon": 1e-6,
    "swiglu_clamp_exp": 1.5,
    "swiglu_clamp_shexp": 1.5,
}


def indexer_keys(size, picked):
    return {"attention.indexer.head_count": 18, "attention.indexer.key_length": size, "attention.indexer.top_k": picked}


def sinkhorn(layer):
    return {f"{name}.weight": value for name, value in layer.items() if name.startswith("hc_")}


def compressor(layer, name, module):
    names = {f"{name}_kv": "wkv", f"{name}_gate": "wgate", f"{name}_norm": "norm"}
    return weights(layer, names, f"{module}.") | {f"{name}_ape.weight": layer.get(f"{module}.ape")}


def deepseek_layer(layer, _):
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
    return "deepseek4", keys, tensors | layers(config, source, deepseek_layer, "layers")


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


def glm5_next(config, source):
    def layer_tensors(layer, index):
        if index == 0:
            decay = {"ssm_a": -np.exp(layer["self_attn.A_log"])}
            return sinkhorn(layer) | delta_attention(layer) | decay | mlp(layer)
        pool = {
            f"indexer_compressor_{name}.weight": layer.get(f"self_attn.indexer.index_kpool_compress_{name}")
            for name in ("gate", "ape")
        }
        return sinkhorn(layer) | latent_attention(config, layer) | indexer(layer) | pool | mixture(layer, True)

    keys = {
        **decoder_keys({**config, "rope_theta": None}, 1e-5),
        **latent_keys(config),
        **mixture_keys(2, True, 2.5),
        **SINKHORN_KEYS,
        **indexer_keys(128, 40),
        "attention.head_count_kv": [0, 1, 1],
        "attention.indexer.types": [True, True, False],
        "attention.indexer.kpool": 4,
        "attention.indexer.kpool_select_tail": True,
        "attention.layer_norm_epsilon": 1e-6,
        "ssm.conv_kernel": 4,
        "kda.head_dim": 32,
        "kda.gate_lower_bound": -3.0,
    }
    del keys["rope.freq_base"]
    return "glm5-next", keys, decoder_tensors(config, source, layer_tensors)


def stream_gate(source, name, module):
    names = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
    names = {f"{name}_{part}": stored for part, stored in (names | {"inject": "block_inject_weight"}).items()}
    return weights(source, names, f"{module}.")


def qwen4(config, source):
    def layer_tensors(layer, index):
        tensors = with_shared_expert(layer) | stream_gate(layer, "hc_attn", "attn_hyper_connection")
        tensors |= stream_gate(layer, "hc_ffn", "mlp_hyper_connection")
        if index == 0:
            names = {"ple_key": "key_proj", "ple_value": "value_proj"}
            names |= {f"ple_norm_{name}": f"norm_{name}" for name in ("key", "query", "conv")}
            tensors["ple_conv1d.weight"] = layer["ple.conv1d.weight"][:, 0]
            return tensors | tiled_delta_net(layer) | weights(layer, names, "ple.")
        fused = layer["self_attn.indexer.index_qk_proj.weight"]
        tensors |= {"indexer.q_proj.weight": fused[:-32], "indexer.k_proj.weight": fused[-32:]}
        norms = {"indexer.q_norm": "q_layernorm", "indexer.k_norm": "k_layernorm"}
        return tensors | attention(layer) | weights(layer, norms, "self_attn.indexer.")

    ngrams = "model.layers.0.ple.ple_embedding"
    shards = [source[f"{ngrams}.ngram_embedding.shard_{number}.weight"] for number in range(12)]
    tensors = {
        **weights(source, {"token_embd": "model.embed_tokens", "output": "lm_head"}),
        **stream_gate(source, "output_hc", "model.hyper_connection_mixer"),
        **layers(config, source, layer_tensors),
        "per_layer_token_embd.weight": np.concatenate(shards),
    }
    tensors |= {name: 1 + value for name, value in tensors.items() if "norm" in name and "ssm" not in name}
    keys = {
        **grouped_keys({**config, "intermediate_size": 64}, 1e-6, size=64, rotary=16),
        **HYBRID_KEYS,
        **SHARED_KEYS,
        **indexer_keys(32, 40),
        "rope.dimension_sections": [3, 3, 2, 0],
        "attention.compress_ratios": [0, 4],
        "hyper_connection.count": 3,
        "hyper_connection.low_rank": 160,
        "embedding_length_per_layer_input": 32,
        "ple.layers": [0],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 2,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": 6,
        "ple.layer_multipliers": source[f"{ngrams}.layer_multipliers"].tolist(),
        "ple.head_vocab_sizes": [101, 103, 107, 109],
        "ple.head_offsets": [0, 101, 204, 311],
    }
    return "qwen4exp", keys, tensors


EXPECTED = {
    "deepseek-v4": deepseek_v4,
    "deepseek-v4.1": deepseek_v41,
    "glm-5.3-flash": unwrapped(glm5_next),
    "qwen4-moe": qwen4,
    "qwen4-exp-wrapped": unwrapped(qwen4),
}
