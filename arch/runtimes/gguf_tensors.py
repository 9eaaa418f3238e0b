"""What the names and shapes of tensors tell in a GGUF file of any architecture: their roles and layouts."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from arch.base.output import Role
from arch.repack import Shape

# What `llama-quantize` never quantises. All these patterns are searched for in a tensor's name.
_NEVER_QUANTISED = re.compile(
    "|".join(
        (
            r"_norm\.weight",
            r"(ffn_gate_inp|ffn_gate_tid2eid|engram_gate)\.weight",
            r"altup|laurel|per_layer_model_proj",
            r"^(position_embd|token_types)\.weight$",
            r"ssm_conv1d|shortconv\.conv\.weight|conv2d_spatial\.weight|conv_dw",
            r"indexer\.[kq]_proj\.weight",
            r"time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight",
            r"attn_rel_b\.weight",
            r"\.(position_embd|rel_pos|patch_embd|patch_merger)|sam\.(pos_embd|neck\.|net_)",
            r"^a\.(conv1d|gen\.wav\.quant)\.|a\.rvq\.codebook|mm\.a\.code_embd",
        )
    )
)
_INKLING = r"(_conv|_clip|_res_query|attn_rel_bias)\.weight|\.loop_"
_NEVER_QUANTISED_IN = {
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "limite": r"attn_(ve_)?gate\.weight|mudd_",
    "metis16": r"^(depth_mem_|cont_)|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "vllm-decision2": r"^decision\.",
    "xing4_0": r"hc_",
    "zaya1": r"ffn_router_|cca_conv_grp",
}
# Small matrices that steer a layer. llama-quantize quantises most of them, and our families keep them in F32.
_STEERING = re.compile(r"(hc_(\w+_)?(fn|inject)|indexer\.proj|_ape|ple_conv1d)\.weight$")
_ALSO_STEERING_IN = {"glm5-next": r"indexer_compressor_gate\.weight$", "k2-horizon": r"attn_v_gate\.weight$"}
# The other way round: our families quantise these, and a GGUF file must give what its checkpoint gives.
_QUANTISED_IN = {"gemma4": r"^per_layer_model_proj\.weight$", "qwen4exp": r"indexer\.[kq]_proj\.weight$"}

# Other layouts of the same tensors, from llama.cpp's converter, its earlier versions and its forks.
_FUSED = {
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_kv_b": ("attn_k_b", "attn_v_b"),
}
# Until April 2024, each expert's matrix was a tensor of its own, such as blk.0.ffn_up.7.weight.
_ONE_EXPERT = re.compile(r"(blk\.\d{1,9}\.ffn_(?:gate|up|down))\.(\d{1,9})\.weight")


def role_of(architecture: str, name: str, shape: Shape, *, is_supported: bool) -> Role:
    """Roles are told apart only as far as they decide a type. `is_supported` says that a family writes such files."""
    if _is_listed(_QUANTISED_IN, architecture, name):
        return Role.MLP
    is_matrix = any(length != 1 for length in shape[:-1])
    if not is_matrix or not name.endswith("weight") or _NEVER_QUANTISED.search(name):
        return Role.CONSTANT
    if _is_listed(_NEVER_QUANTISED_IN, architecture, name):
        return Role.CONSTANT
    if is_supported and (_STEERING.search(name) or _is_listed(_ALSO_STEERING_IN, architecture, name)):
        return Role.ROUTER
    if re.search(r"_(ch)?exps\.", name):
        return Role.EXPERT_DOWN if "ffn_down" in name else Role.EXPERT
    return Role.MLP


def _is_listed(patterns: dict[str, str], architecture: str, name: str) -> bool:
    return architecture in patterns and bool(re.search(patterns[architecture], name))


def parts_of(name: str) -> list[str]:
    """The tensors that this one holds, if it is fused."""
    stem, _, parameter = name.rpartition(".")
    layer, dot, module = stem.rpartition(".")
    return [f"{layer}{dot}{part}.{parameter}" for part in _FUSED.get(module, ())]


def stacked_place(name: str) -> tuple[str, int] | None:
    """For the matrix of one expert: the tensor that holds all experts today, and this one's number."""
    match = _ONE_EXPERT.fullmatch(name)
    return (f"{match[1]}_exps.weight", int(match[2])) if match else None


def has_unabsorbed_mla(own_keys: Mapping[str, Any], names: Iterable[str]) -> bool:
    """Until April 2025, MLA had attn_kv_b in one piece, and keys that describe plain multi-head attention."""
    return "attention.key_length_mla" not in own_keys and any(name.endswith(".attn_kv_b.weight") for name in names)


def layout_problem(architecture: str, own_keys: Mapping[str, Any], names: Collection[str]) -> str | None:
    """Why llama.cpp does not load these tensors, and what to do about it."""
    if single := next(filter(stacked_place, names), None):
        return (
            f"each expert has tensors of its own, such as {single}, which llama.cpp no longer loads; "
            "gguf2gguf with --outfile stacks them"
        )
    for whole in (name for name in names if name.endswith(".attn_kv_b.weight")):
        if whole.replace("kv_b", "k_b") in names:
            return (
                f"{whole} is there beside its halves attn_k_b and attn_v_b, as ik_llama.cpp writes MLA, and llama.cpp "
                "refuses that; run it in that fork, or convert the checkpoint with hf2gguf"
            )
        if "attention.key_length_mla" in own_keys:
            return (
                f"{whole} is in one piece, but {architecture}.attention.key_length_mla makes llama.cpp look for "
                "attn_k_b and attn_v_b; convert the checkpoint with hf2gguf"
            )
    return None
