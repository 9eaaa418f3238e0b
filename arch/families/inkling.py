"""Inkling 2: relative attention, AttnRes and a padded vocabulary. Its smaller form loops over a core of layers."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Literal

from gguf import ExpertGatingFuncType as Gating
from pydantic import ConfigDict, Field

from arch.base.component import Keys, Part
from arch.base.config import (
    MAX_LAYERS,
    Count,
    DecoderConfig,
    Experts,
    Heads,
    Layers,
    NonNegative,
    Positions,
    Positive,
    Section,
    VocabularySize,
    Width,
    aliased,
    differing_settings,
    unsupported,
)
from arch.base.family import Family
from arch.base.memory import BATCH, F32, Memory, padded
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.runtime import Runtime
from arch.base.scope import Inventory, Scope
from arch.families import listed
from arch.parts.attn_res import PlainAttnRes
from arch.parts.decoder import Decoder
from arch.parts.moe import FusedExperts, Routing
from arch.parts.rope import NoRope
from arch.repack import Concat, Repacker, Source, evens_then_odds, zeros

_HEAD_NAMES = ("lm_head.weight", "model.unembed.weight")
_FULL_EVERY = 6
_PUBLISHED_ATTN_RES = re.compile(r"model\.attn_res\.(attn|mlp)_queries\.(\d{1,9})")

# The publisher's own code has these switches. transformers behaves by these values.
_SWITCHES = {
    **dict.fromkeys(("q_bias", "o_bias", "pre_norm_pre_affine", "final_norm_pre_affine"), False),
    **dict.fromkeys(("use_value_norm_no_gamma", "attn_res_normalize_values", "use_gate_bias"), True),
    "n_shared_experts": 0,
}

# The loop's gates, by the GGUF name of what is gated: transformers' name, and the publisher's.
_GATES = {"q": ("q", "attn"), "k": ("k", "k"), "v": ("v", "v"), "ffn": ("mlp", "mlp")}
_MATRICES = {"down": "down_proj", "gain": "message_gate_proj", "forget": "forget_gate_proj"}
_MESSAGE_QUERIES = "model.message_input.query"
_PUBLISHED_MESSAGE_QUERIES = ("model.middle_cycle_cross_pass_queries", "model.middle_cycle_cross_pass_kv_queries")
_GATE_EPSILON = 1e-6
_FLAT_KEYS = {
    "core_start": "loop_layer_index_start",
    "core_end": "loop_layer_index_end",
    "num_passes": "loop_num_passes",
    "gate_rank": "loop_gate_rank",
}


@dataclass(frozen=True)
class PaddedDecoder(Decoder):
    """The embedding has more rows than there are tokens, and a norm of its own.

    The head is never tied, and the norms before attention are left to the attention.
    """

    replacements = {
        "token_embd": ("model.embed_tokens", "model.embed"),
        "token_embd_norm": ("model.embed_tokens.embed_norm", "model.embed_norm"),
        "output_norm": "model.norm",
        "output.weight": _HEAD_NAMES,
        "ffn_norm": ("post_attention_layernorm", "mlp_norm"),
    }

    def __post_init__(self) -> None:
        config = self.config
        if config.token_count > config.vocab_size:
            raise unsupported("unpadded_vocab_size", config.token_count, f"vocab_size is only {config.vocab_size}")

    def metadata(self) -> Metadata:
        return super().metadata() | {"vocab_size_unpadded": self.config.token_count}

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        rows, tokens, hidden = self.config.vocab_size, self.config.token_count, self.config.hidden_size
        yield model.copy("token_embd.weight", Role.EMBEDDING, rows, hidden)
        yield model.copy("token_embd_norm.weight", Role.NORM, hidden)
        yield model.copy("output_norm.weight", Role.NORM, hidden)
        head: Repacker = model.source("output.weight", tokens, hidden)
        if rows > tokens:
            head = Concat((head, zeros(rows - tokens, hidden)))
        yield model.output("output.weight", Role.OUTPUT, head)

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield layer.copy("ffn_norm.weight", Role.NORM, self.config.hidden_size)


def _unpadded_head(tokens: int, inventory: Inventory) -> dict[str, Repacker]:
    """transformers drops the head's padding as it loads, so adapters do not have it."""
    restored: dict[str, Repacker] = {}
    for name in _HEAD_NAMES:
        shape = inventory.get(name, ())
        if len(shape) == 2 and shape[0] > tokens:
            restored[name] = Source(name, shape).slice(0, 0, tokens)
    return restored


class Inkling2Config(DecoderConfig):
    """The defaults are Inkling 2's."""

    num_attention_heads: Heads = 48
    num_key_value_heads: Heads = 8
    head_dim: Width = 128
    swa_num_attention_heads: Heads = 48
    swa_num_key_value_heads: Heads = 8
    swa_head_dim: Width = 128
    layer_types: list[Literal["hybrid", "hybrid_sliding"]] | None = None
    local_layer_ids: list[Count] | None = None
    sliding_window_size: Width = aliased(1024, "sliding_window", "sliding_window_size")
    d_rel: Width = 16
    rel_extent: Width = 1024
    log_scaling_n_floor: Positions = 128000
    log_scaling_alpha: NonNegative = 0.1
    qk_l2_clip_threshold: Positive = 22.627416997969522
    rel_l2_clip_threshold: Positive = 8.0
    # llama.cpp runs no others.
    conv_kernel_size: Annotated[int, Field(ge=2, le=64)] = aliased(4, "sconv_kernel_size", "conv_kernel_size")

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


@dataclass(frozen=True)
class RelativeAttention(Part):
    """A learnt bias for each distance in place of RoPE, clipped heads, and short convolutions.

    This part also has the norms before attention, and the convolutions after it and after the MLP.
    """

    config: Inkling2Config

    adapted = (
        *("attn_q", "attn_k", "attn_v", "attn_output", "attn_gate"),
        *("attn_sink_proj", "attn_rel", "attn_k_conv_proj", "attn_v_conv_proj"),
    )
    # transformers' name, and then the publisher's.
    replacements = {
        "attn_norm": ("input_layernorm", "attn_norm"),
        "attn_q_inp_norm": ("q_input_layernorm", "q_input_norm"),
        "attn_k_inp_norm": ("k_input_layernorm", "k_input_norm"),
        "attn_v_inp_norm": ("v_input_layernorm", "v_input_norm"),
        "attn_q": ("self_attn.q_proj.linear", "attn.wq_du"),
        "attn_k": ("self_attn.k_proj.linear", "attn.wk_dv"),
        "attn_v": ("self_attn.v_proj.linear", "attn.wv_dv"),
        "attn_output": ("self_attn.o_proj.linear", "attn.wo_ud"),
        "attn_gate": ("self_attn.o_proj.gate_proj", "attn.gate_attn"),
        "attn_sink_proj": ("self_attn.sink_proj", "attn.attn_sink_proj"),
        "attn_q_clip.weight": ("self_attn.q_proj.norm.scale", "attn.q_l2_clip.scale"),
        "attn_rel": ("self_attn.relative_position_bias.linear", "attn.wr_du"),
        "attn_rel_clip.weight": ("self_attn.relative_position_bias.norm.scale", "attn.rel_l2_clip.scale"),
        "attn_rel_bias.weight": ("self_attn.relative_position_bias.proj", "attn.rel_logits_proj.proj"),
        "attn_k_conv": ("self_attn.k_proj.sconv.conv1d", "attn.k_sconv"),
        "attn_v_conv": ("self_attn.v_proj.sconv.conv1d", "attn.v_sconv"),
        "attn_k_taps.weight": ("self_attn.k_proj.sconv.static_weight", "attn.k_sconv.static_w"),
        "attn_v_taps.weight": ("self_attn.v_proj.sconv.static_weight", "attn.v_sconv.static_w"),
        "attn_k_conv_proj.weight": ("self_attn.k_proj.sconv.weight_proj.weight", "attn.k_sconv.weight_proj"),
        "attn_v_conv_proj.weight": ("self_attn.v_proj.sconv.weight_proj.weight", "attn.v_sconv.weight_proj"),
        "attn_post_conv": ("post_attention_convolution.conv1d", "attn_sconv"),
        "ffn_post_conv": ("post_mlp_convolution.conv1d", "mlp_sconv"),
    }

    def __post_init__(self) -> None:
        if not self.config.rms_norm_eps:
            raise unsupported("rms_norm_eps", self.config.rms_norm_eps, "llama.cpp needs it above 0")
        if all(self.slides):
            reason = "llama.cpp needs a full layer, and by default only every sixth is one"
            raise unsupported("layer_types", self.config.layer_types, reason)
        for slides in set(self.slides):
            heads, kv_heads, size = self._heads(slides)
            prefix = "swa_" if slides else ""
            if size == 1:
                raise unsupported(f"{prefix}head_dim", size, "llama.cpp needs at least 2")
            if heads % kv_heads:
                reason = f"it must divide {prefix}num_attention_heads"
                raise unsupported(f"{prefix}num_key_value_heads", kv_heads, reason)

    @cached_property
    def slides(self) -> list[bool]:
        """For each layer, whether it has a window."""
        config = self.config
        if config.layer_types is None:
            return [(index + 1) % _FULL_EVERY > 0 for index in range(config.num_hidden_layers)]
        return [kind == "hybrid_sliding" for kind in config.per_layer("layer_types", config.layer_types)]

    def _heads(self, slides: bool) -> tuple[int, int, int]:
        """The number of query heads, that of key heads, and their size."""
        config = self.config
        if slides:
            return config.swa_num_attention_heads, config.swa_num_key_value_heads, config.swa_head_dim
        return config.num_attention_heads, config.num_key_value_heads, config.head_dim

    def metadata(self) -> Metadata:
        config = self.config
        heads = [self._heads(slides) for slides in self.slides]
        return {
            "attention.head_count": [count for count, _, _ in heads],
            "attention.head_count_kv": [count for _, count, _ in heads],
            "attention.key_length": config.head_dim,
            "attention.value_length": config.head_dim,
            "attention.key_length_swa": config.swa_head_dim,
            "attention.value_length_swa": config.swa_head_dim,
            "attention.sliding_window": config.sliding_window_size,
            "attention.sliding_window_pattern": self.slides,
            "attention.relative_length": config.d_rel,
            "attention.relative_extent": config.rel_extent,
            "attention.relative_clip": config.rel_l2_clip_threshold,
            "attention.qk_clip": config.qk_l2_clip_threshold,
            "attention.log_scale_floor": config.log_scaling_n_floor,
            "attention.log_scale_alpha": config.log_scaling_alpha,
            "rope.dimension_count": 0,
            "shortconv.l_cache": config.conv_kernel_size,
        }

    def remarks(self) -> Iterator[Remark]:
        local = self.config.local_layer_ids
        if local is not None and [index in local for index in range(len(self.slides))] != self.slides:
            yield Remark(
                f"local_layer_ids is {local!r:.60}, but transformers and the file go by layer_types, in which every "
                "sixth layer is full by default. Give layer_types that agree with it."
            )

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        config = self.config
        slides = self.slides[index]
        hidden = config.hidden_size
        heads, kv_heads, size = self._heads(slides)
        norms = ("attn_norm",) if slides else ("attn_q_inp_norm", "attn_k_inp_norm", "attn_v_inp_norm")
        for norm in norms:
            yield layer.copy(f"{norm}.weight", Role.NORM, hidden)
        yield layer.copy("attn_q.weight", Role.ATTENTION, heads * size, hidden)
        yield layer.copy("attn_q_clip.weight", Role.CONSTANT, heads, size)
        for module, role in (("attn_k", Role.ATTENTION), ("attn_v", Role.ATTENTION_VALUE)):
            yield layer.copy(f"{module}.weight", role, kv_heads * size, hidden)
            if slides:
                yield layer.convolution(f"{module}_conv.weight", kv_heads * size, config.conv_kernel_size)
            else:
                yield from self._dynamic_convolution(layer, module)
        yield from self._position_bias(layer, heads, config.sliding_window_size if slides else config.rel_extent)
        yield layer.copy("attn_sink_proj.weight", Role.ATTENTION, heads, hidden)
        yield layer.copy("attn_gate.weight", Role.ATTENTION, heads * size, hidden)
        yield layer.copy("attn_output.weight", Role.ATTENTION_OUTPUT, hidden, heads * size)
        yield layer.convolution("attn_post_conv.weight", hidden, config.conv_kernel_size)
        yield layer.convolution("ffn_post_conv.weight", hidden, config.conv_kernel_size)

    def _position_bias(self, layer: Scope, heads: int, distances: int) -> Iterator[Output]:
        size = self.config.d_rel
        yield layer.copy("attn_rel.weight", Role.ATTENTION, heads * size, self.config.hidden_size)
        yield layer.copy("attn_rel_clip.weight", Role.CONSTANT, heads, size)
        table = layer.source("attn_rel_bias.weight", size, distances)
        yield layer.output("attn_rel_bias.weight", Role.CONSTANT, table.transpose())

    def _dynamic_convolution(self, layer: Scope, module: str) -> Iterator[Output]:
        """Its fixed taps are stored as rows, the newest token's first. A projection of the input adds to them."""
        config = self.config
        kernel = config.conv_kernel_size
        taps = layer.source(f"{module}_taps.weight", kernel, config.kv_heads * config.head_dim)
        yield layer.output(f"{module}_conv.weight", Role.CONSTANT, taps.take(0, range(kernel)[::-1]).transpose())
        yield layer.copy(f"{module}_conv_proj.weight", Role.ATTENTION, config.kv_heads * kernel, config.hidden_size)


def _queries_in_layers(inventory: Inventory) -> dict[str, Repacker]:
    """The publisher lists AttnRes's queries outside the layers. The list of attention begins with the second layer."""
    restored: dict[str, Repacker] = {}
    for match in filter(None, map(_PUBLISHED_ATTN_RES.fullmatch, inventory)):
        name, number = match[0], int(match[2])
        if match[1] == "attn":
            in_layer = f"model.layers.{number + 1}.attention_input.query"
        else:
            in_layer = f"model.layers.{number}.mlp_input.query"
        restored[in_layer] = Source(name, inventory[name])
    return restored


class ScaledFusedExperts(FusedExperts):
    """For an architecture that applies a `.scale` tensor to the fused matrices too."""

    scaled = ("ffn_gate_up_exps", "ffn_down_exps")


def _uninterleaved_experts(inventory: Inventory) -> dict[str, Repacker]:
    """The publisher stores `w13_weight`, whose rows alternate between gate and up, and `w2_weight`."""
    restored: dict[str, Repacker] = {}
    for name, shape in inventory.items():
        block, _, parameter = name.rpartition(".")
        if parameter == "w13_weight" and len(shape) == 3:
            restored[f"{block}.gate_up_proj"] = Source(name, shape).take(1, evens_then_odds(shape[1]))
        elif parameter == "w2_weight":
            restored[f"{block}.down_proj"] = Source(name, shape)
    return restored


class InklingMemory(Memory):
    def passes(self, layer: int) -> int:
        """How often a token runs through the layer. Each pass has a cache and a state of its own."""
        return self.number("loop.count") if self.number("loop.start") <= layer < self.number("loop.end") else 1

    def cached_values(self, layer: int) -> int:
        return self.passes(layer) * super().cached_values(layer)

    def scores(self, layer: int) -> int:
        """Its relative bias rules out flash attention, so each head has its scores and their bias."""
        return super().scores(layer) + F32 * (2 * self.heads(layer) + 1)

    def activations(self, layer: int) -> int:
        """With the scores of a sliding window, and the bias at each distance."""
        places = padded(self.window(layer) + BATCH) + self.number("attention.relative_extent")
        return super().activations(layer) + 2 * self.heads(layer) * places

    def state(self, layer: int) -> int:
        """The histories of four convolutions, as wide as the widest layer's."""
        keys = max(self.kv_heads(each) * self.head_length("key", each) for each in self.layers)
        return F32 * self.passes(layer) * 2 * (keys + self.width) * max(0, self.number("shortconv.l_cache") - 1)


@listed
class Inkling2(Family[Inkling2Config]):
    runtime = Runtime(
        memory=InklingMemory,
        in_b9222=False,
        in_ollama="absent",
        adapters="with_head",
        needed_keys=("vocab_size", "vocab_size_unpadded", "attn_res.block_size", "shortconv.l_cache"),
        unread_keys=("feed_forward_length", "expert_gating_func", "expert_weights_norm"),
        varying_tensors=("attn_norm", "_inp_norm", "_conv_proj", "attn_res_query", "loop_"),
    )
    config_type = Inkling2Config
    normalises_embedding = True
    required_settings = {"scoring_func": "sigmoid"}
    unread_settings = {"hidden_act": "silu", "attention_bias": False, "tie_word_embeddings": False}
    replacements = {"exp_probs_b.bias": ("mlp.gate.e_score_correction_bias", "mlp.gate.bias")}

    def parts(self) -> Sequence[Part]:
        config = self.config
        hidden = config.hidden_size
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
            PlainAttnRes(hidden, config.n_layers_per_attn_res_block, attention.slides),
            experts,
            Routing(experts, Gating.SIGMOID, scale=config.route_scale),
            Keys(caps),
        )

    def remarks(self) -> Iterator[Remark]:
        for key, value in differing_settings(self.config, _SWITCHES):
            yield Remark(
                f"{key} is {value!r:.60}, but transformers and llama.cpp behave as if it were {_SWITCHES[key]}"
            )

    def restore(self, inventory: Inventory) -> Mapping[str, Repacker]:
        head = _unpadded_head(self.config.token_count, inventory)
        return head | _queries_in_layers(inventory) | _uninterleaved_experts(inventory)


class _LoopSection(Section):
    model_config = ConfigDict(extra="allow")

    core_start: Layers | None = None
    core_end: Layers | None = None
    num_passes: Layers | None = None
    gate_rank: Width | None = None
    is_varloop: bool = False


class LoopConfig(DecoderConfig):
    """The publisher's `loop_config` outranks transformers' flat keys."""

    loop_config: _LoopSection = _LoopSection.model_construct()
    loop_layer_index_start: Layers = 6
    loop_layer_index_end: Layers = 18
    loop_num_passes: Layers = 3
    loop_gate_rank: Width = 64

    def loop_setting(self, name: str) -> tuple[str, int]:
        """The key that decides one of loop_config's settings, and its value."""
        if nested := getattr(self.loop_config, name):
            return f"loop_config.{name}", nested
        return _FLAT_KEYS[name], getattr(self, _FLAT_KEYS[name])


@dataclass(frozen=True)
class Loop(Part):
    """A core of layers that runs several times, each pass with gated messages from the one before."""

    config: LoopConfig
    block_size: int

    adapted = tuple(f"loop_{gate}_ctrl_{matrix}" for gate in _GATES for matrix in _MATRICES)
    replacements = {
        f"loop_{gate}_ctrl_{matrix}.weight": (
            f"{saved}_message_gate.{module}.weight",
            f"controllers.{published}.{matrix}_weight",
        )
        for gate, (saved, published) in _GATES.items()
        for matrix, module in _MATRICES.items()
    }

    def __post_init__(self) -> None:
        config = self.config
        layers = config.num_hidden_layers
        for key, index in map(config.loop_setting, ("core_start", "core_end")):
            if index % self.block_size:
                raise unsupported(key, index, f"n_layers_per_attn_res_block ({self.block_size}) must divide it")
        if not self._core or self._core.stop > layers:
            start = config.loop_setting("core_start")[0]
            reason = f"it must lie after {start}, and within num_hidden_layers ({layers})"
            raise unsupported(*config.loop_setting("core_end"), reason)
        if layers + (self._passes - 1) * len(self._core) > MAX_LAYERS:
            raise unsupported(*config.loop_setting("num_passes"), f"llama.cpp runs at most {MAX_LAYERS} layers in all")

    def _value(self, name: str) -> int:
        return self.config.loop_setting(name)[1]

    @property
    def _core(self) -> range:
        return range(self._value("core_start"), self._value("core_end"))

    @property
    def _passes(self) -> int:
        return self._value("num_passes")

    def metadata(self) -> Metadata:
        return {
            "loop.start": self._core.start,
            "loop.end": self._core.stop,
            "loop.count": self._passes,
            "loop.gate_rank": self._value("gate_rank"),
            # All that this changes in llama.cpp is that it allows a single pass.
            "loop.varying": self.config.loop_config.is_varloop or self._passes == 1,
        }

    def remarks(self) -> Iterator[Remark]:
        config = self.config
        if config.rms_norm_eps != _GATE_EPSILON and self._passes > 1:
            yield Remark(
                f"rms_norm_eps is {config.rms_norm_eps:g}, but llama.cpp uses {_GATE_EPSILON:g} in the loop's gates: "
                "logits differ slightly"
            )
        for name, flat in _FLAT_KEYS.items():
            key, value = config.loop_setting(name)
            if flat in config.model_fields_set and getattr(config, flat) != value:
                yield Remark(f"{flat} is overruled: transformers and the file take {value} from {key}. Set it there.")
        for name in config.loop_config.model_extra or ():
            yield Remark(f"loop_config.{name:.60} is unknown: transformers ignores it, and so does the file")

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index not in self._core:
            return
        hidden, rank = self.config.hidden_size, self._value("gate_rank")
        position = self._core.index(index)
        queries = Source(_MESSAGE_QUERIES, (len(self._core), len(_GATES), hidden)).slice(0, position, position + 1)
        yield layer.output("loop_msg_query.weight", Role.CONSTANT, queries.reshape(len(_GATES), hidden))
        for gate in _GATES:
            yield layer.copy(f"loop_{gate}_ctrl_down.weight", Role.CONSTANT, rank, 2 * hidden)
            yield layer.copy(f"loop_{gate}_ctrl_gain.weight", Role.CONSTANT, hidden, rank)
            yield layer.copy(f"loop_{gate}_ctrl_forget.weight", Role.CONSTANT, hidden, rank)


def _joined_message_queries(inventory: Inventory) -> dict[str, Repacker]:
    """The publisher has one tensor with each layer's queries for Q and the MLP, and another with those for K and V."""
    shape, other = (inventory.get(name, ()) for name in _PUBLISHED_MESSAGE_QUERIES)
    if shape != other or len(shape) != 2 or shape[0] % 2:
        return {}
    by_layer = (shape[0] // 2, 2, shape[1])
    q_and_mlp, k_and_v = (Source(name, shape).reshape(*by_layer) for name in _PUBLISHED_MESSAGE_QUERIES)
    return {_MESSAGE_QUERIES: Concat((q_and_mlp.slice(1, 0, 1), k_and_v, q_and_mlp.slice(1, 1, 2)), axis=1)}


def _repeated_layers(key: Callable[[str], int]) -> int:
    return max(0, key("loop.count") - 1) * max(0, key("loop.end") - key("loop.start"))


class Inkling2LoopConfig(Inkling2Config, LoopConfig):
    hidden_size: Width = 2304
    num_hidden_layers: Layers = 24
    num_attention_heads: Heads = 24
    swa_num_attention_heads: Heads = 24
    log_scaling_n_floor: Positions = 8192
    intermediate_size: Width = aliased(1152, "intermediate_size", "moe_intermediate_size")
    n_routed_experts: Experts = aliased(128, "num_local_experts", "n_routed_experts")


@listed
class Inkling2Loop(Inkling2):
    runtime = replace(Inkling2.runtime, repeated_layers=_repeated_layers)
    config_type = Inkling2LoopConfig
    config: Inkling2LoopConfig

    def parts(self) -> Sequence[Part]:
        return *super().parts(), Loop(self.config, self.config.n_layers_per_attn_res_block)

    def restore(self, inventory: Inventory) -> Mapping[str, Repacker]:
        return {**super().restore(inventory), **_joined_message_queries(inventory)}
