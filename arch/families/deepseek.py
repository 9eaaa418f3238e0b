"""DeepSeek V2, V3 and V3.2: MLA and DeepSeekMoE, to which V3.2 adds DSA.

R1, Kimi K2, Kimi-VL and Moonlight use V3's class. Youtu is V3's attention in a dense model.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Literal, TypeVar

import gguf
from gguf import ExpertGatingFuncType as Gating

from arch.base.component import Part
from arch.base.config import (
    Count,
    DecoderConfig,
    Experts,
    Heads,
    Layers,
    Positions,
    Positive,
    VocabularySize,
    Width,
    aliased,
    unsupported,
)
from arch.base.family import Family, MtpLayout
from arch.base.mtp import NEXT_LAYER
from arch.base.output import Metadata, Remark, exact_only_up_to
from arch.base.runtime import Description, Runtime
from arch.errors import ArchError
from arch.families import listed
from arch.parts.decoder import Decoder
from arch.parts.dsa import DsaConfig, DsaIndexer
from arch.parts.mla import Deepseek2Rope, Deepseek32Rope, Mla, MlaConfig, MlaRope
from arch.parts.mlp import DenseMlp
from arch.parts.moe import EXPERT_COUNT_KEYS, SIGMOID_ROUTING, DeepseekMoeConfig, deepseek_moe

_PRE = gguf.Keys.Tokenizer.PRE
# GLM-4.7-Flash is a `deepseek2` too. Ollama's own engine runs it with these tokenizers.
_GLM_SPLIT_RULES = ("glm4", "llama-bpe", "dbrx", "chatglm-bpe")
# Ollama's GLM has no RoPE scaling and no expert groups. With them, `deepseek2` runs there instead.
_BEYOND_GLM = {"deepseek2.rope.scaling.type", "deepseek2.expert_group_count"}
# llama.cpp takes a model with so many layers for a Lite one, which has no query LoRA.
_LITE_LAYER_COUNTS = (26, 27)
ConfigT = TypeVar("ConfigT", bound=MlaConfig, covariant=True)


class DeepseekConfig(MlaConfig, DeepseekMoeConfig):
    pass


class DeepseekV2Config(DeepseekConfig):
    vocab_size: VocabularySize = 102400
    moe_intermediate_size: Width = 1407
    n_routed_experts: Experts = aliased(64, *EXPERT_COUNT_KEYS)
    n_shared_experts: Count | None = 2
    num_experts_per_tok: Experts
    norm_topk_prob: bool | None = False
    n_group: Count | None = None
    topk_group: Count | None = None
    first_k_dense_replace: Count = 0
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"

    @property
    def normalises(self) -> bool:
        return False

    @property
    def groups(self) -> tuple[int, int]:
        groups, used = super().groups
        # The k best experts lie in the k groups with the best experts, so keeping that many restricts nothing.
        return (1, 1) if self.topk_method == "greedy" or used >= self.num_experts_per_tok else (groups, used)


class DeepseekV3Config(DeepseekConfig):
    vocab_size: VocabularySize = 129280
    hidden_size: Width = 7168
    intermediate_size: Width = 18432
    moe_intermediate_size: Width = 2048
    num_hidden_layers: Layers = 61
    num_attention_heads: Heads = 128
    max_position_embeddings: Positions = 4096
    n_routed_experts: Experts = aliased(256, *EXPERT_COUNT_KEYS)
    routed_scaling_factor: Positive = 2.5
    n_group: Count | None = 8
    topk_group: Count | None = 4
    first_k_dense_replace: Count = 3


class DeepseekV32Config(DeepseekV3Config, DsaConfig):
    max_position_embeddings: Positions = 163840

    prefers_layer_types = True


def _deepseek2_for_ollama(family: Family[DecoderConfig], description: Description) -> tuple[Description, list[Remark]]:
    """GLM-4.7-Flash goes to Ollama's own engine if it can. All else goes to the older llama.cpp inside Ollama."""
    keys, tokenizer = description.keys, description.tokenizer
    is_glm = "glm4_moe_lite" in family.model_types and tokenizer.get(_PRE) in _GLM_SPLIT_RULES
    if is_glm and _BEYOND_GLM.isdisjoint(keys):
        return Description("glm4moelite", _glm4moelite_keys(keys), tokenizer | {_PRE: "glm4"}), []
    if not keys["deepseek2.attention.q_lora_rank"] and keys["deepseek2.block_count"] not in _LITE_LAYER_COUNTS:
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


class MlaFamily(Family[ConfigT]):
    """The decoder of `deepseek2` and of the architectures derived from it, up to its MLPs."""

    gguf_architecture = "deepseek2"  # which `runtime` describes, whatever a subclass is written as
    runtime = Runtime(
        in_b9222=True,
        in_ollama="proven",
        adapters="without_head",
        for_ollama=_deepseek2_for_ollama,
        reads_gating=True,
        needed_keys=("expert_feed_forward_length", "expert_shared_count"),
    )
    rope_type: ClassVar[type[MlaRope]] = Deepseek2Rope

    def parts(self) -> Sequence[Part]:
        config = self.config
        self._refuse_lite_lookalike()
        rope = self.rope_type(config)
        # Some transformers classes ignore rope_interleave, and then the family's fixed value holds.
        rotates_pairs = self.unread_settings.get("rope_interleave", config.rope_interleave)
        return Decoder(config), rope, Mla(config, interleave=not rotates_pairs, query_scale=rope.query_scale)

    def _refuse_lite_lookalike(self) -> None:
        config = self.config
        layers = config.num_hidden_layers
        taken_for_lite = layers in _LITE_LAYER_COUNTS or (layers, config.vocab_size) == (48, 128256)
        if config.q_lora_rank and taken_for_lite and self.gguf_architecture in ("deepseek2", "mistral4"):
            reason = f"at num_hidden_layers = {layers}, llama.cpp assumes a Lite model, which has no query LoRA"
            raise unsupported("q_lora_rank", config.q_lora_rank, reason)


@listed
class DeepseekV2(MlaFamily[DeepseekV2Config]):
    config_type = DeepseekV2Config
    required_settings = {"mlp_bias": False}
    unread_settings = {"scoring_func": "softmax", "norm_topk_prob": False, "rope_interleave": True, "moe_layer_freq": 1}

    def parts(self) -> Sequence[Part]:
        return *super().parts(), *deepseek_moe(self.config, Gating.SOFTMAX)

    def remarks(self) -> Iterator[Remark]:
        groups, used = self.config.groups
        if used < groups:
            yield Remark(
                "topk_method is group_limited_greedy, which ranks groups by their best expert; llama.cpp ranks "
                "them by their best two, so some tokens reach other experts"
            )


@listed
class DeepseekV3(MlaFamily[DeepseekV3Config]):
    config_type = DeepseekV3Config
    unread_settings = SIGMOID_ROUTING

    def parts(self) -> Sequence[Part]:
        return *super().parts(), *deepseek_moe(self.config, Gating.SIGMOID)

    def mtp_layout(self) -> MtpLayout | None:
        # The runtime's draft graph has only the query LoRA.
        return NEXT_LAYER if self.config.q_lora_rank else None


class WithoutIndexer(DeepseekV3):
    """A family with sparse attention as `deepseek2`, for runtimes that have no indexer: tokens attend to all before."""

    config: DeepseekV32Config
    unread_settings = {**SIGMOID_ROUTING, "rope_interleave": True}

    def __init__(self, sparse: Family[DeepseekV32Config]) -> None:
        super().__init__(sparse.config)
        self.config_remarks = sparse.config_remarks

    def remarks(self) -> Iterator[Remark]:
        kept = self.config.index_topk
        if kept < self.config.max_position_embeddings:
            yield exact_only_up_to(kept, f"this target runs no indexer to choose index_topk ({kept}) tokens")

    def ignored(self) -> Mapping[str, str]:
        return {r".*\.self_attn\.indexer\..*": "indexers, which this target lacks"}


@listed
class DeepseekV32(DeepseekV3):
    """V3 with sparse attention."""

    runtime = Runtime(in_b9222=False, older_family=WithoutIndexer, adapters="without_head", reads_gating=True)
    config_type = DeepseekV32Config
    config: DeepseekV32Config
    rope_type = Deepseek32Rope
    unread_settings = {**SIGMOID_ROUTING, "rope_interleave": True}

    def parts(self) -> Sequence[Part]:
        return *super().parts(), DsaIndexer(self.config)


class YoutuConfig(MlaConfig):
    vocab_size: VocabularySize = 128256
    hidden_size: Width = 2048
    intermediate_size: Width = 6144
    num_attention_heads: Heads = 16
    max_position_embeddings: Positions = 131072
    tie_word_embeddings: bool = True


@listed
class Youtu(MlaFamily[YoutuConfig]):
    config_type = YoutuConfig

    def parts(self) -> Sequence[Part]:
        return *super().parts(), DenseMlp(self.config.hidden_size, self.config.intermediate_size)

    def metadata(self) -> Metadata:
        # The runtime reads the experts' keys even where no layer has experts.
        return {
            "leading_dense_block_count": self.config.num_hidden_layers,
            "expert_feed_forward_length": self.config.intermediate_size,
            "expert_shared_count": 0,
        }
