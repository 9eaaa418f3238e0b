"""Step 3.5 and 3.7: gated attention, with more heads in the sliding layers, and clamps in some MLPs."""

from collections.abc import Iterator, Sequence

from arch.base.component import Part
from arch.base.family import Family
from arch.base.output import Output, Remark, Role
from arch.base.runtime import Runtime
from arch.parts.attention import GroupedAttention, LayerwiseAttention
from arch.parts.clamps import LayerClamps
from arch.parts.decoder import Decoder
from arch.parts.expert_layers import expert_layers
from arch.parts.experts import expert_names
from arch.parts.layers import EVERY_LAYER
from arch.parts.mlp import PROJECTIONS, mlp_names
from arch.parts.step_config import StepConfig
from arch.parts.step_rope import StepRope
from arch.parts.window import WINDOW_KEYS, SlidingWindow


class Step(Family[StepConfig]):
    architectures = ["Step3p7ForConditionalGeneration", "Step3p5ForCausalLM"]
    model_types = ["step3p7", "step3p5"]
    gguf_architecture = "step35"
    runtime = Runtime(in_b9222=True, in_ollama="absent", adapters="with_head", needed_keys=WINDOW_KEYS)
    config_type = StepConfig
    required_settings = {"attention_bias": False, "mlp_bias": False}
    unread_settings = {
        **dict.fromkeys(("use_moe", "use_moe_router_bias", "norm_expert_weight"), True),
        **dict.fromkeys(("use_qk_norm", "use_head_wise_attn_gate", "zero_centered"), True),
        "hidden_act": "silu",
        "moe_router_activation": "sigmoid",
        "att_impl_type": "GQA",
        "sink": False,
        "use_rope_layers": [],
    }
    replacements = {
        "ffn_gate_inp": "moe.gate",
        "exp_probs_b.bias": "moe.router_bias",
        **expert_names("moe"),
        **{f"ffn_{projection}_exps.weight": f"moe.{projection}_proj.weight" for projection in PROJECTIONS},
        **mlp_names("share_expert", "_shexp"),
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        key = "attention_other_setting / num_sliding_attention_heads / per_layer_config"
        return (
            Decoder(config, activations=(config.hidden_act,), needs_head=True),
            StepRope(config),
            LayerwiseAttention(
                GroupedAttention(config, qk_norm="per_head"), *config.head_counts(), key, gates_per_head=1
            ),
            SlidingWindow(config),
            *expert_layers(
                config, scale=config.moe_router_scaling_factor, shared_width=config.share_expert_dim, dense_first=False
            ),
            LayerClamps(config.num_hidden_layers, config.swiglu_limits, config.swiglu_limits_shared, EVERY_LAYER),
        )

    def repack(self, output: Output) -> Output:
        if output.role is not Role.NORM:
            return output
        norm = output.plus_one()
        if output.module != "attn_q_norm":
            return norm
        # The runtime scales scores by the head size.
        config = self.config
        query_scale = (config.head_dim / (config.query_pre_attn_scalar or config.head_dim)) ** 0.5
        return norm.scaled(query_scale)

    def remarks(self) -> Iterator[Remark]:
        return self.config.sliding_head_remarks()


FAMILIES = (Step,)
