"""A checkpoint's `quantization_config`: what the readers of formats need from it, and which schemes cannot be read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from arch.base.config import Section, Width
from arch.errors import ArchError
from convert.containers.jsonfile import read_object
from convert.errors import InputError

_FACTS = ("method", "blocks", "groups", "needs_zero_points", "zeros_are_decremented", "zeros_borrow")
_USUAL_BLOCK = (128, 128)
_MLX_BITS, _MLX_GROUP = 4, 64  # its defaults

_METHODS = (
    *("fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "compressed-tensors", "modelopt"),
    *("gptq", "awq", "auto-round", "bitsandbytes", "mlx"),
)
_MODELOPT_ALGORITHMS = (
    *("FP8", "FP8_PB_WO", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "W8A16", "W8A8_SQ_PER_CHANNEL", "MIXED_PRECISION"),
    *("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8", "NVFP4", "NVFP4_AWQ", "W4A16_NVFP4", "W4A8_NVFP4_FP8"),
)
_METHODS_BY_SIDE_FILE = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_LAYOUTS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}
_NUMBER_TYPES = (*(("int", bits) for bits in range(1, 9)), ("float", 4), ("float", 8))
# Their tensors have the dtypes of MXFP4's, but mean something else.
_LIKE_MXFP4 = re.compile(r"mx_?int|e5m3|nvfp4_v2")

Block = tuple[Width, Width]
GroupSize = Annotated[int, Field(ge=-1)]  # -1 is a whole row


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
    qkv_shards: int = 1  # of a fused `qkv_proj`, which were scaled apart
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


class Numbers(Section):
    """How compressed-tensors describes the weights of a group of modules."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    group_size: GroupSize | None = None
    block_structure: Block | None = None


class _Group(Section):
    weights: Numbers | None = None
    format: str = ""


class _Override(Section):
    """What GPTQModel and AutoRound set for some modules only."""

    group_size: GroupSize | Block | None = None
    data_type: str = ""


class Declared(Section):
    quant_algo: str | None = None
    weight_block_size: Block | None = None
    config_groups: dict[str, _Group | list[str]] = {}
    group_size: GroupSize | Block | None = Field(None, validation_alias=AliasChoices("group_size", "q_group_size"))
    data_type: str = ""
    checkpoint_format: str | None = None
    format: str | None = None
    packing_format: str = ""
    backend: Any = None
    version: Any = None
    is_marlin_format: bool = False
    quantization_status: str | None = None
    meta: dict[str, Any] = {}
    sparsity_config: dict[str, Any] = {}
    dynamic: dict[str, _Override | bool | None] | bool = {}
    extra_config: dict[str, _Override] = {}

    @property
    def groups(self) -> list[_Group]:
        return [group for group in self.config_groups.values() if isinstance(group, _Group)]

    @property
    def numbers(self) -> list[Numbers]:
        return [group.weights for group in self.groups if group.weights]

    @property
    def overrides(self) -> list[_Override]:
        dynamic = self.dynamic.values() if isinstance(self.dynamic, dict) else ()
        return [each for each in (*dynamic, *self.extra_config.values()) if isinstance(each, _Override)]

    @property
    def rounds_to_four_bits(self) -> bool:
        """Until it is compressed, compressed-tensors keeps float weights, and rounds them in each forward pass."""
        is_simulated = self.quantization_status in ("calibration", "frozen")
        return is_simulated and bool(self.numbers) and all(each.num_bits <= 4 for each in self.numbers)

    def layout(self, method: str) -> str:
        """How `qweight` and `qzeros` are arranged, in the words of GPTQ's and AWQ's configs."""
        if self.is_marlin_format:
            return "marlin"
        if method == "awq":
            return str(self.version or self.checkpoint_format or "gemm").lower()
        if method != "auto-round":
            return (self.checkpoint_format or self.format or "gptq").lower()
        packing = self.packing_format or str(self.backend)  # early versions have only a backend
        if "awq" in packing:
            return "gemm"
        has_plain_zeros = "gptqmodel" in packing or ("auto_round" in packing and "gptq" not in packing)
        return "gptq_v2" if has_plain_zeros else "gptq"

    def unreadable(self, method: str) -> str:
        """The name of what cannot be read, if there is such a thing."""
        if method == "modelopt" and (self.quant_algo or "FP8").upper() not in _MODELOPT_ALGORITHMS:
            return f"modelopt's {self.quant_algo}"
        if method in _LAYOUTS and self.layout(method) not in _LAYOUTS[method]:
            return f"{method} in the {self.layout(method)} layout"
        if self.sparsity_config.get("format") not in (None, "dense") or "marlin" in (self.format or ""):
            return f"{method} in the {self.sparsity_config.get('format') or self.format} layout"
        names = [self.data_type, self.format or "", *(each.format for each in self.groups)]
        names += [each.data_type for each in self.overrides]
        odd = [name for name in names if _LIKE_MXFP4.search(name)]
        odd += [f"{n.type}{n.num_bits}" for n in self.numbers if (n.type, n.num_bits) not in _NUMBER_TYPES]
        return f"{method} {odd[0]}" if odd else ""


def read_settings(config: Mapping[str, Any], folder: Path) -> Settings:
    section = _find_section(config, folder)
    if section is None:
        return Settings()
    method = _method_of(section)
    if key := _rotation_key(section):  # then not even floats are the plain weights
        raise InputError(
            f"the weights are quantised with {method:.100} with rotations ({key}), which cannot be read. "
            f"Convert the original checkpoint. If the rotations were undone, remove {key}."
        )
    return replace(
        _settings(method, section),
        mlx=_mlx_modules(config),
        is_weight_only="W4A16" in str(section).upper(),
        head_size=_size(config.get("head_dim"), 0),
        qkv_shards=_qkv_shards(config),
    )


def _qkv_shards(config: Mapping[str, Any]) -> int:
    is_sharded = config.get("attention_projection_layout") == "fused_qkv"
    return _size(config.get("tp_size") or config.get("num_key_value_heads"), 1) if is_sharded else 1


def unreadable(scheme: str) -> str:
    return (
        f"the weights are quantised with {scheme:.100}, which cannot be read. Convert the original checkpoint, or one "
        "in FP8, int8, int4, MXFP4, NVFP4, GPTQ, AWQ, AutoRound, bitsandbytes or MLX's formats."
    )


def _find_section(config: Mapping[str, Any], folder: Path) -> Mapping[str, Any] | None:
    for section in _sections(config, "quantization_config", "compression_config", "quantization"):
        if not isinstance(section, Mapping):
            raise InputError("config.json: quantization_config must be a JSON object. Correct the config.")
        inner = section.get("quantization")
        return {**section, **inner} if isinstance(inner, Mapping) else section
    for name, method in _METHODS_BY_SIDE_FILE.items():
        if (folder / name).exists():
            document = read_object(folder / name)
            if isinstance(model := document.get("model"), Mapping) and "parameter_groups" in model:
                return {"quant_method": method}  # it lists the tensors' formats, which their dtypes tell too
            inner = document.get("quantization")
            return {"quant_method": method, **(inner if isinstance(inner, Mapping) else document)}
    return None


def _sections(config: Mapping[str, Any], *keys: str) -> list[Any]:
    """What is set under these keys, in the config itself or in its `text_config`."""
    holders = [holder for holder in (config, config.get("text_config")) if isinstance(holder, Mapping)]
    return [holder[key] for key in keys for holder in holders if holder.get(key)]


def _method_of(section: Mapping[str, Any]) -> str:
    if method := section.get("quant_method"):
        return str(method).lower().removeprefix("intel/").replace("auto_round", "auto-round")
    if section.get("quant_algo"):
        return "modelopt"
    if any(key.startswith("load_in_") for key in section):
        return "bitsandbytes"
    return "mlx" if "bits" in section else "a scheme with no quant_method"


def _rotation_key(section: Mapping[str, Any]) -> str | None:
    """The key, if any, which says that activations are rotated as the model runs."""
    transforms = section.get("transform_config")
    if isinstance(transforms, Mapping) and transforms.get("config_groups"):
        return "transform_config"
    if re.search("rotation|quarot", str(section.get("algo_config"))):  # Quark's
        return "algo_config"
    return next((key for key in ("rotation_config", "spinquant_config", "hadamard_config") if section.get(key)), None)


def _settings(method: str, section: Mapping[str, Any]) -> Settings:
    if method not in _METHODS:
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
    for section in _sections(config, "quantization", "quantization_config"):
        if isinstance(section, Mapping) and "bits" in section:
            modules = {name: each for name, each in section.items() if isinstance(each, Mapping)} | {"": section}
            return {
                name: (_size(each.get("bits"), _MLX_BITS), _size(each.get("group_size"), _MLX_GROUP))
                for name, each in modules.items()
            }
    return {}


def _size(value: object, default: int) -> int:
    return value if isinstance(value, int) and value > 0 else default
