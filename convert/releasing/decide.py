"""What a run keeps, edits, makes or refuses, and why. Nothing is written here, so a dry run takes the same steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

from gguf import GGMLQuantizationType as Type

from convert.containers.gguf_file import GgufFile
from convert.containers.gguf_model import read_file_with_keys, read_model
from convert.containers.imatrix import Imatrix
from convert.errors import UsageError
from convert.model.edits import changed_keys, edited_keys
from convert.model.model import TypedKeys, plain_keys
from convert.plan.build import build_plan, plan_edit
from convert.plan.destination import check_replaceable
from convert.plan.plan import Plan
from convert.plan.rounding import FEEDBACK_REVISION
from convert.plan.sizing import TypeChooser
from convert.plan.splits import move_plan
from convert.plan.type_files import type_file_path
from convert.releasing import names
from convert.releasing.folder import absent_files, damaged_files
from convert.releasing.keys import gives_the_same_logits, key_spec, updated_warnings, with_keys_of
from convert.releasing.manifest import (
    DRAFT_PREFIX,
    PROJECTOR,
    PROJECTOR_PREFIX,
    FileRecord,
    Manifest,
    Options,
    TypeRecord,
    is_companion,
    model_at,
)
from convert.releasing.source import ELSEWHERE, Source, SourceModel, kind_of
from convert.releasing.variants import Variant, output_of
from convert.remarks import Remarks
from convert.result import bits_per_weight
from convert.specs import OutputSpec, TypeSpec
from convert.specs.declaration import flag_of
from convert.specs.values import is_size
from convert.targets.target import runs_in_b9222
from convert.tensor_types import FLOAT_TYPES, PRESETS, revision_of

_DRAFT = Variant(None, {"type": "q8_0", "mtp": "only"})  # a draft's errors cost speed, and never quality
_OF_A_MODEL = ("mtp", "target")  # the options that choose which model a checkpoint gives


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


def confirm_source(source: Source, manifest: Manifest, folder: Path) -> None:
    """Refuse other weights than the release's. Mark what has gone out of date though the weights are the same."""
    if source.member or source.is_new:
        return
    if _computes_otherwise(source, manifest):
        for record in manifest.types.values():
            record.quality = None
    has_same_files = source.main.stamp == manifest.source_stamp
    if has_same_files and manifest.code_stamp == source.main.code_stamp:
        return
    own = [record for record in (manifest.records | manifest.unfinished).values() if source.makes(record.options)]
    for kind in sorted({kind_of(record.options) for record in own}):
        records = [record for record in own if kind_of(record.options) == kind]
        is_same, path = source.gives_the_values_of(records), records[0].first_path
        if has_same_files:  # so moe2gguf has changed
            for record in records:
                record.is_outdated |= is_same is False
        elif is_same is None:
            raise UsageError(
                f"only a file can show that the release in {folder} is of this source. Download {path}, give "
                f"its own source, {ELSEWHERE}."
            )
        elif not is_same:
            raise UsageError(
                f"the source has other weights than {path}, of the release in {folder}, was made from. Give "
                f"its own source, {ELSEWHERE}."
            )


def _computes_otherwise(source: Source, manifest: Manifest) -> bool:
    """Whether the source may give other logits than when the figures were measured.

    Without a warning, any change of the config shows in the files' keys, whose edit drops the figures.
    """
    config = source.main.loaded.origin.settings_digest
    has_other_config = manifest.evaluation and config and manifest.evaluation.config not in ("", config)
    has_warnings = manifest.warnings or source.main.remarks.warnings
    return source.run_flags != manifest.run_flags or bool(has_other_config and has_warnings)


class Decider:
    """Making one hashes the files in the folder."""

    # Of the call of `steps` that is under way.
    _imatrix: Imatrix | None
    _remarks: Remarks
    _steps: dict[str, Step]

    def __init__(self, manifest: Manifest, source: Source, folder: Path, scratch: Path, threads: int) -> None:
        self.manifest, self.source, self.folder, self.scratch = manifest, source, folder, scratch
        records = manifest.records
        files = [file for record in records.values() for file in record.files if file not in source.intact_files]
        changed = damaged_files(files, folder, threads)
        # By their keys: the types with a file that has changed, and those that were deleted, wholly or in part.
        self.damaged = {key: file.path for key, record in records.items() for file in record.files if file in changed}
        self.absent = {key for key, record in records.items() if absent_files(record.files, folder)}
        self._has_text = bool(source.request.calibration.calibrate)
        self._choosers: list[tuple[object, TypeChooser]] = []
        self._model_at = lru_cache(maxsize=1)(model_at)  # deciding on a type asks for its header several times

    def output_of(self, options: Options) -> OutputSpec:
        """As this run would make it."""
        return replace(output_of(options), has_feedback=self._has_text and not _is_nearest(options))

    def steps(self, variants: Sequence[Variant], imatrix: Imatrix | None, remarks: Remarks) -> list[Step]:
        """One for each type that the release will have. Without `variants`, all that are there count as asked for."""
        self._imatrix, self._remarks, self._steps = imatrix, remarks, {}
        unfinished = [Variant.listed(key, each.options) for key, each in self.manifest.unfinished.items()]
        for variant in variants or unfinished:
            if variant.key in self.absent and not variant.is_named and not self.source.is_new:
                remarks.note(f"{variant.key.upper()} is no longer in the folder; --types must name it to make it again")
            elif not variant.options.get("mmproj"):
                step = self._bring_up_to_date(variant, imatrix)
                self._steps[step.key] = replace(step, is_asked=True)
        for key, record in self.manifest.records.items():
            if key not in self._steps and (other := self._unnamed(key, record, may_remake=not variants)):
                self._steps[key] = replace(other, is_asked=not (variants or is_companion(key) or key in self.absent))
        for variant in self._missing_companions():
            step = self._bring_up_to_date(variant, None)
            self._steps[step.key] = step
        self._check_outputs()
        return list(self._steps.values())

    def _missing_companions(self) -> list[Variant]:
        """The draft and the projector, if the checkpoint has them and the release does not."""
        options, source = self.manifest.options, self.source
        missing = []
        is_for_current_builds = options.get("target", "llama.cpp") == "llama.cpp"
        has_draft = "mtp" in options or any(key.startswith(DRAFT_PREFIX) for key in self._steps)
        lacks_draft = source.main.loaded.has_unused_mtp and not has_draft
        if lacks_draft and is_for_current_builds and source.has_companion(_DRAFT.options, "draft"):
            missing.append(_DRAFT)
        has_projector = any(key.startswith(PROJECTOR_PREFIX) for key in self._steps)
        if source.checkpoint and source.checkpoint.describes_a_tower and not has_projector:
            if not is_for_current_builds or options.get("tensor_parallel"):
                source.remarks.note("the release has no projector: none is made with --target or --tensor-parallel")
            elif source.has_companion(PROJECTOR, "projector"):
                missing.append(Variant(None, PROJECTOR))
        return missing

    def _unnamed(self, key: str, record: TypeRecord, *, may_remake: bool) -> Step | None:
        """A listed type that the run does not name. None if it is listed no longer."""
        name, note = key.upper(), self._remarks.note
        variant = Variant.listed(key, record.options)
        is_absent, can_make = key in self.absent, self.source.makes(record.options)
        if self.source.is_new and (is_absent or not can_make or is_companion(key)):
            note(f"{name} is no longer listed, since it was made from the earlier source")
            return None
        is_broken = key in self.damaged or (record.is_outdated and not is_absent)
        if self.source.is_new or (is_broken and can_make and (may_remake or is_companion(key))):
            return self._bring_up_to_date(variant, self._imatrix)
        if path := self.damaged.get(key):
            problem = f"{path} has changed since it was made"
            note(f"{name} is no longer listed: {problem}. Name it in --types to make it again")
            return None
        if record.is_outdated:
            note(f"moe2gguf now converts this model differently; name {name} in --types to make it again")
        if self._imatrix and record.imatrix not in ("", self._imatrix.digest) and not is_absent:
            note(f"{name} was made with another importance matrix; name it in --types to make it again")
        step = self._follow_keys(key, record)
        return self._bring_up_to_date(variant, self._imatrix) if can_make and outgrows_its_size(step, record) else step

    def _follow_keys(self, key: str, record: TypeRecord) -> Step:
        """Keep a type's tensors, and edit it only if the source's keys or the release's have changed."""
        changed = None
        if self.source.makes(record.options) and not self.source.member:
            model = self.source.model(record.options)
            if record.source_keys is None:  # its keys stand until the source's change
                record = record.model_copy(update={"source_keys": model.keys_digest})
            elif record.source_keys != model.keys_digest and not record.is_outdated:
                changed = model
        has_old_keys = record.has_old_keys or changed is not None
        if has_old_keys and not absent_files(record.files[:1], self.folder):
            return self._with_keys(key, record, changed)
        return Step(key, "keep", record.model_copy(update={"has_old_keys": has_old_keys}))

    def _with_keys(self, key: str, record: TypeRecord, model: SourceModel | None) -> Step:
        """With the keys that the source gives, or else with the release's changes to its own."""
        if not model:
            return edit_step(key, record, self.manifest, self.folder, self.scratch, self._remarks)
        path = self.folder / record.first_path
        whole = self._model_at(path)  # None if later files of a split have been deleted
        file = whole.files[0] if whole else read_file_with_keys(path)
        update = {"source_keys": model.keys_digest, "warnings": self.source.public(model.remarks.warnings)}
        keys = with_keys_of(model.loaded.model, file.typed_keys)
        return _step_to_keys(key, record.model_copy(update=update), file, keys, self._remarks)

    def _bring_up_to_date(self, variant: Variant, imatrix: Imatrix | None) -> Step:
        """Plan a type afresh. It is made, unless its files have the planned tensors already."""
        if member := self.source.member:  # which can only give the model that it is itself
            own = self.manifest.types[member]
            options = {key: value for key, value in variant.options.items() if key not in _OF_A_MODEL}
            options |= {key: own.options[key] for key in _OF_A_MODEL if key in own.options}
            variant = replace(variant, options=options)
            if (variant.key == member or variant.options["type"] == "auto") and member not in self.absent:
                return self._with_keys(member, own, None)
        model, output = self.source.model(variant.options), self.output_of(variant.options)
        imatrix = self._imatrix_for(output, imatrix)
        plan = self._plan(model, output, imatrix, self._earlier(variant.key))
        prefix = PROJECTOR_PREFIX if variant.options.get("mmproj") else variant.prefix
        key = prefix + (variant.name or plan.outtype)
        label = self._label(plan, key, variant, output)
        folder = self.folder if plan.files[0].path == plan.path else self.folder / label  # a split gets its own
        plan = move_plan(plan, folder / f"{prefix}{self.manifest.stem}-{label}.gguf")
        record = self._record(plan, variant, model, imatrix)
        if not (earlier := self._earlier(key)):
            reason = "the source is replaced" if key in self.manifest.records else ""
        elif not (reason := self._reason_to_make(key, earlier, record, plan)):
            kept = earlier.model_copy(update={"options": record.options})
            kept.used_sensitivities |= record.used_sensitivities  # or a size's types are chosen again in every run
            step = self._with_keys(key, kept, None if member else model)
            if not outgrows_its_size(step, earlier):
                return step
            reason = "its new keys would take it past its size"
        if self._lacks_text_for(record):
            self._remarks.note(
                f"{key.upper()} is rounded plainly, since error feedback needs the calibration text, which a release "
                "does not keep; give --calibrate again for a better file of the same size"
            )
        return Step(key, "make", record, plan, model, reason)

    def _lacks_text_for(self, record: TypeRecord) -> bool:
        was_calibrated = any(each.digest == record.imatrix and each.text_digests for each in self.manifest.imatrices)
        is_wanted = not (_is_nearest(record.options) or self._has_text)
        return was_calibrated and is_wanted and record.options.get("mtp") != "only"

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

    def _plan(self, model: SourceModel, output: OutputSpec, imatrix: Imatrix | None, old: TypeRecord | None) -> Plan:
        output = replace(output, outfile=self.scratch / "unnamed.gguf")
        if not output.target_size:
            return build_plan(model.loaded, output, imatrix, self._remarks)
        figures = imatrix and (imatrix.digest, imatrix.sensitivities, imatrix.gains, imatrix.directions is None)
        options = (output.types, output.allow_requantize, output.is_for_current_builds, output.has_feedback)
        facts = (id(model), options, figures)
        chooser = next((each for own, each in self._choosers if own == facts), None)
        if not chooser:
            chooser = self.source.conversion().chooser(model.loaded, output, imatrix)
            self._choosers.append((facts, chooser))
        if same := chooser.with_types(output, self._earlier_choice(old, output, imatrix)):
            plan = build_plan(model.loaded, same, imatrix, Remarks(quiet=True))
            if plan.size <= output.target_size.in_bytes(chooser.weight_count):
                return plan
        return build_plan(model.loaded, chooser.choose(output, self._remarks), imatrix, self._remarks)

    def _earlier_choice(self, old: TypeRecord | None, output: OutputSpec, imatrix: Imatrix | None) -> dict[str, Type]:
        """The types in a size's files, if they were chosen from what they would be chosen from now."""
        if not old or old.is_outdated or old.imatrix != (imatrix.digest if imatrix else ""):
            return {}
        was = output_of(old.options)
        has_other_options = (was.target_size, was.types) != (output.target_size, output.types)
        gains_sensitivities = imatrix and imatrix.sensitivities and not old.used_sensitivities
        changes_rounding = self._has_text and output.has_feedback != bool(old.feedback)
        if has_other_options or gains_sensitivities or changes_rounding:
            return {}
        files = self._model_at(self.folder / old.first_path)
        return {name: each.type for name, each in files.tensors.items()} if files else {}

    def _label(self, plan: Plan, key: str, variant: Variant, output: OutputSpec) -> str:
        """What follows the stem in its name. A listed type keeps that, but for a variant whose type changes."""
        records = self.manifest.records | {each: step.record for each, step in self._steps.items()}
        labels = {each: names.label_in(record.first_path, self.manifest.stem) for each, record in records.items()}
        if key in records and (not variant.name or records[key].options["type"] == variant.options["type"]):
            return labels[key]
        size = output.target_size
        type_name = (plan.outtype if output.outtype == "auto" else output.outtype).upper()
        if size or type_name == "MIXED":
            weights = max(1, plan.weight_count)
            bits = 8 * (size.in_bytes(weights) if size else plan.size) / weights
            type_name = names.nearest_type_name(min(bits, 16), labels.values())
        return names.label_of(variant.name or ("mixed" if plan.outtype == "mixed" else None), type_name, size)

    def _record(self, plan: Plan, variant: Variant, model: SourceModel, imatrix: Imatrix | None) -> TypeRecord:
        types, member = {tensor.type for tensor in plan.tensors}, self.source.member
        revisions = {type_.name: revision_of(type_, has_imatrix=bool(plan.imatrix_digest)) for type_ in types}
        stored = (weight.exact_type for weight in model.loaded.model.weights.values())
        return TypeRecord(
            options=variant.options,
            files=[FileRecord(path=self._relative(file.path), size=file.size, sha256="") for file in plan.files],
            bits_per_weight=round(bits_per_weight(plan.tensors), 4),
            weights=plan.weight_count,
            is_requantised=bool(member) and not set(stored) <= {*FLOAT_TYPES, Type.I32},
            imatrix=plan.imatrix_digest,
            used_sensitivities=bool(imatrix and imatrix.sensitivities),
            feedback=FEEDBACK_REVISION if plan.feedback_digest else 0,
            encoders={name: revision for name, revision in sorted(revisions.items()) if revision},
            source_keys=self.manifest.types[member].source_keys if member else model.keys_digest,
            warnings=self.source.public(model.remarks.warnings),
            runs_in_b9222=runs_in_b9222(plain_keys(plan.keys), types),
            has_nvfp4=Type.NVFP4 in types,
        )

    def _relative(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _reason_to_make(self, key: str, old: TypeRecord, new: TypeRecord, plan: Plan) -> str:
        """Empty if the tensors in its files are those that the plan would write."""
        if key in self.damaged:
            return f"{self.damaged[key]} has changed since it was made"
        if key in self.absent:
            return f"{absent_files(old.files, self.folder)[0].path} is missing"
        path = self.folder / old.first_path
        files = self._model_at(path) or read_model(path)  # which says what is wrong with it
        found = {name: (each.type, each.shape) for name, each in files.tensors.items()}
        planned = {tensor.name: (tensor.type, tensor.shape) for tensor in plan.tensors}
        retyped = [name for name in found | planned if found.get(name) != planned.get(name)]
        has_other_limits = output_of(old.options).split != output_of(new.options).split
        drops_imatrix = "imatrix" in self.source.request.release.unset
        reasons = {
            f"{len(retyped)} tensors change their type, or come or go": retyped,
            "there is an importance matrix now": new.imatrix and not old.imatrix,
            "the importance matrix has changed": new.imatrix and old.imatrix not in ("", new.imatrix),
            "it is wanted without an importance matrix": old.imatrix and not new.imatrix and drops_imatrix,
            "it is rounded with error feedback now": new.feedback > old.feedback,
            "it is wanted without error feedback": old.feedback and _is_nearest(new.options),
            "moe2gguf now converts this model differently": old.is_outdated and not self.source.member,
            "it was made from a quantised file": old.is_requantised and not new.is_requantised,
            "it is split in another way": has_other_limits and _split_sizes(old) != _split_sizes(new),
            "it is for another runtime": kind_of(old.options) != kind_of(new.options) and not retyped,
        }
        if not any(reasons.values()):
            has_its_encoders = new.encoders.items() <= old.encoders.items()
            if has_its_encoders or old.feedback > new.feedback:  # a better encoder is not worth losing the feedback
                return ""
            return "moe2gguf encodes one of its types better now"
        changes = [
            f"it was made {_with(option, old)}, and is now wanted {_with(option, new)}"
            for option in old.options | new.options
            if old.options.get(option) != new.options.get(option)
        ]
        return "; ".join([*(reason for reason, holds in reasons.items() if holds), *changes])

    def _check_outputs(self) -> None:
        """Nothing is overwritten that is not the release's, nor by another of its types."""
        ours = {*(file.path for file in self.manifest.files), *self.manifest.retired}
        owners = {matrix.path.lower(): "the importance matrix" for matrix in self.manifest.imatrices}
        for step in sorted(self._steps.values(), key=lambda step: step.action == "make"):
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
    file, own = read_file_with_keys(folder / record.first_path), Remarks(quiet=True)
    spec = key_spec(manifest.changes, scratch, is_projector=key.startswith(PROJECTOR_PREFIX))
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
    record.files = [FileRecord(path=record.first_path, size=plan.size, sha256=""), *record.files[1:]]
    record.runs_in_b9222 &= runs_in_b9222(plain_keys(keys), ())
    if record.quality and not gives_the_same_logits(file.typed_keys, keys):
        record.quality = None
        remarks.note(f"the figures of {key.upper()} no longer hold; `release --evaluate` measures them again")
    more = f", and {len(changed) - 1} more" if len(changed) > 1 else ""
    return Step(key, "edit", record, plan, reason=f"the key {changed[0]} changes{more}")


def outgrows_its_size(step: Step, earlier: TypeRecord) -> bool:
    size = output_of(step.record.options).target_size if step.record.size > earlier.size else None
    return size is not None and step.record.size > size.in_bytes(earlier.weights)


def _is_nearest(options: Options) -> bool:
    return str(options.get("rounding")).lower() == "nearest"


def _split_sizes(record: TypeRecord) -> list[int]:
    return [file.size for file in record.files] if len(record.files) > 1 else []


def _with(option: str, record: TypeRecord) -> str:
    """Such as "with --recipe moe" or "without --pure"."""
    if (value := record.options.get(option)) is None or value is False:
        return f"without {flag_of(option)}"
    if value is True:
        return f"with {flag_of(option)}"
    shown = " ".join(value) if isinstance(value, list) else str(value)
    return f"with {flag_of(option)} {shown:.80}".strip()
