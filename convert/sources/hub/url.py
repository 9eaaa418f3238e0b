"""A model's address on the Hub, as it is copied from a browser."""

import re
from urllib.parse import unquote

from convert.errors import InputError, UsageError

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)

_SCHEME = re.compile(r"https?://", re.IGNORECASE)
_HUB_HOST = re.compile(r"(https?://)?(www\.)?(huggingface\.co|hf\.co)/", re.IGNORECASE)
_PAGE = re.compile(r"(?P<kind>tree|commits?|blob|resolve|raw)/(?P<revision>refs/pr/\d+|[^/]+)/?(?P<path>.*)")
_NOT_MODELS = {"datasets": "a dataset", "spaces": "a Space", "collections": "a collection", "papers": "a paper"}


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text) or _HUB_HOST.match(text))


def parse_url(url: str, revision: str | None) -> tuple[str, str | None]:
    """The Hub id, and the revision that the URL or the caller names."""
    parts = _path_on_hub(url).split("/")
    repo_id = "/".join(parts[:2])
    if parts[0] in _NOT_MODELS:
        raise InputError(f"{url} is {_NOT_MODELS[parts[0]]}, not a model. Give a model's URL, or its id.")
    if not HUB_ID.fullmatch(repo_id):
        raise InputError(f"{url} names no model. Give a URL such as https://huggingface.co/org/model.")
    page = _PAGE.fullmatch("/".join(parts[2:]))
    if not page:
        return repo_id.removesuffix(".git"), revision
    names_a_folder = page["kind"] == "tree"
    if "/" in page["path"] or (names_a_folder and page["path"]):
        raise InputError(
            f"{url} is within a subfolder, and only a model at the top of a repository is read. "
            f"Give {repo_id} for that one, or download the subfolder and give its path."
        )
    named = unquote(page["revision"])
    if revision not in (None, "", named):
        raise UsageError(f"{url} names the revision {named}, but --revision is {revision}. Leave out one of them.")
    return repo_id, named


def _path_on_hub(url: str) -> str:
    from huggingface_hub.constants import ENDPOINT

    address = re.split(r"[?#]", url.strip())[0]
    own_host = re.match(rf"https?://{re.escape(_SCHEME.sub('', ENDPOINT).rstrip('/'))}/", address, re.IGNORECASE)
    host = own_host or _HUB_HOST.match(address)
    if not host:
        raise InputError(f"{url} is not a model on the Hub. For a mirror, set HF_ENDPOINT to the mirror's address.")
    return address[host.end() :].strip("/")
