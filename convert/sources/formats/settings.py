"""What a checkpoint's config files say about its quantisation. Schemes that cannot be read are refused here."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from arch.config import Section, Width
from convert.errors import InputError
from convert.sources.jsonfile import read_object

_METHODS = ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "compressed-tensors", "modelopt", "gptq", "awq")
_MODELOPT_ALGORITHMS = (
    "FP8",
    "FP8_PB_WO",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "MXFP8",
    "MXFP4",
    "NVFP4",
    "W4A16_NVFP4",
    "MIXED_PRECISION",
)
_LAYOUTS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}

Block = tuple[Width, Width]
GroupSize = Annotated[int, Field(ge=-1)]  # -1 is a whole row


@dataclass(frozen=True)
class Settings:
    method: str = ""
    blocks: tuple[tuple[int, int], ...] = ()  # the FP8 block shapes in use
    groups: tuple[int, ...] = ()  # the group sizes in use
    needs_zero_points: bool = False
    # GPTQ version 1 stores zero - 1. AutoGPTQ wraps each nibble; GPTQModel borrows from the next.
    zeros_are_decremented: bool = False
    zeros_borrow: bool = False


class _Weights(Section):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    group_size: GroupSize | None = None
    block_structure: Block | None = None


class _Group(Section):
    weights: _Weights | None = None


class _Quantization(Section):
    quant_method: str = ""
    quant_algo: str | None = None
    weight_block_size: Block | None = None
    config_groups: dict[str, _Group | list[str]] = {}
    bits: int = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize | None = Field(None, validation_alias=AliasChoices("group_size", "q_group_size"))
    checkpoint_format: str | None = None
    format: str | None = None
    version: Any = None
    is_marlin_format: bool = False
    meta: dict[str, Any] = {}
    transform_config: dict[str, Any] = {}
    sparsity_config: dict[str, Any] = {}


def read_settings(config: Mapping[str, Any], folder: Path) -> Settings:
    declared = _declared(config, folder)
    if declared is None:
        return Settings()
    parsed = _Quantization.parse(declared)
    method = parsed.quant_method.lower() or ("modelopt" if parsed.quant_algo else "")
    if not method and "bits" in declared:
        raise _refusal("MLX's own quantisation")
    if method not in _METHODS:
        is_bitsandbytes = any(str(key).startswith("load_in_") for key in declared)
        raise _refusal(method or ("bitsandbytes" if is_bitsandbytes else "a scheme with no quant_method"))
    schemes = [group.weights for group in parsed.config_groups.values() if isinstance(group, _Group) and group.weights]
    layout = str(parsed.checkpoint_format or parsed.format or "gptq").lower()
    if method == "awq":
        layout = str(parsed.version or parsed.checkpoint_format or "gemm").lower()
    _refuse_variants(method, "marlin" if parsed.is_marlin_format else layout, parsed, schemes)
    integers = [scheme for scheme in schemes if scheme.type == "int"]
    return Settings(
        method=method,
        blocks=tuple(filter(None, [parsed.weight_block_size, *(scheme.block_structure for scheme in schemes)])),
        groups=tuple(size for size in (parsed.group_size, *(each.group_size for each in schemes)) if size and size > 0),
        needs_zero_points=bool(integers) and not any(scheme.symmetric for scheme in integers),
        zeros_are_decremented=(method, layout) == ("gptq", "gptq"),
        zeros_borrow="gptqmodel" in str(parsed.meta.get("quantizer")),
    )


def _declared(config: Mapping[str, Any], folder: Path) -> Mapping[str, Any] | None:
    holders = [holder for holder in (config, config.get("text_config")) if isinstance(holder, Mapping)]
    keys = ("quantization_config", "compression_config", "quantization")
    for section in (holder.get(key) for key in keys for holder in holders):
        if section and not isinstance(section, Mapping):
            raise InputError("config.json: quantization_config must be a JSON object. Correct the config.")
        if isinstance(section, Mapping) and section:
            return {**section, **inner} if isinstance(inner := section.get("quantization"), Mapping) else section
    for name, method in (
        ("hf_quant_config.json", "modelopt"),
        ("quantize_config.json", "gptq"),
        ("quant_config.json", "awq"),
    ):
        if (folder / name).exists():
            document = read_object(folder / name)
            return {
                "quant_method": method,
                **(inner if isinstance(inner := document.get("quantization"), Mapping) else document),
            }
    return None


def _refuse_variants(method: str, layout: str, parsed: _Quantization, schemes: list[_Weights]) -> None:
    if method == "modelopt" and (parsed.quant_algo or "FP8").upper() not in _MODELOPT_ALGORITHMS:
        raise _refusal(f"modelopt's {parsed.quant_algo}")
    if method in _LAYOUTS and parsed.bits != 4:
        raise _refusal(f"{parsed.bits}-bit {method}")
    if method in _LAYOUTS and layout not in _LAYOUTS[method]:
        raise _refusal(f"{method} in the {layout} layout")
    if parsed.transform_config.get("config_groups"):
        raise _refusal(f"{method} with rotations (transform_config)")
    if parsed.sparsity_config.get("format") not in (None, "dense") or "marlin" in (parsed.format or ""):
        raise _refusal(f"{method} in the {parsed.sparsity_config.get('format') or parsed.format} layout")
    for scheme in schemes:
        if (scheme.type, scheme.num_bits) not in (("int", 4), ("float", 4), ("float", 8)):
            raise _refusal(f"{method} {scheme.type}{scheme.num_bits}")


def _refusal(scheme: str) -> InputError:
    return InputError(
        f"the weights are quantised with {scheme:.100}, which cannot be read. Convert the original checkpoint, or one "
        "in FP8, int4, MXFP4, NVFP4, GPTQ or AWQ. If they are floats again, remove quantization_config."
    )
