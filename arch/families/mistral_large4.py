"""Mistral Large 4: sparse latent attention with learnt frequencies, whose layers share latents and indexers."""

from collections.abc import Mapping, Sequence

from gguf import ExpertGatingFuncType as Gating
from pydantic import Field

from arch.base.component import Keys, Part
from arch.base.config import (
    Count,
    Experts,
    Heads,
    Layers,
    NonNegative,
    Positions,
    Positive,
    RopeSection,
    VocabularySize,
    Width,
    aliased,
)
from arch.base.family import Family
from arch.base.runtime import Runtime
from arch.parts.decoder import Decoder
from arch.parts.indexer import IndexedLayer, NormedIndexer, SharedIndexerConfig, unused_indexers
from arch.parts.latent_rope import LearntRope
from arch.parts.layers import layers_except
from arch.parts.mixture import MixtureConfig, mixture
from arch.parts.shared_latents import ScalableSoftmax, SharedLatents, SharedLatentsConfig


def _published_yarn() -> RopeSection:
    return RopeSection(
        rope_type="yarn", rope_theta=1e4, factor=2048, original_max_position_embeddings=512, attention_factor=1
    )


class MistralLarge4Config(SharedLatentsConfig, SharedIndexerConfig, MixtureConfig):
    vocab_size: VocabularySize = 204800
    hidden_size: Width = 6144
    intermediate_size: Width = 24576
    moe_intermediate_size: Width = 6144
    num_hidden_layers: Layers = 72
    num_attention_heads: Heads = 64
    max_position_embeddings: Positions = 1048576
    rms_norm_eps: NonNegative = 1e-5
    rope_parameters: RopeSection = Field(default_factory=_published_yarn)
    q_lora_rank: Count | None = None
    qk_nope_head_dim: Width = 64
    index_n_heads: Heads = 32
    n_routed_experts: Experts = aliased(128, "num_local_experts", "num_experts", "n_routed_experts")
    num_experts_per_tok: Experts = 4
    final_logit_softcapping: Positive = 30.0
    layer_types: list[IndexedLayer] | None = None

    prefers_layer_types = True

    @property
    def normalises(self) -> bool:
        return True


class MistralLarge4(Family[MistralLarge4Config]):
    architectures = ["MistralLarge4ForConditionalGeneration"]
    model_types = ["mistral_large4", "mistral_large4_text"]
    gguf_architecture = "mistral-large4"
    runtime = Runtime(in_b9222=False, adapters="without_head", varying_tensors=("indexer",))
    config_type = MistralLarge4Config
    required_settings = {"q_lora_rank": None, "sliding_window": None}
    unread_settings = {"scoring_func": "softmax", "norm_topk_prob": True, "rope_interleave": True}

    def parts(self) -> Sequence[Part]:
        config = self.config
        rope = LearntRope(config)
        return (
            Decoder(config, needs_head=True),
            rope,
            SharedLatents(config, query_scale=rope.query_scale),
            ScalableSoftmax("attn_ssmax", config.num_attention_heads),
            NormedIndexer(config),
            ScalableSoftmax("indexer.ssmax", config.index_n_heads, layers_except(config.layers_without_indexer)),
            *mixture(config, Gating.SOFTMAX),
            Keys({"final_logit_softcapping": config.final_logit_softcapping}),
        )

    def ignored(self) -> Mapping[str, str]:
        return unused_indexers(self.config, self.layer_prefix)


FAMILIES = (MistralLarge4,)
