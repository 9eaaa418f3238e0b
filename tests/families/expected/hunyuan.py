"""Hunyuan-MoE, Hy3 and Hy4."""

from tests.families.expected.common import (
    attention,
    decoder_keys,
    decoder_tensors,
    expert_keys,
    experts,
    grouped_keys,
    mlp,
    routing_keys,
)
from tests.families.expected.mechanisms import (
    indexer,
    latent_attention,
    latent_keys,
    layered_indexer_keys,
    mixture,
    mixture_keys,
)


def hunyuan(config, source):
    def layer_tensors(layer, _):
        return {
            **attention(layer),
            "attn_q_norm.weight": layer["self_attn.query_layernorm.weight"],
            "attn_k_norm.weight": layer["self_attn.key_layernorm.weight"],
            **experts(layer, 12, router="gate.wg"),
            **mlp(layer, "mlp.shared_mlp", "_shexp"),
        }

    keys = {
        **expert_keys(3, 96),
        "rope.freq_base": 20000 * 50 ** (32 / 30),
        "expert_shared_count": 1,
        "expert_shared_feed_forward_length": 96,
    }
    return "hunyuan-moe", grouped_keys(config, 1e-5, size=32) | keys, decoder_tensors(config, source, layer_tensors)


def hy3(config, source):
    def layer_tensors(layer, index):
        if index == 0:
            return attention(layer) | mlp(layer)
        routed = experts(layer, 12, router="router.gate") | {"exp_probs_b": layer["mlp.expert_bias"]}
        return attention(layer) | routed | mlp(layer, "mlp.shared_mlp", "_shexp")

    keys = expert_keys(3, 32) | routing_keys(2, True, 2.826) | {"expert_shared_feed_forward_length": 64}
    return "hy_v3", grouped_keys(config, 1e-5, size=32) | keys, decoder_tensors(config, source, layer_tensors)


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
        **layered_indexer_keys(22, 64, 20, True, False, True),
        "hyper_connection.count": 4,
        "hyper_connection.epsilon": 1e-6,
        "hyper_connection.magnitude": 2.0,
        "swiglu_clamp_exp": 1.5,
    }
    head = mixer(source, "output_hc", "model.hc_head.hc_head")
    return "hy_v4", keys, decoder_tensors(config, source, layer_tensors) | head


EXPECTED = {
    "hunyuan-moe": hunyuan,
    "hy3": hy3,
    "hy4": hy4,
    "hy4-vl": hy4,
}
