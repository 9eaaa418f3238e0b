"""DBRX: LayerNorm, one clamped projection for queries, keys and values, and all experts in three flat matrices."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import AliasChoices, AliasPath, Field

from arch.base.component import Part
from arch.base.config import DecoderConfig, Experts, Heads, Layers, Positions, Positive, Width, aliased
from arch.base.family import Family
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope, merge
from arch.families import listed
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.mlp import PROJECTIONS
from arch.parts.moe import RoutedExperts, expert_names, has_linear_layers
from arch.parts.rope import Rope
from arch.repack import Repacker

_EPSILON = 1e-5  # PyTorch's default, which no key changes
_MATRICES = {"gate": "w1", "up": "v1", "down": "w2"}
# Beside the usual names, the linear layers of re-saved checkpoints and of ModelOpt.
_LINEAR_LAYERS = {
    f"ffn_{projection}_exp": (f"ffn.experts.mlp_experts.{{}}.{matrix}", f"ffn.experts.mlp.{matrix}_linear.{{}}")
    for projection, matrix in _MATRICES.items()
}


def _nested(default: Any, path: str) -> Any:
    return Field(default, validation_alias=AliasChoices(AliasPath(*path.split("."))))


class DbrxConfig(DecoderConfig):
    hidden_size: Width = aliased(2048, "hidden_size", "d_model")
    num_hidden_layers: Layers = aliased(24, "num_hidden_layers", "n_layers")
    num_attention_heads: Heads = aliased(16, "num_attention_heads", "n_heads")
    max_position_embeddings: Positions = aliased(2048, "max_position_embeddings", "max_seq_len")
    num_key_value_heads: Heads | None = _nested(1, "attn_config.kv_n_heads")
    clip_qkv: Positive | None = _nested(None, "attn_config.clip_qkv")
    trained_theta: Positive | None = _nested(None, "attn_config.rope_theta")
    intermediate_size: Width = _nested(3584, "ffn_config.ffn_hidden_size")
    hidden_act: str = _nested("silu", "ffn_config.ffn_act_fn.name")
    moe_num_experts: Experts = _nested(4, "ffn_config.moe_num_experts")
    moe_top_k: Experts = _nested(1, "ffn_config.moe_top_k")
    moe_normalize_expert_weights: float | None = _nested(1.0, "ffn_config.moe_normalize_expert_weights")

    ignores_rotary_fraction = True


class DbrxRope(Rope):
    """The publisher's base is in attn_config, where transformers 5 no longer reads it."""

    config: DbrxConfig

    @property
    def _given_theta(self) -> float:
        is_given = self.section.rope_theta or "rope_theta" in self.config.model_fields_set
        if self.config.trained_theta and not is_given:
            return self.config.trained_theta
        return super()._given_theta

    def remarks(self) -> Iterator[Remark]:
        yield from super().remarks()
        trained, in_transformers = self.config.trained_theta, super()._given_theta
        if trained not in (None, in_transformers):
            yield Remark(
                f"attn_config.rope_theta is {trained:g}, but transformers 5 ignores it and takes {in_transformers:g}. "
                f"The file has {self.theta:g}; to choose for both, set rope_parameters.rope_theta."
            )


class FusedAttention(GroupedAttention):
    adapted = scaled = ("attn_qkv", "attn_output")

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        hidden, kv_width = self.config.hidden_size, self.config.kv_heads * self.config.head_size
        yield layer.copy("attn_qkv.weight", Role.ATTENTION_VALUE, hidden + 2 * kv_width, hidden)
        yield layer.copy("attn_output.weight", Role.ATTENTION_OUTPUT, hidden, hidden)


class FlatExperts(RoutedExperts):
    scaled = ()
    replacements = dict(merge(_LINEAR_LAYERS, expert_names("ffn")))

    def _projection(self, layer: Scope, projection: str) -> Repacker:
        if has_linear_layers(layer, *PROJECTIONS, "gate_up"):
            return super()._projection(layer, projection)
        flat = layer.source(f"ffn_{projection}_exps.weight", self.count * self.width, self.hidden)
        stacked = flat.reshape(self.count, self.width, self.hidden)
        return stacked.transpose() if projection == "down" else stacked


@listed
class Dbrx(Family[DbrxConfig]):
    runtime = Runtime(
        in_b9222=True,
        in_ollama="proven",
        adapters="with_head",
        needed_keys=("attention.layer_norm_epsilon", "attention.clamp_kqv"),
        unread_keys=("attention.layer_norm_rms_epsilon",),
    )
    config_type = DbrxConfig
    required_settings = {"moe_normalize_expert_weights": 1}

    layer_prefix = "model.blocks.{}."
    replacements = {
        "token_embd": "model.wte",
        "output_norm": "model.norm_f",
        "attn_norm": "norm_attn_norm.norm_1",
        "attn_qkv": "norm_attn_norm.attn.Wqkv",
        "attn_output": "norm_attn_norm.attn.out_proj",
        "attn_output_norm": "norm_attn_norm.norm_2",
        "ffn_gate_inp": "ffn.router.layer",
        **{f"ffn_{projection}_exps.weight": f"ffn.experts.mlp.{matrix}" for projection, matrix in _MATRICES.items()},
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            Decoder(config, ffn_norm="attn_output_norm", needs_head=True),
            DbrxRope(config),
            FusedAttention(config, square=True),
            FlatExperts(config.hidden_size, config.intermediate_size, config.moe_num_experts, config.moe_top_k),
        )

    def transformers_settings(self) -> Mapping[str, object]:
        return {"rope_theta": DbrxRope(self.config).theta}

    def metadata(self) -> Metadata:
        return {"attention.layer_norm_epsilon": _EPSILON, "attention.clamp_kqv": self.config.clip_qkv or 0.0}
