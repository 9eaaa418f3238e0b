"""A manifest of version 1 as one of version 2. No other code knows of the older form.

Release 0.1.0 wrote only some of its fields. It kept no checksum of the source, named files of options by their paths,
and listed a type before it had hashed it.
"""

from contextlib import suppress
from functools import reduce
from math import prod
from pathlib import Path
from typing import Any

from gguf import Keys

from convert.containers.gguf_file import unsplit_name
from convert.containers.gguf_model import ModelFiles
from convert.containers.imatrix import read_imatrix
from convert.containers.jsonfile import read_object
from convert.errors import ConvertError
from convert.fileio import sha256_of, user_path
from convert.model import general
from convert.model.front_matter import split_front_matter
from convert.releasing.keys import collect_changes, followed_by, is_without_effect_on_logits
from convert.releasing.manifest import (
    DRAFT_PREFIX,
    PROJECTOR,
    PROJECTOR_PREFIX,
    AdapterRecord,
    Changes,
    EvaluationRecord,
    FileRecord,
    ImatrixRecord,
    Manifest,
    Options,
    QualityRecord,
    TypeRecord,
    model_at,
)
from convert.releasing.names import without_folders
from convert.releasing.variants import KEPT_OPTIONS, OF_ALL_TYPES, kept_options
from convert.specs import values
from convert.specs.values import weighted_paths
from convert.targets.target import runs_in_b9222
from convert.tensor_types import FILE_TYPES, OUTTYPES
from tokenizer import TokenizerError
from tokenizer.chat_templates import read_template_override

# The revisions of the encoders in the last release that wrote version 1. In release 0.1.0 all were 0.
_ENCODERS = dict.fromkeys(("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"), 1)
_IMATRIX_ENCODERS = _ENCODERS | dict.fromkeys(("Q4_1", "Q5_0", "Q5_1", "Q3_K"), 1)
_NO_CHANGES: Options = {"model_name": None, "metadata": {}, "chat_template": {}, "override_kv": {}, "remove_key": []}


def migrate(old: dict[str, Any], folder: Path) -> Manifest:
    """Raise KeyError, TypeError or ValueError if it is damaged."""
    entries = old["types"] | {f"{PROJECTOR_PREFIX}{key}": each for key, each in old.get("projectors", {}).items()}
    edits = [collect_changes(**_NO_CHANGES | each) for each in old.get("edits", [])]
    models = {key: model for key, entry in entries.items() if (model := model_at(folder / entry["files"][0]["path"]))}
    latest = [old["options"], *(entry["options"] for entry in reversed(old["types"].values()))]
    # A later run of that release forgot options that hold for all types.
    shared = {key: each[key] for each in reversed(latest) for key in OF_ALL_TYPES if key in each}
    manifest = Manifest(
        tool_version=old["tool_version"],
        source=old["source"],
        source_revision=old["source_revision"],
        source_stamp=old["source_digest"],
        adapters=_adapters(next((each["lora"] for each in latest if each.get("lora")), [])),
        stem=_stem(old["types"]),
        options=_options(shared | latest[0]),
        keys=collect_changes(**_NO_CHANGES | old["keys"]) if old.get("keys") else _keys_by_path(latest, models),
        edits=reduce(followed_by, edits, {}),
        run_flags=old.get("run_flags", []),
        side_files={"README.md": old["card_sha256"]} if old.get("card_sha256") else {},
    )
    if manifest.options.get("mtp") == "only":
        del manifest.options["mtp"]
    if old.get("base_model"):
        manifest.options["base_model"] = old["base_model"]
    manifest.source_card = manifest.front_matter = old.get("front_matter") or _front_matter(folder)
    _add_matrix(manifest, old, latest, folder)
    for key, entry in entries.items():
        if record := _record(key, entry, models.get(key), len(edits), manifest, folder):
            manifest.put(key, record)
    _add_figures(manifest, old, folder)
    return manifest


def _stem(types: dict[str, Any]) -> str:
    for key, entry in reversed(types.items()):
        name = unsplit_name(Path(entry["files"][0]["path"]))
        label = key.removeprefix(DRAFT_PREFIX).replace(":", "-").upper()
        return name.removeprefix(DRAFT_PREFIX * key.startswith(DRAFT_PREFIX)).removesuffix(f"-{label}")
    return ""


def _options(old: Options) -> Options:
    options: Options = {}
    for key in KEPT_OPTIONS:
        with suppress(ConvertError):  # a file of types may be gone
            options |= kept_options({key: old.get(key)})
    return {key: value for key, value in options.items() if value not in ("omit", "llama.cpp")}


def _adapters(given: Any) -> list[AdapterRecord]:
    listed = [given] if isinstance(given, str) else [each if isinstance(each, str) else tuple(each) for each in given]
    try:
        return [AdapterRecord(name=path.name, scale=scale) for path, scale in weighted_paths(listed, "--lora")]
    except ConvertError as error:
        raise ValueError("lora") from error


def _keys_by_path(latest: list[Options], models: dict[str, ModelFiles]) -> Changes:
    """The template and the metadata are taken from a GGUF file where possible, since their own may have changed."""
    options = {key: value for each in reversed(latest) for key, value in each.items()}
    keys = next((model.keys for model in reversed(models.values())), {})
    metadata: Any = options.get("metadata") or {}
    if isinstance(metadata, str):
        metadata = read_object(user_path(metadata)) if user_path(metadata).is_file() else general.settable_keys(keys)
    templates = {}
    if options.get("chat_template"):
        prefix = Keys.Tokenizer.CHAT_TEMPLATE
        texts = {key: text for key, text in keys.items() if key.startswith(prefix) and isinstance(text, str)}
        templates = {key.removeprefix(prefix).lstrip(".") or "default": text for key, text in texts.items()}
        with suppress(TokenizerError):
            templates = templates or read_template_override(user_path(options["chat_template"]))
    return collect_changes(options.get("model_name"), metadata, templates, {}, ())


def _front_matter(folder: Path) -> dict[str, Any]:
    path = folder / "README.md"
    return (split_front_matter(path.read_text(errors="replace"))[0] if path.is_file() else None) or {}


def _add_matrix(manifest: Manifest, old: dict[str, Any], latest: list[Options], folder: Path) -> None:
    if file := old.get("imatrix"):
        digests = (entry.get("imatrix_digest") for entry in reversed(old["types"].values()))
        manifest.imatrix = ImatrixRecord(**file, digest=next(filter(None, digests), ""))
        with suppress(ConvertError, OSError):
            if sha256_of(folder / manifest.imatrix.path) == file["sha256"]:
                found = read_imatrix(folder / manifest.imatrix.path)
                manifest.imatrix = ImatrixRecord(**file, digest=found.digest, texts=[*found.texts], tokens=found.tokens)
    elif paths := [user_path(each["imatrix"]) for each in latest if each.get("imatrix")]:
        manifest.outside_imatrix = paths[0]


def _record(
    key: str, entry: dict[str, Any], model: ModelFiles | None, edit_count: int, manifest: Manifest, folder: Path
) -> TypeRecord | None:
    files, done = entry["files"], entry.get("edit_count", 0)
    edited = entry.get("edited_file")  # an edit was stopped just before its file took its name, or just after
    if edited and model and sha256_of(model.path) == edited["sha256"]:
        files, done = [edited, *files[1:]], edit_count
    if not model and not all(file["sha256"] for file in files):
        return None
    records = [FileRecord(**file | {"sha256": file["sha256"] or sha256_of(folder / file["path"])}) for file in files]

    name = key.removeprefix(DRAFT_PREFIX).removeprefix(PROJECTOR_PREFIX)
    type_ = name.partition(":")[0]
    if type_ not in OUTTYPES and not values.is_size(type_):  # a variant's own type was not recorded
        type_ = _type_of_variant(entry, model)
    options = PROJECTOR if key.startswith(PROJECTOR_PREFIX) else {"type": type_, **_options(entry["options"])}
    imatrix = entry.get("imatrix_digest")
    if imatrix is None and entry["options"].get("imatrix") and entry["bits_per_weight"] < 8:
        imatrix = "unknown"
        with suppress(ConvertError, OSError):
            imatrix = read_imatrix(user_path(entry["options"]["imatrix"])).digest
    size, tensors = sum(file.size for file in records), model.tensors.values() if model else ()
    return TypeRecord(
        options=options,
        files=records,
        bits_per_weight=entry["bits_per_weight"],
        weights=sum(prod(each.shape) for each in tensors) if model else 8 * size // entry["bits_per_weight"],
        source_checksum=entry.get("source_checksum"),
        imatrix=imatrix or "",
        used_sensitivities=True,
        encoders=(_IMATRIX_ENCODERS if imatrix else _ENCODERS) if entry.get("plan") else {},
        has_old_keys=done < edit_count,
        warnings=[without_folders(warning) for warning in entry["warnings"]],
        runs_in_b9222=bool(model and runs_in_b9222(model.keys, {each.type for each in tensors})),
        has_nvfp4=name == "nvfp4",
    )


def _type_of_variant(entry: dict[str, Any], model: ModelFiles | None) -> str:
    if entry.get("choice_digest") or not model:
        return str(sum(file["size"] for file in entry["files"]))
    names = {int(number): name for name, number in reversed(FILE_TYPES.items()) if name in OUTTYPES}
    return names.get(model.keys.get(Keys.General.FILE_TYPE, -1), "auto")


def _add_figures(manifest: Manifest, old: dict[str, Any], folder: Path) -> None:
    """Only those that are sure to hold: they were measured without run flags, and they outlived every edit."""
    if old.get("text_digest") and (folder / "quality.png").is_file():
        manifest.side_files["quality.png"] = sha256_of(folder / "quality.png")
    if manifest.run_flags or not all(map(is_without_effect_on_logits, manifest.edits)):
        return
    figures = {key: entry.get("quality") for key, entry in old["types"].items() if key in manifest.types}
    figures = {key: each for key, each in figures.items() if each and each["text_digest"] == old.get("text_digest")}
    # Figures against different references stood side by side. The source's perplexity tells them apart.
    perplexities = [round(each["source_perplexity"], 4) for each in figures.values()]
    for key, each in figures.items():
        if round(each["source_perplexity"], 4) == max(perplexities, key=perplexities.count):
            manifest.types[key].quality = QualityRecord.model_validate(each)
            manifest.evaluation = EvaluationRecord.model_validate(each | {"key": ""})
