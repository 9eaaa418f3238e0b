"""Ling 3.0: KDA with full-rank gates, and gated MLA in every few layers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gguf import ExpertGatingFuncType as Gating
from pydantic import Field

from arch.base.component import Part
from arch.base.config import (
    FLOAT32_MAX,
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
from arch.base.family import Family
from arch.base.output import Output, Remark
from arch.base.runtime import Runtime
from arch.base.scope import Replacements, Scope, merge
from arch.families import listed
from arch.parts.attention import AttentionGate
from arch.parts.decoder import Decoder
from arch.parts.kda import BoundedKda, Kda, KdaConfig, forget_gate_names
from arch.parts.layers import layers_except, layers_from
from arch.parts.mla import Mla, MlaConfig, MlaRope
from arch.parts.mlp import LayerClamps, Limits
from arch.parts.moe import SIGMOID_ROUTING, DeepseekMoeConfig, deepseek_moe
from arch.repack import Repacker


class BailingHybridConfig(MlaConfig, DeepseekMoeConfig, KdaConfig):
    vocab_size: VocabularySize = 157184
    hidden_size: Width = 2560
    intermediate_size: Width = 6144
    moe_intermediate_size: Width = 768
    moe_shared_expert_intermediate_size: Width | None = None
    num_hidden_layers: Layers = 42
    max_position_embeddings: Positions = aliased(262144, "model_max_length", "max_position_embeddings")
    rope_theta: Positive = 6e6
    q_lora_rank: Count | None = None
    n_routed_experts: Experts = aliased(512, "num_experts", "num_local_experts")
    n_shared_experts: Count | None = aliased(1, "num_shared_experts", "n_shared_experts")
    num_experts_per_tok: Experts = aliased(8, "num_experts_per_token", "num_experts_per_tok")
    routed_scaling_factor: Positive = 2.5
    norm_topk_prob: bool | None = aliased(True, "moe_renormalize", "norm_topk_prob")
    n_group: Count | None = aliased(8, "num_expert_group", "n_group")
    topk_group: Count | None = 4
    first_k_dense_replace: Count = 2
    expert_swiglu_limit_list: Limits | None = aliased(None, "swiglu_limits", "expert_swiglu_limit_list")
    share_expert_swiglu_limit_list: Limits | None = aliased(
        None, "swiglu_limits_shared", "share_expert_swiglu_limit_list"
    )
    layer_group_size: Layers = 6
    # transformers saves the first name of each, and overwrites head_dim with the width of RoPE.
    linear_head_dim: Width = aliased(128, "linear_head_dim", "head_dim")
    linear_num_heads: Heads = aliased(32, "linear_num_heads", "num_attention_heads")
    linear_conv_kernel_dim: Width = aliased(4, "linear_conv_kernel_dim", "short_conv_kernel_size")
    kda_lower_bound: float = Field(-5.0, gt=-FLOAT32_MAX, lt=0)

    prefers_layer_types = True
    pattern_key = "layer_group_size"

    def linear_by_default(self) -> Sequence[int]:
        """The publisher's code gives full attention to the layers after the last whole group; transformers does not."""
        left_over = self.num_hidden_layers % self.layer_group_size if self.auto_map else 0
        linear = self.linear_between(self.layer_group_size)
        return [index for index in linear if index < self.num_hidden_layers - left_over]


class BailingKda(BoundedKda):
    full_rank_gates = {"f": "ssm_f_a", "g": "ssm_g_a"}
    decay_sign = 1
    replacements = {
        **Kda.replacements,
        "ssm_f_a": forget_gate_names("f_proj"),
        "ssm_g_a": "self_attn.g_proj",
    }

    def _log_decay(self, layer: Scope, heads: int) -> Repacker:
        return super()._log_decay(layer, heads).reshape(heads, 1)


class BailingRope(MlaRope):
    @property
    def _ignores_fraction(self) -> bool:
        return True

    def key_remarks(self) -> Iterator[Remark]:
        """Published configs hold a partial_rotary_factor, which the publisher's code passes over too."""
        return (remark for remark in super().key_remarks() if not remark.text.startswith("partial_rotary_factor"))


@listed
class BailingHybrid(Family[BailingHybridConfig]):
    runtime = Runtime(
        in_b9222=False,
        in_ollama="absent",
        adapters="without_head",
        reads_gating=True,
        needed_keys=("ssm.conv_kernel", "kda.head_dim", "kda.gate_lower_bound", "expert_shared_count"),
    )
    config_type = BailingHybridConfig
    required_settings = {
        "kda_safe_gate": True,
        "no_kda_lora": True,
        "gated_attention_proj_granularity_type": "head_wise",
        "use_qkv_bias": False,
    }
    unread_settings = {
        **SIGMOID_ROUTING,
        **dict.fromkeys(("rope_interleave", "moe_router_enable_expert_bias", "linear_silu"), True),
        **dict.fromkeys(("use_mla_nope", "use_bias", "use_nGPT", "up_proj_norm", "value_norm"), False),
        "scale_router_input": False,
        "score_function": "sigmoid",
    }
    replacements = {
        "token_embd": "model.word_embeddings",
        "attn_output": "self_attn.dense",
        "exp_probs_b.bias": "mlp.gate.expert_bias",
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        rope = BailingRope(config)
        if config.auto_map and config.moe_shared_expert_intermediate_size not in (None, config.moe_intermediate_size):
            key = "moe_shared_expert_intermediate_size"
            raise unsupported(key, getattr(config, key), "transformers takes moe_intermediate_size in its place")
        attention_layers = layers_except(config.linear_layers)
        limits = config.expert_swiglu_limit_list, config.share_expert_swiglu_limit_list
        return (
            Decoder(config),
            rope,
            Mla(config, query_scale=rope.query_scale, layers=attention_layers),
            AttentionGate(config.hidden_size, config.num_attention_heads, attention_layers),
            BailingKda(config, config.kda_lower_bound),
            *deepseek_moe(config, Gating.SIGMOID),
            LayerClamps(config.num_hidden_layers, *limits, layers_from(config.dense_count)),
        )

    def replacement_table(self) -> Replacements:
        """The publisher's `attention` is transformers' `self_attn`."""
        table = merge(super().replacement_table())  # so that each entry is a tuple
        published = {}
        for key, names in table.items():
            published[key] = tuple(name.replace("self_attn.", "attention.") for name in names)
        return merge(published, table)

    def remarks(self) -> Iterator[Remark]:
        config = self.config
        if config.auto_map and config.normalises != (config.num_experts_per_tok > 1):
            yield Remark(
                f"norm_topk_prob is {config.normalises}, which transformers and the file follow, but the publisher's "
                "code normalises whenever num_experts_per_tok exceeds 1"
            )

    def repack(self, output: Output) -> Output:
        """The graph multiplies by attention's matrices directly, and applies no `.scale`."""
        takes_adapter = output.takes_adapter and not output.module.startswith("attn_")
        return replace(output, takes_adapter=takes_adapter, takes_scale=False)
