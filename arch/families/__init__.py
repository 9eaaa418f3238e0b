"""The built-in families. A module holds one family or a few related ones, with all that only they use.

`ENTRIES` is the one place that names them, so that a conversion imports only the module that it needs.
"""

from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import NamedTuple, TypeVar

from arch.base.family import FamilyType

FamilyT = TypeVar("FamilyT", bound=FamilyType)


class Entry(NamedTuple):
    """Where a family is defined, and the names that `listed` gives to its class."""

    module: str
    name: str
    gguf_architecture: str
    architectures: Sequence[str]
    model_types: Sequence[str]

    def load(self) -> FamilyType:
        family: FamilyType = getattr(import_module(f"{__name__}.{self.module}"), self.name)
        return family


# Of the families that share a GGUF architecture, the first has its `runtime`.
ENTRIES = (
    Entry("afmoe", "Afmoe", "afmoe", ["AfmoeForCausalLM"], ["afmoe"]),
    Entry(
        "bailing",
        "BailingHybrid",
        "bailingmoe3",
        ["BailingHybridForCausalLM", "BailingMoeV3ForCausalLM", "BailingMoeV3VLForConditionalGeneration"],
        ["bailing_hybrid", "bailing_moe_v3", "bailing_moe_v3_vl"],
    ),
    Entry("beam", "Beam", "beam", ["BeamForCausalLM"], ["beam"]),
    Entry("clover", "Clover", "clover_moe", ["CloverMoeModelLM"], ["clover_moe"]),
    Entry("cohere", "CohereMoe", "cohere2moe", ["Cohere2MoeForCausalLM"], ["cohere2_moe"]),
    Entry("dbrx", "Dbrx", "dbrx", ["DbrxForCausalLM"], ["dbrx"]),
    Entry("deepseek", "DeepseekV2", "deepseek2", ["DeepseekV2ForCausalLM"], ["deepseek_v2"]),
    Entry(
        "deepseek",
        "DeepseekV3",
        "deepseek2",
        [
            "DeepseekV3ForCausalLM",
            "KimiK25ForConditionalGeneration",
            "Kimi_K25ForConditionalGeneration",
            "KimiVLForConditionalGeneration",
        ],
        ["deepseek_v3", "kimi_k2", "kimi_k25", "kimi_vl"],
    ),
    Entry("deepseek", "DeepseekV32", "deepseek32", ["DeepseekV32ForCausalLM"], ["deepseek_v32"]),
    Entry("deepseek", "Youtu", "deepseek2", ["YoutuForCausalLM"], ["youtu"]),
    Entry("deepseek_v4", "DeepseekV4", "deepseek4", ["DeepseekV4ForCausalLM"], ["deepseek_v4"]),
    Entry(
        "deepseek_v41", "DeepseekV41", "deepseek41", ["DeepseekV41ForCausalLM"], ["deepseek_v41", "deepseek_v41_text"]
    ),
    Entry("dots", "Dots1", "dots1", ["Dots1ForCausalLM"], ["dots1"]),
    Entry(
        "dots",
        "Dots3Note",
        "dots3note",
        ["Dots3NoteForCausalLM", "Dots3NoteForConditionalGeneration"],
        ["dots3_note", "dots3_note_text"],
    ),
    Entry("ernie", "Ernie45Moe", "ernie4_5-moe", ["Ernie4_5_MoeForCausalLM"], ["ernie4_5_moe"]),
    Entry("exaone", "ExaoneMoe", "exaone-moe", ["ExaoneMoeForCausalLM", "ExaoneMoEForCausalLM"], ["exaone_moe"]),
    Entry("flint", "Flint", "flint", ["FlintForCausalLM"], ["flint"]),
    Entry(
        "gemma", "Gemma4", "gemma4", ["Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"], ["gemma4", "gemma4_text"]
    ),
    Entry(
        "gemma",
        "Gemma4Unified",
        "gemma4",
        ["Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration"],
        ["gemma4_unified", "gemma4_unified_text"],
    ),
    Entry("glm", "Glm4Moe", "glm4moe", ["Glm4MoeForCausalLM"], ["glm4_moe"]),
    Entry("glm", "Glm4vMoe", "glm4moe", ["Glm4vMoeForConditionalGeneration"], ["glm4v_moe", "glm4v_moe_text"]),
    Entry("glm", "Glm4MoeLite", "deepseek2", ["Glm4MoeLiteForCausalLM"], ["glm4_moe_lite"]),
    Entry("glm", "GlmMoeDsa", "glm-dsa", ["GlmMoeDsaForCausalLM"], ["glm_moe_dsa"]),
    Entry("glm", "SolarOpen", "glm4moe", ["SolarOpenForCausalLM"], ["solar_open"]),
    Entry("glm5_next", "Glm5Next", "glm5-next", ["Glm5NextForConditionalGeneration"], ["glm5_next", "glm5_next_text"]),
    Entry("gpt_oss", "GptOss", "gpt-oss", ["GptOssForCausalLM"], ["gpt_oss"]),
    Entry("granite", "GraniteMoe", "granitemoe", ["GraniteMoeForCausalLM"], ["granitemoe"]),
    Entry("granite", "GraniteMoeShared", "granitemoe", ["GraniteMoeSharedForCausalLM"], ["granitemoeshared"]),
    Entry("granite", "GraniteMoeHybrid", "granitehybrid", ["GraniteMoeHybridForCausalLM"], ["granitemoehybrid"]),
    Entry("granite", "GraniteMoeSwa", "granite_swa", ["GraniteMoeSWAForCausalLM"], ["granitemoe_swa"]),
    Entry("granite", "GraniteSwa", "granite_swa", ["GraniteSWAForCausalLM"], ["granite_swa"]),
    Entry("hunyuan", "HunyuanMoe", "hunyuan-moe", ["HunYuanMoEV1ForCausalLM"], ["hunyuan_v1_moe"]),
    Entry("hunyuan", "HyV3", "hy_v3", ["HYV3ForCausalLM"], ["hy_v3"]),
    Entry("hunyuan", "HyV4", "hy_v4", ["HYV4ForCausalLM"], ["hy_v4"]),
    Entry("hunyuan", "HyV4Vl", "hy_v4", ["HYV4VLForConditionalGeneration"], ["hy_v4_vl", "hy_v4_vl_text"]),
    Entry(
        "inkling",
        "Inkling2",
        "inkling2",
        ["Inkling2ForCausalLM", "Inkling2ForConditionalGeneration"],
        ["inkling2_text", "inkling2"],
    ),
    Entry(
        "inkling",
        "Inkling2Loop",
        "inkling2_loop",
        ["Inkling2LoopForCausalLM", "Inkling2LoopForConditionalGeneration"],
        ["inkling2_loop_text", "inkling2_loop"],
    ),
    Entry("jamba", "Jamba", "jamba", ["JambaForCausalLM"], ["jamba"]),
    Entry("k2_horizon", "K2Horizon", "k2-horizon", ["K2HorizonForCausalLM"], ["k2_horizon"]),
    Entry("kimi", "KimiLinear", "kimi-linear", ["KimiLinearForCausalLM"], ["kimi_linear"]),
    Entry("kimi", "KimiK3", "kimi-k3", ["KimiK3ForConditionalGeneration"], ["kimi_k3"]),
    Entry("kimi", "KimiK31", "kimi-k31", ["KimiK31ForConditionalGeneration"], ["kimi_k31"]),
    Entry("kolibri", "Kolibri", "kolibri1", ["Kolibri1ForCausalLM"], ["kolibri1"]),
    Entry("laguna", "Laguna", "laguna", ["LagunaForCausalLM"], ["laguna"]),
    Entry("lfm", "Lfm2Moe", "lfm2moe", ["Lfm2MoeForCausalLM"], ["lfm2_moe"]),
    Entry("ling2", "Ling2", "bailingmoe2", ["BailingMoeV2ForCausalLM"], ["bailing_moe", "bailing_moe_v2"]),
    Entry("llama", "Llama", "llama", ["LlamaForCausalLM", "LLaMAForCausalLM"], ["llama"]),
    Entry(
        "llama4", "Llama4", "llama4", ["Llama4ForConditionalGeneration", "Llama4ForCausalLM"], ["llama4", "llama4_text"]
    ),
    Entry("maple", "Maple", "maple", ["MapleForCausalLM"], ["maple"]),
    Entry("mellum", "Mellum", "mellum", ["MellumForCausalLM"], ["mellum"]),
    Entry("metis", "Metis", "metis16", ["Metis16ForCausalLM"], ["metis16"]),
    Entry("mimo", "Mimo", "mimo2", ["MiMoV2FlashForCausalLM"], ["mimo_v2_flash"]),
    Entry("mimo", "MimoV2", "mimo2", ["MiMoV2ForCausalLM"], ["mimo_v2"]),
    Entry("minicpm", "MiniCpm3", "minicpm3", ["MiniCPM3ForCausalLM"], ["minicpm3"]),
    Entry("minimax", "MiniMaxM2", "minimax-m2", ["MiniMaxM2ForCausalLM"], ["minimax_m2"]),
    Entry(
        "minimax",
        "MiniMaxM3",
        "minimax-m3",
        ["MiniMaxM3SparseForConditionalGeneration", "MiniMaxM3SparseForCausalLM", "MiniMaxM3VLForCausalLM"],
        ["minimax_m3_vl", "minimax_m3_vl_text", "minimax_m3"],
    ),
    Entry("minimax_01", "MiniMax", "minimax-01", ["MiniMaxForCausalLM"], ["minimax"]),
    Entry(
        "minimax_01",
        "MiniMaxText01",
        "minimax-01",
        ["MiniMaxText01ForCausalLM", "MiniMaxM1ForCausalLM"],
        ["minimax_text_01", "minimax_m1"],
    ),
    Entry("mistral", "Mistral", "llama", ["MistralForCausalLM"], ["mistral"]),
    Entry("mistral", "Mixtral", "llama", ["MixtralForCausalLM"], ["mixtral"]),
    Entry("mistral", "Ministral3", "mistral3", ["Ministral3ForCausalLM"], ["ministral3"]),
    Entry("mistral", "Mistral4", "mistral4", ["Mistral4ForCausalLM", "Mistral3ForConditionalGeneration"], ["mistral4"]),
    Entry(
        "mistral_large4",
        "MistralLarge4",
        "mistral-large4",
        ["MistralLarge4ForConditionalGeneration"],
        ["mistral_large4", "mistral_large4_text"],
    ),
    Entry("muse", "MuseSpark", "muse-spark", ["MuseSparkForConditionalGeneration"], ["muse_spark", "muse_spark_text"]),
    Entry("nemotron", "NemotronH", "nemotron_h_moe", ["NemotronHForCausalLM"], ["nemotron_h"]),
    Entry("nemotron", "NemotronPuzzle", "nemotron_h_moe", ["NemotronHPuzzleForCausalLM"], ["nemotron_h_puzzle"]),
    Entry("olmoe", "Olmoe", "olmoe", ["OlmoeForCausalLM"], ["olmoe"]),
    Entry("plm", "Plm", "plm", ["PLMForCausalLM"], ["plm"]),
    Entry("qwen", "Qwen2", "qwen2", ["Qwen2ForCausalLM"], ["qwen2"]),
    Entry("qwen", "Qwen3", "qwen3", ["Qwen3ForCausalLM"], ["qwen3"]),
    Entry("qwen", "Qwen2Moe", "qwen2moe", ["Qwen2MoeForCausalLM"], ["qwen2_moe"]),
    Entry("qwen", "Qwen3Moe", "qwen3moe", ["Qwen3MoeForCausalLM"], ["qwen3_moe"]),
    Entry(
        "qwen4",
        "Qwen4Moe",
        "qwen4exp",
        [
            "Qwen4MoeForCausalLM",
            "Qwen4MoeForConditionalGeneration",
            "Qwen4ExpForCausalLM",
            "Qwen4ExpForConditionalGeneration",
        ],
        ["qwen4_moe", "qwen4_moe_text", "qwen4_exp", "qwen4_exp_text"],
    ),
    Entry("qwen_hybrid", "Qwen3Next", "qwen3next", ["Qwen3NextForCausalLM"], ["qwen3_next"]),
    Entry(
        "qwen_hybrid",
        "Qwen35Moe",
        "qwen35moe",
        ["Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"],
        ["qwen3_5_moe", "qwen3_5_moe_text"],
    ),
    Entry(
        "qwen_hybrid",
        "Qwen35",
        "qwen35",
        ["Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"],
        ["qwen3_5", "qwen3_5_text"],
    ),
    Entry("qwen_vl", "Qwen3Vl", "qwen3vl", ["Qwen3VLForConditionalGeneration"], ["qwen3_vl", "qwen3_vl_text"]),
    Entry(
        "qwen_vl",
        "Qwen3VlMoe",
        "qwen3vlmoe",
        ["Qwen3VLMoeForConditionalGeneration"],
        ["qwen3_vl_moe", "qwen3_vl_moe_text"],
    ),
    Entry(
        "qwen_vl",
        "Qwen3Omni",
        "qwen3vlmoe",
        ["Qwen3OmniMoeThinkerForConditionalGeneration", "Qwen3OmniMoeForConditionalGeneration"],
        ["qwen3_omni_moe", "qwen3_omni_moe_thinker", "qwen3_omni_moe_text"],
    ),
    Entry("sarvam", "SarvamMoe", "bailingmoe2", ["SarvamMoEForCausalLM"], ["sarvam_moe"]),
    Entry("sarvam", "SarvamMla", "deepseek2", ["SarvamMLAForCausalLM"], ["sarvam_mla"]),
    Entry("step", "Step", "step35", ["Step3p7ForConditionalGeneration", "Step3p5ForCausalLM"], ["step3p7", "step3p5"]),
    Entry("xing", "Xing", "xing4_0", ["Xing4_0ForCausalLM"], ["xing4_0"]),
    Entry("zaya", "Zaya", "zaya1", ["ZayaForCausalLM"], ["zaya"]),
)
BY_CLASS = {name: entry for entry in ENTRIES for name in entry.architectures}
BY_MODEL_TYPE = {name: entry for entry in ENTRIES for name in entry.model_types}
BY_GGUF_ARCHITECTURE = {entry.gguf_architecture: entry for entry in reversed(ENTRIES)}


def listed(family: FamilyT) -> FamilyT:
    """Give a built-in family the names in its entry. A plug-in declares the same three itself."""
    (entry,) = (entry for entry in ENTRIES if entry.name == family.__name__)
    family.gguf_architecture = entry.gguf_architecture
    family.architectures = entry.architectures
    family.model_types = entry.model_types
    return family


def builtin_families() -> Iterator[FamilyType]:
    """Every built-in family. This imports all the modules."""
    return (entry.load() for entry in ENTRIES)
