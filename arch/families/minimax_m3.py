"""MiniMax-M3: grouped attention to blocks that an indexer picks, and gpt-oss's activation."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from gguf import ExpertGatingFuncType as Gating

from arch.base.component import Keys, Part
from arch.base.config import Experts, Heads, Layers, Positions, Positive, VocabularySize, Width, aliased
from arch.base.family import Family
from arch.base.output import Output, Remark, Role
from arch.base.runtime import Runtime
from arch.base.scope import Inventory, merge
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.experts import MIXTRAL_NAMES, RoutedExperts
from arch.parts.group_indexer import GroupIndexer, GroupIndexerConfig
from arch.parts.layers import layers_from, leading_count
from arch.parts.mlp import DenseMlp, mlp_names
from arch.parts.padded_experts import PaddedSharedExperts
from arch.parts.rope import PartialRope
from arch.parts.routing import Routing
from arch.repack import Repacker, Source


class MiniMaxM3Config(GroupIndexerConfig):
    vocab_size: VocabularySize = 200064
    hidden_size: Width = 6144
    intermediate_size: Width = 3072  # of an expert
    dense_intermediate_size: Width = 12288
    shared_intermediate_size: Width = 3072
    num_hidden_layers: Layers = 60
    num_attention_heads: Heads = 64
    num_key_value_heads: Heads | None = 4
    head_dim: Width = 128
    max_position_embeddings: Positions = 524288
    rope_theta: Positive = 5e6
    rotary_dim: Width = 64
    num_local_experts: Experts = aliased(128, "num_experts", "num_local_experts")
    num_experts_per_tok: Experts = 4
    routed_scaling_factor: Positive = 2.0
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_layer_freq: list[bool] | None = None

    @property
    def dense_layers(self) -> int:
        if (kinds := self.mlp_layer_types) is not None:
            is_dense = [kind == "dense" for kind in self.per_layer("mlp_layer_types", kinds)]
            return leading_count(is_dense, "mlp_layer_types", kinds)
        flags = self.per_layer("moe_layer_freq", self.moe_layer_freq or [True] * self.num_hidden_layers)
        return leading_count([not flag for flag in flags], "moe_layer_freq", list(map(int, flags)))


class MiniMaxM3(Family[MiniMaxM3Config]):
    architectures = [
        "MiniMaxM3SparseForConditionalGeneration",
        "MiniMaxM3SparseForCausalLM",
        "MiniMaxM3VLForCausalLM",
    ]
    model_types = ["minimax_m3_vl", "minimax_m3_vl_text", "minimax_m3"]
    gguf_architecture = "minimax-m3"
    runtime = Runtime(in_b9222=False, adapters="with_head", reads_gating=True, varying_tensors=("indexer",))
    config_type = MiniMaxM3Config
    required_settings = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}
    unread_settings = {
        **dict.fromkeys(("use_gemma_norm", "use_qk_norm", "use_routing_bias", "norm_topk_prob"), True),
        **dict.fromkeys(("attention_output_gate", "attention_bias"), False),
        "qk_norm_type": "per_head",
        "scoring_func": "sigmoid",
        "n_shared_experts": 1,
    }
    replacements = merge(
        MIXTRAL_NAMES,
        mlp_names("block_sparse_moe.shared_experts", "_shexp"),
        {"exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias"},
    )

    def parts(self) -> Sequence[Part]:
        config = self.config
        rope = PartialRope(config)
        hidden, width, dense = config.hidden_size, config.intermediate_size, config.dense_layers
        experts = RoutedExperts(hidden, width, config.num_local_experts, config.num_experts_per_tok, layers_from(dense))
        return (
            Decoder(config, activations=("swigluoai", "silu"), needs_head=True),  # transformers saves it as silu
            rope,
            GroupedAttention(config, qk_norm="per_head"),
            GroupIndexer(config, rope.dimensions),
            DenseMlp(hidden, config.dense_intermediate_size, range(dense)),
            experts,
            Routing(experts, Gating.SIGMOID, normalise=True, scale=config.routed_scaling_factor, has_bias=True),
            PaddedSharedExperts(hidden, config.shared_intermediate_size, experts.layers, routed_width=width),
            Keys({"leading_dense_block_count": dense, "feed_forward_length": config.dense_intermediate_size}),
        )

    def remarks(self) -> Iterator[Remark]:
        given, rotated = self.config.rotary_dim, PartialRope(self.config).dimensions
        # transformers saves its default even where heads are narrower.
        if given != rotated and given < self.config.head_dim:
            yield Remark(f"rotary_dim is {given}, but transformers and the file go by partial_rotary_factor: {rotated}")

    def restore(self, inventory: Inventory) -> Mapping[str, Repacker]:
        """In memory, the dense and the shared MLPs have gate and up in one matrix."""
        fused_names = ("mlp.gate_up_proj.weight", "shared_experts.gate_up_proj.weight")
        restored = {}
        for name, shape in inventory.items():
            if name.endswith(fused_names) and len(shape) == 2:
                fused, width = Source(name, shape), shape[0] // 2
                restored[name.replace("gate_up", "gate")] = fused.slice(0, 0, width)
                restored[name.replace("gate_up", "up")] = fused.slice(0, width, 2 * width)
        return restored

    def repack(self, output: Output) -> Output:
        return output.plus_one() if output.role is Role.NORM else output


FAMILIES = (MiniMaxM3,)
