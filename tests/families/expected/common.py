import numpy as np

PROJECTIONS = ("gate", "up", "down")


def decoder_keys(config, epsilon):
    return {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "vocab_size": config["vocab_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.layer_norm_rms_epsilon": epsilon,
        "rope.freq_base": config["rope_theta"],
    }


def decoder_tensors(config, source, layer_tensors, ffn_norm="ffn_norm"):
    """`layer_tensors(layer, index)` gives the rest of a layer, from its tensors without their prefix."""
    tensors = {
        "token_embd.weight": source["model.embed_tokens.weight"],
        "output_norm.weight": source["model.norm.weight"],
    }
    if "lm_head.weight" in source:
        tensors["output.weight"] = source["lm_head.weight"]
    norms = {"attn_norm": "input_layernorm", ffn_norm: "post_attention_layernorm"}
    return tensors | layers(config, source, lambda layer, index: weights(layer, norms) | layer_tensors(layer, index))


def layers(config, source, layer_tensors, module="model.layers"):
    tensors = {}
    for index in range(config["num_hidden_layers"]):
        prefix = f"{module}.{index}."
        layer = {name[len(prefix) :]: value for name, value in source.items() if name.startswith(prefix)}
        made = layer_tensors(layer, index)
        tensors |= {f"blk.{index}.{name}": value for name, value in made.items() if value is not None}
    return tensors


def weights(source, names, within=""):
    """Those of the modules that are there, only renamed."""
    stored = {f"{name}.weight": f"{within}{module}.weight" for name, module in names.items()}
    return {name: source[key] for name, key in stored.items() if key in source}


def mlp(layer, module="mlp", suffix=""):
    return {f"ffn_{each}{suffix}.weight": layer[f"{module}.{each}_proj.weight"] for each in PROJECTIONS}


def experts(layer, count, block="mlp", names=("gate_proj", "up_proj", "down_proj"), router="gate"):
    if f"{block}.experts.gate_up_proj" in layer:
        stacks = [*np.split(layer[f"{block}.experts.gate_up_proj"], 2, axis=1), layer[f"{block}.experts.down_proj"]]
    else:
        stacks = [np.stack([layer[f"{block}.experts.{each}.{name}.weight"] for each in range(count)]) for name in names]
    tensors = {f"ffn_{each}_exps.weight": stack for each, stack in zip(PROJECTIONS, stacks, strict=True)}
    return tensors | {"ffn_gate_inp.weight": layer[f"{block}.{router}.weight"]}


def mixtral_experts(layer):
    return experts(layer, 12, "block_sparse_moe", ("w1", "w3", "w2"))


def expert_keys(used, width):
    return {"expert_count": 12, "expert_used_count": used, "expert_feed_forward_length": width}


def routing_keys(gating, normalised, scale):
    return {"expert_gating_func": gating, "expert_weights_norm": normalised, "expert_weights_scale": scale}


def grouped_keys(config, epsilon, size=16, rotary=None, kv_heads=2):
    return decoder_keys(config, epsilon) | {
        "attention.head_count_kv": kv_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "rope.dimension_count": rotary or size,
    }


def attention(layer):
    """Whatever the layer holds of grouped attention, only renamed."""
    names = {"q": "q_proj", "k": "k_proj", "v": "v_proj", "output": "o_proj", "q_norm": "q_norm", "k_norm": "k_norm"}
    return {
        f"attn_{name}.{kind}": layer.get(f"self_attn.{module}.{kind}")
        for name, module in names.items()
        for kind in ("weight", "bias")
    }


def yarn_keys(factor=4.0, length=64):
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": length,
        "rope.scaling.attn_factor": 1.0,
        "rope.scaling.yarn_beta_fast": 32.0,
        "rope.scaling.yarn_beta_slow": 1.0,
    }


def unwrapped(expected):
    """`expected`, for a checkpoint whose text model lies in a multimodal wrapper."""

    def plain(name):
        name = name.replace("language_model.", "").replace("model.model.", "model.")
        return name if name.startswith(("model.", "lm_head.")) else f"model.{name}"

    return lambda config, source: expected(config, {plain(name): value for name, value in source.items()})
