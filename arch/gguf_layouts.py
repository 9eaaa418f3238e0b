"""Other layouts of the same tensors, from llama.cpp's converter, its earlier versions and its forks."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

_FUSED = {
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_kv_b": ("attn_k_b", "attn_v_b"),
}
# Until April 2024, each expert's matrix was a tensor of its own, such as blk.0.ffn_up.7.weight.
_ONE_EXPERT = re.compile(r"(blk\.\d{1,9}\.ffn_(?:gate|up|down))\.(\d{1,9})\.weight")


def parts_of(name: str) -> list[str]:
    """The tensors that this one holds, if it is fused."""
    *scope, module, parameter = ("", *name.split("."))
    return [".".join([*scope[1:], part, parameter]) for part in _FUSED.get(module, ())]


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
