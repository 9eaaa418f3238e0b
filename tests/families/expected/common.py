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


def decoder_tensors(config, source, layer_tensors):
    """`layer_tensors(layer, index)` gives the rest of a layer, from its tensors without their prefix."""
    tensors = {
        "token_embd.weight": source["model.embed_tokens.weight"],
        "output_norm.weight": source["model.norm.weight"],
    }
    if not config.get("tie_word_embeddings"):
        tensors["output.weight"] = source["lm_head.weight"]
    for index in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{index}."
        layer = {name[len(prefix) :]: value for name, value in source.items() if name.startswith(prefix)}
        made = {
            "attn_norm.weight": layer["input_layernorm.weight"],
            "ffn_norm.weight": layer["post_attention_layernorm.weight"],
            **layer_tensors(layer, index),
        }
        tensors |= {f"blk.{index}.{name}": value for name, value in made.items() if value is not None}
    return tensors


def mlp(layer, module="mlp", suffix=""):
    return {f"ffn_{each}{suffix}.weight": layer[f"{module}.{each}_proj.weight"] for each in PROJECTIONS}


def experts(layer, count):
    return {
        f"ffn_{each}_exps.weight": np.stack(
            [layer[f"mlp.experts.{expert}.{each}_proj.weight"] for expert in range(count)]
        )
        for each in PROJECTIONS
    }
