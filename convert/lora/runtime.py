"""The modules whose adapter llama.cpp applies. It loads one on any other module, and then ignores it.

They are those that its graphs multiply through `build_lora_mm`.
"""

import re
from collections.abc import Sequence

from arch.output import Output

_EVERYWHERE = r"token_embd|ffn_(gate|up|down|gate_up)(_exps|_shexp)?|ffn_gate_inp(_shexp)?"
_GROUPED_ATTENTION = r"output|attn_(q|k|v|output)"
_LATENT_ATTENTION = r"attn_output"
_DELTA_NET = rf"{_GROUPED_ATTENTION}|attn_(qkv|gate)|ssm_(ba|beta|alpha|out)"
_BY_ARCHITECTURE = {
    "deepseek4": r"attn_(q_a|q_b|kv|output_b)|(attn|indexer)_compressor_(kv|gate)|indexer\.(attn_q_b|proj)",
    "gemma4": rf"{_GROUPED_ATTENTION}|inp_gate|proj",
    "glm5-next": "",
    "kimi-linear": "",
    "minicpm3": rf"{_LATENT_ATTENTION}|output",
    "qwen35": _DELTA_NET,
    "qwen35moe": _DELTA_NET,
    "qwen3next": _DELTA_NET,
    "qwen4exp": rf"{_DELTA_NET}|(hc_attn|hc_ffn|output_hc)_(down|up|inject)|indexer\.[qk]_proj|ple_(key|value)",
}


def module_of(output: Output) -> str:
    """Such as `attn_q` or `indexer.proj`."""
    return re.sub(r"^blk\.\d+\.", "", output.name).removesuffix(".weight")


def applied_outputs(architecture: str, outputs: Sequence[Output]) -> set[str]:
    is_latent = any(module_of(output) in ("attn_q_a", "attn_k_b") for output in outputs)
    own = _BY_ARCHITECTURE.get(architecture, _LATENT_ATTENTION if is_latent else _GROUPED_ATTENTION)
    applied = {output.name for output in outputs if re.fullmatch(f"{_EVERYWHERE}|{own}", module_of(output))}
    if architecture == "kimi-linear":  # only in its layers with latent attention
        applied |= {each.name.replace("attn_k_b", "attn_output") for each in outputs if module_of(each) == "attn_k_b"}
    return applied
