"""What a release is made from: a checkpoint, a GGUF file, or one of the release's own files."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from arch.projectors import is_projector
from convert.chat.problems import template_problems
from convert.containers.stored import LocalFile
from convert.errors import InputError, UsageError
from convert.fileio import user_path
from convert.jobs.converting import Conversion
from convert.model.edits import warn_of_templates
from convert.model.front_matter import read_front_matter
from convert.model.gguf import front_matter_of
from convert.model.model import Kind, Loaded
from convert.publishing.manifest import NAME, Manifest, hashes_of, read_manifest
from convert.remarks import Remarks
from convert.sources.checkpoint import Checkpoint
from convert.specs import KeySpec, Request
from convert.specs.option import flag_of, options_of
from convert.targets import Target
from convert.write.writer import thread_count

_DRAFT_PREFIX = "mtp-"


@dataclass(frozen=True)
class ReleaseSource:
    loaded: Loaded
    title: str
    front_matter: dict[str, Any]
    prefix: str = ""  # of the manifest's keys for its types
    projector: Loaded | None = None
    # A GGUF source that is itself a type of the release, which then goes on as if from its checkpoint.
    own_outtype: str | None = None
    own_paths: tuple[Path, ...] = ()  # if it lies in its place there

    @property
    def is_member(self) -> bool:
        return self.own_outtype is not None

    def is_already(self, outtype: str) -> bool:
        return bool(self.own_paths) and outtype in ("auto", self.own_outtype)


def open_source(conversion: Conversion, source: str | Path, folder: Path) -> ReleaseSource:
    path = user_path(source)
    if _is_gguf(path):
        return _open_gguf(conversion, path, folder)
    checkpoint = conversion.open_checkpoint(source)
    loaded = conversion.load_checkpoint(checkpoint)
    front_matter = read_front_matter(loaded.origin.folder / "README.md", conversion.remarks)
    if loaded.model.kind is Kind.DRAFT:
        return ReleaseSource(loaded, loaded.origin.title, front_matter, _DRAFT_PREFIX)
    return ReleaseSource(loaded, loaded.origin.title, front_matter, projector=_projector(conversion, checkpoint))


def _projector(conversion: Conversion, checkpoint: Checkpoint) -> Loaded | None:
    """A tower that cannot be converted does not hold up the text model's release."""
    if not checkpoint.describes_a_tower:
        return None
    from convert.model.projector import load_projector

    request, remarks = conversion.request, conversion.remarks
    if request.model.target != Target.name or request.source.tensor_parallel:
        remarks.note("the release has no projector: those are not made with --target or --tensor-parallel")
        return None
    own = Remarks(quiet=True, strict=remarks.strict)
    try:
        projector = load_projector(checkpoint, request, own)
        own.refuse_if_strict()
    except InputError as error:
        remarks.note(f"the release has no projector: {error}")
        return None
    remarks.take_over(own)
    return projector


def _is_gguf(path: Path) -> bool:
    if path.suffix.lower() == ".gguf":
        return not path.is_dir()
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _open_gguf(conversion: Conversion, path: Path, folder: Path) -> ReleaseSource:
    _refuse_options_for_checkpoints(conversion.request)
    loaded = conversion.load_gguf(path)
    is_adapter = loaded.model.keys.get("general.type") == "adapter"
    if is_adapter or is_projector(loaded.model.keys) or not loaded.model.outputs:
        raise InputError(
            f"{path} is an adapter or a projector, or has no tensors, and a release is of a model. Use gguf2gguf."
        )
    warn_of_templates(template_problems(loaded.model.keys), conversion.remarks)
    source = ReleaseSource(loaded, loaded.origin.title, front_matter_of(loaded.model.keys))

    manifest = read_manifest(folder)
    paths = [file.path for file in loaded.origin.files if isinstance(file, LocalFile)]
    key = _type_with_files(manifest, paths, thread_count(conversion.threads))
    if key is None or conversion.request.keys != KeySpec():
        if any(paths[0].samefile(each) for each in _listed_files(manifest, folder)):
            raise UsageError(
                f"{path} is listed in {folder / NAME}, but it has changed since or options change its keys, so the "
                "release's other types would not match it. Choose another --outdir."
            )
        return source
    listed = tuple(folder / file.path for file in manifest.types[key].files)
    is_in_place = all(each.exists() and each.samefile(given) for each, given in zip(listed, paths, strict=True))
    names = (record.options.get("model_name") for record in manifest.types.values())
    return replace(
        source,
        title=str(next(filter(None, names), manifest.source.rpartition("/")[2])),
        front_matter=source.front_matter | read_front_matter(folder / "README.md", conversion.remarks),
        prefix=_DRAFT_PREFIX if key.startswith(_DRAFT_PREFIX) else "",
        own_outtype=key.removeprefix(_DRAFT_PREFIX),
        own_paths=listed if is_in_place else (),
    )


def _refuse_options_for_checkpoints(request: Request) -> None:
    for spec in (request.source, request.model):
        for keyword, declared in options_of(spec).items():
            if getattr(spec, keyword) != declared.default:
                raise UsageError(
                    f"{flag_of(keyword)} is for a checkpoint, and the source is a GGUF file. Leave it out."
                )


def _type_with_files(manifest: Manifest, paths: list[Path], threads: int) -> str | None:
    """The type of the release whose very files these are, wherever they lie."""
    sizes = [path.stat().st_size for path in paths]
    alike = {key: record for key, record in manifest.types.items() if [file.size for file in record.files] == sizes}
    hashes = hashes_of(paths, threads) if alike else []
    return next((key for key, record in alike.items() if [file.sha256 for file in record.files] == hashes), None)


def _listed_files(manifest: Manifest, folder: Path) -> list[Path]:
    paths = (folder / file.path for file in manifest.files)
    return [path for path in paths if path.exists()]
