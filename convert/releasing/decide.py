"""What a run keeps, edits, makes or refuses, and why. Nothing is written here, so a dry run takes the same steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from math import prod
from pathlib import Path
from typing import Literal

from gguf import GGMLQuantizationType as Type

from convert.containers.gguf_file import GgufFile
from convert.containers.gguf_model import read_file_with_keys, read_model
from convert.containers.imatrix import Imatrix
from convert.errors import InputError, UsageError
from convert.model.edits import changed_keys, edited_keys
from convert.model.model import TypedKeys, plain_keys
from convert.plan.build import build_plan, plan_edit
from convert.plan.destination import check_replaceable
from convert.plan.fingerprint import code_digest
from convert.plan.plan import Plan
from convert.plan.sizing import TypeChooser, type_file_path
from convert.plan.splits import move_plan
from convert.releasing import names
from convert.releasing.folder import absent_files, damaged_files
from convert.releasing.keys import gives_the_same_logits, key_spec, updated_warnings, with_keys_of
from convert.releasing.manifest import DRAFT_PREFIX, PROJECTOR, PROJECTOR_PREFIX, FileRecord, Manifest, TypeRecord
from convert.releasing.source import ELSEWHERE, Source, SourceModel, kind_of
from convert.releasing.variants import Variant
from convert.remarks import Remarks
from convert.result import bits_per_weight
from convert.specs import OutputSpec, TypeSpec
from convert.specs.option import flag_of
from convert.specs.values import is_size
from convert.targets.target import runs_in_b9222
from convert.tensor_types import FLOAT_TYPES, PRESETS, revision_of

_DRAFT = Variant(None, {"type": "q8_0", "mtp": "only"})  # a draft's errors cost speed, and never quality


@dataclass(frozen=True)
class Step:
    """What becomes of one type."""

    key: str
    action: Literal["keep", "edit", "make"]
    record: TypeRecord  # afterwards. Files that are yet to be written have no hash
    plan: Plan | None = None  # of all its files to make it, and of the first to edit it
    model: SourceModel | None = None  # to make it
    reason: str = ""  # why an earlier file is replaced
    is_asked: bool = False


@dataclass(frozen=True)
class FolderState:
    """Of the listed types, by their keys."""

    absent: set[str]  # uploaded and deleted, wholly or in part
    damaged: Mapping[str, str]  # with a file that has changed

    @classmethod
    def of(cls, manifest: Manifest, folder: Path, threads: int) -> "FolderState":
        records = manifest.records
        changed = damaged_files((file for record in records.values() for file in record.files), folder, threads)
        return cls(
            absent={key for key, record in records.items() if absent_files(record.files, folder)},
            damaged={key: file.path for key, record in records.items() for file in record.files if file in changed},
        )


def confirm_source(source: Source, manifest: Manifest, folder: Path) -> None:
    """Refuse other weights. Mark what has gone out of date though the weights are the same."""
    if source.member or source.is_new:
        return
    # A model that draws no warning computes what its keys say, so any other change of its config shows in the files.
    evaluation, config = manifest.evaluation, source.main.loaded.origin.settings_digest
    has_other_config = evaluation and config and evaluation.config not in ("", config)
    if source.run_flags != manifest.run_flags or (
        has_other_config and (manifest.warnings or source.main.remarks.warnings)
    ):
        for record in manifest.types.values():
            record.quality = None

    has_same_files = source.main.stamp == manifest.source_stamp
    if has_same_files and manifest.code_stamp == code_digest():
        return
    every = (manifest.records | manifest.unfinished).values()
    current = (record for record in every if source.makes(record.options))
    for _, group in groupby(sorted(current, key=_kind), key=_kind):
        records = list(group)
        verdict = source.gives_the_values_of(records)
        if has_same_files and verdict is False:
            for record in records:
                record.is_outdated = True
        elif not has_same_files and not verdict:
            path = records[0].files[0].path
            problem = f"the source has other weights than {path}, of the release in {folder}, was made from. Give"
            if verdict is None:
                problem = f"only a file can show that the release in {folder} is of this source. Download {path}, give"
            raise UsageError(f"{problem} its own source, {ELSEWHERE}.")


def _kind(record: TypeRecord) -> tuple[object, ...]:
    return kind_of(record.options)


@dataclass
class Decider:
    manifest: Manifest
    source: Source
    folder: Path
    state: FolderState
    scratch: Path
    _choosers: list[tuple[object, TypeChooser]] = field(default_factory=list)

    def steps(self, variants: Sequence[Variant], imatrix: Imatrix | None, remarks: Remarks) -> list[Step]:
        """One for each type that the release will have. Without `variants`, all that are there count as asked for."""
        steps: dict[str, Step] = {}
        is_bare = not variants
        unfinished = [Variant.listed(key, each.options) for key, each in self.manifest.unfinished.items()]
        for variant in variants or unfinished:
            if variant.key in self.state.absent and not variant.is_named and not self.source.is_new:
                remarks.note(f"{variant.key.upper()} is no longer in the folder; --types must name it to make it again")
            elif not variant.options.get("mmproj"):
                step = self._named(variant, imatrix, steps, remarks)
                steps[step.key] = replace(step, is_asked=True)
        for key, record in self.manifest.records.items():
            if key not in steps and (other := self._other(key, record, imatrix, steps, remarks, may_remake=is_bare)):
                is_a_type = not key.startswith((DRAFT_PREFIX, PROJECTOR_PREFIX))
                steps[key] = replace(other, is_asked=is_bare and is_a_type and key not in self.state.absent)
        for variant in self._companions(steps):
            step = self._named(variant, None, steps, remarks)
            steps[step.key] = step
        self._check_outputs(list(steps.values()))
        return list(steps.values())

    def _companions(self, steps: Mapping[str, Step]) -> list[Variant]:
        """The draft and the projector, if the checkpoint has them and the release does not."""
        options, checkpoint, wanted = self.manifest.options, self.source.checkpoint, []
        if not checkpoint:
            return []
        is_for_current_builds = options.get("target", "llama.cpp") == "llama.cpp"
        has_draft = "mtp" in options or any(key.startswith(DRAFT_PREFIX) for key in steps)
        has_mtp = self.source.main.loaded.has_unused_mtp
        if has_mtp and is_for_current_builds and not has_draft and self.source.companion(_DRAFT.options, "draft"):
            wanted.append(_DRAFT)
        if checkpoint.describes_a_tower and not any(key.startswith(PROJECTOR_PREFIX) for key in steps):
            if not is_for_current_builds or options.get("tensor_parallel"):
                self.source.remarks.note(
                    "the release has no projector: none is made with --target or --tensor-parallel"
                )
            elif self.source.companion(PROJECTOR, "projector"):
                wanted.append(Variant(None, PROJECTOR))
        return wanted

    def _other(
        self,
        key: str,
        record: TypeRecord,
        imatrix: Imatrix | None,
        steps: Mapping[str, Step],
        remarks: Remarks,
        *,
        may_remake: bool,
    ) -> Step | None:
        """A listed type that the run does not name. None if it is listed no longer."""
        name, variant, is_absent = key.upper(), Variant.listed(key, record.options), key in self.state.absent
        is_companion = key.startswith((DRAFT_PREFIX, PROJECTOR_PREFIX))
        can_make = self.source.makes(record.options)
        if self.source.is_new and (is_absent or not can_make or is_companion):
            remarks.note(f"{name} is no longer listed, since it was made from the earlier source")
            return None
        is_broken = key in self.state.damaged or (record.is_outdated and not is_absent)
        if self.source.is_new or (is_broken and can_make and (may_remake or is_companion)):
            return self._named(variant, imatrix, steps, remarks)
        if key in self.state.damaged:
            remarks.note(
                f"{name} is no longer listed: {self.state.damaged[key]} has changed since it was made. Name it in "
                "--types to make it again"
            )
            return None
        if record.is_outdated:
            remarks.note(f"moe2gguf now converts this model differently; name {name} in --types to make it again")
        if imatrix and record.imatrix not in ("", imatrix.digest) and not is_absent:
            remarks.note(f"{name} was made with another importance matrix; name it in --types to make it again")
        model = self.source.model(record.options) if can_make and not self.source.member else None
        if model and record.source_keys is None:  # its keys stand until the source's change
            record, model = record.model_copy(update={"source_keys": model.keys_digest}), None
        if model and (record.is_outdated or record.source_keys == model.keys_digest):
            model = None
        if absent_files(record.files[:1], self.folder):
            return Step(key, "keep", record.model_copy(update={"has_old_keys": record.has_old_keys or bool(model)}))
        if not model and not record.has_old_keys:
            return Step(key, "keep", record)
        step = self._with_keys(key, record, model, remarks)
        if outgrows_its_size(step, record) and can_make:
            return self._named(variant, imatrix, steps, remarks)
        return step

    def _with_keys(self, key: str, record: TypeRecord, model: SourceModel | None, remarks: Remarks) -> Step:
        """With the keys that the source gives, or else with the release's changes to its own."""
        if not model:
            return edit_step(key, record, self.manifest, self.folder, self.scratch, remarks)
        file = read_file_with_keys(self.folder / record.files[0].path)
        update = {"source_keys": model.keys_digest, "warnings": self.source.public(model.remarks.warnings)}
        keys = with_keys_of(model.loaded.model, file.typed_keys)
        return _step_to_keys(key, record.model_copy(update=update), file, keys, remarks)

    def _named(self, variant: Variant, imatrix: Imatrix | None, steps: Mapping[str, Step], remarks: Remarks) -> Step:
        source, key = self.source, variant.key
        if source.member:
            own = self.manifest.types[source.member]
            inherited = {each: own.options[each] for each in ("mtp", "target") if each in own.options}
            options = {each: value for each, value in variant.options.items() if each not in ("mtp", "target")}
            variant = replace(variant, options=options | inherited)
            key = variant.key
            if (key == source.member or variant.options["type"] == "auto") and source.member not in self.state.absent:
                return self._with_keys(source.member, own, None, remarks)
        model, output = source.model(variant.options), variant.output()
        imatrix = self._imatrix_for(output, imatrix)
        plan = self._plan(model, output, imatrix, self._earlier(key), remarks)
        prefix = PROJECTOR_PREFIX if variant.options.get("mmproj") else variant.prefix
        key = prefix + (variant.name or plan.outtype)
        plan = self._placed(plan, key, prefix, variant, steps)
        record = self._record(plan, variant, model, imatrix)
        earlier = self._earlier(key)
        if not earlier:
            reason = "the source is replaced" if key in self.manifest.records else ""
            return Step(key, "make", record, plan, model, reason)
        if reason := self._reason_to_make(key, earlier, record, plan):
            return Step(key, "make", record, plan, model, reason)
        kept = earlier.model_copy(update={"options": record.options})
        step = self._with_keys(key, kept, None if source.member else model, remarks)
        if outgrows_its_size(step, earlier):
            return Step(key, "make", record, plan, model, "its new keys would take it past its size")
        return step

    def _imatrix_for(self, output: OutputSpec, imatrix: Imatrix | None) -> Imatrix | None:
        names_types = replace(output.types, fp8_as_q8=False, pure=False) != TypeSpec()
        if not (output.target_size or output.outtype in PRESETS or names_types):
            return None
        if self.manifest.imatrix and not imatrix:
            problem = "is of the earlier source" if self.source.is_new else "is missing; download it again"
            raise UsageError(
                f"this release's types are made with {self.folder / self.manifest.imatrix.path}, which {problem}. Or "
                "give --imatrix, --calibrate or --unset imatrix."
            )
        return imatrix

    def _earlier(self, key: str) -> TypeRecord | None:
        return None if self.source.is_new else self.manifest.records.get(key)

    def _plan(
        self,
        model: SourceModel,
        output: OutputSpec,
        imatrix: Imatrix | None,
        earlier: TypeRecord | None,
        remarks: Remarks,
    ) -> Plan:
        output = replace(output, outfile=self.scratch / "unnamed.gguf")
        if not output.target_size:
            return build_plan(model.loaded, output, imatrix, remarks)
        facts = (id(model), output.types, output.allow_requantize, imatrix and (imatrix.digest, imatrix.sensitivities))
        chooser = next((each for own, each in self._choosers if own == facts), None)
        if not chooser:
            chooser = self.source.conversion().chooser(model.loaded, output, imatrix)
            self._choosers.append((facts, chooser))
        if same := chooser.with_types(output, self._earlier_choice(earlier, output, imatrix)):
            plan = build_plan(model.loaded, same, imatrix, Remarks(quiet=True))
            if plan.size <= output.target_size.in_bytes(chooser.weight_count):
                return plan
        return build_plan(model.loaded, chooser.choose(output, remarks), imatrix, remarks)

    def _earlier_choice(
        self, earlier: TypeRecord | None, output: OutputSpec, imatrix: Imatrix | None
    ) -> dict[str, Type]:
        """The types in a size's files, if they were chosen from what they would be chosen from now."""
        if not earlier or earlier.is_outdated or earlier.imatrix != (imatrix.digest if imatrix else ""):
            return {}
        was = Variant(None, earlier.options).output()
        gains_sensitivities = imatrix and imatrix.sensitivities and not earlier.used_sensitivities
        if (was.target_size, was.types) != (output.target_size, output.types) or gains_sensitivities:
            return {}
        try:
            return {name: each.type for name, each in read_model(self.folder / earlier.files[0].path).tensors.items()}
        except InputError:  # it was uploaded and deleted, or is damaged
            return {}

    def _placed(self, plan: Plan, key: str, prefix: str, variant: Variant, steps: Mapping[str, Step]) -> Plan:
        """A listed type keeps its name. One of several files gets a folder of its own."""
        stem, size = self.manifest.stem, variant.output().target_size
        records = self.manifest.records | {each: step.record for each, step in steps.items()}
        labels = {each: names.label_in(record.files[0].path, stem) for each, record in records.items()}
        is_renamed = key in records and records[key].options["type"] != variant.options["type"] and variant.name
        type_name = variant.output().outtype.upper() if variant.options["type"] != "auto" else plan.outtype.upper()
        if size or type_name == "MIXED":
            weights = max(1, sum(prod(tensor.shape) for tensor in plan.tensors))
            bits = 8 * (size.in_bytes(weights) if size else plan.size) / weights
            type_name = names.nearest_type_name(min(bits, 16), labels.values())
        name = variant.name or ("mixed" if plan.outtype == "mixed" else None)
        label = labels[key] if key in labels and not is_renamed else names.label_of(name, type_name, size)
        folder = self.folder / label if plan.files[0].path != plan.path else self.folder
        return move_plan(plan, folder / f"{prefix}{stem}-{label}.gguf")

    def _record(self, plan: Plan, variant: Variant, model: SourceModel, imatrix: Imatrix | None) -> TypeRecord:
        types, keys = {tensor.type for tensor in plan.tensors}, plain_keys(plan.keys)
        revisions = {type_.name: revision_of(type_, is_guided=bool(plan.imatrix_digest)) for type_ in types}
        stored = (weight.exact_type for weight in model.loaded.model.weights.values())
        return TypeRecord(
            options=variant.options,
            files=[FileRecord(path=self._relative(file.path), size=file.size, sha256="") for file in plan.files],
            bits_per_weight=round(bits_per_weight(plan.tensors), 4),
            weights=sum(prod(tensor.shape) for tensor in plan.tensors),
            is_requantised=bool(self.source.member) and not set(stored) <= {*FLOAT_TYPES, Type.I32},
            imatrix=plan.imatrix_digest,
            used_sensitivities=bool(imatrix and imatrix.sensitivities),
            encoders={name: revision for name, revision in sorted(revisions.items()) if revision},
            source_keys=self.manifest.types[self.source.member].source_keys
            if self.source.member
            else model.keys_digest,
            warnings=self.source.public(model.remarks.warnings),
            runs_in_b9222=runs_in_b9222(keys, types),
            has_nvfp4=Type.NVFP4 in types,
        )

    def _relative(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _reason_to_make(self, key: str, old: TypeRecord, new: TypeRecord, plan: Plan) -> str:
        """Empty if the tensors in its files are those that the plan would write."""
        if key in self.state.damaged:
            return f"{self.state.damaged[key]} has changed since it was made"
        if key in self.state.absent:
            return f"{absent_files(old.files, self.folder)[0].path} is missing"
        found = {name: (each.type, each.shape) for name, each in read_model(old.paths(self.folder)[0]).tensors.items()}
        planned = {tensor.name: (tensor.type, tensor.shape) for tensor in plan.tensors}
        retyped = [name for name in found | planned if found.get(name) != planned.get(name)]
        was_split_so = Variant(None, old.options).output().split == Variant(None, new.options).output().split
        reasons = {
            f"{len(retyped)} tensors change their type, or come or go": retyped,
            "there is an importance matrix now": new.imatrix and not old.imatrix,
            "the importance matrix has changed": new.imatrix and old.imatrix not in ("", new.imatrix),
            "it is wanted without an importance matrix": old.imatrix
            and not new.imatrix
            and "imatrix" in self.source.request.release.unset,
            "moe2gguf now converts this model differently": old.is_outdated and not self.source.member,
            "it was made from a quantised file": old.is_requantised and not new.is_requantised,
            "it is split in another way": not was_split_so and _sizes(old) != _sizes(new),
            "it is for another runtime": kind_of(old.options) != kind_of(new.options) and not retyped,
        }
        if not any(reasons.values()):
            has_its_encoders = new.encoders.items() <= old.encoders.items()
            return "" if has_its_encoders else "moe2gguf encodes one of its types better now"
        changes = [
            f"it was made {_with(option, old)}, and is now wanted {_with(option, new)}"
            for option in old.options | new.options
            if old.options.get(option) != new.options.get(option)
        ]
        return "; ".join([*(reason for reason, holds in reasons.items() if holds), *changes])

    def _check_outputs(self, steps: Sequence[Step]) -> None:
        """Nothing is overwritten that is not the release's, nor by another of its types."""
        ours = {*(file.path for file in self.manifest.files), *self.manifest.retired}
        owners = {matrix.path.lower(): "the importance matrix" for matrix in self.manifest.matrices}
        for step in sorted(steps, key=lambda step: step.action == "make"):
            paths, name = [file.path for file in step.record.files], step.key.upper()
            for path in paths:
                if (owner := owners.setdefault(path.lower(), name)) != name:
                    raise UsageError(f"{name} and {owner} would both be called {path}. Rename one of them.")
            if step.action != "make" or not step.plan:
                continue
            if paths[0] not in ours and is_size(step.record.options["type"]):
                paths.append(self._relative(type_file_path(step.plan)))
            check_replaceable([self.folder / path for path in paths], self.source.inputs)
            for path in paths:
                if (self.folder / path).exists() and path not in ours and not self.source.request.release.overwrite:
                    raise UsageError(
                        f"{self.folder / path} is no part of this release, and {name} would replace it. Move it, or "
                        "add --overwrite."
                    )


def edit_step(key: str, record: TypeRecord, manifest: Manifest, folder: Path, scratch: Path, remarks: Remarks) -> Step:
    """Give a type all of the release's changes of keys. That needs no source."""
    file, own = read_file_with_keys(folder / record.files[0].path), Remarks(quiet=True)
    spec = key_spec(manifest.keys | manifest.edits, scratch, is_projector=key.startswith(PROJECTOR_PREFIX))
    spec = replace(spec, remove_key=tuple(each for each in spec.remove_key if each in file.keys))
    keys = edited_keys(file.typed_keys, spec, own)
    remarks.take_over(own)
    warnings = updated_warnings([*record.warnings, *own.warnings], file.keys, plain_keys(keys))
    return _step_to_keys(key, record.model_copy(update={"warnings": warnings}), file, keys, remarks)


def _step_to_keys(key: str, record: TypeRecord, file: GgufFile, keys: TypedKeys, remarks: Remarks) -> Step:
    record = record.model_copy(update={"has_old_keys": False})
    if not (changed := changed_keys(file.typed_keys, keys)):
        return Step(key, "keep", record)
    plan = replace(plan_edit(file, keys, remarks), keys=keys)
    record.files = [FileRecord(path=record.files[0].path, size=plan.size, sha256=""), *record.files[1:]]
    record.runs_in_b9222 &= runs_in_b9222(plain_keys(keys), ())
    if record.quality and not gives_the_same_logits(file.typed_keys, keys):
        record.quality = None
        remarks.note(f"the figures of {key.upper()} no longer hold; `release --evaluate` measures them again")
    more = f", and {len(changed) - 1} more" if len(changed) > 1 else ""
    return Step(key, "edit", record, plan, reason=f"the key {changed[0]} changes{more}")


def outgrows_its_size(step: Step, earlier: TypeRecord) -> bool:
    size = Variant(None, step.record.options).output().target_size
    return size is not None and step.record.size > max(earlier.size, size.in_bytes(earlier.weights))


def _sizes(record: TypeRecord) -> list[int]:
    return [file.size for file in record.files] if len(record.files) > 1 else []


def _with(option: str, record: TypeRecord) -> str:
    if (value := record.options.get(option)) is None or value is False:
        return f"without {flag_of(option)}"
    shown = "" if value is True else " ".join(value) if isinstance(value, list) else value
    return f"with {flag_of(option)} {shown!s:.80}".strip()
