"""Metis 1.6."""

import math

import numpy as np

from tests.families.expected.common import expert_keys, grouped_keys, layers, weights
from tests.families.expected.mechanisms import mamba2, mamba_keys, unrotated


def connection(layer, passes, name, module):
    matrix, bias = (layer[f"{module}.controller.{each}"] for each in ("weight", "bias"))
    shifts = (passes.astype(float) @ matrix.T + bias).astype(np.float32).astype(float).reshape(2, 6, 4)
    mix = np.exp(layer[f"{module}.mix_logits"] + shifts[:, :4])
    for axis in 8 * (2, 1):
        mix /= mix.sum(axis, keepdims=True)
    tensors = {"mix": mix}
    for row, each in ((4, "read"), (5, "write")):
        odds = np.exp(layer[f"{module}.{each}_logits"] + shifts[:, row])
        tensors[each] = odds / odds.sum(1, keepdims=True)
    return {f"{name}_{each}.weight": values.astype(np.float32) for each, values in tensors.items()}


def depth_memory(source):
    def of(name):
        return source[f"depth_memory.{name}"]

    features, share, entropy, others = np.split(of("metadata_write.weight"), [20, 21, 22], axis=1)
    bias = of("state_write.bias") + of("metadata_write.bias") + share[:, 0] * np.float32(3 / 8)
    tensors = {
        "depth_mem_state_write.weight": of("state_write.weight"),
        "depth_mem_meta_write.weight": np.hstack([features, entropy * np.float32(1 / math.log(12)), others]),
        "depth_mem_entry_bias.weight": (bias + of("pass_embeddings")[:2, None] + of("anchor_embeddings")).reshape(
            4, 40
        ),
        "depth_mem_stream_gate.weight": of("stream_gate") * np.float32(128**-0.5),
        "depth_mem_stream_gate.bias": of("stream_gate_bias"),
    }
    modules = {f"depth_mem_{each}": f"depth_memory.{each}" for each in ("query", "key", "value")}
    modules |= {"depth_mem_out": "depth_memory.output", "cont_output": "continuation.output"}
    for kind in ("weight", "bias"):
        tensors |= {f"{name}.{kind}": source[f"{module}.{kind}"] for name, module in modules.items()}
    for name, module, last in (
        ("depth_mem_route", "depth_memory.route_projection", "hist"),
        ("cont_hidden", "continuation.hidden", "route"),
    ):
        parts = zip(
            ("state", "retr", "diff", last), np.hsplit(source[f"{module}.weight"], [128, 256, 384]), strict=True
        )
        tensors |= {f"{name}_{each}.weight": part for each, part in parts} | {f"{name}.bias": source[f"{module}.bias"]}
    return tensors


def metis(config, source):
    def layer_tensors(layer, index):
        names = {
            "attn_norm": "mixer_connection.norm",
            "attn_qkv": "mixer.qkv",
            "attn_output": "mixer.out",
            "ffn_norm": "moe_connection.norm",
            "ffn_gate_inp": "moe.expert_router",
            "ffn_gate_up_exps": "moe.local_experts.gate_up",
            "ffn_down_exps": "moe.local_experts.down",
            "ffn_down_shexp": "moe.shared_expert.down",
            **{f"attn_pass_lora_{each}": f"mixer.pass_lora_{each}" for each in ("down", "up")},
            **{f"ffn_latent_{each}": f"moe.latent_{each}" for each in ("down", "up")},
        }
        tensors = {
            **weights(layer, names),
            **connection(layer, source["pass_embeddings"][:2], "hc_attn", "mixer_connection"),
            **connection(layer, source["pass_embeddings"][:2], "hc_ffn", "moe_connection"),
            "ffn_gate_inp.bias": layer["moe.expert_router.bias"],
            "exp_probs_b.bias": layer["moe.selection_bias"],
            "ffn_exp_embd.weight": layer["moe.expert_embeddings"],
            "ffn_gate_shexp.weight": layer["moe.shared_expert.gate_up.weight"][:160],
            "ffn_up_shexp.weight": layer["moe.shared_expert.gate_up.weight"][160:],
        }
        if index != 1:
            return tensors | mamba2(layer, "mixer.impl.mixer", groups=2)
        return tensors | {
            "attn_pass_gate.weight": np.tanh(layer["mixer.pass_gates"][:2], dtype=float).astype(np.float32)
        }

    tensors = {
        **weights(source, {"token_embd": "embedding", "output_norm": "final_norm"}),
        "stream_embd.weight": source["stream_embeddings"].T,
        **depth_memory(source),
        **layers(config, source, layer_tensors, "layers"),
    }
    filled = {**config, "intermediate_size": 32, "rope_theta": None}
    keys = {
        **unrotated(grouped_keys(filled, 1e-6, size=48, kv_heads=[0, 2, 0] * 2)),
        **mamba_keys(256, 8),
        **expert_keys(3, 32),
        "block_count": 6,
        "ssm.group_count": 2,
        "ssm.norm_epsilon": 1e-5,
        "expert_shared_count": 1,
        "expert_shared_feed_forward_length": 160,
        "moe_latent_size": 96,
        "hyper_connection.count": 4,
        "attention.pass_lora_rank": 8,
        "metis.pass_count": 2,
        "metis.memory_length": 40,
        "metis.route_length": 20,
        "metis.continuation_logit_limit": 4.0,
    }
    return "metis16", keys, tensors


EXPECTED = {"metis-1.6": metis}
