"""dots3-note: gated latent attention, which slides in most layers and has an indexer in the others."""

from collections.abc import Iterator, Sequence

from gguf import ExpertGatingFuncType as Gating

from arch.base.component import Part
from arch.base.config import (
    Count,
    Experts,
    Heads,
    Layers,
    NonNegative,
    Positions,
    Positive,
    VocabularySize,
    Width,
    aliased,
)
from arch.base.family import Family
from arch.base.output import Remark
from arch.base.runtime import Runtime
from arch.parts.decoder import Decoder
from arch.parts.indexer import IndexerConfig, PairedIndexer
from arch.parts.latent_window import LatentWindowConfig, WindowedLatentAttention
from arch.parts.latent_window_rope import WindowedLatentRope
from arch.parts.layers import layers_from, leading_count
from arch.parts.mixture import MixtureConfig, mixture
from arch.parts.mlp import SharedExperts
from arch.parts.padded_experts import PaddedSharedExperts


class Dots3NoteConfig(LatentWindowConfig, IndexerConfig, MixtureConfig):
    vocab_size: VocabularySize = 152064
    hidden_size: Width = 5120
    intermediate_size: Width = 13824
    moe_intermediate_size: Width = 1536
    shared_experts_intermediate_size: Width = aliased(
        1536, "moe_shared_expert_intermediate_size", "shared_experts_intermediate_size"
    )
    num_hidden_layers: Layers = 46
    num_attention_heads: Heads = 128
    max_position_embeddings: Positions = 524288
    rms_norm_eps: NonNegative = 1e-5
    rope_theta: Positive = 8e7
    q_lora_rank: Count | None = 1024
    n_routed_experts: Experts = aliased(256, "num_local_experts", "n_routed_experts")
    n_shared_experts: Width = 1
    moe_layer_freq: Width | list[bool] = 1

    prefers_layer_types = True

    @property
    def dense_layers(self) -> int:
        if self.mlp_layer_types is not None:
            return super().dense_layers
        frequency = self.moe_layer_freq
        layers = range(self.num_hidden_layers)
        if isinstance(frequency, list):
            has_experts = self.per_layer("moe_layer_freq", frequency)
        else:
            has_experts = [index % frequency == 0 for index in layers]
        is_dense = [index < self.first_k_dense_replace or not has_experts[index] for index in layers]
        return leading_count(is_dense, "moe_layer_freq", frequency)


class Dots3Note(Family[Dots3NoteConfig]):
    architectures = ["Dots3NoteForCausalLM", "Dots3NoteForConditionalGeneration"]
    model_types = ["dots3_note", "dots3_note_text"]
    gguf_architecture = "dots3note"
    runtime = Runtime(in_b9222=False, adapters="without_head", reads_gating=True, varying_tensors=("indexer",))
    config_type = Dots3NoteConfig
    unread_settings = {
        **dict.fromkeys(("attention_gate_type", "swa_attention_gate_type"), "headwise"),
        **dict.fromkeys(("normalization", "final_norm"), "RMSNorm"),
        **dict.fromkeys(("rope_interleave", "k_rope_only_layernorm"), True),
        **dict.fromkeys(("use_dynamic_rsf", "mlp_bias"), False),
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        indexed = config.of_layers(config.indexed_layers)
        shared = config.shared_experts_intermediate_size * config.n_shared_experts
        sparse = layers_from(config.dense_layers)
        return (
            Decoder(config),
            WindowedLatentRope(config, indexed.qk_rope_head_dim),
            WindowedLatentAttention(config),
            PairedIndexer(indexed, config.indexed_layers),
            *(part for part in mixture(config, Gating.SIGMOID) if not isinstance(part, SharedExperts)),
            PaddedSharedExperts(config.hidden_size, shared, sparse, routed_width=config.moe_intermediate_size),
        )

    def remarks(self) -> Iterator[Remark]:
        # The publisher's runtimes read these, and no tensor shows what they were in training.
        for key in ("apply_mla_qkv_lora_rescale", "indexer_rope_interleave"):
            if not getattr(self.config, key, True):
                yield Remark(f"{key} is off, but transformers behaves as if it were on, and so does the file")


FAMILIES = (Dots3Note,)
