"""MiniCPM3: MLA in a dense model, with three multipliers."""

from collections.abc import Sequence

from arch.base.component import Part
from arch.base.config import Count, Heads, Layers, NonNegative, Positions, Positive, VocabularySize, Width, unsupported
from arch.base.family import Family
from arch.base.output import Output, Role
from arch.base.runtime import Runtime
from arch.families import listed
from arch.parts.decoder import Decoder
from arch.parts.mla import MlaConfig, MlaRope, UnabsorbedMla
from arch.parts.mlp import DenseMlp
from arch.parts.rope import COMMON_KINDS

# llama.cpp has the published model's multipliers built in. What a config changes is folded into the weights.
_RUNTIME_SCALE_EMB = 12.0
_RUNTIME_SCALE_DEPTH = 1.4
_RUNTIME_DIM_MODEL_BASE = 256


class MiniCpm3Config(MlaConfig):
    vocab_size: VocabularySize = 73448
    hidden_size: Width = 2560
    intermediate_size: Width = 6400
    num_hidden_layers: Layers = 62
    num_attention_heads: Heads = 40
    max_position_embeddings: Positions = 32768
    rms_norm_eps: NonNegative = 1e-5
    tie_word_embeddings: bool = True
    q_lora_rank: Count | None = 768
    kv_lora_rank: Width = 256
    qk_nope_head_dim: Width = 64
    qk_rope_head_dim: Width = 32
    v_head_dim: Width | None = None
    scale_emb: Positive = _RUNTIME_SCALE_EMB
    scale_depth: Positive | None = _RUNTIME_SCALE_DEPTH
    dim_model_base: Width | None = _RUNTIME_DIM_MODEL_BASE


@listed
class MiniCpm3(Family[MiniCpm3Config]):
    runtime = Runtime(in_b9222=True, in_ollama="proven", adapters="with_head")
    config_type = MiniCpm3Config
    required_settings = {"mlp_bias": False}

    def parts(self) -> Sequence[Part]:
        config = self.config
        if not config.q_lora_rank:
            raise unsupported("q_lora_rank", config.q_lora_rank, "llama.cpp's minicpm3 needs a query LoRA")
        rope = MlaRope(config, (*COMMON_KINDS, "longrope"))
        return (
            # A tied head must not share the embedding's multiplier.
            Decoder(config, needs_head=config.scale_emb != _RUNTIME_SCALE_EMB),
            rope,
            UnabsorbedMla(config, query_scale=rope.query_scale),
            DenseMlp(config.hidden_size, config.intermediate_size),
        )

    def repack(self, output: Output) -> Output:
        config = self.config
        factor = 1.0
        if output.role is Role.EMBEDDING:
            factor = config.scale_emb / _RUNTIME_SCALE_EMB
        elif output.role in (Role.ATTENTION_OUTPUT, Role.MLP_DOWN):
            factor = (config.scale_depth or config.num_hidden_layers**0.5) / _RUNTIME_SCALE_DEPTH
        elif output.name == "output_norm.weight":
            factor = (config.dim_model_base or config.hidden_size) / _RUNTIME_DIM_MODEL_BASE
        return output.scaled(factor)
