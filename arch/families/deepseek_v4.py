"""DeepSeek V4: CSA and HCA, with mHC. In its first layers, a table chooses the experts (hash routing)."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from arch.base.component import Part
from arch.base.config import (
    Count,
    Experts,
    Heads,
    Layers,
    Positions,
    Positive,
    RopeSection,
    VocabularySize,
    Width,
    aliased,
    missing,
    unsupported,
)
from arch.base.family import Family, MtpLayout
from arch.base.memory import F16, F32, Memory, padded
from arch.base.mtp import summed_projections
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.runtime import Runtime
from arch.base.scope import Replacements, Scope, merge
from arch.errors import ArchError
from arch.families import listed
from arch.parts.decoder import Decoder
from arch.parts.dsa import DsaConfig, check_hadamard_size, indexer_keys
from arch.parts.hyper_connections import Mhc, MhcConfig
from arch.parts.layers import leading_count
from arch.parts.mlp import SharedExperts, swiglu_clamp
from arch.parts.moe import NUMBERED_NAMES, RoutedExperts, Routing, numbered_expert_names
from arch.parts.rope import COMMON_KINDS, PartialRope, Rope
from arch.parts.rope_by_kind import RopeByKind
from arch.parts.rope_keys import hidden_keys, outer_remarks, overruled, section_remarks, stray_keys

_CSA, _HCA = "compressed_sparse_attention", "heavily_compressed_attention"
# Tokens to a block. llama.cpp tells the kinds of layer by these, so it runs no others.
_RATIOS = {"sliding_attention": 0, _CSA: 4, _HCA: 128}
_Kind = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
_DEFAULT_ROTARY_FRACTION = 1 / 8
SQRT_SOFTPLUS = 4  # llama.cpp's gating function, which ExpertGatingFuncType lacks in gguf 0.19
VISION = {r"model\.(vision\.|aligner\.|image_).*|.*\.gate\.bias_vl": "vision and other non-text parts"}


class SharedHeadConfig(DsaConfig):
    """The keys of attention and RoPE that V4 and V4.1 share."""

    head_dim: Width = 512
    q_lora_rank: Width = 1024
    o_groups: Heads = 8
    o_lora_rank: Width = 1024
    sliding_window: Positions = 128
    index_topk: Positions = 512
    compress_rope_theta: Positive = 160000.0

    @property
    def rotary_fraction(self) -> float:
        is_given = "qk_rope_head_dim" in self.model_fields_set
        implied = self.qk_rope_head_dim / self.head_dim if is_given else _DEFAULT_ROTARY_FRACTION
        return self.partial_rotary_factor or implied

    @property
    @abstractmethod
    def ratios(self) -> Sequence[int]:
        """How many tokens each layer compresses into one, or 0."""


class DeepseekV4Config(SharedHeadConfig, MhcConfig):
    layer_types: list[_Kind] | None = None
    compress_ratios: list[Literal[0, 4, 128]] | None = None  # the publisher's form of layer_types
    compress_rates: dict[str, Count] | None = None
    compress_rate_csa: Count | None = None
    compress_rate_hca: Count | None = None

    vocab_size: VocabularySize = 129280
    num_hidden_layers: Layers = 43
    num_attention_heads: Heads = 64
    max_position_embeddings: Positions = 1048576
    moe_intermediate_size: Width = aliased(2048, "intermediate_size", "moe_intermediate_size")
    n_routed_experts: Experts = aliased(256, "num_local_experts", "n_routed_experts")
    num_experts_per_tok: Experts = 6
    routed_scaling_factor: Positive = 1.5
    swiglu_limit: float = 10.0
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    num_hash_layers: Count = 3  # the publisher's form of mlp_layer_types

    @property
    def ratios(self) -> Sequence[int]:
        if self.layer_types is not None:
            return [_RATIOS[kind] for kind in self.per_layer("layer_types", self.layer_types)]
        if self.compress_ratios is not None:
            return self.per_layer("compress_ratios", self.compress_ratios)
        return [_RATIOS[_CSA if index > 1 and index % 2 else _HCA] for index in range(self.num_hidden_layers)]

    @property
    def hash_layers(self) -> int:
        if self.mlp_layer_types is None:
            return min(self.num_hash_layers, self.num_hidden_layers)
        kinds = self.per_layer("mlp_layer_types", self.mlp_layer_types)
        return leading_count([kind == "hash_moe" for kind in kinds], "mlp_layer_types", kinds, "hash_moe")


def _names(published: str, in_memory: str) -> tuple[str, str]:
    return f"attn.{published}", f"self_attn.{in_memory}"


def _compressor_names(module: str, published: str, in_memory: str) -> dict[str, tuple[str, str]]:
    return {
        f"{module}_kv": _names(f"{published}.wkv", f"{in_memory}.kv_proj"),
        f"{module}_gate": _names(f"{published}.wgate", f"{in_memory}.gate_proj"),
        f"{module}_ape.weight": _names(f"{published}.ape", f"{in_memory}.position_bias"),
        f"{module}_norm": _names(f"{published}.norm", f"{in_memory}.kv_norm"),
    }


@dataclass(frozen=True)
class SharedHeadAttention(Part):
    """Multi-query attention (MQA) over a window of tokens. Every layer has this, however it compresses."""

    config: SharedHeadConfig

    adapted: ClassVar[Sequence[str]] = (
        *("attn_q_a", "attn_q_b", "attn_kv", "attn_output_b", "attn_compressor_kv", "attn_compressor_gate"),
        *("indexer.attn_q_b", "indexer.proj"),
    )
    replacements: ClassVar[Replacements] = {
        "attn_sinks.weight": _names("attn_sink", "sinks"),
        "attn_q_a": _names("wq_a", "q_a_proj"),
        "attn_q_a_norm": _names("q_norm", "q_a_norm"),
        "attn_q_b": _names("wq_b", "q_b_proj"),
        "attn_kv": _names("wkv", "kv_proj"),
        # transformers saves this one under the name of the compressor's norm.
        "attn_kv_a_norm": (*_names("kv_norm", "kv_norm"), "attn.norm"),
        "attn_output_a": _names("wo_a", "o_a_proj"),
        "attn_output_b": _names("wo_b", "o_b_proj"),
        "indexer.attn_q_b": _names("indexer.wq_b", "compressor.indexer.q_b_proj"),
        "indexer.proj": _names("indexer.weights_proj", "compressor.indexer.scorer.weights_proj"),
        **_compressor_names("attn_compressor", "compressor", "compressor"),
    }

    def __post_init__(self) -> None:
        if self.config.num_attention_heads % self.config.o_groups:
            raise unsupported("o_groups", self.config.o_groups, "llama.cpp needs it to divide num_attention_heads")

    def metadata(self) -> Metadata:
        config = self.config
        return {
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": 1,
            "attention.key_length": config.head_dim,
            "attention.value_length": config.head_dim,
            "attention.q_lora_rank": config.q_lora_rank,
            "attention.output_group_count": config.o_groups,
            "attention.output_lora_rank": config.o_lora_rank,
            "attention.sliding_window": config.sliding_window,
            "attention.compress_ratios": config.ratios,
            **indexer_keys(config.index_n_heads, config.index_head_dim, config.index_topk),
        }

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        config = self.config
        hidden, size, rank = config.hidden_size, config.head_dim, config.q_lora_rank
        width, output_rank = config.num_attention_heads * size, config.o_groups * config.o_lora_rank
        yield layer.copy("attn_sinks.weight", Role.BIAS, config.num_attention_heads)
        yield layer.copy("attn_q_a.weight", Role.ATTENTION, rank, hidden)
        yield layer.copy("attn_q_a_norm.weight", Role.NORM, rank)
        yield layer.copy("attn_q_b.weight", Role.ATTENTION, width, rank)
        yield layer.copy("attn_kv.weight", Role.ATTENTION, size, hidden)
        yield layer.copy("attn_kv_a_norm.weight", Role.NORM, size)
        yield layer.copy("attn_output_a.weight", Role.ATTENTION_OUTPUT, output_rank, width // config.o_groups)
        yield layer.copy("attn_output_b.weight", Role.ATTENTION_OUTPUT, hidden, output_rank)

    def _indexer_queries(self, layer: Scope) -> Iterator[Output]:
        config = self.config
        heads = config.index_n_heads
        yield layer.copy("indexer.attn_q_b.weight", Role.ATTENTION, heads * config.index_head_dim, config.q_lora_rank)
        yield layer.copy("indexer.proj.weight", Role.ROUTER, heads, config.hidden_size)


@dataclass(frozen=True)
class CsaHca(SharedHeadAttention):
    """Compressed sparse attention (CSA) and heavily compressed attention (HCA), over blocks of all earlier tokens.

    CSA has short blocks, among which an indexer picks. HCA attends to all of its long ones. In llama.cpp, see
    `build_csa_lid_attention` and `build_hca_attention`.
    """

    config: DeepseekV4Config
    rotary_size: int

    adapted = (*SharedHeadAttention.adapted, "indexer_compressor_kv", "indexer_compressor_gate")
    replacements = {
        **SharedHeadAttention.replacements,
        **_compressor_names("indexer_compressor", "indexer.compressor", "compressor.indexer"),
    }

    def __post_init__(self) -> None:
        config = self.config
        check_hadamard_size(config, self.rotary_size)
        if config.index_head_dim == config.head_dim:
            raise unsupported("index_head_dim", config.index_head_dim, "llama.cpp crashes if it equals head_dim")
        if _RATIOS[_CSA] not in config.ratios:
            reason = "llama.cpp crashes without a layer of compressed sparse attention, which has ratio 4"
            raise unsupported("layer_types / compress_ratios", config.ratios, reason)
        super().__post_init__()
        self._check_rate(_CSA, "compress_rate_csa", config.compress_rate_csa)
        self._check_rate(_HCA, "compress_rate_hca", config.compress_rate_hca)

    def _check_rate(self, kind: str, key: str, rate: int | None) -> None:
        """A kind's own key outranks its entry in compress_rates."""
        if rate is None:
            key = f"compress_rates.{kind}"
            rate = (self.config.compress_rates or _RATIOS).get(kind)
        if rate != _RATIOS[kind] and _RATIOS[kind] in self.config.ratios:
            raise unsupported(key, rate, f"llama.cpp always compresses {_RATIOS[kind]} tokens in such layers")

    def mtp_metadata(self) -> Metadata:
        return {"attention.compress_ratios": [*self.config.ratios, 0]}

    def mtp_settings(self) -> Mapping[str, object]:
        kinds = {ratio: kind for kind, ratio in _RATIOS.items()}
        return {"layer_types": [kinds[ratio] for ratio in (*self.config.ratios, 0)]}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        config = self.config
        ratio = config.ratios[index] if index < config.num_hidden_layers else 0
        yield from super().layer_tensors(layer, index)
        if ratio:
            yield from self._compressor(layer, "attn_compressor", config.head_dim, ratio)
        if ratio == _RATIOS[_CSA]:
            yield from self._compressor(layer, "indexer_compressor", config.index_head_dim, ratio)
            yield from self._indexer_queries(layer)

    def _compressor(self, layer: Scope, module: str, size: int, ratio: int) -> Iterator[Output]:
        # Short blocks overlap: a token has one projection for its own block, and one for the next.
        width = 2 * size if ratio == _RATIOS[_CSA] else size
        yield layer.copy(f"{module}_kv.weight", Role.ATTENTION, width, self.config.hidden_size)
        yield layer.copy(f"{module}_gate.weight", Role.ATTENTION, width, self.config.hidden_size)
        yield layer.copy(f"{module}_ape.weight", Role.CONSTANT, ratio, width)
        yield layer.copy(f"{module}_norm.weight", Role.NORM, size)


class CompressedRope(RopeByKind):
    """Layers with compression have a base of their own, and only they are scaled."""

    config: SharedHeadConfig
    section_names = ("main", "compress")

    def __init__(self, config: SharedHeadConfig) -> None:
        super().__init__(config, ("compress", "main"))
        self.main, self.compress = self.ropes["main"], self.ropes["compress"]
        self.dimensions = self.compress.dimensions
        if self.main.dimensions != self.dimensions:
            reason = "llama.cpp rotates as many dimensions in every layer"
            raise unsupported(f"{self.compress.key}.partial_rotary_factor", self.compress.rotary_fraction, reason)
        if not math.isclose(self.compress.magnitude, 1):
            reason = "llama.cpp runs this model only with 1"
            raise unsupported(f"{self.compress.key}.attention_factor", self.compress.section.attention_factor, reason)

    def _rope(self, kind: str) -> Rope:
        """transformers saves a section of each kind. The publisher's one section scales only the compressed layers."""
        config, key, section = self.config, self.key, self.sections
        if section.main and section.compress:
            key, section = f"{key}.{kind}", getattr(section, kind)
            if not (section.partial_rotary_factor or config.partial_rotary_factor):
                raise missing(f"{key}.partial_rotary_factor")
        elif kind == "main":
            section = RopeSection()
        else:
            fixed = {"rope_theta": config.compress_rope_theta, "partial_rotary_factor": None}
            section = RopeSection.parse({"attention_factor": 1.0, **section.model_dump(exclude_unset=True), **fixed})
        return PartialRope(config, kinds=() if kind == "main" else COMMON_KINDS, section=(key, section))

    def metadata(self) -> Metadata:
        metadata = super().metadata()
        metadata.pop("rope.scaling.attn_factor", None)  # the runtime derives its own
        return metadata | {"rope.freq_base": self.main.theta, "attention.compress_rope_freq_base": self.compress.theta}

    def remarks(self) -> Iterator[Remark]:
        yield from self.key_remarks()
        yield from self.compress.scaling_remarks()

    def key_remarks(self) -> Iterator[Remark]:
        config, key, section = self.config, self.key, self.sections
        fraction = self.compress.rotary_fraction
        yield from hidden_keys(config, {"rope_theta": self.main.theta, "partial_rotary_factor": fraction})
        yield from stray_keys(config)
        if section.main and section.compress:
            yield from outer_remarks(key, section, self.section_names)
            for name, rope in (("rope_theta", self.main), ("compress_rope_theta", self.compress)):
                yield from overruled(config, name, rope.key, rope.theta)
                yield from section_remarks(rope.key, rope.section)
            yield from overruled(config, "partial_rotary_factor", self.compress.key, fraction)
            return
        yield from section_remarks(key, section)
        if section.rope_theta not in (None, self.main.theta, self.compress.theta):
            yield Remark(f"{key}.rope_theta is ignored: this model reads rope_theta and compress_rope_theta beside it")
        if section.partial_rotary_factor not in (None, fraction):
            yield Remark(f"{key}.partial_rotary_factor is ignored: this model reads it only beside {key}")


@dataclass(frozen=True)
class MhcMtp(Part):
    """What surrounds the MTP layer. llama.cpp looks for the weights that join its streams under the model's name."""

    mhc: Mhc

    replacements = {
        **{name: name for name in ("e_proj", "h_proj", "enorm", "hnorm", "main_proj")},
        **{f"output_hc_{name}.weight": f"hc_head_{name}" for name in ("fn", "base", "scale")},
        "shared_head_norm": "norm",
    }

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        return self.mhc.model_tensors(model)

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if layer.has("main_proj.weight"):
            raise ArchError(
                f"{layer.source_name('main_proj.weight')} belongs to a DSpark draft model, which cannot be written as "
                "multi-token prediction. Convert without --keep-mtp or --mtp; --dspark writes it as a draft."
            )
        hidden = self.mhc.config.hidden_size
        yield from summed_projections(layer, hidden, hidden)
        yield layer.copy("shared_head_norm.weight", Role.NORM, hidden)


@dataclass(frozen=True)
class HashRouting(Part):
    """The first layers look up a token's experts by its id. The others choose by score, with a bias."""

    config: DeepseekV4Config

    replacements = {"ffn_gate_tid2eid.weight": ("ffn.gate.tid2eid", "mlp.gate.tid2eid")}

    def metadata(self) -> Metadata:
        return {"hash_layer_count": self.config.hash_layers}

    def mtp_settings(self) -> Mapping[str, object]:
        layers = range(self.config.num_hidden_layers + 1)
        return {"mlp_layer_types": ["hash_moe" if index < self.config.hash_layers else "moe" for index in layers]}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        config = self.config
        if index < config.hash_layers:
            yield layer.copy("ffn_gate_tid2eid.weight", Role.INDEX, config.vocab_size, config.num_experts_per_tok)
        else:
            yield layer.copy("exp_probs_b.bias", Role.BIAS, config.n_routed_experts)


class DeepseekV4Memory(Memory):
    """`llama_kv_cache_dsv4`: each layer has a window of latents, and may have compressed ones for the whole context."""

    def window(self, layer: int) -> int:
        return self.number("attention.sliding_window")

    def cached_values(self, layer: int) -> int:
        return self.head_length("key", layer)

    def ratio(self, layer: int) -> int:
        """Zero if the layer compresses nothing itself."""
        return self.number("attention.compress_ratios", layer)

    def indexed(self, layer: int) -> int:
        return super().indexed(layer) if self.ratio(layer) == _RATIOS[_CSA] else 0

    def cache(self, layer: int, context: int) -> int:
        latent, ratio = self.cached_values(layer), self.ratio(layer)
        compressed = padded(math.ceil(padded(context) / ratio)) if ratio else 0
        return F16 * (latent * self.cells(layer, context) + (latent + self.indexed(layer)) * compressed)

    def state(self, layer: int) -> int:
        """The values and scores of the tokens that wait to be compressed. CSA's blocks overlap."""
        overlap = 4 if self.ratio(layer) == _RATIOS[_CSA] else 1  # twice the tokens, each twice as wide
        return 2 * F32 * overlap * self.ratio(layer) * (self.cached_values(layer) + self.indexed(layer))


@listed
class DeepseekV4(Family[DeepseekV4Config]):
    runtime = Runtime(
        memory=DeepseekV4Memory, in_b9222=False, adapters="without_head", varying_tensors=("indexer", "compressor")
    )
    config_type = DeepseekV4Config
    required_settings = {"scoring_func": "sqrtsoftplus", "mlp_bias": False}
    unread_settings = {
        "norm_topk_prob": True,
        "n_shared_experts": 1,
        "topk_method": "noaux_tc",
        "num_key_value_heads": 1,
        "attention_bias": False,
    }

    replacements = merge(
        {
            "token_embd": "model.embed",
            "output": ("model.head", "head"),
            "attn_norm": "attn_norm",
            "ffn_norm": "ffn_norm",
            "ffn_gate_inp": "ffn.gate",
            "exp_probs_b.bias": "ffn.gate.bias",
        },
        {f"ffn_{projection}_shexp": f"ffn.shared_experts.{name}" for projection, name in NUMBERED_NAMES.items()},
        numbered_expert_names("ffn"),
    )

    def parts(self) -> Sequence[Part]:
        config = self.config
        rope = CompressedRope(config)
        hidden, width = config.hidden_size, config.moe_intermediate_size
        experts = RoutedExperts(hidden, width, config.n_routed_experts, config.num_experts_per_tok)
        return (
            Decoder(config, needs_head=True),
            self._mhc(),
            rope,
            CsaHca(config, rope.dimensions),
            experts,
            Routing(experts, SQRT_SOFTPLUS, scale=config.routed_scaling_factor, has_bias=False),
            HashRouting(config),
            SharedExperts(hidden, width),
            swiglu_clamp(config.swiglu_limit),
        )

    def _mhc(self) -> Mhc:
        return Mhc(self.config, has_head=True, in_mtp=True)

    def mtp_layout(self) -> MtpLayout:
        ratios = self.config.compress_ratios or []
        index = self.config.num_hidden_layers
        if index < len(ratios) and ratios[index]:
            reason = "llama.cpp's multi-token prediction compresses nothing"
            raise unsupported(f"compress_ratios[{index}]", ratios[index], reason)
        around = MhcMtp(self._mhc())
        return MtpLayout(
            prefixes=("mtp.0.",), layer="", replacements=around.replacements, around=around, takes_streams=True
        )

    def metadata(self) -> Metadata:
        return {"feed_forward_length": self.config.moe_intermediate_size, "expert_shared_count": 1}

    def ignored(self) -> Mapping[str, str]:
        hashed = "|".join(map(str, range(self.config.hash_layers)))
        return {
            **VISION,
            rf"model\.layers\.({hashed})\.ffn\.gate\.bias": "biases of layers that choose experts by a table",
        }
