"""Hy4: sparse latent attention with sinks and a gate, and several residual streams."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from gguf import ExpertGatingFuncType as Gating
from pydantic import Field

from arch.base.component import Keys, Part
from arch.base.config import Experts, Heads, Layers, NonNegative, Positions, Positive, VocabularySize, Width, aliased
from arch.base.family import Family
from arch.base.runtime import Runtime
from arch.parts.attention_extras import AttentionGate, Sinks
from arch.parts.clamps import NO_CLAMP
from arch.parts.decoder import Decoder
from arch.parts.independent_streams import IndependentStreams, IndependentStreamsConfig
from arch.parts.indexer import IndexedLayer, SharedIndexerConfig, UnmixedIndexer, unused_indexers
from arch.parts.latent_rope import LatentRope
from arch.parts.mixture import SIGMOID_ROUTING, MixtureConfig, mixture
from arch.parts.mla import LatentAttention


class HyV4Config(SharedIndexerConfig, MixtureConfig, IndependentStreamsConfig):
    vocab_size: VocabularySize = 120832
    hidden_size: Width = 2816
    intermediate_size: Width = 6912
    moe_intermediate_size: Width = 768
    num_hidden_layers: Layers = 34
    max_position_embeddings: Positions = 262144
    rms_norm_eps: NonNegative = 1e-5
    qk_nope_head_dim: Width = 192
    v_head_dim: Width | None = 256
    index_n_heads: Heads = 16
    n_routed_experts: Experts = aliased(256, "num_local_experts", "n_routed_experts")
    routed_scaling_factor: Positive = 2.827
    swiglu_limit: Annotated[Positive, Field(gt=NO_CLAMP)] = 10.0
    layer_types: list[IndexedLayer] | None = None

    prefers_layer_types = True

    @property
    def dense_layers(self) -> int:
        """transformers does not read first_k_dense_replace here."""
        return 1 if self.mlp_layer_types is None else super().dense_layers

    def indexer_kinds(self) -> tuple[str, Sequence[str]]:
        usual = ["full" if index == 0 or index % 4 == 1 else "shared" for index in range(self.num_hidden_layers)]
        return "indexer_types", usual if self.indexer_types is None else self.indexer_types


class _DirectGate(AttentionGate):
    adapted = ()  # the graph multiplies by it directly


class HyV4(Family[HyV4Config]):
    architectures = ["HYV4ForCausalLM"]
    model_types = ["hy_v4"]
    gguf_architecture = "hy_v4"
    runtime = Runtime(in_b9222=False, adapters="without_head", reads_gating=True, varying_tensors=("indexer",))
    config_type = HyV4Config
    unread_settings = {
        **SIGMOID_ROUTING,
        **dict.fromkeys(("rope_interleave", "use_mla", "use_dsa", "gated_mla", "learnable_sink", "enable_ihc"), True),
        "gating_type": "elementwise",
    }
    # transformers also gives the MLPs' gates the publisher's name for that of attention, as it saves them.
    replacements = {
        "attn_sinks.weight": "self_attn.learnable_sink_param",
        "attn_gate": "self_attn.linear_gate",
        "ffn_gate": ("mlp.gate_proj", "mlp.linear_gate"),
        "ffn_gate_shexp": ("mlp.shared_experts.gate_proj", "mlp.shared_experts.linear_gate"),
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        rope = LatentRope(config)
        return (
            Decoder(config, needs_head=True),
            IndependentStreams(config),
            rope,
            LatentAttention(config, query_scale=rope.query_scale),
            Sinks(config.num_attention_heads),
            _DirectGate(config.hidden_size, config.num_attention_heads * config.value_size),
            UnmixedIndexer(config),
            *mixture(config, Gating.SIGMOID),
            Keys({"swiglu_clamp_exp": config.swiglu_limit}),  # of the routed experts alone
        )

    def ignored(self) -> Mapping[str, str]:
        return unused_indexers(self.config, self.layer_prefix)


FAMILIES = (HyV4,)
