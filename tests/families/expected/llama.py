import numpy as np

from tests.families.expected.common import (
    attention,
    decoder_tensors,
    expert_keys,
    grouped_keys,
    mixtral_experts,
    mlp,
    unwrapped,
    yarn_keys,
)


def paired(weight, head_size=16):
    halves = weight.reshape(-1, 2, head_size // 2, weight.shape[-1])
    return np.stack([halves[:, 0], halves[:, 1]], axis=2).reshape(weight.shape)


def paired_attention(layer, head_size=16):
    rotated = {f"attn_{each}.weight": paired(layer[f"self_attn.{each}_proj.weight"], head_size) for each in "qk"}
    return attention(layer) | rotated


def mistral(config, source):
    tensors = decoder_tensors(config, source, lambda layer, _: paired_attention(layer) | mlp(layer))
    return "llama", grouped_keys(config, 1e-6), tensors


def ministral3(config, source):
    tensors = decoder_tensors(config, source, lambda layer, _: paired_attention(layer, 32) | mlp(layer))
    # The runtime multiplies by YaRN's gain, which equal mscales cancel.
    keys = {"rope.scaling.attn_factor": float(1 / (1 + 0.1 * np.log(16))), "attention.temperature_scale": 0.3}
    return "mistral3", grouped_keys(config, 1e-5, 32) | yarn_keys(16.0, 16) | keys, tensors


def mixtral(config, source):
    tensors = decoder_tensors(config, source, lambda layer, _: paired_attention(layer) | mixtral_experts(layer))
    return "llama", grouped_keys(config, 1e-5) | expert_keys(3, 96), tensors


def llama(config, source):
    architecture, keys, tensors = mistral(config, source)
    wavelengths = 2 * np.pi * 20000.0 ** (np.arange(0, 16, 2) / 16)
    smooth = np.clip((96 / wavelengths - 1) / (4 - 1), 0, 1)
    tensors["rope_freqs.weight"] = (1 / ((1 - smooth) / 8 + smooth)).astype(np.float32)
    return architecture, keys, tensors


def granite(config, source):
    def layer_tensors(layer, _):
        gate, up = np.split(layer["block_sparse_moe.input_linear.weight"], 2, axis=1)
        return paired_attention(layer) | {
            "ffn_gate_inp.weight": layer["block_sparse_moe.router.layer.weight"],
            "ffn_gate_exps.weight": gate,
            "ffn_up_exps.weight": up,
            "ffn_down_exps.weight": layer["block_sparse_moe.output_linear.weight"],
        }

    keys = {
        **expert_keys(3, 64),
        "embedding_scale": 1.5,
        "attention.scale": 0.2,
        "residual_scale": 0.7,
        "logit_scale": 6.0,
    }
    return "granitemoe", grouped_keys(config, 1e-6) | keys, decoder_tensors(config, source, layer_tensors)


EXPECTED = {
    "llama": llama,
    "granite-moe": granite,
    "mistral": mistral,
    "mistral-wrapped": unwrapped(mistral),
    "ministral-3": ministral3,
    "ministral-3-wrapped": unwrapped(ministral3),
    "mixtral": mixtral,
}
