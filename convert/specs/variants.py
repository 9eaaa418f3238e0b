"""What a release's --types and --config ask for."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_origin

from convert.errors import UsageError
from convert.specs import sizes, values
from convert.specs.option import options_of, parse_spec
from convert.specs.request import OutputSpec, Request, SplitSpec, TypeSpec
from convert.tensor_types import OUTTYPES, PRESETS, full_outtype

DEFAULT_TYPES = ("bf16", "q8_0", "q4_k_m")

_MOST_CONFIG_BYTES = 2**20
_SUFFIXES: dict[str, dict[str, Any]] = {
    "pure": {"pure": True, "recipe": None},
    **{name: {"recipe": name, "pure": False} for name in values.RECIPES},
}
_SHAPING = ("recipe", "tensor_type", "tensor_type_file", "output_tensor_type", "token_embedding_type")
_OWN_OPTIONS = {
    name: option for name, option in (options_of(TypeSpec) | options_of(SplitSpec)).items() if name != "imatrix"
}
_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,49}")


@dataclass(frozen=True)
class Variant:
    """One type of a release."""

    name: str | None  # in the manifest; None for a plain type, which goes by what it comes to
    output: OutputSpec
    options: Mapping[str, Any]  # as they would be given to hf2gguf
    is_named: bool  # in --types. Only then is it made again after it was uploaded and deleted

    @property
    def label(self) -> str:
        return self.name or self.output.outtype

    def split_like(self, earlier_options: Mapping[str, Any]) -> "Variant":
        """With the splits of an earlier run, unless it has options for them itself."""
        inherited = split_options(earlier_options)
        if not inherited or split_options(self.options):
            return self
        split = parse_spec(SplitSpec, {"split_max_size": self.output.split.split_max_size, **inherited})
        return replace(self, output=replace(self.output, split=split), options={**self.options, **inherited})


def split_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are given. Zero is a choice, unlike a switch that is off."""
    given = {keyword: options.get(keyword) for keyword in options_of(SplitSpec)}
    return {keyword: value for keyword, value in given.items() if value not in (None, "") and value is not False}


def variants_of(types: str | Iterable[str] | None, request: Request, split_size: int) -> list[Variant]:
    """`split_size` is the default for --split-max-size."""
    defined = _read_config(request.release.config) if request.release.config else {}
    listed = types.split(",") if isinstance(types, str) else types or ()
    named = list(dict.fromkeys(each.strip().lower() for each in listed if each.strip()))
    if types is not None and not named:
        raise UsageError("--types is empty. Give some, such as bf16,q8_0,q4_k_m.")
    wishes = {name: defined[name] if name in defined else _wish(name) for name in named}
    if defined.keys().isdisjoint(named):
        wishes |= defined
    wishes = wishes or {name: _wish(name) for name in DEFAULT_TYPES}

    has_mix = any(_is_mix(wish["type"]) for wish in wishes.values())
    variants = {}
    for name, wish in wishes.items():
        # Among other types, the options that shape a quantised mix apply only to the types below 8 bits.
        left_out: tuple[str, ...] = _SHAPING if has_mix and not _is_mix(wish["type"]) else ()
        left_out += ("recipe", "pure") if sizes.is_size(wish["type"]) else ()
        options = {key: value for key, value in request.given.items() if key not in left_out} | wish
        try:
            variant = _variant(name if name in defined else None, options, request, split_size, is_named=name in named)
        except UsageError as error:
            place = f"{request.release.config}: variant {name}: " if name in defined else ""
            raise UsageError(f"{place}{error}") from None
        variants[variant.label] = variant
    return list(variants.values())


def _wish(name: str) -> dict[str, Any]:
    type_, colon, suffix = name.partition(":")
    if colon and (suffix not in _SUFFIXES or full_outtype(type_) not in PRESETS):
        suffixes = " or ".join(f":{each}" for each in _SUFFIXES)
        raise UsageError(
            f"--types {name} is no variant. Put {suffixes} after a preset, as in q4_k_m:moe, or use --config."
        )
    return {"type": type_, "suffix": suffix, **_SUFFIXES.get(suffix, {})}


def _is_mix(type_: str) -> bool:
    return sizes.is_size(type_) or full_outtype(type_) in PRESETS


def _variant(
    name: str | None, options: dict[str, Any], request: Request, split_size: int, *, is_named: bool
) -> Variant:
    type_, suffix = options.pop("type"), options.pop("suffix", "")
    size = sizes.target_size(type_, "--types") if sizes.is_size(type_) else None
    outtype = "auto" if size else full_outtype(type_)
    split = parse_spec(SplitSpec, options)
    if options.get("split_max_size") is None:
        split = replace(split, split_max_size=split_size)
    if not name and suffix:
        name = f"{outtype}:{suffix}"
    elif not name and size:
        name = size.label
    output = OutputSpec(
        outtype,
        parse_spec(TypeSpec, options),
        split,
        allow_requantize=request.gguf.allow_requantize,
        target_size=size,
        label=name and name.replace(":", "-"),
    )
    return Variant(name, output, options, is_named)


def _read_config(path: Path) -> dict[str, dict[str, Any]]:
    try:
        document = tomllib.loads(values.small_text(path, "--config", _MOST_CONFIG_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"--config {path} is not valid TOML ({error}). Correct it.") from None
    tables = document.pop("variants", None)
    are_tables = isinstance(tables, dict) and all(isinstance(each, dict) for each in tables.values())
    if document or not tables or not are_tables:
        raise UsageError(
            f'--config {path} must hold only tables such as [variants.small], each with a type = "q3_k_m".'
        )
    names = [name.lower() for name in tables]
    for name in names:
        if not _NAME.fullmatch(name) or _is_built_in(name) or names.count(name) > 1:
            raise UsageError(
                f"{path}: a variant cannot be called {name!r:.60}. Give it a name of its own, of letters, digits, "
                "dots, dashes and underscores."
            )
    return {name: _own_options(table, path, name) for name, table in zip(names, tables.values(), strict=True)}


def _is_built_in(name: str) -> bool:
    """Whether a type, or a variant such as q4_k_m:moe, has this name in its file's name."""
    preset, _, suffix = name.partition("-")
    return full_outtype(name) in (*OUTTYPES, "mxfp4", "nvfp4") or (preset in PRESETS and suffix in _SUFFIXES)


def _own_options(table: Mapping[str, Any], path: Path, name: str) -> dict[str, Any]:
    options = {key.replace("-", "_"): value for key, value in table.items()}
    types = [options.pop(key) for key in ("type", "outtype", "target_size") if key in options]
    if len(types) != 1 or type(types[0]) not in (str, int):
        raise UsageError(f'{path}: variant {name} needs one type. Add a line such as type = "q3_k_m" or type = "24G".')
    for key, value in options.items():
        if key not in _OWN_OPTIONS:
            raise UsageError(
                f"{path}: variant {name} cannot set {key:.60}. It can set type, {', '.join(_OWN_OPTIONS)}."
            )
        if not _has_kind_of(value, key):
            raise UsageError(f"{path}: variant {name}: {key} cannot be {value!r:.60}. Check the type of its value.")
    if "tensor_type_file" in options:
        files = options["tensor_type_file"]
        options["tensor_type_file"] = [path.parent / file for file in ([files] if isinstance(files, str) else files)]
    # Either of these takes the place of the other, where the command has that.
    mixes = {"recipe": None, "pure": False} if options.keys() & {"recipe", "pure"} else {}
    return mixes | options | {"type": str(types[0]).lower()}


def _has_kind_of(value: object, key: str) -> bool:
    expected = _OWN_OPTIONS[key].typed_as
    if get_origin(expected) is list:
        if isinstance(value, dict):
            value = list(value.values())
        items = value if isinstance(value, list) else [value]
        return all(isinstance(item, str) for item in items)
    if key == "split_max_size":
        return type(value) in (str, int)
    return type(value) is expected
