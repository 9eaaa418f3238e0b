"""Inkling 2, with and without looped layers."""

import numpy as np

from tests.families.expected.common import expert_keys, layers, routing_keys, weights

INKLING_MODULES = {
    "attn_norm": "attn_norm",
    "ffn_norm": "mlp_norm",
    **{f"attn_{each}_inp_norm": f"{each}_input_norm" for each in "qkv"},
    "attn_q": "attn.wq_du",
    "attn_k": "attn.wk_dv",
    "attn_v": "attn.wv_dv",
    "attn_rel": "attn.wr_du",
    "attn_output": "attn.wo_ud",
    "attn_gate": "attn.gate_attn",
    "attn_sink_proj": "attn.attn_sink_proj",
    "ffn_gate_inp": "mlp.gate",
}
INKLING_CONVOLUTIONS = {
    "attn_k_conv": "attn.k_sconv",
    "attn_v_conv": "attn.v_sconv",
    "attn_post_conv": "attn_sconv",
    "ffn_post_conv": "mlp_sconv",
}


def inkling(config, source):
    source = {name.replace("model.llm.", "model."): value for name, value in source.items()}

    def layer_tensors(layer, index):
        gate_up = layer["mlp.experts.w13_weight"]
        tensors = weights(layer, INKLING_MODULES) | {
            "attn_q_clip.weight": layer["attn.q_l2_clip.scale"],
            "attn_rel_clip.weight": layer["attn.rel_l2_clip.scale"],
            "attn_rel_bias.weight": layer["attn.rel_logits_proj.proj"].T,
            "attn_res_query.weight": source.get(f"model.attn_res.attn_queries.{index - 1}"),
            "ffn_res_query.weight": source[f"model.attn_res.mlp_queries.{index}"],
            "exp_probs_b.bias": layer["mlp.gate.bias"],
            "ffn_gate_up_exps.weight": np.concatenate([gate_up[:, 0::2], gate_up[:, 1::2]], axis=1),
            "ffn_down_exps.weight": layer["mlp.experts.w2_weight"],
        }
        for name, module in INKLING_CONVOLUTIONS.items():
            taps = layer.get(f"{module}.static_w")
            tensors[f"{name}.weight"] = layer[f"{module}.weight"][:, 0] if taps is None else taps[::-1].T
            tensors[f"{name}_proj.weight"] = layer.get(f"{module}.weight_proj")
        return tensors

    outer = {"token_embd": "embed", "token_embd_norm": "embed_norm", "output_norm": "norm", "output": "unembed"}
    tensors = weights(source, outer, "model.") | layers(config, source, layer_tensors)
    slides = [index in config["local_layer_ids"] for index in range(config["num_hidden_layers"])]
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": 512,
        "embedding_length": 96,
        "feed_forward_length": 32,
        "vocab_size": 320,
        "vocab_size_unpadded": 300,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.head_count": [5 if each else 4 for each in slides],
        "attention.head_count_kv": [1 if each else 2 for each in slides],
        "attention.key_length": 16,
        "attention.value_length": 16,
        "attention.key_length_swa": 32,
        "attention.value_length_swa": 32,
        "attention.sliding_window": 20,
        "attention.sliding_window_pattern": slides,
        "attention.relative_length": 6,
        "attention.relative_extent": 28,
        "attention.relative_clip": 0.8,
        "attention.qk_clip": 1.5,
        "attention.log_scale_floor": 12,
        "attention.log_scale_alpha": 0.3,
        "rope.dimension_count": 0,
        "shortconv.l_cache": 3,
        "attn_res.block_size": config["n_layers_per_attn_res_block"],
        "activation.situ_beta": 1.25,
        "activation.situ_linear_beta": 2.0,
        "final_logit_softcapping": 6.0,
        **expert_keys(config["num_experts_per_tok"], 32),
        **routing_keys(2, True, 0.25),
    }
    return "inkling2", keys, tensors | {"output_res_query.weight": source["model.attn_res.output_query"]}


def inkling_loop(config, source):
    _, keys, tensors = inkling(config, source)
    outer, inner = (source[f"model.llm.middle_cycle_cross_pass_{each}"] for each in ("queries", "kv_queries"))
    for index, row in ((1, 0), (2, 2)):
        tensors[f"blk.{index}.loop_msg_query.weight"] = np.stack([outer[row], *inner[row : row + 2], outer[row + 1]])
        for gate, module in {"q": "attn", "k": "k", "v": "v", "ffn": "mlp"}.items():
            for matrix in ("down", "gain", "forget"):
                stored = source[f"model.llm.layers.{index}.controllers.{module}.{matrix}_weight"]
                tensors[f"blk.{index}.loop_{gate}_ctrl_{matrix}.weight"] = stored
    loop = {"loop.start": 1, "loop.end": 3, "loop.count": 3, "loop.gate_rank": 8, "loop.varying": False}
    return "inkling2_loop", keys | loop, tensors


EXPECTED = {
    "inkling-2": inkling,
    "inkling-2-loop": inkling_loop,
}
