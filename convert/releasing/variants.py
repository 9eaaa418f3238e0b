"""The types that a run asks for, each with its options: from --types, --config, the command and earlier runs."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_origin

from convert.errors import UsageError
from convert.plan.type_files import with_copied_types
from convert.releasing.manifest import DRAFT_PREFIX, Manifest, Options, is_companion
from convert.specs import ModelSpec, OutputSpec, Request, SplitSpec, TypeSpec, values
from convert.specs.declaration import flag_of, options_of, parse_spec
from convert.targets import Target, target_of
from convert.tensor_types import OUTTYPES, PRESETS, full_outtype

_DEFAULT_TYPES = ("bf16", "q8_0", "q4_k_m")
_HUB_FILE_LIMIT = 50 * 10**9
_MOST_CONFIG_BYTES = 2**20
_SUFFIXES: dict[str, Options] = {"pure": {"pure": True}, **{name: {"recipe": name} for name in values.RECIPES}}
_SHAPING = ("recipe", "tensor_type", "tensor_type_file", "output_tensor_type", "token_embedding_type")
_OWN_OPTIONS = {  # what a variant can set
    name: option for name, option in (options_of(TypeSpec) | options_of(SplitSpec)).items() if name != "imatrix"
}
_OF_A_TYPE = (*_OWN_OPTIONS, "mtp", "target", "allow_requantize", "rounding")
_OF_THE_RELEASE = ("tokenizer_pre", "revision", "mistral_format", "tensor_parallel", "context", "tokens")
OF_ALL_TYPES = tuple(key for key in _OF_THE_RELEASE if key != "revision")  # which is that of a Hub id alone
KEPT_OPTIONS = (*_OF_A_TYPE, *_OF_THE_RELEASE, "evaluate_tokens", "base_model", "repo")
_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,49}")


@dataclass(frozen=True)
class Variant:
    """One type of a release."""

    name: str | None  # None for a plain type, which goes by what it comes to
    options: Options
    is_named: bool = False  # in --types. Only then is it made again after it was uploaded and deleted

    @property
    def prefix(self) -> str:
        return DRAFT_PREFIX if self.options.get("mtp") == "only" else ""

    @property
    def key(self) -> str:
        """In the manifest, but for the type `auto`."""
        return self.prefix + (self.name or str(self.options["type"]))

    @classmethod
    def listed(cls, key: str, options: Options) -> "Variant":
        name = key.removeprefix(DRAFT_PREFIX)
        return cls(None if _is_a_type(name) else name, options)


def output_of(options: Options, flag: str = "--types") -> OutputSpec:
    """`flag` is what gave the type."""
    options, type_ = dict(options), options["type"]
    if entries := options.get("tensor_type_file"):
        patterns = values.type_patterns(entries, "--tensor-type-file")
        options["tensor_type_file"] = [values.TypeFile(Path("the release's types"), patterns)]
    split = parse_spec(SplitSpec, options)
    target = target_of(Request(model=parse_spec(ModelSpec, options), split=split))
    if target.loads_splits and "split_max_size" not in options:
        split = replace(split, split_max_size=_HUB_FILE_LIMIT)
    size = values.target_size(type_, flag) if values.is_size(type_) else None
    if not size and type_ not in OUTTYPES:
        raise UsageError(f"{flag} {type_} is not supported. Give a size, or choose from {', '.join(OUTTYPES)}.")
    types, requantize = parse_spec(TypeSpec, options), bool(options.get("allow_requantize"))
    return OutputSpec(
        "auto" if size else type_,
        types,
        split,
        allow_requantize=requantize,
        target_size=size,
        is_for_current_builds=target.name == Target.name,
    )


def kept_options(keywords: Mapping[str, Any]) -> Options:
    """Those that are given, as JSON. Zero is a choice, unlike a switch that is off."""
    given = {key: keywords[key] for key in KEPT_OPTIONS if keywords.get(key) or type(keywords.get(key)) is int}
    types = parse_spec(TypeSpec, given)
    from_files = [pattern for file in types.tensor_type_file for pattern in file.patterns]
    for key, patterns in (("tensor_type", types.tensor_type), ("tensor_type_file", from_files)):
        if patterns:
            given[key] = [f"{pattern.pattern}={type_.name.lower()}" for pattern, type_ in patterns]
    return given | {key: values.hub_id(given[key], flag_of(key)) for key in ("base_model", "repo") if key in given}


def merge_options(earlier: Options, given: Options, unset: Iterable[str] = ()) -> Options:
    dropped = set(unset)
    if unknown := dropped - {*KEPT_OPTIONS, "imatrix"}:
        choices = ", ".join(key.replace("_", "-") for key in (*KEPT_OPTIONS, "imatrix"))
        raise UsageError(f"--unset {min(unknown)} is no setting that a release keeps. Choose from {choices}.")
    if given.keys() & {"recipe", "pure"}:  # either takes the place of the other
        dropped |= {"recipe", "pure"}
    return {key: value for key, value in earlier.items() if key not in dropped} | given


def variants_of(types: str | Iterable[str] | None, request: Request, manifest: Manifest) -> list[Variant]:
    """A type that is listed has its earlier options, and a new one those of the release. The command's go on top."""
    given = {key: value for key, value in kept_options(request.given).items() if key in _OF_A_TYPE}
    unset, prefix = request.release.unset, Variant(None, given).prefix
    defined = _read_config(request.release.config) if request.release.config else {}
    listed = {key: record.options for key, record in (manifest.types | manifest.unfinished).items()}
    named = _names_in(types)
    names = [*named, *defined] if defined.keys().isdisjoint(named) else named
    if not names and not listed:
        names = list(_DEFAULT_TYPES)
    elif not names and (given or unset or request.types.imatrix or request.calibration.calibrate):
        names = [key for key in listed if not is_companion(key)]  # these options may change them

    own = {name: defined.get(name) or _options_in_name(name, listed.get(prefix + name)) for name in names}
    has_mix = any(_is_mix(each["type"]) for each in (*own.values(), *listed.values()))
    defaults = {key: value for key, value in manifest.options.items() if key in _OF_A_TYPE}
    variants = []
    for name, options in own.items():
        inapplicable = _inapplicable_options(options["type"])
        is_listed = prefix + name in listed and name not in defined
        earlier = listed[prefix + name] if is_listed else _without(defaults, inapplicable)
        try:
            current = merge_options(earlier, _without(given, inapplicable) if has_mix else given, unset)
            merged = merge_options(current, options)
            output_of(merged, "type" if name in defined else "--types")  # for its refusals
        except UsageError as error:
            place = f"{request.release.config}: variant {name}: " if name in defined else ""
            raise UsageError(f"{place}{error}") from None
        variants.append(Variant(None if _is_a_type(name) else name, merged, is_named=name in named))
    return variants


def _names_in(types: str | Iterable[str] | None) -> list[str]:
    words = types.split(",") if isinstance(types, str) else types or ()
    names = [_canonical(word.strip().lower()) for word in words if word.strip()]
    if types is not None and not names:
        raise UsageError("--types is empty. Give some, such as bf16,q8_0,q4_k_m.")
    return names


def _inapplicable_options(type_: str) -> tuple[str, ...]:
    """Among several types, those that shape a mix apply only below 8 bits, and a size chooses its own mix."""
    if values.is_size(type_):
        return "recipe", "pure"
    return () if type_ in PRESETS else _SHAPING


def _without(options: Options, keys: Iterable[str]) -> Options:
    return {key: value for key, value in options.items() if key not in keys}


def _canonical(name: str) -> str:
    type_, colon, suffix = name.partition(":")
    if colon or not values.is_size(name):
        return full_outtype(type_) + colon + suffix
    with suppress(UsageError):  # a variant's name may start with a digit too
        return values.target_size(name, "--types").label
    return name


def _options_in_name(name: str, listed: Options | None) -> Options:
    type_, colon, suffix = name.partition(":")
    if not colon:
        return {"type": listed["type"] if listed else name}
    if suffix not in _SUFFIXES or type_ not in PRESETS:
        suffixes = " or ".join(f":{each}" for each in _SUFFIXES)
        raise UsageError(
            f"--types {name} is no variant. Put {suffixes} after a preset, as in q4_k_m:moe, or use --config."
        )
    return {"type": type_, **_SUFFIXES[suffix]}


def _is_mix(type_: str) -> bool:
    return values.is_size(type_) or type_ in PRESETS


def _is_a_type(name: str) -> bool:
    return full_outtype(name) in (*OUTTYPES, "mxfp4", "nvfp4")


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
        if not _NAME.fullmatch(name) or _is_a_type(name) or is_companion(name) or names.count(name) > 1:
            raise UsageError(
                f"{path}: a variant cannot be called {name!r:.60}. Give it a name of its own, of letters, digits, "
                "dots, dashes and underscores."
            )
    return {name: _own_options(table, path, name) for name, table in zip(names, tables.values(), strict=True)}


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
        options["tensor_type_file"] = [
            file if values.is_address(file) else path.parent / file for file in values.several(files)
        ]
    try:
        switches_off = {key: False for key, value in options.items() if value is False}
        return switches_off | kept_options(with_copied_types(options)) | {"type": _canonical(str(types[0]).lower())}
    except UsageError as error:
        raise UsageError(f"{path}: variant {name}: {error}") from None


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
