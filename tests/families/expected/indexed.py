import numpy as np

from tests.families.expected.common import (
    attention,
    decoder_keys,
    decoder_tensors,
    experts,
    grouped_keys,
    layers,
    mixtral_experts,
    mlp,
    unwrapped,
    weights,
    yarn_keys,
)
from tests.families.expected.deepseek import indexer, latent_attention, latent_keys, mixture, mixture_keys


def indexer_keys(heads, size, picked, *has_indexer):
    keys = {"head_count": heads, "key_length": size, "top_k": picked, "types": list(has_indexer)}
    return {f"attention.indexer.{key}": value for key, value in keys.items()}


def minimax_m3(config, source):
    def layer_tensors(layer, index):
        if index == 0:
            return attention(layer) | mlp(layer)
        names = {f"indexer.{name}": f"index_{name}" for name in ("q_proj", "k_proj", "q_norm", "k_norm")}
        return {
            **attention(layer),
            **weights(layer, names, "self_attn."),
            **mixtral_experts(layer),
            **mlp(layer, "block_sparse_moe.shared_experts", "_shexp"),
            "exp_probs_b.bias": layer["block_sparse_moe.e_score_correction_bias"],
        }

    keys = {
        **grouped_keys(config, 1e-6, size=32, rotary=16),
        **mixture_keys(2, True, 2.0),
        **indexer_keys(2, 24, 12, False, True, True),
        "feed_forward_length": 224,
        "attention.indexer.block_size": 4,
        "attention.indexer.local_blocks": 1,
    }
    tensors = decoder_tensors(config, source, layer_tensors)
    return "minimax-m3", keys, {name: value + 1 if "norm" in name else value for name, value in tensors.items()}


def hy4(config, source):
    def mixer(tensors, module, stored):
        return {f"{module}_{name}.weight": tensors[f"{stored}_{name}"] for name in ("fn", "base", "scale")}

    def layer_tensors(layer, index):
        return {
            **latent_attention(config, layer),
            **indexer(layer),
            **mixture(layer, index > 0),
            **mixer(layer, "hc_attn", "hc_attn_layer.hc_pre.hc"),
            **mixer(layer, "hc_ffn", "hc_mlp_layer.hc_pre.hc"),
            "attn_sinks.weight": layer["self_attn.learnable_sink_param"],
            "attn_gate.weight": layer["self_attn.linear_gate.weight"],
        }

    keys = {
        **decoder_keys(config, 1e-5),
        **latent_keys(config),
        **mixture_keys(2, True, 2.827),
        **indexer_keys(22, 64, 20, True, False, True),
        "hyper_connection.count": 4,
        "hyper_connection.epsilon": 1e-6,
        "hyper_connection.magnitude": 2.0,
        "swiglu_clamp_exp": 1.5,
    }
    head = mixer(source, "output_hc", "model.hc_head.hc_head")
    return "hy_v4", keys, decoder_tensors(config, source, layer_tensors) | head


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
        **indexer_keys(22, 64, 20, True, True, False, True),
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


def dots3(config, source):
    def in_halves(tensor):
        heads = tensor.reshape(-1, 64, *tensor.shape[1:])
        return np.concatenate([heads[:, 0:16:2], heads[:, 1:16:2], heads[:, 16:]], axis=1).reshape(tensor.shape)

    def layer_tensors(layer, index):
        sliding = {key.removeprefix("swa_"): value for key, value in config.items() if key.startswith("swa_")}
        tensors = latent_attention(sliding if index == 1 else config, layer) | mixture(layer, index > 0)
        for name in ("attn_q_a_norm.weight", "attn_kv_a_norm.weight"):
            tensors[name] = tensors[name] * np.float32(np.sqrt(96 / len(tensors[name])))
        if index != 1:
            tensors |= {name: each if "proj" in name else in_halves(each) for name, each in indexer(layer).items()}
        return tensors | weights(layer, {"attn_gate": "g_proj", "attn_k_norm": "k_rope_only_layernorm"}, "self_attn.")

    keys = {
        **decoder_keys(config, 1e-5),
        **latent_keys(config),
        **mixture_keys(2, True, 1.0),
        **indexer_keys(22, 64, 20, True, False, True),
        "attention.head_count": [3, 2, 3],
        "attention.sliding_window": 10,
        "attention.sliding_window_pattern": [False, True, False],
        "attention.kv_lora_rank_swa": 192,
        "attention.key_length_swa": 208,
        "attention.value_length_swa": 192,
        "attention.key_length_mla_swa": 80,
        "attention.value_length_mla_swa": 32,
        "rope.freq_base_swa": 500.0,
    }
    return "dots3note", keys, decoder_tensors(config, source, layer_tensors)


EXPECTED = {"minimax-m3": unwrapped(minimax_m3), "hy4": hy4, "mistral-large-4": mistral_large4, "dots3-note": dots3}
