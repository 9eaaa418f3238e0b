"""GLM models."""

from pydantic import Field

from arch.config import Count, Experts, Heads, Layers, NonNegative, Positions, Positive, VocabularySize, Width
from arch.families.deepseek import EXPERT_COUNT_KEYS, DeepseekV3, DeepseekV3Config


class Glm4MoeLiteConfig(DeepseekV3Config):
    vocab_size: VocabularySize = 154880
    hidden_size: Width = 2048
    intermediate_size: Width = 10240
    moe_intermediate_size: Width = 1536
    num_hidden_layers: Layers = 47
    num_attention_heads: Heads = 20
    max_position_embeddings: Positions = 202752
    rms_norm_eps: NonNegative = 1e-5
    q_lora_rank: Count | None = 768
    qk_nope_head_dim: Width = 192
    v_head_dim: Width = 256
    n_routed_experts: Experts = Field(64, validation_alias=EXPERT_COUNT_KEYS)
    num_experts_per_tok: Experts = 4
    routed_scaling_factor: Positive = 1.8
    n_group: Count | None = 1
    topk_group: Count | None = 1
    first_k_dense_replace: Count = 1

    def _count_overrides_layer_types(self) -> bool:
        return False


class Glm4MoeLite(DeepseekV3):
    """GLM-4.7-Flash: DeepSeek V3, except for its defaults."""

    architectures = ["Glm4MoeLiteForCausalLM"]
    model_types = ["glm4_moe_lite"]
    config_type = Glm4MoeLiteConfig
