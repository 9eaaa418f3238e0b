"""What a release is made from: a checkpoint, a GGUF file, or one of the release's own files."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import metadata
from pathlib import Path, PureWindowsPath
from typing import Any

from gguf import GGUFValue, Keys

from arch.projectors import is_projector
from convert.containers.gguf_file import has_gguf_magic, split_paths
from convert.containers.gguf_model import ModelFiles
from convert.containers.imatrix import Imatrix
from convert.containers.jsonfile import read_object
from convert.containers.stored import LocalFile
from convert.errors import InputError, UsageError, public_errors
from convert.fileio import sha256_of, user_path, valid_utf8
from convert.lora.adapter import read_adapter
from convert.model import general
from convert.model.front_matter import front_matter_in_keys, is_public_name, names_a_local_path, read_front_matter
from convert.model.model import LoadedModel
from convert.pipeline.conversion import Conversion
from convert.plan.build import build_plan
from convert.plan.fingerprint import code_digest
from convert.plan.imatrix import blank_entries
from convert.plan.plan import Plan
from convert.plan.running import flags_in_keys
from convert.plan.types import free_matrices
from convert.releasing.folder import MANIFEST, hashes_of
from convert.releasing.keys import changes_of, key_spec, keys_digest, merge_changes, updated_warnings
from convert.releasing.manifest import AdapterRecord, FileRecord, Manifest, Options, TypeRecord, model_at
from convert.releasing.names import stem_of, without_folders
from convert.releasing.variants import OF_ALL_TYPES
from convert.remarks import Remarks
from convert.sources.checkpoint import Checkpoint
from convert.sources.store import LICENCE_FILES
from convert.specs import KeySpec, OutputSpec, Request, TextSpec
from convert.specs.declaration import flag_of, options_of
from convert.specs.values import Text, is_hub_id, local_files
from convert.tensor_types import ENCODABLE, bits_per_weight
from convert.texts.chunks import digest_of
from convert.threads import thread_count
from convert.write.pieces import checksum_of_source, has_tensors_of, pieces_of

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_NAMES_A_RUNTIME = re.compile(r"llama\.cpp|llama-server|libmtmd")  # such a note says how the files behave there
_MOST_LICENCE_BYTES = 2**22
ELSEWHERE = "choose another --outdir, or add --replace-source to make every type again"


@dataclass(frozen=True)
class SourceModel:
    """The text model, its draft or its projector, with the release's keys."""

    loaded: LoadedModel
    remarks: Remarks  # not yet shown
    keys_digest: str  # before the release's edits
    stamp: str  # of the config, the tokenizer, and the sizes and times of the files

    @cached_property
    def code_stamp(self) -> str:
        """The repackers count too, since a plug-in's are no part of our code."""
        repackers = [output.repacker for output in self.loaded.model.outputs]
        return hashlib.sha256(f"{code_digest()} {repackers}".encode()).hexdigest()


class Source:
    """Opening it merges the command's changes of keys into the manifest."""

    def __init__(
        self,
        conversion: Conversion,
        name: str | Path,
        manifest: Manifest,
        folder: Path,
        scratch: Path,
        *,
        dry_run: bool,
    ) -> None:
        self._conversion, self._manifest, self._folder, self._scratch = conversion, manifest, folder, scratch
        self.request, self.remarks = conversion.request, conversion.remarks
        self.path, self._threads = user_path(name), thread_count(conversion.threads)
        self._models: dict[tuple[object, ...], SourceModel] = {}
        self.is_new = conversion.request.release.replace_source or not manifest.source
        self.checkpoint: Checkpoint | None = None
        self.member: str | None = None  # the type whose file the source is
        self.intact_files: list[FileRecord] = []  # those of the release that were hashed to find that out
        self.adapters: list[AdapterRecord] = []
        if _is_gguf(self.path):
            _refuse_options_for_checkpoints(conversion.request)
            self.member = None if self.is_new else self._find_member()
        else:
            self.adapters = [_adapter_record(*each) for each in conversion.request.model.lora]
            self._require_same_adapters()
            self.checkpoint = self._open_checkpoint(name, dry_run=dry_run)
        merge_changes(manifest, changes_of(conversion.request.keys), is_edit=False, as_edits=self.member is not None)
        self.main = self.model(manifest.options)
        if self.is_new:
            manifest.source, manifest.source_revision = self.main.loaded.origin.model_id, None
            adapters = [each.name for each in self.adapters if "general.name" not in manifest.keys]
            manifest.stem = stem_of([manifest.title, *adapters])
        self.given_imatrix = conversion.read_imatrix()
        self.inputs = [*self.main.loaded.origin.inputs, *self.request.types.files, *self.request.keys.files]
        self.inputs += local_files([*self.request.calibration.calibrate, *self.request.release.evaluate])

    def _open_checkpoint(self, name: str | Path, *, dry_run: bool) -> Checkpoint:
        # The revision belongs to the id on the Hub, and not to a copy of its files.
        is_same_id = name == self._manifest.source and not self.path.exists()
        revision = self.request.source.revision or (self._manifest.options.get("revision") if is_same_id else None)
        # A first dry run downloads no weights. A later one needs the files that the manifest knows.
        checkpoint = self.conversion({"revision": revision}).open_checkpoint(name, headers_only=dry_run and self.is_new)
        # Its folder may have been renamed since.
        return checkpoint if self.is_new else replace(checkpoint, former_name=self._manifest.source)

    @property
    def run_flags(self) -> list[str]:
        if self.checkpoint:
            return list(self.main.remarks.run_flags)
        model = self.main.loaded.model
        return list(flags_in_keys(model.architecture, model.own_keys))

    @cached_property
    def calibration_digests(self) -> tuple[str, ...]:
        return tuple(map(digest_of, self.request.calibration.calibrate))

    def stamp_of(self, texts: Sequence[Text], digests: Sequence[str], spec: TextSpec, *more: object) -> str:
        """A digest of all that goes into running the source on these texts. It takes neither torch nor a weight.

        While it stays the same, an imatrix or a figure holds without a closer look.
        """
        manifest, main = self._manifest, self.main
        facts = [
            main.stamp,
            main.keys_digest,
            main.loaded.origin.tokenizer,
            manifest.changes.get(Keys.Tokenizer.CHAT_TEMPLATE),
            main.code_stamp,
            [each.version for each in metadata.distributions(name="transformers")][:1],
            [text.name for text in texts],
            list(digests),
            spec.context,
            spec.tokens,
            *more,
        ]
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def makes(self, options: Options) -> bool:
        """Whether a type with these options can be made from it. A GGUF file holds only one model."""
        if self.member:
            return kind_of(options) == kind_of(self._manifest.types[self.member].options)
        return bool(self.checkpoint) or not (options.get("mmproj") or options.get("mtp") == "only")

    def conversion(self, options: Options | None = None, remarks: Remarks | None = None) -> Conversion:
        """With the release's settings and its latest keys, and then `options`."""
        own = {key: self.request.given.get(key) for key in ("lora", "remote", "device", "calibrate", "scheduler")}
        own |= {key: self._manifest.options.get(key) for key in OF_ALL_TYPES} | (options or {})
        spec = key_spec(self._manifest.changes, self._scratch)
        request = replace(Request.parse(own), keys=spec)
        return replace(self._conversion, request=request, remarks=remarks or self.remarks)

    def model(self, options: Options) -> SourceModel:
        """The one that a type with these options is made from."""
        kind = kind_of(options) if self.checkpoint else ()
        if kind not in self._models:
            self._models[kind] = self._load(options)
        return self._models[kind]

    def has_companion(self, options: Options, name: str) -> bool:
        """A projector or a draft that cannot be converted does not hold up the text model's release."""
        try:
            with public_errors():
                model = self.model(options)
            replace(model.remarks, strict=self.remarks.strict).refuse_if_strict()
        except (InputError, UsageError) as error:
            self.remarks.note(f"the release has no {name}: {error}")
            return False
        return True

    def _load(self, options: Options) -> SourceModel:
        manifest, remarks = self._manifest, Remarks(quiet=True)
        is_tower = bool(options.get("mmproj"))
        conversion = self.conversion({key: options.get(key) for key in ("mtp", "target")}, remarks)
        # One of the release's own files was converted long ago, so for it every change is an edit.
        on_loading, afterwards = ({}, manifest.changes) if self.member else (manifest.keys, manifest.edits)
        keys = key_spec(on_loading, self._scratch, is_projector=is_tower)
        conversion = replace(conversion, request=replace(conversion.request, keys=keys))
        if not self.checkpoint:
            loaded = _without_local_keys(_load_gguf(conversion, self.path))
        elif is_tower:
            loaded = conversion.load_projector(self.checkpoint)
        else:
            loaded = conversion.load_checkpoint(self.checkpoint)
        digest = keys_digest(loaded.model, len(remarks.warnings))
        edits = key_spec(afterwards, self._scratch, is_projector=is_tower)
        edited = loaded if edits == KeySpec() else conversion.edited(loaded, edits)
        inherited = manifest.types[self.member].warnings if self.member else []
        remarks.warnings = updated_warnings(inherited + remarks.warnings, loaded.model.keys, edited.model.keys)
        facts = [loaded.origin.stamp, loaded.model.architecture, loaded.model.tokenizer]
        stamp = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
        return SourceModel(edited, remarks, digest, stamp)

    def public(self, messages: Sequence[str]) -> list[str]:
        return [without_folders(message, [*self.inputs, self._scratch / MANIFEST]) for message in messages]

    def describe(self) -> None:
        """Record the source in the manifest. One of the release's own files knows nothing new."""
        manifest, origin, remarks = self._manifest, self.main.loaded.origin, self.remarks
        if self.member:
            return
        manifest.source_revision = origin.revision or manifest.source_revision
        manifest.adapters, manifest.source_stamp = self.adapters, self.main.stamp
        notes = [note for model in self._models.values() for note in model.remarks.notes]
        manifest.caveats = self.public(list(dict.fromkeys(filter(_NAMES_A_RUNTIME.search, notes))))
        manifest.run_flags = self.run_flags
        if not self.checkpoint:
            manifest.source_card = _front_matter(front_matter_in_keys(self.main.loaded.model.keys), origin.model_id, [])
            return
        # transformers records where it loaded a model from, which after training is another model.
        loaded_from = str(self.checkpoint.config.get("_name_or_path"))
        own_id = loaded_from if loaded_from.rpartition("/")[2] == origin.model_id else ""
        configs = (read_object(folder / "adapter_config.json") for folder, _ in self.request.model.lora)
        manifest.source_card = _front_matter(
            read_front_matter(origin.folder / "README.md", remarks),
            origin.model_id if is_hub_id(origin.model_id) else own_id,
            [str(config.get("base_model_name_or_path")) for config in configs],
        )

    def licence_files(self) -> dict[str, Path]:
        folders = (self.checkpoint.store.folder, self.checkpoint.source.folder) if self.checkpoint else ()
        paths = (path for folder in folders for pattern in LICENCE_FILES for path in folder.glob(pattern))
        small = (path for path in paths if path.is_file() and path.stat().st_size <= _MOST_LICENCE_BYTES)
        return {path.name: path for path in small if path.name.isprintable()}

    def gives_the_values_of(self, records: Sequence[TypeRecord]) -> bool | None:
        """Read the weights, to see whether these types of one model were made from them. None if nothing can tell."""
        self.remarks.note("reading the weights, to see that they are the same though files have changed")
        try:
            with public_errors():
                loaded = self.model(records[0].options).loaded
        except InputError:  # it has no such draft or tower
            return False
        present = [(record, files) for record in records if (files := model_at(self._folder / record.first_path))]
        if checksums := {record.source_checksum for record in records} - {None}:
            outputs = [*(_output_like(files, loaded) for _, files in present), OutputSpec("f32"), OutputSpec("auto")]
            return not checksums.isdisjoint(self._checksums(loaded, outputs))
        if not present:
            return None
        _, files = max(present, key=lambda each: each[0].bits_per_weight)  # only the bytes can tell
        plan = self._plan(loaded, _output_like(files, loaded))
        skipped = {each.name for each in plan.tensors if bits_per_weight(each.type) < 8 and not each.is_lossless}
        return has_tensors_of(plan, files, skipped, self._threads)

    def _checksums(self, loaded: LoadedModel, outputs: Sequence[OutputSpec]) -> Iterator[str]:
        """One for each way of reading: types that keep 4-bit codes read other values than those that decode them."""
        seen = []
        for plan in (self._plan(loaded, output) for output in outputs):
            if (reading := [(tensor.name, tensor.is_lossless) for tensor in plan.tensors]) not in seen:
                seen.append(reading)
                yield checksum_text(checksum_of_source(plan, pieces_of(plan), self._threads))

    def _plan(self, loaded: LoadedModel, output: OutputSpec) -> Plan:
        """One that is never written."""
        imatrix = Imatrix(Path(), blank_entries(loaded.model), texts=(), chunk_count=0, digest="")
        output = replace(output, outfile=self._scratch / "unwritten.gguf", allow_requantize=True)
        return build_plan(loaded, output, imatrix, Remarks(quiet=True))

    def _find_member(self) -> str | None:
        """The type whose very files these are, wherever they lie."""
        paths = [path for path in split_paths(self.path) if path.is_file()]
        sizes = [path.stat().st_size for path in paths]
        alike = {key: each for key, each in self._manifest.types.items() if [file.size for file in each.files] == sizes}
        hashes = hashes_of(paths, self._threads) if alike else []
        for key, record in alike.items():
            if [file.sha256 for file in record.files] == hashes:
                pairs = zip(record.files, paths, strict=True)
                self.intact_files = [file for file, path in pairs if self._lies_at(file, path)]
                return key
        if paths and any(self._lies_at(file, paths[0]) for file in self._manifest.files):
            raise UsageError(
                f"{self.path} is listed in {self._folder / MANIFEST}, but it is no intact model of the release, so "
                "the other types would not match it. Give another source, or choose another --outdir."
            )
        return None

    def _lies_at(self, file: FileRecord, path: Path) -> bool:
        listed = self._folder / file.path
        return listed.exists() and listed.samefile(path)

    def _require_same_adapters(self) -> None:
        recorded = self._manifest.adapters
        is_same = len(recorded) == len(self.adapters) and all(
            old.scale == new.scale and old.sha256 in (None, new.sha256)
            for old, new in zip(recorded, self.adapters, strict=False)
        )
        if not is_same and not self.is_new:
            flags = " ".join(f"--lora .../{each.name}={each.scale:g}" for each in recorded)
            how = f"with {flags}" if recorded else "without --lora"
            raise UsageError(
                f"the release in {self._folder} was made {how}, and "
                f"this run would make it another model. Give the same adapters, or {ELSEWHERE}."
            )


def kind_of(options: Options) -> tuple[bool, str, str]:
    """Equal for the types that are made from the same model."""
    return options.get("mmproj", False), options.get("mtp", "omit"), options.get("target", "llama.cpp")


def checksum_text(checksum: int) -> str:
    return f"{checksum:016x}"


def _output_like(files: ModelFiles, loaded: LoadedModel) -> OutputSpec:
    tensors = (files.tensors[each.name] for each in free_matrices(loaded.model) if each.name in files.tensors)
    return OutputSpec(chosen_types={each.name: each.type for each in tensors if each.type in ENCODABLE})


def _adapter_record(folder: Path, scale: float) -> AdapterRecord:
    file = read_adapter(folder, Remarks(quiet=True), select=dict).file
    assert isinstance(file, LocalFile)
    return AdapterRecord(name=valid_utf8(folder.resolve().name), scale=scale, sha256=sha256_of(file.path))


def _front_matter(card: Mapping[str, Any], source_id: str, adapters_bases: Sequence[str]) -> dict[str, Any]:
    """What the release's card inherits, and the nearest model on the Hub that it comes from."""

    def is_on_the_hub(name: object) -> bool:
        return is_hub_id(name) and is_public_name(name)

    def is_plain(value: object) -> bool:
        return all(isinstance(each, str) and each.isprintable() for each in (value if type(value) is list else [value]))

    stated = card.get("base_model")
    bases = [each for each in (stated if isinstance(stated, list) else [stated]) if is_hub_id(each)]
    relation = "quantized" if card.get("base_model_relation") == "quantized" else "finetune"
    if is_on_the_hub(source_id):
        bases, relation = [source_id], "quantized"
    elif trained_on := list(filter(is_on_the_hub, adapters_bases)):
        bases, relation = trained_on[:1], "finetune"
    elif len(bases) > 1:
        relation = "merge"
    if adapters_bases and relation == "quantized":
        relation = "finetune"
    lineage = {"base_model": bases[0] if len(bases) == 1 else bases, "base_model_relation": relation} if bases else {}
    return {key: card[key] for key in _INHERITED if is_plain(card.get(key))} | {"tags": ["gguf"]} | lineage


def _is_gguf(path: Path) -> bool:
    if path.suffix.lower() == ".gguf":
        return not path.is_dir()
    return path.is_file() and has_gguf_magic(path)


def _load_gguf(conversion: Conversion, path: Path) -> LoadedModel:
    loaded = conversion.load_gguf(path)
    keys = loaded.model.keys
    if keys.get("general.type") in ("adapter", "imatrix") or is_projector(keys) or not loaded.model.outputs:
        raise InputError(
            f"{path} is an adapter, a projector or a matrix, or has no tensors, and a release is of a model. Give one."
        )
    return loaded


def _refuse_options_for_checkpoints(request: Request) -> None:
    for spec in (request.source, request.model, request.calibration):
        for keyword, declared in options_of(spec).items():
            if getattr(spec, keyword) != declared.default:
                raise UsageError(
                    f"{flag_of(keyword)} is for a checkpoint, and the source is a GGUF file. Leave it out."
                )


def _without_local_keys(loaded: LoadedModel) -> LoadedModel:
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
