"""DeepSeek V2, V3 and V3.2. R1, Kimi K2, Kimi-VL and Moonlight use V3's class."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, Literal, TypeVar

from gguf import ExpertGatingFuncType as Gating

from arch.base.component import Part
from arch.base.config import (
    Count,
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
from arch.base.output import Remark, exact_only_up_to
from arch.base.runtime import Runtime
from arch.ollama import deepseek2_for_ollama
from arch.parts.decoder import Decoder
from arch.parts.indexer import Indexer, IndexerConfig
from arch.parts.latent_rope import Deepseek2Rope, Deepseek32Rope, LatentRope
from arch.parts.mixture import EXPERT_COUNT_KEYS, SIGMOID_ROUTING, MixtureConfig, mixture
from arch.parts.mla import LatentAttention, LatentConfig


class DeepseekConfig(LatentConfig, MixtureConfig):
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


class DeepseekV32Config(DeepseekV3Config, IndexerConfig):
    max_position_embeddings: Positions = 163840

    prefers_layer_types = True


ConfigT = TypeVar("ConfigT", bound=LatentConfig, covariant=True)


class Latent(Family[ConfigT]):
    """The decoder of `deepseek2` and of the architectures derived from it, up to its MLPs."""

    gguf_architecture = "deepseek2"
    runtime = Runtime(
        in_b9222=True,
        in_ollama="proven",
        adapters="without_head",
        for_ollama=deepseek2_for_ollama,
        reads_gating=True,
        needed_keys=("expert_feed_forward_length", "expert_shared_count"),
    )
    rope_type: ClassVar[type[LatentRope]] = Deepseek2Rope

    def parts(self) -> Sequence[Part]:
        config = self.config
        self._refuse_lite_lookalike()
        rope = self.rope_type(config)
        rotates_halves = not self.unread_settings.get("rope_interleave", config.rope_interleave)
        return Decoder(config), rope, LatentAttention(config, interleave=rotates_halves, query_scale=rope.query_scale)

    def _refuse_lite_lookalike(self) -> None:
        config = self.config
        layers = config.num_hidden_layers
        taken_for_lite = layers in (26, 27) or (layers, config.vocab_size) == (48, 128256)
        if config.q_lora_rank and taken_for_lite and self.gguf_architecture in ("deepseek2", "mistral4"):
            reason = f"at num_hidden_layers = {layers}, llama.cpp assumes a Lite model, which has no query LoRA"
            raise unsupported("q_lora_rank", config.q_lora_rank, reason)


class DeepseekV2(Latent[DeepseekV2Config]):
    architectures = ["DeepseekV2ForCausalLM"]
    model_types = ["deepseek_v2"]
    config_type = DeepseekV2Config
    required_settings = {"mlp_bias": False}
    unread_settings = {"scoring_func": "softmax", "norm_topk_prob": False, "rope_interleave": True, "moe_layer_freq": 1}

    def parts(self) -> Sequence[Part]:
        return *super().parts(), *mixture(self.config, Gating.SOFTMAX)

    def remarks(self) -> Iterator[Remark]:
        groups, used = self.config.groups
        if used < groups:
            yield Remark(
                "topk_method is group_limited_greedy, which ranks groups by their best expert; llama.cpp ranks "
                "them by their best two, so some tokens reach other experts"
            )


class DeepseekV3(Latent[DeepseekV3Config]):
    architectures = [
        "DeepseekV3ForCausalLM",
        "KimiK25ForConditionalGeneration",
        "Kimi_K25ForConditionalGeneration",
        "KimiVLForConditionalGeneration",
    ]
    model_types = ["deepseek_v3", "kimi_k2", "kimi_k25", "kimi_vl"]
    config_type = DeepseekV3Config
    unread_settings = SIGMOID_ROUTING

    def parts(self) -> Sequence[Part]:
        return *super().parts(), *mixture(self.config, Gating.SIGMOID)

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


class DeepseekV32(DeepseekV3):
    """V3 with sparse attention."""

    architectures = ["DeepseekV32ForCausalLM"]
    model_types = ["deepseek_v32"]
    gguf_architecture = "deepseek32"
    runtime = Runtime(in_b9222=False, older_family=WithoutIndexer, adapters="without_head", reads_gating=True)
    config_type = DeepseekV32Config
    config: DeepseekV32Config
    rope_type = Deepseek32Rope
    unread_settings = {**SIGMOID_ROUTING, "rope_interleave": True}

    def parts(self) -> Sequence[Part]:
        return *super().parts(), Indexer(self.config)


FAMILIES = (DeepseekV2, DeepseekV3, DeepseekV32)
