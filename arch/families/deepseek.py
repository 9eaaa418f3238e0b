"""DeepSeek V2 and V3. R1, Kimi K2 and Moonlight use V3's class."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, TypeVar

from pydantic import AliasChoices, Field

from arch.config import Count, Experts, Heads, Layers, Positions, Positive, VocabularySize, Width, unsupported
from arch.family import Family, Part
from arch.output import Metadata, Remark
from arch.parts.decoder import Decoder
from arch.parts.experts import Gating, RoutedExperts, Routing
from arch.parts.mla import LatentAttention, LatentConfig
from arch.parts.mlp import DenseMlp, SharedExperts, SilentSharedExpert
from arch.parts.rope import LatentRope

EXPERT_COUNT_KEYS = AliasChoices("n_routed_experts", "num_local_experts", "num_experts")


class DeepseekConfig(LatentConfig):
    """The keys that V2 and V3 share, with V2's defaults."""

    vocab_size: VocabularySize = 102400
    moe_intermediate_size: Width = 1407
    n_routed_experts: Experts = Field(64, validation_alias=EXPERT_COUNT_KEYS)
    n_shared_experts: Count | None = 2
    num_experts_per_tok: Experts
    routed_scaling_factor: Positive = 1.0
    norm_topk_prob: bool | None = False
    n_group: Count | None = None
    topk_group: Count | None = None
    first_k_dense_replace: Count = 0
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    rope_interleave: bool | None = True
    topk_method: str | None = None
    scoring_func: str | None = None
    moe_layer_freq: int | list[int] | None = None

    @property
    def dense_layers(self) -> int:
        if self.mlp_layer_types is None or self._count_overrides_layer_types():
            return min(self.first_k_dense_replace, self.num_hidden_layers)
        kinds = self.mlp_layer_types[: self.num_hidden_layers]
        count = kinds.count("dense")
        if len(kinds) < self.num_hidden_layers:
            raise unsupported("mlp_layer_types", kinds, f"num_hidden_layers is {self.num_hidden_layers}")
        if "sparse" in kinds[:count]:
            raise unsupported("mlp_layer_types", kinds, "llama.cpp needs all dense layers before the sparse ones")
        return count

    def _count_overrides_layer_types(self) -> bool:
        return "first_k_dense_replace" in self.model_fields_set


class DeepseekV2Config(DeepseekConfig):
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"
    mlp_bias: bool = False


class DeepseekV3Config(DeepseekConfig):
    vocab_size: VocabularySize = 129280
    hidden_size: Width = 7168
    intermediate_size: Width = 18432
    moe_intermediate_size: Width = 2048
    num_hidden_layers: Layers = 61
    num_attention_heads: Heads = 128
    max_position_embeddings: Positions = 4096
    n_routed_experts: Experts = Field(256, validation_alias=EXPERT_COUNT_KEYS)
    n_shared_experts: Count | None = 1
    num_experts_per_tok: Experts = 8
    routed_scaling_factor: Positive = 2.5
    norm_topk_prob: bool | None = True
    n_group: Count | None = 8
    topk_group: Count | None = 4
    first_k_dense_replace: Count = 3


ConfigT = TypeVar("ConfigT", bound=DeepseekConfig, covariant=True)


class Deepseek(Family[ConfigT]):
    """Latent attention, leading dense layers, then routed and shared experts."""

    gguf_architecture = "deepseek2"

    @abstractmethod
    def routing(self, experts: RoutedExperts) -> Routing: ...

    @abstractmethod
    def fixed_settings(self) -> Mapping[str, object]:
        """Config keys that the transformers class does not read, with the value that it behaves by."""

    def parts(self) -> Sequence[Part]:
        config = self.config
        self._refuse_lite_lookalike()
        hidden, width = config.hidden_size, config.moe_intermediate_size
        sparse = range(config.dense_layers, config.num_hidden_layers)
        experts = RoutedExperts(hidden, width, config.n_routed_experts, config.num_experts_per_tok, sparse)
        shared = SharedExperts if config.n_shared_experts else SilentSharedExpert
        rope = LatentRope(config, config.qk_rope_head_dim)
        rotates_halves = not self.fixed_settings().get("rope_interleave", config.rope_interleave)
        return (
            Decoder(config),
            rope,
            LatentAttention(config, rotates_halves, rope.query_scale),
            DenseMlp(hidden, config.intermediate_size, range(config.dense_layers)),
            experts,
            self.routing(experts),
            shared(hidden, width * (config.n_shared_experts or 1), sparse),
        )

    def metadata(self) -> Metadata:
        return {
            "leading_dense_block_count": self.config.dense_layers,
            "expert_shared_count": self.config.n_shared_experts or 1,
        }

    def remarks(self) -> Iterator[Remark]:
        for key, fixed in self.fixed_settings().items():
            if (value := getattr(self.config, key)) not in (None, fixed):
                text = f"{key} is {value!r:.60}, but transformers behaves as if it were {fixed!r}, and so does the file"
                # A checkpoint that brings its own modelling code may have been trained with the key honoured.
                yield Remark(text, is_warning=bool(self.config.auto_map))

    def _refuse_lite_lookalike(self) -> None:
        config = self.config
        layers = config.num_hidden_layers
        taken_for_lite = layers in (26, 27) or (layers, config.vocab_size) == (48, 128256)
        if config.q_lora_rank and taken_for_lite and self.gguf_architecture == "deepseek2":
            reason = f"at num_hidden_layers = {layers}, llama.cpp assumes a Lite model, which has no query LoRA"
            raise unsupported("q_lora_rank", config.q_lora_rank, reason)


class DeepseekV2(Deepseek[DeepseekV2Config]):
    architectures = ["DeepseekV2ForCausalLM"]
    model_types = ["deepseek_v2"]
    config_type = DeepseekV2Config

    def parts(self) -> Sequence[Part]:
        if self.config.mlp_bias:
            raise unsupported("mlp_bias", True, "llama.cpp's deepseek2 has no MLP biases")
        return super().parts()

    def routing(self, experts: RoutedExperts) -> Routing:
        groups, used = self._groups
        scale = self.config.routed_scaling_factor
        return Routing(experts, Gating.SOFTMAX, normalise=False, scale=scale, groups=groups, groups_used=used)

    def fixed_settings(self) -> Mapping[str, object]:
        return {
            "scoring_func": "softmax",
            "norm_topk_prob": False,
            "rope_interleave": True,
            "moe_layer_freq": 1,
        }

    def remarks(self) -> Iterator[Remark]:
        yield from super().remarks()
        groups, used = self._groups
        if used < groups:
            yield Remark(
                "topk_method is group_limited_greedy, which ranks groups by their best expert; llama.cpp ranks "
                "them by their best two, so some tokens reach other experts"
            )

    @property
    def _groups(self) -> tuple[int, int]:
        config = self.config
        groups = config.n_group or 1
        used = config.topk_group or groups
        # The k best experts lie in the k groups with the best experts, so keeping that many restricts nothing.
        if config.topk_method == "greedy" or used >= config.num_experts_per_tok:
            return 1, 1
        return groups, used


class DeepseekV3(Deepseek[DeepseekV3Config]):
    architectures = ["DeepseekV3ForCausalLM", "KimiK25ForConditionalGeneration"]
    model_types = ["deepseek_v3", "kimi_k2"]
    config_type = DeepseekV3Config

    def routing(self, experts: RoutedExperts) -> Routing:
        config = self.config
        groups = config.n_group or 1
        return Routing(
            experts,
            Gating.SIGMOID,
            normalise=bool(config.norm_topk_prob),
            scale=config.routed_scaling_factor,
            has_bias=True,
            groups=groups,
            groups_used=config.topk_group or groups,
        )

    def fixed_settings(self) -> Mapping[str, object]:
        return {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
