"""The role of a tensor in a GGUF file of any architecture, which only its name and shape can tell.

The patterns state what `llama-quantize` never quantises, and are searched for in a tensor's name.
"""

import re

from arch.output import Role
from arch.repack import Shape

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
_ALSO_STEERING_IN = {"glm5-next": r"indexer_compressor_gate\.weight$"}
# The other way round: our families quantise these, and a GGUF file must give what its checkpoint gives.
_QUANTISED_IN = {"gemma4": r"^per_layer_model_proj\.weight$", "qwen4exp": r"indexer\.[kq]_proj\.weight$"}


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
