"""Typed views of a tower's config, and of the settings by which images are prepared for it."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field

from arch.base.config import (
    Count,
    Heads,
    Layers,
    NonNegative,
    Positive,
    RopeSection,
    Section,
    Width,
    aliased,
    differing_settings,
    unsupported,
)
from arch.base.output import Metadata, Remark
from arch.errors import ArchError

_BICUBIC = 3  # as Pillow numbers its filters


def _one_side(value: object) -> object:
    sides = list(value.values()) if isinstance(value, Mapping) else value
    if not isinstance(sides, list):
        return value
    if len(sides) != 2 or sides[0] != sides[1]:
        raise ValueError("libmtmd needs a square")
    return sides[0]


def _for_each_colour(value: object) -> object:
    return [value] * 3 if isinstance(value, int | float) else value


Side = Annotated[int, Field(gt=0, le=8192), BeforeValidator(_one_side)]
PatchSide = Annotated[int, Field(gt=0, le=128), BeforeValidator(_one_side)]
Pixels = Annotated[int, Field(gt=0, lt=2**31)]
_Mean = Annotated[float, Field(gt=-1e6, lt=1e6)]
_Deviation = Annotated[float, Field(gt=1e-6, lt=1e6)]
_THREE = Field(min_length=3, max_length=3)


class VisionConfig(Section):
    """The keys of `vision_config` that most towers have."""

    model_config = ConfigDict(extra="allow")

    hidden_size: Width = 1152
    intermediate_size: Width = 4304
    num_hidden_layers: Layers = aliased(27, "num_hidden_layers", "depth")
    num_attention_heads: Heads = aliased(16, "num_attention_heads", "num_heads")
    patch_size: PatchSide = 16
    in_channels: Count = aliased(3, "in_channels", "num_channels")
    hidden_act: str = "gelu_pytorch_tanh"
    rms_norm_eps: NonNegative = 1e-5
    rope_theta: Positive | None = None
    rope_parameters: RopeSection | None = aliased(None, "rope_parameters", "rope_scaling")

    @property
    def head_size(self) -> int:
        size, remainder = divmod(self.hidden_size, self.num_attention_heads)
        if remainder:
            key = f"vision_config.{self.spellings('num_attention_heads')}"
            raise unsupported(key, self.num_attention_heads, f"it must divide the tower's width of {self.hidden_size}")
        return size


class _Size(Section):
    shortest_edge: Pixels | None = aliased(None, "shortest_edge", "min_pixels")
    longest_edge: Pixels | None = aliased(None, "longest_edge", "max_pixels")
    max_height: Pixels | None = None


class ImageSettings(Section):
    """preprocessor_config.json, or `image_processor` in processor_config.json."""

    file_name: str  # for messages
    do_resize: bool = True
    resample: int = _BICUBIC
    do_rescale: bool = True
    rescale_factor: _Deviation = 1 / 255
    do_normalize: bool | None = None
    image_mean: Annotated[list[_Mean], _THREE, BeforeValidator(_for_each_colour)] | None = None
    image_std: Annotated[list[_Deviation], _THREE, BeforeValidator(_for_each_colour)] | None = None
    patch_size: PatchSide | None = None
    merge_size: PatchSide | None = aliased(None, "merge_size", "merge_kernel_size", "pooling_kernel_size")
    # Each tower's processor has its own way to limit an image.
    size: _Size = Field(default_factory=_Size)
    min_pixels: Pixels | None = None
    max_pixels: Pixels | None = None
    min_image_tokens: Width = 16
    max_image_tokens: Width = 8000
    max_soft_tokens: Width = 280
    max_patches: Width = aliased(16384, "max_patches", "in_patch_limit")
    patch_limit_on_one_side: Width | None = None

    @classmethod
    def of(cls, document: Mapping[str, Any], file_name: str) -> Self:
        nested = document.get("media_proc_cfg")  # Moonshot's own processor
        try:
            return cls.parse({**(nested if isinstance(nested, Mapping) else {}), **document, "file_name": file_name})
        except ArchError as error:
            raise error.about(file_name) from None

    def normalisation(self, *, by_default: bool) -> Metadata:
        """libmtmd always divides by 255, so any other rescaling goes into the mean and the deviation."""
        means, deviations = [0.0] * 3, [1.0] * 3
        normalises = by_default if self.do_normalize is None else self.do_normalize
        if normalises:
            if not self.image_mean or not self.image_std:
                missing = "image_std" if self.image_mean else "image_mean"
                raise ArchError(f"{self.file_name} has no {missing}. Copy the file from the base model's repository.")
            means, deviations = self.image_mean, self.image_std
        scale = 255 * self.rescale_factor if self.do_rescale else 255
        return {
            "vision.image_mean": [mean / scale for mean in means],
            "vision.image_std": [deviation / scale for deviation in deviations],
        }

    def pixel_limits(self, least: int, most: int) -> Metadata:
        if not least <= most < 2**31:
            raise ArchError(f"{self.file_name} limits images to between {least:,} and {most:,} pixels. Correct that.")
        return {"vision.image_min_pixels": least, "vision.image_max_pixels": most}

    def remarks(self, patch_size: int, merge_size: int) -> Iterator[Remark]:
        if not self.do_resize:
            yield Remark(f"{self.file_name}: do_resize is false, but libmtmd always fits an image to its limits")
        elif self.resample != _BICUBIC:
            yield Remark(f"{self.file_name}: resample is {self.resample}, but libmtmd resizes bicubically (3)")
        of_tower = {"patch_size": patch_size, "merge_size": merge_size}
        for key, value in differing_settings(self, of_tower):
            yield Remark(f"{self.file_name}: {key} is {value}, but the file follows the tower's {of_tower[key]}")
