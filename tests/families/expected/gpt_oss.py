"""gpt-oss."""

from tests.families.expected.common import attention, decoder_tensors, expert_keys, grouped_keys, yarn_keys


def gpt_oss(config, source):
    def layer_tensors(layer, _):
        gate_up, bias = layer["mlp.experts.gate_up_proj"], layer["mlp.experts.gate_up_proj_bias"]
        return attention(layer) | {
            "attn_sinks.weight": layer["self_attn.sinks"],
            "ffn_gate_inp.weight": layer["mlp.router.weight"],
            "ffn_gate_inp.bias": layer["mlp.router.bias"],
            "ffn_gate_exps.weight": gate_up[..., 0::2].mT,
            "ffn_gate_exps.bias": bias[:, 0::2],
            "ffn_up_exps.weight": gate_up[..., 1::2].mT,
            "ffn_up_exps.bias": bias[:, 1::2],
            "ffn_down_exps.weight": layer["mlp.experts.down_proj"].mT,
            "ffn_down_exps.bias": layer["mlp.experts.down_proj_bias"],
        }

    keys = grouped_keys(config, 1e-5, size=32) | expert_keys(3, 128) | yarn_keys() | {"attention.sliding_window": 10}
    return "gpt-oss", keys, decoder_tensors(config, source, layer_tensors, "post_attention_norm")


EXPECTED = {"gpt-oss": gpt_oss}
