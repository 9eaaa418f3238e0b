"""What changes when a file is meant for Ollama 0.24."""

import math

from arch.config import DecoderConfig
from arch.family import Family
from arch.output import Metadata
from arch.parts.rope import Rope
from convert.errors import InputError
from convert.remarks import Remarks
from convert.targets.modelfile import chat_settings
from convert.targets.target import PRE, Compat, Description
from tokenizer.stopping import STOP_ROLES

# Measured: Ollama gives transformers' greedy tokens for these.
_PROVEN_IN_OLLAMA = (
    *("deepseek2", "minicpm3", "llama", "granitemoe", "glm4moe", "olmoe", "minimax-m2", "dots1", "ernie4_5-moe"),
    *("hunyuan-moe", "qwen2", "qwen3", "qwen2moe", "qwen3moe", "qwen3next", "qwen35moe", "qwen35", "mistral3"),
)
_GLM_SPLIT_RULES = ("glm4", "llama-bpe", "dbrx", "chatglm-bpe")


class Ollama(Compat):
    name = "ollama"
    loads_splits = False
    lacking = (*Compat.lacking, "kimi-linear", "mistral4")
    lacking_split_rules = (*Compat.lacking_split_rules, "youtu")

    def adapt(self, family: Family[DecoderConfig], description: Description, remarks: Remarks) -> Description:
        description = super().adapt(family, description, remarks)
        architecture, keys, tokenizer = description.architecture, description.keys, dict(description.tokenizer)
        # Ollama's own engine takes its stop ids from a list.
        stops = [tokenizer.get(f"tokenizer.ggml.{role}_token_id") for role in STOP_ROLES]
        tokenizer["tokenizer.ggml.eos_token_ids"] = [stop for stop in stops if isinstance(stop, int)]
        if architecture not in _PROVEN_IN_OLLAMA:
            remarks.warn(
                f"--target ollama: {architecture} is not known to compute correctly in Ollama; check its answers"
            )
        if "glm4_moe_lite" in family.model_types and tokenizer.get(PRE) in _GLM_SPLIT_RULES and _is_plain(keys):
            return Description("glm4moelite", _glm4moelite(keys), tokenizer | {PRE: "glm4"})
        if architecture == "mistral3":
            keys = keys | _own_mistral3(family, keys, remarks)
        if architecture == "deepseek2":
            keys = _older_deepseek2(keys, tokenizer)
        return Description(architecture, keys, tokenizer)

    def modelfile_settings(self, description: Description, remarks: Remarks) -> str | None:
        return chat_settings(description.architecture, description.tokenizer, remarks)


def _older_deepseek2(keys: Metadata, tokenizer: Metadata) -> Metadata:
    """For the llama.cpp inside Ollama."""
    if not keys["deepseek2.attention.q_lora_rank"] and keys["deepseek2.block_count"] not in (26, 27):
        raise InputError(
            "config.json: q_lora_rank is null, which --target ollama can run only at 26 or 27 layers. "
            "Leave out --target, and use llama.cpp."
        )
    if tokenizer.get(PRE) == "deepseek-v3":
        # The same split rules, under a name that keeps the file from Ollama's own engine, which computes it wrongly.
        tokenizer[PRE] = "hunyuan-dense"
    return {"deepseek2.expert_weights_scale": 1.0, **keys}


def _own_mistral3(family: Family[DecoderConfig], keys: Metadata, remarks: Remarks) -> Metadata:
    """Ollama's own engine reads the queries' temperature and YaRN's magnitude from keys of its own."""
    rope = next(part for part in family.parts() if isinstance(part, Rope))
    own: Metadata = {"mistral3.rope.scaling_beta": keys.get("mistral3.attention.temperature_scale", 0.0)}
    if rope.kind == "yarn" and math.isclose(rope.magnitude, 1):
        own |= {"mistral3.rope.scaling.mscale": 1.0, "mistral3.rope.scaling.mscale_all_dim": 1.0}
    elif rope.kind == "yarn" and not math.isclose(rope.magnitude, rope.gain()):
        remarks.warn(f"--target ollama cannot apply this attention_factor or mscale of {rope.key}: logits differ")
    elif rope.kind in ("llama3", "longrope"):
        remarks.warn(f"--target ollama cannot apply {rope.key}.rope_type {rope.kind} to this model: logits differ")
    return own


def _is_plain(keys: Metadata) -> bool:
    """Ollama's GLM has no RoPE scaling and no expert groups. With them, `deepseek2` runs there instead."""
    return not keys.keys() & {"deepseek2.rope.scaling.type", "deepseek2.expert_group_count"}


def _glm4moelite(keys: Metadata) -> Metadata:
    """The same tensors, described by the sizes of the heads before absorption."""
    own = {key.removeprefix("deepseek2."): value for key, value in keys.items()}
    own["attention.head_count_kv"] = own["attention.head_count"]
    for key in ("attention.key_length", "attention.value_length"):
        own[key], own[f"{key}_mla"] = own[f"{key}_mla"], own[key]
    return {f"glm4moelite.{key}": value for key, value in own.items()}
