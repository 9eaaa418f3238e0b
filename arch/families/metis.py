"""Metis 1.6: layers of Mamba-2 or attention, each with a latent MoE, which every token passes through several times.

The residual streams are joined by manifold-constrained hyper-connections (mHC), and a token keeps a depth memory of its
own way through the passes. In llama.cpp, see `metis16.cpp`. Keys and defaults are those of the model's SGLang plug-in.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from arch.base.component import Part
from arch.base.config import (
    MAX_LAYERS,
    Count,
    Experts,
    Heads,
    Layers,
    NonNegative,
    Positions,
    Positive,
    VocabularySize,
    Width,
    unsupported,
)
from arch.base.family import Family
from arch.base.output import Metadata, Output, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope
from arch.families import listed
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.mlp import SharedExperts
from arch.parts.moe import FusedExperts, LatentProjections
from arch.parts.rope import NoRope
from arch.parts.ssm import AttendingLayers, Mamba2, Mamba2Config, mamba_names
from arch.repack import Concat, Floats, Formula, Repacker

_PASSES, _ROUTE_LENGTH = "metis.pass_count", "metis.route_length"
_NEEDED_KEYS = (
    *(_PASSES, _ROUTE_LENGTH, "metis.memory_length", "metis.continuation_logit_limit"),
    *("attention.pass_lora_rank", "hyper_connection.count"),
    *("expert_feed_forward_length", "expert_shared_feed_forward_length", "moe_latent_size"),
    *("ssm.conv_kernel", "ssm.inner_size", "ssm.state_size", "ssm.time_step_rank", "ssm.group_count"),
    "ssm.norm_epsilon",
)


class MetisConfig(Mamba2Config):
    vocab_size: VocabularySize = 65536
    hidden_size: Width = 2560
    num_hidden_layers: Layers = 20
    max_position_embeddings: Positions = 131072
    tie_word_embeddings: bool = True
    num_passes: Layers = 2
    max_passes: Layers = 5  # the tables have a row for each

    attention_layer_indices: tuple[Count, ...] = ()
    num_attention_heads: Heads = 40
    num_key_value_heads: Heads = 8
    head_dim: Width = 64
    attention_pass_lora_rank: Width = 8

    mamba_d_state: Width = 128
    mamba_head_dim: Width = 64
    mamba_n_groups: Heads = 8
    mamba_norm_eps: Positive = 1e-5

    latent_dim: Width = 1024
    n_routed_experts: Experts = 192
    num_experts_per_tok: Experts = 4
    max_routed_k: Experts = 8
    expert_intermediate_size: Width = 512
    shared_expert_intermediate_size: Width = 512

    n_streams: Heads = 4
    mhc_pass_embedding_dim: Width = 64
    mhc_sinkhorn_iterations: Layers = 8
    route_feature_dim: Width = 256
    memory_dim: Width = 256
    continuation_logit_limit: NonNegative = 4.0

    @cached_property
    def attending(self) -> list[int]:
        return [index for index in range(self.num_hidden_layers) if index in self.attention_layer_indices]


# What depends on the pass and never on the token is worked out here, as llama.cpp expects.


class Affine(Formula):
    """A linear layer, whose operands are the inputs, the matrix and the bias."""

    def compute(self, *values: Floats) -> Floats:
        inputs, matrix, bias = values
        return inputs @ matrix.T + bias


class Tanh(Formula):
    def compute(self, *values: Floats) -> Floats:
        return np.tanh(values[0])


def _log_softmax(logits: Floats, axis: int) -> Floats:
    result: Floats = logits - np.logaddexp.reduce(logits, axis, keepdims=True)
    return result


class Softmax(Formula):
    """The softmax of the sum of its two operands."""

    def compute(self, *values: Floats) -> Floats:
        return np.exp(_log_softmax(values[0] + values[1], -1))


@dataclass(frozen=True)
class Sinkhorn(Formula):
    """Sinkhorn-Knopp normalisation: the sum of its two operands, as logits, becomes doubly stochastic matrices."""

    iterations: int

    def compute(self, *values: Floats) -> Floats:
        logits = values[0] + values[1]
        for _ in range(self.iterations):
            logits = _log_softmax(_log_softmax(logits, -1), -2)
        return np.exp(logits)


@dataclass(frozen=True)
class Passes(Part):
    """llama.cpp counts a layer once for each pass, since each has a cache. Tensors exist only for the first."""

    config: MetisConfig
    layers: AttendingLayers

    def __post_init__(self) -> None:
        config = self.config
        if config.num_passes > config.max_passes:
            raise unsupported("num_passes", config.num_passes, f"max_passes is only {config.max_passes}")
        if config.num_passes * config.num_hidden_layers > MAX_LAYERS:
            raise unsupported("num_passes", config.num_passes, f"llama.cpp runs at most {MAX_LAYERS} layers in all")

    def metadata(self) -> Metadata:
        config = self.config
        passes = config.num_passes
        heads = [config.kv_heads if index in self.layers.attending else 0 for index in range(config.num_hidden_layers)]
        return {_PASSES: passes, "block_count": passes * len(heads), "attention.head_count_kv": passes * heads}


@dataclass(frozen=True)
class StaticHyperConnections(Part):
    """mHC whose weights a controller derives from an embedding of the pass."""

    config: MetisConfig

    replacements = {
        "stream_embd.weight": "model.stream_embeddings",
        "pass_embd.weight": "model.pass_embeddings",
        **{
            f"hc_{place}_{name}": f"{module}_connection.{own}"
            for place, module in (("attn", "mixer"), ("ffn", "moe"))
            for name, own in (("mix", "mix_logits"), ("read", "read_logits"), ("write", "write_logits"))
        },
        "hc_attn_controller": "mixer_connection.controller",
        "hc_ffn_controller": "moe_connection.controller",
    }

    def metadata(self) -> Metadata:
        return {"hyper_connection.count": self.config.n_streams}

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        streams = model.source("stream_embd.weight", self.config.n_streams, self.config.hidden_size)
        yield model.output("stream_embd.weight", Role.CONSTANT, streams.transpose())

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        config = self.config
        passes, streams = config.num_passes, config.n_streams
        for module in ("hc_attn", "hc_ffn"):
            shifts = self._shifts(layer, module)
            square = shifts.slice(1, 0, streams**2).reshape(passes, streams, streams)
            logits = layer.source(f"{module}_mix", streams, streams)
            mix = Sinkhorn((square, logits), square.shape, config.mhc_sinkhorn_iterations)
            yield layer.output(f"{module}_mix.weight", Role.CONSTANT, mix)
            for name, start in ((f"{module}_read", streams**2), (f"{module}_write", streams**2 + streams)):
                own = shifts.slice(1, start, start + streams)
                shares = Softmax((own, layer.source(name, streams)), own.shape)
                yield layer.output(f"{name}.weight", Role.CONSTANT, shares)

    def _shifts(self, layer: Scope, module: str) -> Repacker:
        """What the controller adds in each pass to the logits of mixing, reading and writing."""
        config = self.config
        passes, width = config.num_passes, config.mhc_pass_embedding_dim
        count = config.n_streams * (config.n_streams + 2)
        embeddings = replace(layer, source_prefix="").source("pass_embd.weight", config.max_passes, width)
        matrix = layer.source(f"{module}_controller.weight", count, width)
        bias = layer.source(f"{module}_controller.bias", count)
        return Affine((embeddings.slice(0, 0, passes), matrix, bias), (passes, count))


@dataclass(frozen=True)
class DepthMemory(Part):
    """A token writes an entry after each attention layer and each pass, and attends to its entries before each layer.

    What it reads also steers the routers. The continuation head, which once chose the number of passes, adds a scalar
    to each entry.
    """

    config: MetisConfig

    replacements = {
        **{f"depth_mem_{name}": f"model.depth_memory.{name}" for name in ("state_write", "query", "key", "value")},
        "depth_mem_meta_write": "model.depth_memory.metadata_write",
        "depth_mem_out": "model.depth_memory.output",
        "depth_mem_route": "model.depth_memory.route_projection",
        "depth_mem_passes": "model.depth_memory.pass_embeddings",
        "depth_mem_anchors": "model.depth_memory.anchor_embeddings",
        "depth_mem_stream_gate.weight": "model.depth_memory.stream_gate",
        "depth_mem_stream_gate.bias": "model.depth_memory.stream_gate_bias",
        "cont_hidden": "model.continuation.hidden",
        "cont_output": "model.continuation.output",
    }

    def metadata(self) -> Metadata:
        return {
            "metis.memory_length": self.config.memory_dim,
            _ROUTE_LENGTH: self.config.route_feature_dim,
            "metis.continuation_logit_limit": self.config.continuation_logit_limit,
        }

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        config = self.config
        hidden, size, streams = config.hidden_size, config.memory_dim, config.n_streams
        yield from self._write_tensors(model)
        shapes = {"query": (size, hidden), "key": (size, size), "value": (size, size), "out": (hidden, size)}
        for name, shape in shapes.items():
            yield from model.linear(f"depth_mem_{name}", Role.CONSTANT, *shape, bias=True)
        yield model.copy("depth_mem_stream_gate.weight", Role.CONSTANT, streams, hidden).scaled(hidden**-0.5)
        yield model.copy("depth_mem_stream_gate.bias", Role.BIAS, streams)
        yield from self._split_by_input(model, "depth_mem_route", last="hist")
        yield from self._split_by_input(model, "cont_hidden", last="route")
        yield from model.linear("cont_output", Role.CONSTANT, 1, config.route_feature_dim, bias=True)

    def _write_tensors(self, model: Scope) -> Iterator[Output]:
        """The projections that make an entry, and one bias for each entry with all that no token changes."""
        config = self.config
        size, features = config.memory_dim, config.route_feature_dim
        yield model.copy("depth_mem_state_write.weight", Role.CONSTANT, size, config.hidden_size)
        # Four scalars follow the routing's features. The first is constant: the share of max_routed_k that is used.
        # The second is the router's entropy, which llama.cpp does not divide by its greatest value.
        matrix = model.source("depth_mem_meta_write.weight", size, features + 4)
        of_share = matrix.slice(1, features, features + 1)
        of_entropy = matrix.slice(1, features + 1, features + 2).scale(1 / (math.log(config.n_routed_experts) or 1))
        varying = Concat((matrix.slice(1, 0, features), of_entropy, matrix.slice(1, features + 2, features + 4)), 1)
        yield model.output("depth_mem_meta_write.weight", Role.CONSTANT, varying)

        bias = model.source("depth_mem_state_write.bias", size).plus(model.source("depth_mem_meta_write.bias", size))
        bias = bias.plus(of_share.reshape(size).scale(config.num_experts_per_tok / config.max_routed_k))
        passes = model.source("depth_mem_passes", config.max_passes, size)
        anchors = model.source("depth_mem_anchors", len(config.attention_layer_indices) + 1, size)
        per_pass = len(config.attending) + 1
        entries = range(config.num_passes * per_pass)
        biases = bias.reshape(1, size).take(0, [0] * len(entries))
        biases = biases.plus(passes.take(0, [entry // per_pass for entry in entries]))
        biases = biases.plus(anchors.take(0, [entry % per_pass for entry in entries]))
        yield model.output("depth_mem_entry_bias.weight", Role.CONSTANT, biases)

    def _split_by_input(self, model: Scope, module: str, last: str) -> Iterator[Output]:
        """A linear layer over four inputs side by side, as a matrix for each."""
        hidden, features = self.config.hidden_size, self.config.route_feature_dim
        matrix = model.source(f"{module}.weight", features, 3 * hidden + features)
        start = 0
        for name, width in {"state": hidden, "retr": hidden, "diff": hidden, last: features}.items():
            yield model.output(f"{module}_{name}.weight", Role.CONSTANT, matrix.slice(1, start, start + width))
            start += width
        yield model.copy(f"{module}.bias", Role.BIAS, features)


class PassAttention(GroupedAttention):
    """Queries, keys and values come from one matrix, plus a low-rank one that each pass weighs differently."""

    config: MetisConfig

    adapted = ("attn_qkv", "attn_output")
    scaled = ("attn_output",)
    replacements = {
        "attn_qkv": "mixer.qkv",
        "attn_output": "mixer.out",
        "attn_pass_lora_down": "mixer.pass_lora_down",
        "attn_pass_lora_up": "mixer.pass_lora_up",
        "attn_pass_gate.weight": "mixer.pass_gates",
    }

    def metadata(self) -> Metadata:
        return super().metadata() | {"attention.pass_lora_rank": self.config.attention_pass_lora_rank}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index not in self.layers:
            return
        config = self.config
        hidden, rank = config.hidden_size, config.attention_pass_lora_rank
        width = config.num_attention_heads * config.head_dim
        rows = width + 2 * config.kv_heads * config.head_dim
        yield layer.copy("attn_qkv.weight", Role.ATTENTION, rows, hidden)
        yield layer.copy("attn_output.weight", Role.ATTENTION_OUTPUT, hidden, width)
        yield layer.copy("attn_pass_lora_down.weight", Role.CONSTANT, rank, hidden)
        yield layer.copy("attn_pass_lora_up.weight", Role.CONSTANT, rows, rank)
        gates = layer.source("attn_pass_gate.weight", config.max_passes).slice(0, 0, config.num_passes)
        yield layer.output("attn_pass_gate.weight", Role.CONSTANT, Tanh((gates,), gates.shape))


@dataclass(frozen=True, kw_only=True)
class SteeredExperts(FusedExperts):
    """The router sees features from the depth memory beside the latent, and each expert has an embedding for those."""

    features: int

    adapted = ("ffn_gate_up_exps", "ffn_down_exps")  # the graph multiplies by the router directly
    scaled = ("ffn_down_exps",)
    replacements = {
        **FusedExperts.replacements,
        "ffn_gate_inp": "moe.expert_router",
        "exp_probs_b.bias": "moe.selection_bias",
        "ffn_exp_embd.weight": "moe.expert_embeddings",
        "ffn_gate_up_exps.weight": "moe.local_experts.gate_up.weight",
        "ffn_down_exps.weight": "moe.local_experts.down.weight",
    }

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield from layer.linear("ffn_gate_inp", Role.ROUTER, self.count, self.input_size + self.features, bias=True)
        yield layer.copy("exp_probs_b.bias", Role.BIAS, self.count)
        yield layer.copy("ffn_exp_embd.weight", Role.CONSTANT, self.count, self.features)
        yield layer.copy("ffn_gate_up_exps.weight", Role.EXPERT, self.count, 2 * self.width, self.input_size)
        yield layer.copy("ffn_down_exps.weight", Role.EXPERT_DOWN, self.count, self.input_size, self.width)


class FusedSharedExpert(SharedExperts):
    """The checkpoint holds gate and up as one matrix."""

    replacements = {"ffn_gate_up_shexp": "moe.shared_expert.gate_up", "ffn_down_shexp": "moe.shared_expert.down"}

    def metadata(self) -> Metadata:
        return {"expert_shared_count": 1, "expert_shared_feed_forward_length": self.width}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        fused = layer.source("ffn_gate_up_shexp.weight", 2 * self.width, self.hidden)
        yield layer.output("ffn_gate_shexp.weight", Role.MLP, fused.slice(0, 0, self.width))
        yield layer.output("ffn_up_shexp.weight", Role.MLP, fused.slice(0, self.width, 2 * self.width))
        yield layer.copy("ffn_down_shexp.weight", Role.MLP_DOWN, self.hidden, self.width)


@listed
class Metis(Family[MetisConfig]):
    runtime = Runtime(
        in_b9222=False,
        adapters="with_head",
        needed_keys=_NEEDED_KEYS,
        passes_key=_PASSES,
        router_input_keys=("moe_latent_size", _ROUTE_LENGTH),
    )
    config_type = MetisConfig
    replacements = {
        "token_embd": "model.embedding",
        "output_norm": "model.final_norm",
        "attn_norm": "mixer_connection.norm",
        "ffn_norm": "moe_connection.norm",
        "ffn_latent_down": "moe.latent_down",
        "ffn_latent_up": "moe.latent_up",
        **mamba_names("mixer.impl.mixer"),
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        recurrent = [index for index in range(config.num_hidden_layers) if index not in config.attending]
        layers = AttendingLayers(config, config.attending, recurrent, "attention_layer_indices")
        return (
            Decoder(config),
            NoRope(config),
            self._mamba(recurrent),
            PassAttention(config, layers=config.attending),
            Passes(config, layers),
            StaticHyperConnections(config),
            DepthMemory(config),
            *self._moe(),
        )

    def _mamba(self, layers: Sequence[int]) -> Part:
        config = self.config
        heads, remainder = divmod(config.inner_size, config.mamba_head_dim)
        if remainder:
            raise unsupported("mamba_head_dim", config.mamba_head_dim, f"it must divide {config.inner_size}")
        return Mamba2(config.model_copy(update={"mamba_n_heads": heads}), layers)

    def _moe(self) -> Sequence[Part]:
        config = self.config
        if config.max_routed_k < config.num_experts_per_tok:
            raise unsupported("max_routed_k", config.max_routed_k, "it must be at least num_experts_per_tok")
        experts = SteeredExperts(
            config.hidden_size,
            config.expert_intermediate_size,
            config.n_routed_experts,
            config.num_experts_per_tok,
            latent=config.latent_dim,
            features=config.route_feature_dim,
        )
        return (
            experts,
            LatentProjections(experts, "moe_latent_size", "ffn_latent_down", "ffn_latent_up"),
            FusedSharedExpert(config.latent_dim, config.shared_expert_intermediate_size),
        )

    def metadata(self) -> Metadata:
        return {
            "ssm.norm_epsilon": self.config.mamba_norm_eps,
            "feed_forward_length": self.config.expert_intermediate_size,  # the config has no dense width
        }

    def ignored(self) -> Mapping[str, str]:
        pattern = r"model\.depth_budget\.multiplier|.*\.moe\.(k_router\.(weight|bias)|k_budget\.multiplier)"
        return {pattern: "they chose the numbers of passes and experts in training, which are now fixed"}
