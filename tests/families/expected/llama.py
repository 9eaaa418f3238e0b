import numpy as np

from tests.families.expected.common import decoder_keys, decoder_tensors, mlp

GROUPED_KEYS = {
    "attention.head_count_kv": 2,
    "attention.key_length": 16,
    "attention.value_length": 16,
    "rope.dimension_count": 16,
}


def paired(weight, head_size=16):
    halves = weight.reshape(-1, 2, head_size // 2, weight.shape[-1])
    return np.stack([halves[:, 0], halves[:, 1]], axis=2).reshape(weight.shape)


def attention(layer):
    return {
        "attn_q.weight": paired(layer["self_attn.q_proj.weight"]),
        "attn_k.weight": paired(layer["self_attn.k_proj.weight"]),
        "attn_v.weight": layer["self_attn.v_proj.weight"],
        "attn_output.weight": layer["self_attn.o_proj.weight"],
    }


def llama(config, source):
    tensors = decoder_tensors(config, source, lambda layer, _: attention(layer) | mlp(layer))
    wavelengths = 2 * np.pi * 20000.0 ** (np.arange(0, 16, 2) / 16)
    smooth = np.clip((96 / wavelengths - 1) / (4 - 1), 0, 1)
    tensors["rope_freqs.weight"] = (1 / ((1 - smooth) / 8 + smooth)).astype(np.float32)
    return "llama", decoder_keys(config, 1e-6) | GROUPED_KEYS, tensors


def granite(config, source):
    def layer_tensors(layer, _):
        gate, up = np.split(layer["block_sparse_moe.input_linear.weight"], 2, axis=1)
        return attention(layer) | {
            "ffn_gate_inp.weight": layer["block_sparse_moe.router.layer.weight"],
            "ffn_gate_exps.weight": gate,
            "ffn_up_exps.weight": up,
            "ffn_down_exps.weight": layer["block_sparse_moe.output_linear.weight"],
        }

    keys = {
        "expert_count": 12,
        "expert_used_count": 3,
        "expert_feed_forward_length": 64,
        "embedding_scale": 1.5,
        "attention.scale": 0.2,
        "residual_scale": 0.7,
        "logit_scale": 6.0,
    }
    return (
        "granitemoe",
        decoder_keys(config, 1e-6) | GROUPED_KEYS | keys,
        decoder_tensors(config, source, layer_tensors),
    )


EXPECTED = {"llama": llama, "granite-moe": granite}
