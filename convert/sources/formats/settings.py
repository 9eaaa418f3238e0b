"""What the readers of quantised formats need to know from a checkpoint's config files."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from arch.errors import ArchError
from convert.errors import InputError
from convert.sources.formats.declared import Declared, find_section, is_known, method_of, rotation_key, sections

_FACTS = ("method", "blocks", "groups", "needs_zero_points", "zeros_are_decremented", "zeros_borrow")
_USUAL_BLOCK = (128, 128)
_MLX_BITS, _MLX_GROUP = 4, 64  # its defaults


@dataclass(frozen=True)
class Settings:
    method: str = ""
    blocks: tuple[tuple[int, int], ...] = ()  # the block shapes in use
    groups: tuple[int, ...] = ()  # the group sizes in use
    needs_zero_points: bool = False
    # GPTQ version 1 stores zero - 1. AutoGPTQ wraps each code; GPTQModel borrows from the next.
    zeros_are_decremented: bool = False
    zeros_borrow: bool = False
    is_awq: bool = False
    module_groups: tuple[int, ...] = ()  # further group sizes, of some modules only
    widths: tuple[int, ...] = ()  # of compressed-tensors' integers, in bits
    # MLX's bits and group size by module. Those of all others are under "".
    mlx: Mapping[str, tuple[int, int]] = field(default_factory=dict, compare=False)
    is_weight_only: bool = False  # ModelOpt says so of some layers, whatever scales of inputs they have kept
    head_size: int = 0  # `head_dim`, if the config has one
    rounds_to_four_bits: bool = False  # whether float weights with scales are rounded as the model runs
    refusal: str = ""  # why codes cannot be read; a checkpoint that has only floats can

    @property
    def blocks_or_usual(self) -> tuple[tuple[int, int], ...]:
        """FP8 has blocks of 128x128 unless the config names others."""
        return self.blocks or (_USUAL_BLOCK,)

    def facts(self) -> dict[str, Any]:
        """What goes into the fingerprints of journals and manifests, which outlive a version of this program."""
        facts = {name: getattr(self, name) for name in _FACTS}
        # Only AutoRound's layout can change, in a file beside config.json, while the six stay as they are.
        return facts | {"is_awq": self.is_awq} if self.method == "auto-round" else facts


def read_settings(config: Mapping[str, Any], folder: Path) -> Settings:
    section = find_section(config, folder)
    if section is None:
        return Settings()
    method = method_of(section)
    if key := rotation_key(section):  # then not even floats are the plain weights
        raise InputError(
            f"the weights are quantised with {method:.100} with rotations ({key}), which cannot be read. "
            f"Convert the original checkpoint. If the rotations were undone, remove {key}."
        )
    return replace(
        _settings(method, section),
        mlx=_mlx_modules(config),
        is_weight_only="W4A16" in str(section).upper(),
        head_size=_size(config.get("head_dim"), 0),
    )


def unreadable(scheme: str) -> str:
    return (
        f"the weights are quantised with {scheme:.100}, which cannot be read. Convert the original checkpoint, or one "
        "in FP8, int8, int4, MXFP4, NVFP4, GPTQ, AWQ, AutoRound, bitsandbytes or MLX's formats."
    )


def _settings(method: str, section: Mapping[str, Any]) -> Settings:
    if not is_known(method):
        return Settings(method, refusal=unreadable(method))
    try:
        declared = Declared.parse(section)
    except ArchError as error:
        return Settings(method, refusal=str(error))
    numbers, layout, scheme = declared.numbers, declared.layout(method), declared.unreadable(method)
    integers = [each for each in numbers if each.type == "int"]
    sizes = [declared.group_size, *(each.group_size for each in numbers)]
    module_sizes = [each.group_size for each in declared.overrides]
    blocks = [declared.weight_block_size, *(each.block_structure for each in numbers), *sizes, *module_sizes]
    return Settings(
        method=method,
        blocks=tuple(block for block in blocks if isinstance(block, tuple)),
        groups=tuple(size for size in sizes if isinstance(size, int) and size > 0),
        needs_zero_points=bool(integers) and not any(each.symmetric for each in integers),
        zeros_are_decremented=method in ("gptq", "auto-round") and layout == "gptq",
        zeros_borrow="gptqmodel" in str(declared.meta.get("quantizer")),
        is_awq=layout == "gemm",
        module_groups=tuple(sorted({size for size in module_sizes if isinstance(size, int) and size > 0})),
        widths=tuple(sorted({each.num_bits for each in integers})),
        rounds_to_four_bits=declared.rounds_to_four_bits,
        refusal=scheme and unreadable(scheme),
    )


def _mlx_modules(config: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """MLX goes by `quantization`, even where `quantization_config` names another method."""
    for section in sections(config, "quantization", "quantization_config"):
        if isinstance(section, Mapping) and "bits" in section:
            modules = {name: each for name, each in section.items() if isinstance(each, Mapping)} | {"": section}
            return {
                name: (_size(each.get("bits"), _MLX_BITS), _size(each.get("group_size"), _MLX_GROUP))
                for name, each in modules.items()
            }
    return {}


def _size(value: object, default: int) -> int:
    return value if isinstance(value, int) and value > 0 else default
