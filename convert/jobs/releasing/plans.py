"""Each type of a release as a plan."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from convert.containers.gguf_model import read_model
from convert.containers.imatrix import Imatrix
from convert.errors import InputError
from convert.jobs.releasing.source import ReleaseSource
from convert.model.model import Loaded
from convert.plan.build import build_plan
from convert.plan.plan import Plan
from convert.plan.sizing.choice import TypeChooser
from convert.publishing.earlier import Wanted
from convert.publishing.key_changes import as_spec, chat_warnings, part_for
from convert.publishing.manifest import Manifest
from convert.remarks import Remarks
from convert.specs import OutputSpec, TypeSpec
from convert.specs.variants import Variant, split_options
from convert.tensor_types import PRESETS


class Planner:
    def __init__(self, source: ReleaseSource, previous: Manifest, folder: Path, remarks: Remarks) -> None:
        """It shows the source's remarks, but for the warnings that the release's edits have ended."""
        self._source, self._previous, self._folder, self._remarks = source, previous, folder, remarks
        self._choosers: list[tuple[TypeSpec, Imatrix | None, TypeChooser]] = []
        own = source.conversion.remarks
        self.edited = self._edited(source.loaded, is_projector=False)
        present = chat_warnings(self.edited.model.keys)
        ended = set(chat_warnings(source.loaded.model.keys)) - set(present) if source.edits else set()
        own.warnings = [warning for warning in (*own.warnings, *present) if warning not in ended]
        remarks.take_over(own)

    def wanted(self, variant: Variant, imatrix: Imatrix | None) -> tuple[str, Wanted]:
        """The type's key in the manifest, and its plans."""
        output, choice_digest = variant.output, None
        guide = imatrix if uses_imatrix(output) else None
        if output.target_size:
            choice_digest = _choice_digest(variant, guide)
            output = self._sized(variant, guide, choice_digest)
        unedited = plan = self._placed(self._source.loaded, output, guide, self._remarks)
        if self.edited is not self._source.loaded:
            plan = self._placed(self.edited, output, guide, self._remarks)
        key = self._source.prefix + (variant.name or plan.outtype)
        other_stamps = [] if plan.imatrix_digest else self._other_stamps(unedited, imatrix)
        return key, Wanted(plan, unedited, recorded_options(variant.options), choice_digest, other_stamps)

    def _other_stamps(self, plan: Plan, imatrix: Imatrix | None) -> list[Plan]:
        """Release 0.1.0 stamped every type with the matrix, whether or not that guided it."""
        digests = (None, imatrix.digest if imatrix else None)
        stamps = {f"{self._source.loaded.origin.stamp} {digest}" for digest in digests} - {plan.stamp}
        return [replace(plan, stamp=stamp) for stamp in stamps]

    def rehearse(self, variant: Variant, imatrix: Imatrix) -> int:
        """Refuse what can be refused before there is a real matrix, and return the most bytes that it will take."""
        output = replace(variant.output, folder=self._folder)
        if output.target_size:
            return self._chooser(output, imatrix).size_range(output)[1]
        return build_plan(self.edited, output, imatrix, Remarks(quiet=True, strict=self._remarks.strict)).size

    def witness(self, outtype: str, like: OutputSpec) -> Wanted:
        """A plain type that was not asked for, to compare an earlier file with."""
        output, quiet = OutputSpec(outtype, split=like.split), Remarks(quiet=True)
        edited, unedited = (self._placed(loaded, output, None, quiet) for loaded in (self.edited, self._source.loaded))
        return Wanted(edited, unedited, options={})

    def plain_plans(self, mtp: str) -> Iterator[Plan]:
        """Plans that are never written. Their checksums are those of all types with this value of `mtp`."""
        if loaded := self._source.loaded_with(mtp):
            for outtype in ("f32", "auto"):  # the second keeps 4-bit codes, so it reads other values
                yield build_plan(loaded, OutputSpec(outtype, folder=self._folder / "plain"), None, Remarks(quiet=True))

    def projectors(self, options: Mapping[str, Any]) -> dict[str, Wanted]:
        if not (loaded := self._source.projector):
            return {}
        output = OutputSpec(folder=self._folder)
        plan = build_plan(self._edited(loaded, is_projector=True), output, None, self._remarks)
        return {plan.outtype: Wanted(plan, build_plan(loaded, output, None, self._remarks), recorded_options(options))}

    def _edited(self, loaded: Loaded, *, is_projector: bool) -> Loaded:
        for edit in () if self._source.is_member else self._source.edits:
            with as_spec(part_for(edit, is_projector=is_projector)) as spec:
                loaded = self._source.conversion.edited(loaded, spec)
        return loaded

    def _placed(self, loaded: Loaded, output: OutputSpec, imatrix: Imatrix | None, remarks: Remarks) -> Plan:
        """A type of several files gets a folder of its own."""
        plan = build_plan(loaded, replace(output, folder=self._folder), imatrix, remarks)
        if len(plan.files) == 1:
            return plan
        return build_plan(loaded, replace(output, folder=self._folder / plan.outtype.upper()), imatrix, remarks)

    def _sized(self, variant: Variant, imatrix: Imatrix | None, choice_digest: str) -> OutputSpec:
        """An earlier choice stands while all that it was made from does, whatever edits have done to the header."""
        output = replace(variant.output, folder=self._folder)
        chooser = self._chooser(output, imatrix)
        record = self._previous.types.get(self._source.prefix + variant.label)
        if record and record.choice_digest == choice_digest and self._source.continues:
            try:
                tensors = read_model(self._folder / record.files[0].path).tensors
            except InputError:  # it was uploaded and deleted, or is damaged
                tensors = {}
            if earlier := chooser.with_types(output, {name: tensor.type for name, tensor in tensors.items()}):
                return earlier
        return chooser.choose(output, self._remarks)

    def _chooser(self, output: OutputSpec, imatrix: Imatrix | None) -> TypeChooser:
        for types, guide, chooser in self._choosers:
            if types == output.types and guide is imatrix:
                return chooser
        chooser = self._source.conversion.chooser(self.edited, output, imatrix)
        self._choosers.append((output.types, imatrix, chooser))
        return chooser


def uses_imatrix(output: OutputSpec) -> bool:
    types = output.types
    names_types = types.tensor_type or types.tensor_type_file or types.output_tensor_type or types.token_embedding_type
    return bool(output.target_size or output.outtype in PRESETS or names_types)


def recorded_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON, without those that were not given."""

    def plain(value: object) -> object:
        return list(value) if isinstance(value, Iterable) else str(value)

    given = {key: value for key, value in options.items() if value} | split_options(options)
    recorded: dict[str, Any] = json.loads(json.dumps(given, default=plain))
    return recorded


def _choice_digest(variant: Variant, imatrix: Imatrix | None) -> str:
    """Of all that a size's types are chosen from, but the weights. Files count by their contents."""
    output = variant.output
    guide = (imatrix.digest, dict(imatrix.sensitivities)) if imatrix else None
    patterns = [file.patterns for file in output.types.tensor_type_file]
    named_types = (replace(output.types, imatrix=(), tensor_type_file=()), patterns)
    facts = (output.target_size, named_types, output.split, output.allow_requantize, guide)
    return hashlib.sha256(repr(facts).encode()).hexdigest()
