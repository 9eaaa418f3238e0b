"""The tower of Qwen3.5 and Qwen4, and Qwen3-VL's, which also feeds some of its layers to the text model."""

from collections.abc import Sequence
from math import isqrt
from typing import ClassVar

from arch.base.component import Part, Stack
from arch.base.config import Count, Width
from arch.base.output import Metadata
from arch.towers.config import VisionConfig
from arch.towers.parts import Linear, Norm, Table, TwoFramePatches, plain_mlp
from arch.towers.tower import Tower

# The defaults of transformers' image processor.
_LEAST_PIXELS = 56**2
_MOST_PIXELS = 1280 * 28**2


class QwenVisionConfig(VisionConfig):
    out_hidden_size: Width = 3584
    num_position_embeddings: Width = 2304
    deepstack_visual_indexes: list[Count] = [8, 16, 24]


class Qwen35Tower(Tower[QwenVisionConfig]):
    architectures: ClassVar[Sequence[str]] = [
        *("Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration"),
        *("Qwen4ExpForConditionalGeneration", "Qwen4MoeForConditionalGeneration"),
    ]
    model_types: ClassVar[Sequence[str]] = ["qwen3_5", "qwen3_5_moe", "qwen4_exp", "qwen4_moe"]
    projector_type = "qwen3vl_merger"
    config_type = QwenVisionConfig
    layer_prefix = "vision.blocks.{}."
    required_settings = {"spatial_merge_size": 2, "temporal_patch_size": 2}
    replacements = {
        "v.patch_embd": "vision.patch_embed.proj",
        "v.position_embd": "vision.pos_embed",
        "v.post_ln": "vision.merger.norm",
        "mm.0": "vision.merger.linear_fc1",
        "mm.2": "vision.merger.linear_fc2",
        "ln1": "norm1",
        "attn_qkv": "attn.qkv",
        "attn_out": "attn.proj",
        "ln2": "norm2",
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
        "norm": "norm",
        "fc1": "linear_fc1",
        "fc2": "linear_fc2",
    }
    needed_tensors = (
        *("v.patch_embd.weight", "v.patch_embd.weight.1", "v.patch_embd.bias", "v.position_embd.weight"),
        *("v.post_ln.weight", "v.post_ln.bias", "mm.0.weight", "mm.0.bias", "mm.2.weight", "mm.2.bias"),
    )
    assumed_keys = {"vision.spatial_merge_size": 2}
    epsilon = 1e-6
    merge_size = 2

    def parts(self) -> Sequence[Part]:
        config, width = self.config, self.config.hidden_size
        if config.out_hidden_size != self.text_width:
            raise self.refusal("out_hidden_size", config.out_hidden_size, f"the text model is {self.text_width} wide")
        if isqrt(config.num_position_embeddings) ** 2 != config.num_position_embeddings:
            raise self.refusal("num_position_embeddings", config.num_position_embeddings, "it is no square")
        return (
            TwoFramePatches(width, config.patch_size),
            Table("v.position_embd.weight", (config.num_position_embeddings, width)),
            Norm("v.post_ln", width, bias=True),
            Linear("mm.0", 4 * width, 4 * width, bias=True),
            Linear("mm.2", 4 * width, self.text_width, bias=True),
        )

    def layer(self) -> Sequence[Part]:
        width = self.config.hidden_size
        return (
            Norm("ln1", width, bias=True),
            Linear("attn_qkv", width, 3 * width, bias=True),
            Linear("attn_out", width, width, bias=True),
            Norm("ln2", width, bias=True),
            *plain_mlp(width, self.config.intermediate_size),
        )

    def metadata(self) -> Metadata:
        images = self.images
        least = images.min_pixels or images.size.shortest_edge or _LEAST_PIXELS
        most = images.max_pixels or images.size.longest_edge or _MOST_PIXELS
        return super().metadata() | {
            "vision.image_size": isqrt(self.config.num_position_embeddings) * self.config.patch_size,
            "vision.spatial_merge_size": self.merge_size,
            "vision.is_deepstack_layers": [index in self.deepstack_layers for index in range(self.layer_count)],
            **images.pixel_limits(least, most),
        }

    @property
    def deepstack_layers(self) -> Sequence[int]:
        return ()


class Qwen3VlTower(Qwen35Tower):
    architectures = ["Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration"]
    model_types = ["qwen3_vl", "qwen3_vl_moe"]

    @property
    def deepstack_layers(self) -> Sequence[int]:
        layers = self.config.deepstack_visual_indexes
        if len(set(layers) & set(range(self.layer_count))) != len(layers):
            raise self.refusal("deepstack_visual_indexes", layers, "each must name another layer of the tower")
        return layers

    def stacks(self) -> Sequence[Stack]:
        merged = 4 * self.config.hidden_size
        merger = (
            Norm("norm", merged, bias=True),
            Linear("fc1", merged, merged, bias=True),
            Linear("fc2", merged, self.text_width, bias=True),
        )
        # The checkpoint numbers the mergers by their place in the list, and the file by their layer.
        mergers = [
            Stack(merger, [layer], f"vision.deepstack_merger_list.{place}.", "v.deepstack.{}.")
            for place, layer in enumerate(self.deepstack_layers)
        ]
        return [*super().stacks(), *mergers]
