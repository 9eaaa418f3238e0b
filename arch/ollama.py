"""Where Ollama wants other keys than llama.cpp does, or another architecture."""

import math
from collections.abc import Iterable
from dataclasses import replace

from gguf import Keys

from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.base.output import Metadata, Remark
from arch.base.runtime import Description, Renderer, Runtime
from arch.errors import ArchError
from arch.parts.rope import Rope

# The Ollama of August 2026 loads these in NVFP4, and ignores the experts' scales.
IGNORING_NVFP4_SCALES = ("deepseek2", "deepseek4", "glm4moe", "minimax-m2")

_PRE = Keys.Tokenizer.PRE
_GLM_SPLIT_RULES = ("glm4", "llama-bpe", "dbrx", "chatglm-bpe")
# Ollama's GLM has no RoPE scaling and no expert groups. With them, `deepseek2` runs there instead.
_BEYOND_GLM = {"deepseek2.rope.scaling.type", "deepseek2.expert_group_count"}


def _glm_prompt(messages: Iterable[tuple[str, str]]) -> str:
    """Ollama's renderer starts a new answer even after a prefilled one."""
    turns = (f"<|{role}|>{'</think>' if role == 'assistant' else ''}{content}" for role, content in messages)
    return f"[gMASK]<sop>{''.join(turns)}<|assistant|><think>"


# The architectures that only Ollama has.
DIALECTS = {
    "glm4moelite": Runtime(
        is_ollama_dialect=True,
        reads_gating=True,
        ollama_renderer=Renderer("glm-4.7", template_marks=("<|observation|>", "<arg_key>"), prompt=_glm_prompt),
    ),
}


def deepseek2_for_ollama(family: Family[DecoderConfig], description: Description) -> tuple[Description, list[Remark]]:
    """GLM-4.7-Flash goes to Ollama's own engine if it can. All else goes to the older llama.cpp inside Ollama."""
    keys, tokenizer = description.keys, description.tokenizer
    is_glm = "glm4_moe_lite" in family.model_types and tokenizer.get(_PRE) in _GLM_SPLIT_RULES
    if is_glm and _BEYOND_GLM.isdisjoint(keys):
        return Description("glm4moelite", _glm4moelite_keys(keys), tokenizer | {_PRE: "glm4"}), []
    if not keys["deepseek2.attention.q_lora_rank"] and keys["deepseek2.block_count"] not in (26, 27):
        raise ArchError(
            "config.json: q_lora_rank is null, which --target ollama can run only at 26 or 27 layers. "
            "Leave out --target, and use llama.cpp."
        )
    if tokenizer.get(_PRE) == "deepseek-v3":
        # The same split rules, under a name that keeps the file from Ollama's own engine, which computes it wrongly.
        tokenizer = tokenizer | {_PRE: "hunyuan-dense"}
    return replace(description, keys={"deepseek2.expert_weights_scale": 1.0, **keys}, tokenizer=tokenizer), []


def _glm4moelite_keys(keys: Metadata) -> Metadata:
    """Describe the same tensors by the sizes of the heads before absorption."""
    own = {key.removeprefix("deepseek2."): value for key, value in keys.items()}
    own["attention.head_count_kv"] = own["attention.head_count"]
    for key in ("attention.key_length", "attention.value_length"):
        own[key], own[f"{key}_mla"] = own[f"{key}_mla"], own[key]
    return {f"glm4moelite.{key}": value for key, value in own.items()}


def glm4moe_for_ollama(family: Family[DecoderConfig], description: Description) -> tuple[Description, list[Remark]]:
    if not family.config.attention_bias:
        raise ArchError(
            "config.json: attention_bias is false, and --target ollama runs this model only with those biases. "
            "Leave out --target, and use llama.cpp."
        )
    return description, []


def mistral3_for_ollama(family: Family[DecoderConfig], description: Description) -> tuple[Description, list[Remark]]:
    """Ollama's own engine reads the queries' temperature and YaRN's magnitude from keys of its own."""
    rope = next(part for part in family.parts() if isinstance(part, Rope))
    temperature = description.keys.get("mistral3.attention.temperature_scale", 0.0)
    keys = description.keys | {"mistral3.rope.scaling_beta": temperature}
    lost = None
    if rope.kind == "yarn" and math.isclose(rope.magnitude, 1):
        keys |= {"mistral3.rope.scaling.mscale": 1.0, "mistral3.rope.scaling.mscale_all_dim": 1.0}
    elif rope.kind == "yarn" and not math.isclose(rope.magnitude, rope.gain()):
        lost = f"this attention_factor or mscale of {rope.key}"
    elif rope.kind in ("llama3", "longrope"):
        lost = f"{rope.key}.rope_type {rope.kind} to this model"
    if rope.corrects_ramp:
        lost = f"these values of beta_fast, beta_slow and truncate in {rope.key}"
    advice = "Leave out --target, and use llama.cpp."
    remarks = [Remark(f"--target ollama cannot apply {lost}, so logits differ. {advice}")] if lost else []
    return replace(description, keys=keys), remarks
