"""EAGLE-3: one Llama layer that drafts token by token, from three of the target's hidden states.

The layer sees each token's embedding beside a state: first the target's three, fused by `fc`, and then its own last
output. In llama.cpp, see `llama_model_eagle3`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from arch.base.component import Part
from arch.base.config import Count, DecoderConfig, Positions, aliased, unsupported
from arch.base.family import Family
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.scope import Scope
from arch.drafts.draft import Draft, DraftConfig, DraftDecoder, section_of, with_layer_keys
from arch.errors import ArchError
from arch.parts.attention import GroupedAttention
from arch.parts.mlp import DenseMlp
from arch.parts.rope import COMMON_KINDS, Rope

_STATES = 3
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


class Eagle3Config(DraftConfig):
    num_hidden_layers: Count = 1
    # vLLM and `speculators` name layers by their inputs. In `eagle_config`, SGLang and ModelOpt name their outputs.
    input_layers: list[Count] | None = aliased(None, _LAYER_IDS)
    output_layers: list[Count] | None = aliased(None, f"eagle_config.{_LAYER_IDS}")
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    norm_output: bool = False
    sliding_window: Positions | None = None
    use_sliding_window: bool = False
    layer_types: list[str] = []


@dataclass(frozen=True)
class FeatureFusion(Part):
    """The projection that fuses the target's three hidden states into one, and the layer's norm on that state."""

    config: Eagle3Config

    replacements = {"fc": "model.fc", "enc.output_norm": "model.input_norm", "attn_norm_2": "hidden_norm"}

    def metadata(self) -> Metadata:
        config = self.config
        return {
            "target_hidden_size": config.target_width,
            "norm_before_residual": config.norm_before_residual,
            "norm_before_fc": config.norm_before_fc,
        }

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        width = _STATES * self.config.target_width
        yield model.copy("fc.weight", Role.MLP, self.config.hidden_size, width)
        if self.config.norm_before_fc:
            yield model.copy("enc.output_norm.weight", Role.NORM, width)

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield layer.copy("attn_norm_2.weight", Role.NORM, self.config.hidden_size)


class PairAttention(GroupedAttention):
    """Queries, keys and values are made from an embedding and a state together."""

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if layer.has("attn_q_norm.weight"):
            raise ArchError(
                "this EAGLE-3 draft has Qwen3's layer, with q_norm and k_norm, and llama.cpp runs only Llama's. Use "
                "another draft for this target."
            )
        config = self.config
        doubled = config.model_copy(update={"hidden_size": 2 * config.hidden_size, "head_dim": config.head_size})
        outputs = GroupedAttention.layer_tensors(replace(self, config=doubled), layer, index)
        yield from (output for output in outputs if output.role is not Role.ATTENTION_OUTPUT)
        width = config.num_attention_heads * config.head_size
        yield layer.copy("attn_output.weight", Role.ATTENTION_OUTPUT, config.hidden_size, width)


class Eagle3(Draft[Eagle3Config]):
    gguf_architecture = "eagle3"
    config_type = Eagle3Config
    targets_with_last_output = ("gpt-oss",)
    required_settings = {
        **Draft.required_settings,
        "num_hidden_layers": 1,
        **dict.fromkeys(("fc_norm", "use_aux_norm", "use_mtp_layernorm", "parallel_drafting", "kv_lora_rank"), False),
        **dict.fromkeys(("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"), True),
    }

    @classmethod
    def of(cls, config: Mapping[str, Any], target: Family[DecoderConfig]) -> Self:
        section = section_of(config, "eagle_config")
        section[f"eagle_config.{_LAYER_IDS}"] = section.pop(_LAYER_IDS, None)
        keys = {"vocab_size": target.config.vocab_size, **with_layer_keys(config), **section}
        return cls(Eagle3Config.parse(keys), target)

    @property
    def target_layers(self) -> Sequence[int]:
        depth = self.target.config.num_hidden_layers
        named = self.config.input_layers or [layer + 1 for layer in self.config.output_layers or ()]
        if named and len(named) != _STATES:
            raise unsupported(_LAYER_IDS, named, f"llama.cpp reads exactly {_STATES} layers")
        return named or [2, depth // 2, depth - 3]

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            DraftDecoder(config),
            FeatureFusion(config),
            Rope(config, kinds=(*COMMON_KINDS, "llama3")),
            PairAttention(config, interleave=True),
            DenseMlp(config.hidden_size, config.intermediate_size),
        )

    def metadata(self) -> Metadata:
        return {"target_layers": self.target_layers}

    def remarks(self) -> Iterator[Remark]:
        yield from super().remarks()
        config = self.config
        if config.norm_output:
            yield Remark(
                "norm_output is true, but llama.cpp feeds the draft its own state from before the last norm: only the "
                "first token of each proposal is exact, so fewer may be accepted"
            )
        if config.sliding_window and (config.use_sliding_window or "sliding_attention" in config.layer_types):
            yield Remark(
                f"sliding_window is {config.sliding_window}, but llama.cpp has no window for EAGLE-3: in longer texts "
                "the draft proposes other tokens, so fewer may be accepted"
            )
