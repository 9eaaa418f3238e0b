"""What a release takes from its source, without the folders of whoever made it."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from gguf import GGUFValue

from convert.model import general
from convert.model.front_matter import names_a_local_path
from convert.model.model import LoadedModel

_FOLDERS = re.compile(r"(?<![\w/:.])(?:~|\.\.?|[A-Za-z]:)?(?:[/\\][^\s/\\:]+)+[/\\](?=[^\s/\\])")


def without_folders(message: str, inputs: Iterable[Path] = ()) -> str:
    """Each path is cut to its last name. One that holds spaces or is relative is found only among `inputs`."""
    folders = {str(folder) for path in inputs for each in (path, path.absolute()) for folder in each.parents}
    for folder in sorted(folders - {".", "/"}, key=len, reverse=True):
        message = re.sub(rf"(?<![\w/]){re.escape(folder)}[/\\]", "", message)
    return _FOLDERS.sub("", message)


def without_local_keys(loaded: LoadedModel) -> LoadedModel:
    """Other converters write the paths of a base model, of data and of an importance matrix into a GGUF file."""
    keys = dict(loaded.model.typed_keys)
    for key, typed in loaded.model.typed_keys.items():
        if key.startswith("quantize.imatrix.") and isinstance(typed.value, str):
            keys[key] = GGUFValue(PureWindowsPath(typed.value).name, typed.type)
        elif (field := general.field_of(key)) and key not in loaded.model.pinned_keys:
            texts = typed.value if isinstance(typed.value, list) else [typed.value]
            if any(isinstance(text, str) and names_a_local_path(text) for text in texts):
                keys = {each: keys[each] for each in keys if general.field_of(each) != field}
    return replace(loaded, model=replace(loaded.model, typed_keys=keys))
