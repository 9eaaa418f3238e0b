import numpy as np

from tests.families.expected.common import (
    attention,
    decoder_tensors,
    expert_keys,
    experts,
    grouped_keys,
    layers,
    mlp,
    routing_keys,
    weights,
    yarn_keys,
)
from tests.families.expected.deepseek import mixture, mixture_keys
from tests.families.expected.llama import paired_attention


def hy3(config, source):
    def layer_tensors(layer, index):
        if index == 0:
            return attention(layer) | mlp(layer)
        routed = experts(layer, 12, router="router.gate") | {"exp_probs_b": layer["mlp.expert_bias"]}
        return attention(layer) | routed | mlp(layer, "mlp.shared_mlp", "_shexp")

    keys = expert_keys(3, 32) | routing_keys(2, True, 2.826) | {"expert_shared_feed_forward_length": 64}
    return "hy_v3", grouped_keys(config, 1e-5, size=32) | keys, decoder_tensors(config, source, layer_tensors)


def solar_open(config, source):
    tensors = decoder_tensors(
        config, source, lambda layer, _: attention(layer) | mixture(layer, True), "post_attention_norm"
    )
    keys = mixture_keys(2, True, 1.0) | yarn_keys() | {"leading_dense_block_count": 0}
    return "glm4moe", grouped_keys(config, 1e-5, size=32) | keys, tensors


def granite_mixture(layer):
    tensors = {"ffn_gate_inp.weight": layer["block_sparse_moe.router.layer.weight"]}
    for suffix, module in (("exps", "block_sparse_moe"), ("shexp", "shared_mlp")):
        gate, up = np.split(layer[f"{module}.input_linear.weight"], 2, axis=-2)
        tensors |= {f"ffn_gate_{suffix}.weight": gate, f"ffn_up_{suffix}.weight": up}
        tensors[f"ffn_down_{suffix}.weight"] = layer[f"{module}.output_linear.weight"]
    return tensors


def granite_keys(config, used, embedding_scale, logit_scale):
    return {
        **grouped_keys(config, 1e-6),
        **expert_keys(used, 32),
        "expert_shared_feed_forward_length": config["shared_intermediate_size"],
        "embedding_scale": embedding_scale,
        "attention.scale": 0.2,
        "residual_scale": 0.7,
        "logit_scale": logit_scale,
    }


def granite_shared(config, source):
    tensors = decoder_tensors(config, source, lambda layer, _: paired_attention(layer) | granite_mixture(layer))
    return "granitemoe", granite_keys(config, 2, 1.0, 1.0), tensors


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


EXPECTED = {"hy3": hy3, "solar-open": solar_open, "granite-shared": granite_shared, "dbrx": dbrx}
