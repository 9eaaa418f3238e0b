"""What a release is made from: a checkpoint, a GGUF file, or one of the release's own files."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from arch.binding import Mtp
from arch.projectors import is_projector
from convert.containers.jsonfile import read_object
from convert.containers.stored import LocalFile
from convert.errors import InputError, UsageError, public_errors
from convert.fileio import user_path
from convert.jobs.converting import Conversion
from convert.model.front_matter import read_front_matter
from convert.model.gguf import front_matter_of
from convert.model.model import Kind, Loaded
from convert.publishing.key_changes import as_spec, changes_of, continued, keys_of_release
from convert.publishing.lineage import front_matter_for
from convert.publishing.manifest import DRAFT_PREFIX, NAME, KeyChanges, Manifest, hashes_of
from convert.remarks import Remarks
from convert.sources.checkpoint import Checkpoint
from convert.specs import KeySpec, Request
from convert.specs.option import flag_of, options_of
from convert.specs.values import is_hub_id
from convert.targets import Target
from convert.write.writer import thread_count


@dataclass(frozen=True)
class ReleaseSource:
    conversion: Conversion  # with the release's name, metadata and template, and with remarks that are not yet shown
    loaded: Loaded  # before `edits`
    keys: KeyChanges
    edits: list[KeyChanges] = field(default_factory=list)
    continues: bool = False  # whether the folder's release is of this model
    checkpoint: Checkpoint | None = None
    prefix: str = ""  # of the manifest's keys for its types
    projector: Loaded | None = None
    # A GGUF source that is itself a type of the release, which then goes on as if from its checkpoint.
    own_key: str | None = None
    own_paths: tuple[Path, ...] = ()  # if it lies in its place there

    @property
    def is_member(self) -> bool:
        return self.own_key is not None

    def is_already(self, name: str) -> bool:
        """Whether the source is this very type of the release, in its place."""
        return bool(self.own_paths) and (name == "auto" or self.prefix + name == self.own_key)

    def loaded_with(self, mtp: str) -> Loaded | None:
        """The model as another value of the option `mtp` gives it, or None if the source has no such model."""
        request = self.conversion.request
        if mtp == request.model.mtp.value:
            return self.loaded
        if not self.checkpoint or mtp not in [each.value for each in Mtp]:
            return None
        request = replace(request, model=replace(request.model, mtp=Mtp(mtp)))
        conversion = replace(self.conversion, request=request, remarks=Remarks(quiet=True))
        try:
            with public_errors():
                return conversion.load_checkpoint(self.checkpoint)
        except (InputError, UsageError):
            return None

    def digest(self, weights: str) -> str:
        model = self.loaded.model
        return hashlib.sha256(json.dumps([weights, model.architecture, model.tokenizer]).encode()).hexdigest()

    def front_matter(self, base_model: str | None, remarks: Remarks) -> dict[str, Any]:
        """For the release's card."""
        origin = self.loaded.origin
        if not self.checkpoint:
            return front_matter_for(front_matter_of(self.loaded.model.keys), base_model or _hub_id(origin.model_id), ())
        # transformers records where it loaded a model from, which after training is another model.
        loaded_from = _hub_id(self.checkpoint.config.get("_name_or_path")) or ""
        same_model = loaded_from if loaded_from.rpartition("/")[2] == origin.model_id else None
        configs = (read_object(folder / "adapter_config.json") for folder, _ in self.conversion.request.model.lora)
        return front_matter_for(
            read_front_matter(origin.folder / "README.md", remarks),
            base_model or _hub_id(origin.model_id) or same_model,
            [str(config.get("base_model_name_or_path")) for config in configs],
        )


@contextmanager
def open_source(
    conversion: Conversion, source: str | Path, folder: Path, previous: Manifest, *, dry_run: bool
) -> Iterator[ReleaseSource]:
    """A source that the folder's release was made from takes up its name, metadata, template and edits."""
    path, given = user_path(source), changes_of(conversion.request.keys)
    # A first dry run downloads no weights. A later one needs the files that the manifest knows, to compare them.
    headers_only = dry_run and not previous.types
    checkpoint = None if _is_gguf(path) else conversion.open_checkpoint(source, headers_only=headers_only)
    if not checkpoint:
        _refuse_options_for_checkpoints(conversion.request)
        if member := _open_member(_quiet(conversion, conversion.request.keys), path, folder, previous):
            yield member
            return
    with ExitStack() as files:
        if previous.types:
            keys, edits = continued(keys_of_release(previous, folder), previous.edits, given)
            spec = conversion.request.keys if keys == given else files.enter_context(as_spec(keys))
            opened = _open(_quiet(conversion, spec), path, _called(checkpoint, previous.source), keys, previous)
            name = checkpoint.store.model_id.encode(errors="replace").decode() if checkpoint else None
            has_same_name = (name or opened.loaded.origin.model_id) == previous.source
            is_same = has_same_name or opened.digest(opened.loaded.origin.stamp) == previous.source_digest
            if is_same and not _drops_adapters(opened, previous):
                yield replace(opened, edits=edits, continues=True)
                return
        yield _open(_quiet(conversion, conversion.request.keys), path, checkpoint, given, Manifest())


def _drops_adapters(source: ReleaseSource, previous: Manifest) -> bool:
    """The base model is another model than the tuned one, and must not take up its name."""
    was_tuned = any(record.options.get("lora") for record in previous.types.values())
    return was_tuned and source.checkpoint is not None and not source.conversion.request.model.lora


def _quiet(conversion: Conversion, keys: KeySpec) -> Conversion:
    return replace(conversion, request=replace(conversion.request, keys=keys), remarks=Remarks(quiet=True))


def _called(checkpoint: Checkpoint | None, name: str) -> Checkpoint | None:
    """A checkpoint's folder may have been renamed since."""
    return checkpoint and replace(checkpoint, former_name=name)


def _hub_id(name: object) -> str | None:
    return name if is_hub_id(name) else None


def _open(
    conversion: Conversion, path: Path, checkpoint: Checkpoint | None, keys: KeyChanges, previous: Manifest
) -> ReleaseSource:
    if not checkpoint:
        return ReleaseSource(conversion, _load_gguf(conversion, path), keys)
    source = ReleaseSource(conversion, conversion.load_checkpoint(checkpoint), keys, checkpoint=checkpoint)
    if source.loaded.model.kind is Kind.DRAFT:
        source = replace(source, prefix=DRAFT_PREFIX)
        if not previous.projectors:  # a draft needs none, but one that the release has is kept up to date
            return source
    return replace(source, projector=_projector(conversion, checkpoint))


def _projector(conversion: Conversion, checkpoint: Checkpoint) -> Loaded | None:
    """A tower that cannot be converted does not hold up the text model's release."""
    if not checkpoint.describes_a_tower:
        return None
    from convert.model.projector import load_projector

    request, remarks = conversion.request, conversion.remarks
    if request.model.target != Target.name or request.source.tensor_parallel:
        remarks.note("the release has no projector: those are not made with --target or --tensor-parallel")
        return None
    own = Remarks(quiet=True, strict=request.run.strict)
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


def _load_gguf(conversion: Conversion, path: Path) -> Loaded:
    loaded = conversion.load_gguf(path)
    is_adapter = loaded.model.keys.get("general.type") == "adapter"
    if is_adapter or is_projector(loaded.model.keys) or not loaded.model.outputs:
        raise InputError(
            f"{path} is an adapter or a projector, or has no tensors, and a release is of a model. Use gguf2gguf."
        )
    return loaded


def _open_member(conversion: Conversion, path: Path, folder: Path, manifest: Manifest) -> ReleaseSource | None:
    """None if the file is no type of the release."""
    if not manifest.types:
        return None
    loaded = _load_gguf(conversion, path)
    paths = [file.path for file in loaded.origin.files if isinstance(file, LocalFile)]
    key = _type_with_files(manifest, paths, thread_count(conversion.threads))
    lacks_an_edit = key is not None and manifest.types[key].edit_count < len(manifest.edits)
    if key is None or lacks_an_edit or conversion.request.keys != KeySpec():
        listed = (folder / file.path for file in manifest.files)
        if any(each.exists() and paths[0].samefile(each) for each in listed):
            raise UsageError(
                f"{path} is listed in {folder / NAME}, but it has changed since or options change its keys, so the "
                "release's other types would not match it. Change keys with `edit` on the whole folder, or choose "
                "another --outdir."
            )
        return None
    own = tuple(manifest.types[key].paths(folder))
    is_in_place = all(each.exists() and each.samefile(given) for each, given in zip(own, paths, strict=True))
    prefix = DRAFT_PREFIX if key.startswith(DRAFT_PREFIX) else ""
    ending = f"-{key.removeprefix(prefix).replace(':', '-').upper()}"
    origin = replace(loaded.origin, stem=loaded.origin.stem.removesuffix(ending))
    return ReleaseSource(
        conversion,
        replace(loaded, origin=origin),
        keys_of_release(manifest, folder),
        manifest.edits,
        continues=True,
        prefix=prefix,
        own_key=key,
        own_paths=own if is_in_place else (),
    )


def _refuse_options_for_checkpoints(request: Request) -> None:
    for spec in (request.source, request.model, request.calibration):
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
