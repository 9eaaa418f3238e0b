"""Gemma 4's tower, and what the unified models have in its place."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from arch.base.component import Part
from arch.base.config import Heads, Layers, NonNegative, Width, aliased
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.scope import Scope
from arch.parts.mlp import mlp_names
from arch.repack import evens_then_odds
from arch.towers.audio import Conformer, Waveform
from arch.towers.config import PatchSide, VisionConfig
from arch.towers.parts import Linear, Module, Norm, Table, gated_mlp, reordered
from arch.towers.tower import GELUS, Tower

_COLOUR_FIRST = (2, 0, 1)  # Gemma lists a patch pixel by pixel, and libmtmd colour by colour
_LINEARS = {
    **{f"attn_{side}": f"self_attn.{side}_proj" for side in "qkv"},
    "attn_out": "self_attn.o_proj",
    **mlp_names("mlp"),
}


class _GemmaConfig(VisionConfig):
    rms_norm_eps: NonNegative = 1e-6
    pooling_kernel_size: PatchSide = 3


ConfigT = TypeVar("ConfigT", bound=_GemmaConfig, covariant=True)


class _GemmaTower(Tower[ConfigT]):
    layer_prefix = "vision.encoder.layers.{}."
    needed_tensors = ("v.patch_embd.weight", "v.position_embd.weight", "mm.input_projection.weight")
    needed_in_layers = (*_LINEARS, "ln1", "attn_q_norm", "attn_k_norm", "attn_post_norm", "ln2", "ffn_post_norm")
    unread_keys = ("use_gelu", "use_silu")
    assumed_keys = {"vision.projector.scale_factor": 3}
    rope_theta = 100.0
    normalises_by_default = False

    @property
    def epsilon(self) -> float:
        return self.config.rms_norm_eps

    @property
    def merge_size(self) -> int:
        return self.config.pooling_kernel_size

    def metadata(self) -> Metadata:
        # libmtmd demands an image size, and does not use it.
        return super().metadata() | {"vision.image_size": 224, "vision.projector.scale_factor": self.merge_size}

    def remarks(self) -> Iterator[Remark]:
        yield from super().remarks()
        budget = self.images.max_soft_tokens
        yield Remark(
            f"transformers resizes every image to about {budget} tokens, but libmtmd keeps it between 70 and 1,120, "
            f"so an image that needs resizing gives other embeddings; --image-min-tokens {budget} --image-max-tokens "
            f"{budget} comes closest",
            is_warning=False,
        )


class Gemma4VisionConfig(_GemmaConfig):
    hidden_size: Width = 768
    intermediate_size: Width = 3072
    num_hidden_layers: Layers = 16
    num_attention_heads: Heads = 12
    num_key_value_heads: Heads = 12
    head_dim: Width = 64
    hidden_act: str = aliased("gelu_pytorch_tanh", "hidden_activation")
    position_embedding_size: Width = 10240
    use_clipped_linears: bool = False
    standardize: bool = False

    @property
    def head_size(self) -> int:
        return self.head_dim


@dataclass(frozen=True)
class _LinearPatches(Module):
    """A linear module over each patch, as a convolution."""

    width: int
    size: int

    def tensors(self, scope: Scope) -> Iterator[Output]:
        weight = scope.source("v.patch_embd.weight", self.width, 3 * self.size**2)
        kernel = reordered(weight, (self.size, self.size, 3), _COLOUR_FIRST)
        yield scope.output("v.patch_embd.weight", Role.CONSTANT, kernel.reshape(self.width, 3, self.size, self.size))


class Gemma4Tower(_GemmaTower[Gemma4VisionConfig]):
    architectures = ["Gemma4ForConditionalGeneration"]
    model_types = ["gemma4"]
    projector_type = "gemma4v"
    config_type = Gemma4VisionConfig
    audio_type = Conformer
    renames = {r"\.linear\.": "."}  # the matrix within a clamped module
    replacements = {
        "v.patch_embd": "vision.patch_embedder.input_proj",
        "v.position_embd.weight": "vision.patch_embedder.position_embedding_table",
        "v.std_bias": "vision.std_bias",
        "v.std_scale": "vision.std_scale",
        "mm.input_projection": "embed_vision.embedding_projection",
        "ln1": "input_layernorm",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
        **_LINEARS,
    }

    def parts(self) -> Sequence[Part]:
        config, width = self.config, self.config.hidden_size
        if config.hidden_act not in GELUS:
            raise self.refusal("hidden_act", config.hidden_act, "libmtmd always takes GELU for this tower")
        statistics = [Table("v.std_bias", (width,)), Table("v.std_scale", (width,))] if config.standardize else []
        return (
            _LinearPatches(width, config.patch_size),
            Table("v.position_embd.weight", (2, config.position_embedding_size, width)),
            *statistics,
            Linear("mm.input_projection", width, self.text_width),
        )

    def layer(self) -> Sequence[Part]:
        config = self.config
        width = config.hidden_size
        clamped = config.use_clipped_linears
        queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        return (
            *(Norm(name, width) for name in ("ln1", "attn_post_norm", "ln2", "ffn_post_norm")),
            Linear("attn_q", width, queries, clamped=clamped),
            Linear("attn_k", width, keys, clamped=clamped),
            Linear("attn_v", width, keys, clamped=clamped),
            Norm("attn_q_norm", config.head_dim),
            Norm("attn_k_norm", config.head_dim),
            Linear("attn_out", queries, width, clamped=clamped),
            *gated_mlp(width, config.intermediate_size, clamped=clamped),
        )

    def metadata(self) -> Metadata:
        return super().metadata() | {
            "vision.attention.head_dim": self.config.head_dim,
            "vision.attention.head_count_kv": self.config.num_key_value_heads,
        }


class UnifiedVisionConfig(_GemmaConfig):
    hidden_size: Width = aliased(3840, "mm_embed_dim")
    mm_posemb_size: Width = 1120


@dataclass(frozen=True)
class _NormedPatches(Module):
    """A norm and a linear module over the pixels of each token, and a table of positions for each axis."""

    width: int
    size: int
    positions: int

    def tensors(self, scope: Scope) -> Iterator[Output]:
        patch, values = (self.size, self.size, 3), 3 * self.size**2
        for name in ("v.patch_norm.1.weight", "v.patch_norm.1.bias"):
            by_colour = reordered(scope.source(name, values), patch, _COLOUR_FIRST)
            yield scope.output(name, Role.NORM, by_colour.reshape(values))
        weight = scope.source("v.patch_embd.weight", self.width, values)
        yield scope.output("v.patch_embd.weight", Role.MLP, reordered(weight, patch, _COLOUR_FIRST))
        yield scope.copy("v.patch_embd.bias", Role.BIAS, self.width)
        table = scope.source("v.position_embd.weight", self.positions, 2, self.width)
        rows = 2 * self.positions
        by_axis = table.reshape(rows, self.width).take(0, evens_then_odds(rows))
        yield scope.output("v.position_embd.weight", Role.CONSTANT, by_axis.reshape(2, self.positions, self.width))


class UnifiedTower(_GemmaTower[UnifiedVisionConfig]):
    """It has no layers: the text model sees the patches almost as they are."""

    architectures = ["Gemma4UnifiedForConditionalGeneration"]
    model_types = ["gemma4_unified"]
    projector_type = "gemma4uv"
    config_type = UnifiedVisionConfig
    audio_type = Waveform
    renames = {r"^vision_embedder\.": "embed_vision.", r"\.multimodal_embedder\.": "."}
    replacements = {
        "v.patch_norm.1": "embed_vision.patch_ln1",
        "v.patch_embd": "embed_vision.patch_dense",
        "v.patch_norm.2": "embed_vision.patch_ln2",
        "v.position_embd.weight": "embed_vision.pos_embedding",
        "v.patch_norm.3": "embed_vision.pos_norm",
        "mm.input_projection": "embed_vision.embedding_projection",
    }
    layer_count = 0

    def parts(self) -> Sequence[Part]:
        config, width = self.config, self.config.hidden_size
        if self.merge_size * config.patch_size > 128:
            raise self.refusal("pooling_kernel_size", self.merge_size, "a token may be at most 128 pixels wide")
        return (
            _NormedPatches(width, self.merge_size * config.patch_size, config.mm_posemb_size),
            Norm("v.patch_norm.2", width, bias=True),
            Norm("v.patch_norm.3", width, bias=True),
            Linear("mm.input_projection", width, self.text_width),
        )

    def layer(self) -> Sequence[Part]:
        return ()

    def metadata(self) -> Metadata:
        return super().metadata() | {"vision.feed_forward_length": 0, "vision.attention.head_count": 0}
