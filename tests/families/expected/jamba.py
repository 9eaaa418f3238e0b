"""Jamba."""

from tests.families.expected.common import attention, decoder_tensors, expert_keys, experts, grouped_keys, mlp, weights
from tests.families.expected.mechanisms import mamba, mamba_keys, unrotated


def jamba(config, source):
    def layer_tensors(layer, index):
        tensors = weights(layer, {"ffn_norm": "pre_ff_layernorm"})
        if index:
            return tensors | attention(layer) | mlp(layer, "feed_forward")
        names = {f"ssm_{each}_norm": f"{each}_layernorm" for each in ("dt", "b", "c")}
        tensors |= weights(layer, names | {"ssm_x": "x_proj", "ssm_dt": "dt_proj"}, "mamba.")
        tensors["ssm_dt.bias"] = layer["mamba.dt_proj.bias"]
        return tensors | mamba(layer, "mamba") | experts(layer, 12, "feed_forward", router="router")

    keys = unrotated(grouped_keys(config | {"rope_theta": None}, 1e-6, kv_heads=[0, 2]))
    source = source | {"model.norm.weight": source["model.final_layernorm.weight"]}
    return "jamba", keys | mamba_keys(256, 32) | expert_keys(2, 96), decoder_tensors(config, source, layer_tensors)


EXPECTED = {"jamba": jamba}
