"""Xing 4.0: DeepSeek V3 with mHC, whose streams are averaged at the end. In llama.cpp, see `xing4-0.cpp`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import field_validator

from arch.base.component import Part
from arch.base.config import Count, Experts, Heads, Layers, Positive, VocabularySize, Width, aliased, unsupported
from arch.base.output import Remark
from arch.base.runtime import Runtime
from arch.families import listed
from arch.families.deepseek import DeepseekV3, DeepseekV3Config
from arch.parts.hyper_connections import Mhc, MhcConfig
from arch.parts.mla import Deepseek32Rope
from arch.parts.moe import EXPERT_COUNT_KEYS, SIGMOID_ROUTING

_PUBLISHED_CLAMP = 30.0
_PUBLISHED_EPSILON = 1e-6


class XingConfig(DeepseekV3Config, MhcConfig):
    """The defaults are those of the publisher's code."""

    vocab_size: VocabularySize = 131072
    hidden_size: Width = 3584
    intermediate_size: Width = 9216
    moe_intermediate_size: Width = 1024
    num_hidden_layers: Layers = 40
    num_attention_heads: Heads = 32
    n_routed_experts: Experts = aliased(64, *EXPERT_COUNT_KEYS)
    num_experts_per_tok: Experts = 4
    routed_scaling_factor: Positive = 2.0
    first_k_dense_replace: Count = 2
    # The limits on the logits of the matrix that mixes the streams. Null is no limit.
    mhc_h_res_clamp_min: float | None = -_PUBLISHED_CLAMP
    mhc_h_res_clamp_max: float | None = _PUBLISHED_CLAMP

    @field_validator("rope_scaling", "rope_parameters", mode="before")
    @classmethod
    def _rope_means_yarn(cls, section: Any) -> Any:
        """As in llama.cpp's converter, which also gives the original length this default."""
        if not isinstance(section, Mapping) or (section.get("rope_type") or section.get("type")) != "rope":
            return section
        return {"original_max_position_embeddings": 4096, **section, "type": "yarn", "rope_type": "yarn"}


class XingMhc(Mhc):
    """llama.cpp takes Sinkhorn's iteration from DeepSeek V4, which has no clamp, and adds epsilon to the softmax."""

    config: XingConfig

    replacements = {
        f"hc_{site}_{name}.weight": f"{site}_hc.hc_{name}"
        for site in ("attn", "ffn")
        for name in ("fn", "base", "scale")
    }

    def remarks(self) -> Iterator[Remark]:
        config = self.config
        for key, sign in (("mhc_h_res_clamp_min", -1), ("mhc_h_res_clamp_max", 1)):
            limit = getattr(config, key)
            if limit is not None and sign * limit < _PUBLISHED_CLAMP:
                yield Remark(f"{key} is {limit:g}, but llama.cpp does not clamp the logits of mHC's mixing matrix")
        if config.hc_eps > _PUBLISHED_EPSILON:
            yield Remark(f"hc_eps is {config.hc_eps:g}, and llama.cpp also adds it to mHC's mixing matrix")
        # Whether that matters under the published settings depends on the text, so no config or weight can tell.
        yield Remark(
            "llama.cpp ignores mhc_h_res_clamp_min and mhc_h_res_clamp_max, and adds hc_eps to mHC's mixing matrix. "
            "That changes the result only where the matrix's logits are extreme, which verify --logits shows",
            is_warning=False,
        )


@listed
class Xing(DeepseekV3):
    runtime = Runtime(
        in_b9222=False,
        adapters="without_head",
        reads_gating=True,
        unquantised_pattern="hc_",
        needed_keys=(
            *("attention.q_lora_rank", "expert_feed_forward_length", "expert_shared_count"),
            *("hyper_connection.count", "hyper_connection.epsilon", "hyper_connection.sinkhorn_iterations"),
        ),
    )
    own_model = "arch.modeling.xing:build"
    config_type = XingConfig
    config: XingConfig
    rope_type = Deepseek32Rope
    unread_settings = {**SIGMOID_ROUTING, "mhc_post_mult_value": 2.0}

    def parts(self) -> Sequence[Part]:
        config = self.config
        if not config.q_lora_rank:
            raise unsupported("q_lora_rank", config.q_lora_rank, "llama.cpp's xing4_0 needs a query LoRA")
        return *super().parts(), XingMhc(config, has_head=False)

    def remarks(self) -> Iterator[Remark]:
        groups, used = self.config.groups
        if used < groups:
            yield Remark(
                f"n_group and topk_group keep a token to {used} of {groups} groups of experts. The file does so, as "
                "vLLM does, but the publisher's code may not. To route over all experts, set both to 1"
            )
