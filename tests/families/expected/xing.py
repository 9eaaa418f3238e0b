"""Xing 4.0."""

from tests.families.expected.mechanisms import SINKHORN_KEYS, mla_moe, mla_yarn_keys


def xing(config, source):
    more = mla_yarn_keys(0.1) | {key: value for key, value in SINKHORN_KEYS.items() if "hyper" in key}
    architecture, keys, tensors = mla_moe(config, source, architecture="xing4_0", scale=2.0, more=more)
    for index in range(config["num_hidden_layers"]):
        for site in ("attn", "ffn"):
            for name in ("fn", "base", "scale"):
                tensors[f"blk.{index}.hc_{site}_{name}.weight"] = source[f"model.layers.{index}.{site}_hc.hc_{name}"]
    return architecture, keys, tensors


EXPECTED = {"xing-4": xing}
