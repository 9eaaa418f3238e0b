"""Sarvam 30B, which has Ling 2's graph, and Sarvam 105B, which has DeepSeek V3's.

transformers has only config classes for them, and runs them as GLM-4.5 and as DeepSeek V3.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import field_validator

from arch.base.config import Count, Experts, Heads, Layers, Positions, Positive, VocabularySize, Width, aliased
from arch.families import listed
from arch.families.deepseek import DeepseekV3, DeepseekV3Config
from arch.families.ling2 import LING_ROUTING, Bailing2Config, Bailing2Family

_EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


class SarvamMoeConfig(Bailing2Config):
    vocab_size: VocabularySize = 262144
    intermediate_size: Width = 8192
    moe_intermediate_size: Width = 1024
    num_hidden_layers: Layers = 19
    num_attention_heads: Heads = 64
    head_dim: Width = 64
    max_position_embeddings: Positions = 131072
    rope_theta: Positive = 8e6
    n_routed_experts: Experts = aliased(128, *_EXPERT_COUNT_KEYS)
    num_experts_per_tok: Experts = 6
    routed_scaling_factor: Positive = 2.5


@listed
class SarvamMoe(Bailing2Family[SarvamMoeConfig]):
    config_type = SarvamMoeConfig

    def fused_rows(self) -> Mapping[str, tuple[str, int, int]]:
        config = self.config
        kv_rows = config.kv_heads * config.head_size
        k_start = config.num_attention_heads * config.head_size
        v_start = k_start + kv_rows
        spans = {"q_proj": (0, k_start), "k_proj": (k_start, v_start), "v_proj": (v_start, v_start + kv_rows)}
        return {
            f"{layer}self_attn.{module}.weight": (f"{layer}attention.query_key_value.weight", *span)
            for layer in map(self.layer_prefix.format, range(config.num_hidden_layers))
            for module, span in spans.items()
        }


class SarvamMlaConfig(DeepseekV3Config):
    vocab_size: VocabularySize = 262144
    hidden_size: Width = 4096
    intermediate_size: Width = 16384
    num_hidden_layers: Layers = 32
    num_attention_heads: Heads = 64
    q_lora_rank: Count | None = None
    n_routed_experts: Experts = aliased(128, *_EXPERT_COUNT_KEYS)
    n_shared_experts: Count | None = aliased(1, "num_shared_experts", "n_shared_experts")
    n_group: Count | None = 1
    topk_group: Count | None = 1
    first_k_dense_replace: Count = 1

    @field_validator("rope_scaling", mode="before")
    @classmethod
    def _as_yarn(cls, section: Any) -> Any:
        """The published config has vLLM's name for YaRN."""
        if isinstance(section, Mapping) and "deepseek_yarn" in (section.get("type"), section.get("rope_type")):
            return {**section, "type": "yarn", "rope_type": "yarn"}
        return section


@listed
class SarvamMla(DeepseekV3):
    config_type = SarvamMlaConfig
    unread_settings = LING_ROUTING
