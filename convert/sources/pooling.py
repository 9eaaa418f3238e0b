"""The modules that sentence-transformers puts after a model, each in a numbered folder."""

import json
from collections.abc import Sequence
from pathlib import Path

from gguf import PoolingType

from convert.containers.jsonfile import MAX_CONFIG_BYTES, read_object
from convert.errors import InputError
from convert.remarks import Remarks
from tokenizer.files import read_limited

_MODULE_LIST, _MODULE_CONFIGS = "modules.json", "[0-9]_*/config.json"
MODULE_FILES = (_MODULE_LIST, _MODULE_CONFIGS)

_TYPES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_HARMLESS = ("Transformer", "Normalize")  # llama.cpp's programs normalise by default
_FLAGS = {"mean_tokens": "mean", "cls_token": "cls"}  # older versions have a flag for each mode


def read_pooling(folders: Sequence[Path], remarks: Remarks) -> PoolingType | None:
    """None for a model that is no embedding model. The last folder that has modules decides."""
    for folder in reversed(folders):
        if modules := _modules(folder):
            return _pooling(folder, [(path, kind) for path, kind in modules if kind not in _HARMLESS], remarks)
    return None


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Each module's folder and class, from modules.json or else from the folders' names."""
    listing = folder / _MODULE_LIST
    if not listing.exists():
        names = sorted(path.parent.name for path in folder.glob(_MODULE_CONFIGS))
        return [(name, name.partition("_")[2]) for name in names] if any("Pooling" in name for name in names) else []
    try:
        listed = json.loads(read_limited(listing, MAX_CONFIG_BYTES))
        return [(str(module["path"]), str(module["type"]).rpartition(".")[2]) for module in listed]
    except (ValueError, RecursionError, LookupError, TypeError):
        raise InputError(f"{listing} is no list of sentence-transformers' modules. Download it again.") from None


def _pooling(folder: Path, modules: Sequence[tuple[str, str]], remarks: Remarks) -> PoolingType | None:
    kinds = [kind for _, kind in modules]
    if kinds in ([], ["LogitScore"]):  # a reranker's score is read off the language model's logits
        remarks.note(f"{_MODULE_LIST} lists no pooling, so the file is the language model, which gives logits")
        return None
    if kinds != ["Pooling"]:
        path, kind = modules[1] if kinds[0] == "Pooling" else modules[0]
        raise InputError(
            f"llama.cpp cannot run the module {path or kind:.100}, so the file would give other embeddings. To apply "
            f"that module yourself, remove its folder and its entry in {_MODULE_LIST}."
        )
    where = f"{modules[0][0]:.100}/config.json"
    if folder / where not in folder.glob("*/config.json"):
        raise InputError(f"{_MODULE_LIST} makes this an embedding model, but {where} is missing. Download it.")
    settings = read_object(folder / where)
    modes = _modes(settings)
    if len(modes) != 1 or modes[0] not in _TYPES:
        raise InputError(
            f"{where}: llama.cpp has no pooling by {modes!r:.100}, so the file would give other embeddings. To pool "
            "them yourself, set pooling_mode to mean there, and run the file with --pooling none."
        )
    if settings.get("include_prompt") is False and modes[0] != "lasttoken":
        raise InputError(
            f"{where}: include_prompt is false, but llama.cpp's pooling takes in the prompt too. If you embed "
            "without prompts, set it to true."
        )
    remarks.note(f"this is an embedding model, with pooling by {modes[0]}: run it with --embedding")
    return _TYPES[modes[0]]


def _modes(settings: dict[str, object]) -> list[str]:
    if named := settings.get("pooling_mode"):
        return [str(mode) for mode in (named if isinstance(named, list) else [named])]
    prefix = "pooling_mode_"
    flags = [key.removeprefix(prefix) for key, value in settings.items() if key.startswith(prefix) and value]
    return [_FLAGS.get(flag, flag) for flag in flags]
