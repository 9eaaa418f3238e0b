"""Inkling 2, and its smaller form that runs a core of layers several times."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from gguf import ExpertGatingFuncType as Gating

from arch.base.component import Keys, Part
from arch.base.config import (
    Experts,
    Heads,
    Layers,
    Positions,
    Positive,
    VocabularySize,
    Width,
    aliased,
    differing_settings,
)
from arch.base.family import Family
from arch.base.output import Metadata, Remark
from arch.base.runtime import Runtime
from arch.base.scope import Inventory
from arch.parts.depth_queries import DepthQueries, queries_in_layers
from arch.parts.interleaved_experts import ScaledFusedExperts, uninterleaved_experts
from arch.parts.loop import Loop, LoopConfig, joined_message_queries, repeated_layers
from arch.parts.padded_decoder import PaddedDecoder, unpadded_head
from arch.parts.relative_attention import RelativeAttention, RelativeAttentionConfig
from arch.parts.rope import NoRope
from arch.parts.routing import Routing
from arch.repack import Repacker

_RUNTIME = Runtime(
    in_b9222=False,
    in_ollama="absent",
    adapters="with_head",
    needed_keys=("vocab_size", "vocab_size_unpadded", "attn_res.block_size", "shortconv.l_cache"),
    unread_keys=("feed_forward_length", "expert_gating_func", "expert_weights_norm"),
    varying_tensors=("attn_norm", "_inp_norm", "_conv_proj", "attn_res_query", "loop_"),
)
# The publisher's own code has these switches. transformers behaves by these values.
_SWITCHES = {
    **dict.fromkeys(("q_bias", "o_bias", "pre_norm_pre_affine", "final_norm_pre_affine"), False),
    **dict.fromkeys(("use_value_norm_no_gamma", "attn_res_normalize_values", "use_gate_bias"), True),
    "n_shared_experts": 0,
}


class Inkling2Config(RelativeAttentionConfig):
    vocab_size: VocabularySize = 201024
    unpadded_vocab_size: VocabularySize = 200058
    hidden_size: Width = 4608
    num_hidden_layers: Layers = 48
    max_position_embeddings: Positions = aliased(1048576, "model_max_length", "max_position_embeddings")
    intermediate_size: Width = aliased(2304, "intermediate_size", "moe_intermediate_size")
    n_routed_experts: Experts = aliased(384, "num_local_experts", "n_routed_experts")
    num_experts_per_tok: Experts = 8
    route_scale: Positive = aliased(8.0, "routed_scaling_factor", "route_scale")
    n_layers_per_attn_res_block: Layers = 6
    mlp_gate_softcap: Positive = 4.0
    mlp_up_softcap: Positive = 25.0
    final_logit_softcapping: Positive = 30.0
    scoring_func: str = "sigmoid"

    @property
    def token_count(self) -> int:
        return self.unpadded_vocab_size


class Inkling2(Family[Inkling2Config]):
    architectures = ["Inkling2ForCausalLM", "Inkling2ForConditionalGeneration"]
    model_types = ["inkling2_text", "inkling2"]
    gguf_architecture = "inkling2"
    runtime = _RUNTIME
    config_type = Inkling2Config
    normalises_embedding = True
    required_settings = {"scoring_func": "sigmoid"}
    unread_settings = {"hidden_act": "silu", "attention_bias": False, "tie_word_embeddings": False}
    replacements = {"exp_probs_b.bias": ("mlp.gate.e_score_correction_bias", "mlp.gate.bias")}

    def parts(self) -> Sequence[Part]:
        config, hidden = self.config, self.config.hidden_size
        attention = RelativeAttention(config)
        experts = ScaledFusedExperts(
            hidden, config.intermediate_size, config.n_routed_experts, config.num_experts_per_tok
        )
        caps: Metadata = {
            "activation.situ_beta": config.mlp_gate_softcap,
            "activation.situ_linear_beta": config.mlp_up_softcap,
            "final_logit_softcapping": config.final_logit_softcapping,
        }
        return (
            PaddedDecoder(config),
            NoRope(config),
            attention,
            DepthQueries(hidden, config.n_layers_per_attn_res_block, attention.slides),
            experts,
            Routing(experts, Gating.SIGMOID, normalise=True, scale=config.route_scale, has_bias=True),
            Keys(caps),
        )

    def remarks(self) -> Iterator[Remark]:
        for key, value in differing_settings(self.config, _SWITCHES):
            yield Remark(
                f"{key} is {value!r:.60}, but transformers and llama.cpp behave as if it were {_SWITCHES[key]}"
            )

    def restore(self, inventory: Inventory) -> Mapping[str, Repacker]:
        head = unpadded_head(self.config.token_count, inventory)
        return head | queries_in_layers(inventory) | uninterleaved_experts(inventory)


class Inkling2LoopConfig(Inkling2Config, LoopConfig):
    hidden_size: Width = 2304
    num_hidden_layers: Layers = 24
    num_attention_heads: Heads = 24
    swa_num_attention_heads: Heads = 24
    log_scaling_n_floor: Positions = 8192
    intermediate_size: Width = aliased(1152, "intermediate_size", "moe_intermediate_size")
    n_routed_experts: Experts = aliased(128, "num_local_experts", "n_routed_experts")


class Inkling2Loop(Inkling2):
    architectures = ["Inkling2LoopForCausalLM", "Inkling2LoopForConditionalGeneration"]
    model_types = ["inkling2_loop_text", "inkling2_loop"]
    gguf_architecture = "inkling2_loop"
    runtime = replace(_RUNTIME, repeated_layers=repeated_layers)
    config_type = Inkling2LoopConfig
    config: Inkling2LoopConfig

    def parts(self) -> Sequence[Part]:
        return *super().parts(), Loop(self.config, self.config.n_layers_per_attn_res_block)

    def restore(self, inventory: Inventory) -> Mapping[str, Repacker]:
        return {**super().restore(inventory), **joined_message_queries(inventory)}


FAMILIES = (Inkling2, Inkling2Loop)
