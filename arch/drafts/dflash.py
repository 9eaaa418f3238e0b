"""DFlash: a few Qwen3 layers that draft a whole block of tokens at once. DFlash 2 and DSpark add parts to it.

The block is the last accepted token, called the anchor, and then mask tokens. It attends to itself, and to keys and
values that each layer makes from the target's hidden states. In llama.cpp, see `llama_model_dflash`.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from gguf import Keys
from pydantic import Field

from arch.base.component import Part, keys_of
from arch.base.config import (
    Count,
    DecoderConfig,
    NonNegative,
    Positions,
    Positive,
    Width,
    aliased,
    missing,
    unsupported,
)
from arch.base.family import Family
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.scope import Scope
from arch.drafts import DFLASH2, DSPARK
from arch.drafts.draft import Draft, DraftConfig, DraftDecoder, section_of, with_layer_keys
from arch.parts.attention import GroupedAttention
from arch.parts.mlp import DenseMlp
from arch.parts.rope import COMMON_KINDS, PartialRope, Rope
from arch.parts.swa import MixedSwaConfig, Swa
from arch.repack import Concat, Constant, Repacker, evens_then_odds, reorder_heads, zeros

_STAND_IN_RANK = 2  # of the Markov head that is written for a draft which has none
# Keys of `dflash_config` that steer training, or say what the tensors show.
_HARMLESS_KEYS = (
    *("confidence_head_alpha", "enable_confidence_head", "use_confidence_head", "attention_sink_bias"),
    *("num_anchors", "loss_decay_gamma", "use_aux_hidden_state"),
)


class DFlashConfig(DraftConfig, MixedSwaConfig):
    block_size: Annotated[Width, Field(gt=1)] = 16
    mask_token_id: Annotated[int, Field(ge=0)]
    # DFlash's authors name layers by their outputs, where -1 is the embedding. `speculators` names their inputs.
    target_layer_ids: list[Annotated[int, Field(ge=-1)]] | None = None
    aux_hidden_state_layer_ids: list[Count] | None = None
    # Whether the anchor's place predicts a token too, so that each place predicts the next one's.
    sample_from_anchor: bool = aliased(False, "sample_from_anchor", "shift_label")
    projector_type: str | None = None

    causal: bool | None = None
    sliding_window_non_causal: bool = False
    full_attention_causal: bool = False
    sliding_window: Positions | None = aliased(None, "swa_window_size", "sliding_window")
    use_sliding_window: bool | None = None
    use_swa: bool = False
    attention_mode: str = "gqa"
    rope_is_neox_style: bool = True
    attention_value_scale: Positive | None = None
    input_embedding_scale: Positive | None = None
    output_multiplier: Positive = 1.0
    final_logit_softcapping: NonNegative | None = None

    markov_rank: Count = 0
    markov_head_type: str = "vanilla"
    confidence_head_with_markov: bool = True

    conv_kernel_size: Count = 0
    conv_group_size: Count = 0
    selector_rank: Count = 0
    selector_top_k: Count = 0

    @property
    def sliding_layers(self) -> Sequence[int]:
        listed = super().sliding_layers
        return range(self.num_hidden_layers) if self.use_swa and not listed else listed

    def sliding_by_default(self) -> Sequence[int]:
        return super().sliding_by_default() if self.use_sliding_window else ()

    @property
    def window(self) -> int | None:
        return None if self.use_sliding_window is False and not self.use_swa else self.sliding_window

    @property
    def causal_layers(self) -> list[bool]:
        """For each layer, whether a token sees only the block's earlier tokens. By default, listed sliding ones do."""
        if self.causal is not None:
            return [self.causal] * self.num_hidden_layers
        sliding = super().sliding_layers
        return [
            not self.sliding_window_non_causal if index in sliding else self.full_attention_causal
            for index in range(self.num_hidden_layers)
        ]


@dataclass(frozen=True)
class ContextFusion(Part):
    """The projection and the norm that fuse several of the target's hidden states into one."""

    hidden: int
    states: int

    replacements = {"fc": "model.fc", "enc.output_norm": "model.hidden_norm"}

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        yield model.copy("fc.weight", Role.MLP, self.hidden, self.states * self.hidden)
        yield model.copy("enc.output_norm.weight", Role.NORM, self.hidden)


@dataclass(frozen=True, kw_only=True)
class BlockAttention(GroupedAttention):
    """Qwen3's attention, with sinks if the checkpoint has them."""

    paired_dimensions: int  # how many the checkpoint rotates as adjacent pairs. llama.cpp rotates halves.

    replacements = {**GroupedAttention.replacements, "attn_sinks.weight": "self_attn.attention_sink_bias"}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield from super().layer_tensors(layer, index)
        if layer.has("attn_sinks.weight"):
            yield layer.copy("attn_sinks.weight", Role.BIAS, self.config.num_attention_heads)

    def _rotated(self, output: Output) -> Output:
        if not self.paired_dimensions:
            return output
        order = [*evens_then_odds(self.paired_dimensions), *range(self.paired_dimensions, self.config.head_size)]
        return replace(output, repacker=reorder_heads(output.repacker, order))


@dataclass(frozen=True)
class MarkovHead(Part):
    """DSpark's heads: a low-rank bias on each token's logits from the token before, and a confidence in each token.

    In llama.cpp, see `build_dspark_markov_head`.
    """

    config: DFlashConfig

    replacements = {
        "markov_w1": "model.markov_head.markov_w1",
        "markov_w2": "model.markov_head.markov_w2",
        "conf_proj": "model.confidence_head.proj",
    }

    def __post_init__(self) -> None:
        config = self.config
        if config.markov_rank and config.markov_head_type != "vanilla":
            raise unsupported("markov_head_type", config.markov_head_type, "llama.cpp runs only 'vanilla' here")
        for key, neutral in {"output_multiplier": 1, "final_logit_softcapping": 0, "conv_kernel_size": 0}.items():
            if (value := getattr(config, key)) not in (None, neutral):
                raise unsupported(key, value, "llama.cpp does not apply it with markov_rank or sample_from_anchor")

    def metadata(self) -> Metadata:
        return {"sample_from_anchor": self.config.sample_from_anchor}

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        config, rank = self.config, self.config.markov_rank
        if rank:
            yield model.copy("markov_w1.weight", Role.MLP, config.vocab_size, rank)
            yield model.copy("markov_w2.weight", Role.MLP, config.head_rows, rank)
        else:
            # llama.cpp predicts at the anchor only with this head. These cancel, where zeros would look unwritten.
            yield model.output("markov_w1.weight", Role.CONSTANT, Constant((1.0, 1.0), (config.vocab_size,)))
            yield model.output("markov_w2.weight", Role.CONSTANT, Constant((1.0, -1.0), (config.head_rows,)))
        if model.has("conf_proj.weight"):
            markov_inputs = rank if config.confidence_head_with_markov else 0
            weight: Repacker = model.source("conf_proj.weight", 1, config.hidden_size + markov_inputs)
            if not markov_inputs:  # llama.cpp always feeds it the Markov head's embedding too
                weight = Concat((weight, zeros(1, rank or _STAND_IN_RANK)), axis=1)
            yield model.output("conf_proj.weight", Role.CONSTANT, weight)
            if model.has("conf_proj.bias"):
                yield model.copy("conf_proj.bias", Role.BIAS, 1)


@dataclass(frozen=True)
class CandidateSelector(Part):
    """DFlash 2's parts: short convolutions around attention and the MLP, and a choice among each place's best tokens.

    In llama.cpp, see `build_dflash2_conv` and `build_dflash2_selector`.
    """

    config: DFlashConfig

    keys = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
    replacements = {
        "attn_conv_base": "attention_conv.base_kernel",
        "attn_conv_proj": "attention_conv.kernel_projection",
        "ffn_conv_base": "mlp_conv.base_kernel",
        "ffn_conv_proj": "mlp_conv.kernel_projection",
        "selector_hidden": "model.candidate_selector.hidden_projection",
        "selector_predecessor.weight": (
            "model.candidate_selector.predecessor_codebook",
            "model.candidate_selector.predecessor_codebook.weight",
        ),
        "selector_successor.weight": (
            "model.candidate_selector.successor_codebook",
            "model.candidate_selector.successor_codebook.weight",
        ),
    }

    def __post_init__(self) -> None:
        config = self.config
        if absent := [key for key in self.keys if not getattr(config, key)]:
            raise missing(absent[0])
        if config.hidden_size % config.conv_group_size:
            raise unsupported("conv_group_size", config.conv_group_size, "it must divide hidden_size")
        if config.selector_top_k * (config.selector_top_k + 1) > config.hidden_size:
            raise unsupported("selector_top_k", config.selector_top_k, "llama.cpp needs k * (k + 1) <= hidden_size")

    def metadata(self) -> Metadata:
        return {key: getattr(self.config, key) for key in self.keys}

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        config = self.config
        for side in ("predecessor", "successor"):
            yield model.copy(f"selector_{side}.weight", Role.MLP, config.vocab_size, config.selector_rank)
        yield model.copy("selector_hidden.weight", Role.MLP, config.selector_rank, config.hidden_size)

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        hidden, taps = self.config.hidden_size, self.config.conv_kernel_size
        groups = hidden // self.config.conv_group_size
        for module in ("attn", "ffn"):
            yield layer.copy(f"{module}_conv_base", Role.CONSTANT, 2, taps, hidden)
            yield layer.copy(f"{module}_conv_proj.weight", Role.MLP, 2 * taps * groups, hidden)


def _unknown_key_remarks(section: Mapping[str, Any]) -> Iterator[Remark]:
    for key in sorted(section.keys() - {*DFlashConfig.known_keys(), *_HARMLESS_KEYS}):
        if section[key]:
            yield Remark(
                f"dflash_config.{key:.60} is not known, so the file may propose other tokens than the checkpoint"
            )


class DFlash(Draft[DFlashConfig]):
    gguf_architecture = "dflash"
    config_type = DFlashConfig
    targets_with_last_output = ("deepseek4", "mimo2", "minimax-m3", "mistral-large4", "nemotron_h", "nemotron_h_moe")
    required_settings = {**Draft.required_settings, "attention_mode": "gqa", "kv_lora_rank": None}

    @classmethod
    def of(cls, config: Mapping[str, Any], target: Family[DecoderConfig], method: str) -> Self:
        section = section_of(config, "dflash_config")
        keys = {"vocab_size": target.config.vocab_size, **with_layer_keys(config), **section}
        if (is_causal := keys.pop("is_causal", None)) is not None:
            keys["causal"] = is_causal
        is_speculators = "transformer_layer_config" in config or "aux_hidden_state_layer_ids" in config
        remarks = list(_unknown_key_remarks(section))
        if method == DSPARK or keys.get("projector_type") == "dspark":
            keys.setdefault("markov_rank", 256)
            keys.setdefault("shift_label", not keys.get("dspark_bonus_anchor", is_speculators))
        elif target.gguf_architecture == "gemma4" and not is_speculators and not keys.get("input_embedding_scale"):
            keys["input_embedding_scale"] = target.config.hidden_size**0.5
            remarks.append(Remark("the draft scales the embedding that it borrows, as Gemma does", is_warning=False))
        if method == DFLASH2 and not keys.get("conv_kernel_size"):
            raise missing("conv_kernel_size")
        draft = cls(DFlashConfig.parse(keys), target)
        draft.config_remarks += tuple(remarks)
        return draft

    def __init__(self, config: DFlashConfig, target: Family[DecoderConfig]) -> None:
        if config.target_width != config.hidden_size:
            raise unsupported("target_hidden_size", config.target_width, "llama.cpp needs the draft's hidden_size")
        if config.projector_type not in (None, "dspark"):
            raise unsupported("projector_type", config.projector_type, "llama.cpp has no such head")
        if config.mask_token_id >= config.vocab_size:
            raise unsupported("mask_token_id", config.mask_token_id, f"vocab_size is only {config.vocab_size}")
        super().__init__(config, target)
        self._has_mrope = f"{target.key_prefix}.rope.dimension_sections" in keys_of(target)

    @property
    def target_layers(self) -> Sequence[int]:
        config = self.config
        if layers := config.aux_hidden_state_layer_ids or [layer + 1 for layer in config.target_layer_ids or ()]:
            return layers
        raise missing("target_layer_ids")

    @property
    def _rope(self) -> Rope:
        # llama.cpp passes over rope_freqs under M-RoPE.
        return PartialRope(self.config, kinds=COMMON_KINDS if self._has_mrope else (*COMMON_KINDS, "llama3"))

    def parts(self) -> Sequence[Part]:
        config, rope = self.config, self._rope
        paired = 0 if config.rope_is_neox_style else rope.dimensions
        parts = [
            DraftDecoder(config),
            ContextFusion(config.hidden_size, len(self.target_layers)),
            rope,
            BlockAttention(config, qk_norm="per_head", paired_dimensions=paired),
            Swa(config, is_optional=True),
            DenseMlp(config.hidden_size, config.intermediate_size),
        ]
        if config.markov_rank or config.sample_from_anchor:
            parts.append(MarkovHead(config))
        elif config.conv_kernel_size:
            parts.append(CandidateSelector(config))
        return parts

    def metadata(self) -> Metadata:
        config = self.config
        optional = {
            "embedding_scale": config.input_embedding_scale,
            "attention.value_scale": config.attention_value_scale,
            "logit_scale": None if config.output_multiplier == 1 else config.output_multiplier,
            "final_logit_softcapping": config.final_logit_softcapping,
        }
        keys: Metadata = {
            "target_layers": self.target_layers,
            "block_size": config.block_size,
            "attention.causal": all(config.causal_layers),
            **{key: value for key, value in optional.items() if value},
        }
        if self._has_mrope:  # so that it can follow the target's positions past an image. It rotates by time alone.
            keys["rope.dimension_sections"] = [self._rope.dimensions // 2, 0, 0, 0]
        return keys

    def tokenizer_keys(self) -> Metadata:
        return {Keys.Tokenizer.MASK_ID: self.config.mask_token_id}

    def tensor_keys(self, names: Collection[str]) -> Metadata:
        return {"dflash.has_confidence_head": "conf_proj.weight" in names} if "markov_w1.weight" in names else {}

    def remarks(self) -> Iterator[Remark]:
        yield from super().remarks()
        if len(set(self.config.causal_layers)) > 1:
            yield Remark(
                "of the layer_types, only some are causal within a block, but llama.cpp has one rule for all: none is "
                "causal in the file, so it proposes other tokens, and fewer may be accepted"
            )
