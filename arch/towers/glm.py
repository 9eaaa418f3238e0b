"""The towers of GLM-4.5V and GLM-5.3-Flash."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, TypeVar

from arch.base.component import Part
from arch.base.config import Heads, Layers, Positive, Width, aliased
from arch.base.output import Metadata, Remark
from arch.parts.mlp import mlp_names
from arch.towers.config import PatchSide, Side, VisionConfig
from arch.towers.parts import Convolution, Linear, Norm, Table, TwoFramePatches, gated_mlp
from arch.towers.tower import Tower


class Glm4vVisionConfig(VisionConfig):
    hidden_size: Width = 1536
    intermediate_size: Width = 13696
    num_hidden_layers: Layers = aliased(24, "num_hidden_layers", "depth")
    num_attention_heads: Heads = aliased(12, "num_attention_heads", "num_heads")
    patch_size: PatchSide = 14
    hidden_act: str = "silu"
    image_size: Side = 336
    out_hidden_size: Width = 4096
    attention_bias: bool = False


class Glm5VisionConfig(Glm4vVisionConfig):
    hidden_size: Width = 1024
    intermediate_size: Width = 4096
    num_attention_heads: Heads = aliased(16, "num_attention_heads", "num_heads")
    out_hidden_size: Width = 1536
    attention_bias: bool = True
    projection_intermediate_size: Width = 10240
    swiglu_limit: Positive = 10.0


ConfigT = TypeVar("ConfigT", bound=Glm4vVisionConfig, covariant=True)


class _GlmTower(Tower[ConfigT]):
    layer_prefix = "vision.blocks.{}."
    required_settings: ClassVar[Mapping[str, object]] = {"spatial_merge_size": 2, "temporal_patch_size": 2}
    replacements = {
        "v.patch_embd": "vision.patch_embed.proj",
        "v.norm_embd": "vision.post_conv_layernorm",
        "v.position_embd": "vision.embeddings.position_embedding",
        "v.post_ln": "vision.post_layernorm",
        "mm.patch_merger": "vision.downsample",
        "mm.model.fc": "vision.merger.proj",
        "mm.post_norm": "vision.merger.post_projection_norm",
        **{f"mm.{side}": f"vision.merger.{side}_proj" for side in ("gate", "up", "down")},
        "ln1": "norm1",
        "attn_qkv": "attn.qkv",
        "attn_q_norm": "attn.q_norm",
        "attn_k_norm": "attn.k_norm",
        "attn_out": "attn.proj",
        "ln2": "norm2",
        **mlp_names("mlp"),
    }
    needed_tensors = (
        *("v.patch_embd.weight", "v.patch_embd.weight.1", "v.patch_embd.bias", "v.post_ln.weight"),
        *("mm.patch_merger.weight", "mm.patch_merger.bias", "mm.model.fc.weight", "mm.post_norm.weight"),
        *("mm.post_norm.bias", "mm.gate.weight", "mm.up.weight", "mm.down.weight"),
    )
    needed_in_layers = (*Tower.needed_in_layers, "ffn_gate")
    assumed_keys = {"vision.spatial_merge_size": 2}
    merge_size = 2

    @property
    def epsilon(self) -> float:
        return self.config.rms_norm_eps

    def around_the_layers(self, merger_width: int) -> Sequence[Part]:
        config = self.config
        width = config.hidden_size
        text_width = self.text_width
        if config.out_hidden_size != text_width:
            raise self.refusal("out_hidden_size", config.out_hidden_size, f"the text model is {text_width} wide")
        return (
            TwoFramePatches(width, config.patch_size),
            Norm("v.post_ln", width),
            Convolution("mm.patch_merger", width, text_width, self.merge_size),
            Linear("mm.model.fc", text_width, text_width),
            Norm("mm.post_norm", text_width, bias=True),
            *gated_mlp(text_width, merger_width, prefix="mm."),
        )

    def metadata(self) -> Metadata:
        own = {"vision.image_size": self.config.image_size, "vision.spatial_merge_size": self.merge_size}
        return super().metadata() | own


class Glm4vTower(_GlmTower[Glm4vVisionConfig]):
    """`intermediate_size` is the merger's width. The layers' MLPs are `out_hidden_size` wide."""

    architectures = ["Glm4vMoeForConditionalGeneration"]
    model_types = ["glm4v_moe"]
    projector_type = "glm4v"
    config_type = Glm4vVisionConfig

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            *self.around_the_layers(config.intermediate_size),
            Norm("v.norm_embd", config.hidden_size),
            Table("v.position_embd.weight", ((config.image_size // config.patch_size) ** 2, config.hidden_size)),
        )

    def layer(self) -> Sequence[Part]:
        config, width = self.config, self.config.hidden_size
        return (
            Norm("ln1", width),
            Linear("attn_qkv", width, 3 * width, bias=config.attention_bias),
            Linear("attn_out", width, width),
            Norm("ln2", width),
            *gated_mlp(width, config.out_hidden_size),
        )

    def metadata(self) -> Metadata:
        return super().metadata() | {"vision.feed_forward_length": self.config.out_hidden_size}

    def remarks(self) -> Iterator[Remark]:
        yield from super().remarks()
        yield Remark(
            "libmtmd resizes images in its own way, with padding and to between 8 and 4,096 tokens, so an image that "
            f"needs resizing gives other embeddings than in transformers; sides that are multiples of "
            f"{self.merge_size * self.config.patch_size} need none",
            is_warning=False,
        )


class Glm5Tower(_GlmTower[Glm5VisionConfig]):
    architectures = ["Glm5NextForConditionalGeneration"]
    model_types = ["glm5_next"]
    projector_type = "glm5v"
    config_type = Glm5VisionConfig
    required_settings = {**_GlmTower.required_settings, "hidden_act": "silu"}  # only that one is clamped
    needed_keys = ("vision.swiglu_clamp", "vision.image_min_pixels", "vision.image_max_pixels")

    def parts(self) -> Sequence[Part]:
        return self.around_the_layers(self.config.projection_intermediate_size)

    def layer(self) -> Sequence[Part]:
        config, width = self.config, self.config.hidden_size
        return (
            Norm("ln1", width),
            Linear("attn_qkv", width, 3 * width, bias=config.attention_bias),
            Norm("attn_q_norm", config.head_size),
            Norm("attn_k_norm", config.head_size),
            Linear("attn_out", width, width, bias=config.attention_bias),
            Norm("ln2", width),
            *gated_mlp(width, config.intermediate_size, bias=config.attention_bias),
        )

    def metadata(self) -> Metadata:
        images, per_token = self.images, (self.merge_size * self.config.patch_size) ** 2
        limits = images.pixel_limits(images.min_image_tokens * per_token, images.max_image_tokens * per_token)
        return super().metadata() | {"vision.swiglu_clamp": self.config.swiglu_limit, **limits}
