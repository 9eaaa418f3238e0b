"""The modules that sentence-transformers puts after a model, each in a numbered folder."""

from pathlib import Path

from gguf import PoolingType

from convert.containers.jsonfile import read_object
from convert.remarks import Remarks

_MODULE_LIST, _MODULE_CONFIGS = "modules.json", "[0-9]_*/config.json"
MODULE_FILES = (_MODULE_LIST, _MODULE_CONFIGS)

_TYPES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_FLAGS = {"mean_tokens": "mean", "cls_token": "cls"}  # older versions have a flag for each mode


def read_pooling(folder: Path, remarks: Remarks) -> PoolingType | None:
    """None for a model that is no embedding model, and NONE for a pooling that llama.cpp lacks."""
    modules = sorted(folder.glob(_MODULE_CONFIGS))
    poolings = [path for path in modules if path.parent.name.endswith("Pooling")]
    if not poolings:
        if (folder / _MODULE_LIST).is_file():
            remarks.warn(
                f"{_MODULE_LIST} makes this an embedding model, but the file has no pooling: download the model's "
                "pooling folder too, such as 1_Pooling"
            )
        return None
    for module in (path.parent.name for path in modules):
        if module != poolings[0].parent.name and not module.endswith(("Normalize", "Transformer")):
            remarks.warn(
                f"the module {module} is left out, so the file's embeddings are those of the pooling before it"
            )

    where, settings = f"{poolings[0].parent.name}/config.json", read_object(poolings[0])
    modes = _modes(settings)
    if len(modes) != 1 or modes[0] not in _TYPES:
        remarks.warn(f"{where}: llama.cpp has no pooling by {modes!r:.100}, so the file gives an embedding per token")
        return PoolingType.NONE
    if settings.get("include_prompt") is False and modes[0] != "lasttoken":
        remarks.warn(f"{where}: include_prompt is false, but llama.cpp's pooling takes in the prompt too")
    remarks.note(f"this is an embedding model, with pooling by {modes[0]}: run it with --embedding")
    return _TYPES[modes[0]]


def _modes(settings: dict[str, object]) -> list[str]:
    if named := settings.get("pooling_mode"):
        return [str(mode) for mode in (named if isinstance(named, list) else [named])]
    prefix = "pooling_mode_"
    flags = [key.removeprefix(prefix) for key, value in settings.items() if key.startswith(prefix) and value]
    return [_FLAGS.get(flag, flag) for flag in flags]
