"""One module per group of related families. Each lists its own in `FAMILIES`.

The tables say where a name is declared, so that a conversion imports only the module that it needs.
"""

from collections.abc import Iterator, Sequence
from importlib import import_module

from arch.family import FamilyType

MODULE_OF_CLASS = {
    "DeepseekV2ForCausalLM": "deepseek",
    "DeepseekV32ForCausalLM": "deepseek",
    "DeepseekV3ForCausalLM": "deepseek",
    "DeepseekV4ForCausalLM": "deepseek_v4",
    "Dots1ForCausalLM": "dots",
    "Ernie4_5_MoeForCausalLM": "ernie",
    "Gemma4ForCausalLM": "gemma",
    "Gemma4ForConditionalGeneration": "gemma",
    "Gemma4UnifiedForCausalLM": "gemma",
    "Gemma4UnifiedForConditionalGeneration": "gemma",
    "Glm4MoeForCausalLM": "glm",
    "Glm4MoeLiteForCausalLM": "glm",
    "Glm5NextForConditionalGeneration": "glm5_next",
    "GlmMoeDsaForCausalLM": "glm",
    "GptOssForCausalLM": "gpt_oss",
    "GraniteMoeForCausalLM": "granite",
    "HunYuanMoEV1ForCausalLM": "hunyuan",
    "KimiK25ForConditionalGeneration": "deepseek",
    "KimiLinearForCausalLM": "kimi",
    "LLaMAForCausalLM": "llama",
    "LlamaForCausalLM": "llama",
    "MiniCPM3ForCausalLM": "minicpm",
    "MiniMaxM2ForCausalLM": "minimax",
    "Ministral3ForCausalLM": "mistral",
    "Mistral3ForConditionalGeneration": "mistral",
    "Mistral4ForCausalLM": "mistral",
    "MistralForCausalLM": "mistral",
    "MixtralForCausalLM": "mistral",
    "OlmoeForCausalLM": "olmoe",
    "Qwen2ForCausalLM": "qwen",
    "Qwen2MoeForCausalLM": "qwen",
    "Qwen3ForCausalLM": "qwen",
    "Qwen3MoeForCausalLM": "qwen",
    "Qwen3NextForCausalLM": "qwen_hybrid",
    "Qwen3_5ForCausalLM": "qwen_hybrid",
    "Qwen3_5ForConditionalGeneration": "qwen_hybrid",
    "Qwen3_5MoeForCausalLM": "qwen_hybrid",
    "Qwen3_5MoeForConditionalGeneration": "qwen_hybrid",
    "Qwen4ExpForCausalLM": "qwen4",
    "Qwen4ExpForConditionalGeneration": "qwen4",
    "Qwen4MoeForCausalLM": "qwen4",
    "Qwen4MoeForConditionalGeneration": "qwen4",
    "YoutuForCausalLM": "youtu",
}

MODULE_OF_MODEL_TYPE = {
    "deepseek_v2": "deepseek",
    "deepseek_v3": "deepseek",
    "deepseek_v32": "deepseek",
    "deepseek_v4": "deepseek_v4",
    "dots1": "dots",
    "ernie4_5_moe": "ernie",
    "gemma4": "gemma",
    "gemma4_text": "gemma",
    "gemma4_unified": "gemma",
    "gemma4_unified_text": "gemma",
    "glm4_moe": "glm",
    "glm4_moe_lite": "glm",
    "glm5_next": "glm5_next",
    "glm5_next_text": "glm5_next",
    "glm_moe_dsa": "glm",
    "gpt_oss": "gpt_oss",
    "granitemoe": "granite",
    "hunyuan_v1_moe": "hunyuan",
    "kimi_k2": "deepseek",
    "kimi_k25": "deepseek",
    "kimi_linear": "kimi",
    "llama": "llama",
    "minicpm3": "minicpm",
    "minimax_m2": "minimax",
    "ministral3": "mistral",
    "mistral": "mistral",
    "mistral4": "mistral",
    "mixtral": "mistral",
    "olmoe": "olmoe",
    "qwen2": "qwen",
    "qwen2_moe": "qwen",
    "qwen3": "qwen",
    "qwen3_5": "qwen_hybrid",
    "qwen3_5_moe": "qwen_hybrid",
    "qwen3_5_moe_text": "qwen_hybrid",
    "qwen3_5_text": "qwen_hybrid",
    "qwen3_moe": "qwen",
    "qwen3_next": "qwen_hybrid",
    "qwen4_exp": "qwen4",
    "qwen4_exp_text": "qwen4",
    "qwen4_moe": "qwen4",
    "qwen4_moe_text": "qwen4",
    "youtu": "youtu",
}

# Where families share a GGUF architecture, this is the module that declares its `runtime`.
MODULE_OF_ARCHITECTURE = {
    "deepseek2": "deepseek",
    "deepseek32": "deepseek",
    "deepseek4": "deepseek_v4",
    "dots1": "dots",
    "ernie4_5-moe": "ernie",
    "gemma4": "gemma",
    "glm-dsa": "glm",
    "glm4moe": "glm",
    "glm5-next": "glm5_next",
    "gpt-oss": "gpt_oss",
    "granitemoe": "granite",
    "hunyuan-moe": "hunyuan",
    "kimi-linear": "kimi",
    "llama": "llama",
    "minicpm3": "minicpm",
    "minimax-m2": "minimax",
    "mistral3": "mistral",
    "mistral4": "mistral",
    "olmoe": "olmoe",
    "qwen2": "qwen",
    "qwen2moe": "qwen",
    "qwen3": "qwen",
    "qwen35": "qwen_hybrid",
    "qwen35moe": "qwen_hybrid",
    "qwen3moe": "qwen",
    "qwen3next": "qwen_hybrid",
    "qwen4exp": "qwen4",
}


def families_in(module: str) -> Sequence[FamilyType]:
    families: Sequence[FamilyType] = import_module(f"{__name__}.{module}").FAMILIES
    return families


def builtin_families() -> Iterator[FamilyType]:
    """Every built-in family. This imports all the modules."""
    for module in sorted(set(MODULE_OF_CLASS.values())):
        yield from families_in(module)
