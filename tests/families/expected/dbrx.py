"""DBRX."""

import numpy as np

from tests.families.expected.common import expert_keys, grouped_keys, layers, weights


def dbrx(config, source):
    def layer_tensors(layer, _):
        names = {"attn_norm": "norm_1", "attn_qkv": "attn.Wqkv", "attn_output": "attn.out_proj"}
        gate, up, down = (np.stack(np.split(layer[f"ffn.experts.mlp.{name}"], 12)) for name in ("w1", "v1", "w2"))
        return weights(layer, names | {"attn_output_norm": "norm_2"}, "norm_attn_norm.") | {
            "ffn_gate_inp.weight": layer["ffn.router.layer.weight"],
            "ffn_gate_exps.weight": gate,
            "ffn_up_exps.weight": up,
            "ffn_down_exps.weight": down.mT,
        }

    sizes = {"num_hidden_layers": 2, "max_position_embeddings": 256, "hidden_size": 128, "num_attention_heads": 8}
    config = config | sizes | {"intermediate_size": 96}
    keys = expert_keys(3, 96) | {"attention.layer_norm_epsilon": 1e-5, "attention.clamp_kqv": 2.0}
    outer = {"token_embd": "transformer.wte", "output_norm": "transformer.norm_f", "output": "lm_head"}
    tensors = weights(source, outer) | layers(config, source, layer_tensors, "transformer.blocks")
    return "dbrx", grouped_keys(config, 1e-6) | keys, tensors


EXPECTED = {"dbrx": dbrx}
