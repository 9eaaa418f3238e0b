"""Clover: Qwen3.5 MoE, trained further to write blocks of tokens by diffusion. llama.cpp runs only its causal pass.

transformers has no class for it, so keys and defaults are those of the publisher's code.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

from pydantic import Field

from arch.base.component import Part
from arch.base.config import Positions, RopeSection
from arch.base.family import MtpLayout
from arch.base.output import Metadata, Remark
from arch.base.runtime import Runtime
from arch.families import listed
from arch.families.qwen import SharedExpertGate
from arch.families.qwen_hybrid import Qwen3Next, Qwen35MoeConfig
from arch.parts.gdn import TiledGdn
from arch.parts.mlp import SharedExperts
from arch.parts.rope import PartialRope

_DIFFUSION_TENSORS = r".*\.linear_attn\.(conv_right_weight|bd_softmax_(logit_scale|history_bias|history_c))"
_NEEDED_KEYS = (
    *("expert_feed_forward_length", "expert_shared_count"),
    *("ssm.conv_kernel", "ssm.inner_size", "ssm.state_size", "ssm.time_step_rank", "ssm.group_count"),
)


class CloverConfig(Qwen35MoeConfig):
    max_position_embeddings: Positions = 131072
    rope_parameters: RopeSection = Field(default_factory=lambda: RopeSection(rope_theta=1e7))
    num_shared_experts: Literal[0, 1] = 1


class CloverRope(PartialRope):
    """Of the RoPE section, the publisher's code reads only the base."""

    def remarks(self) -> Iterator[Remark]:
        yield from super().remarks()
        ignored = "which the file follows and the publisher's code ignores"
        if self.kind != "default":
            yield Remark(f"{self.key}.rope_type is {self.kind}, {ignored}")
        if self.rotary_fraction != self.config.rotary_fraction:
            yield Remark(f"{self.key}.partial_rotary_factor is {self.rotary_fraction:g}, {ignored}")


class CloverGdn(TiledGdn):
    def remarks(self) -> Iterator[Remark]:
        """This graph normalises queries and keys with the model's own epsilon, whatever rms_norm_eps is."""
        return iter(())


@listed
class Clover(Qwen3Next):
    runtime = Runtime(in_b9222=False, adapters="with_head", needed_keys=_NEEDED_KEYS)
    config_type = CloverConfig  # type: ignore[assignment]  # its rope_parameters are never None
    config: CloverConfig
    own_model = "arch.modeling.clover:build"
    required_settings = {"attention_bias": False, "attn_output_gate": True}
    unread_settings = {"norm_topk_prob": True}
    rope_type = CloverRope
    gdn_type = CloverGdn

    def parts(self) -> Sequence[Part]:
        absent = () if self.config.num_shared_experts else (SharedExperts, SharedExpertGate)
        return [part for part in super().parts() if not isinstance(part, absent)]

    def metadata(self) -> Metadata:
        return {
            "expert_shared_count": self.config.num_shared_experts,
            "feed_forward_length": self.config.moe_intermediate_size,  # the config has no dense width
        }

    def remarks(self) -> Iterable[Remark]:
        text = "llama.cpp has no block diffusion for Clover: the file holds its causal pass, and writes token by token"
        return [Remark(text, is_warning=False)]

    def ignored(self) -> Mapping[str, str]:
        return {_DIFFUSION_TENSORS: "only block diffusion uses them"}

    def mtp_layout(self) -> MtpLayout | None:
        return None
