"""Which of the types that a command asks for a run makes or checks, given what the release has already."""

import re
from collections.abc import Sequence
from pathlib import Path

from convert.jobs.releasing.source import ReleaseSource
from convert.publishing.manifest import Manifest, TypeRecord, absent_files
from convert.remarks import Remarks
from convert.specs import TypeSpec
from convert.specs.variants import Variant, split_options


def variants_to_plan(
    variants: Sequence[Variant],
    source: ReleaseSource,
    previous: Manifest,
    now: Manifest,
    folder: Path,
    remarks: Remarks,
) -> list[Variant]:
    """Each is split as it was before, or else as the release's other types are, unless the command says how."""
    if not source.continues:
        return list(variants)
    request = source.conversion.request
    has_same_stamps = previous.source_digest == now.source_digest
    is_same_model = has_same_stamps or previous.model_digest == now.model_digest

    unfinished = {key for key, record in previous.types.items() if _is_unfinished(record, folder)}
    has_default_types = not request.release.config and not any(variant.is_named for variant in variants)
    if request.release.evaluate and has_default_types:
        # The publisher wants figures for the release as it is, and not three more types.
        reshapes = request.types != TypeSpec() or request.calibration.calibrate or split_options(request.given)
        if has_same_stamps and previous.keys in (None, now.keys) and not reshapes and not unfinished:
            return []
        variants = [variant for variant in variants if source.prefix + variant.label in previous.types]

    planned = []
    for variant in variants:
        if source.is_already(variant.label):
            continue
        key = source.prefix + variant.label
        record = previous.types.get(key)
        was_uploaded = record is not None and key not in unfinished and bool(absent_files(record.files, folder))
        if was_uploaded and is_same_model and not variant.is_named:
            remarks.note(f"{key.upper()} is no longer in the folder; it is made again only if --types names it")
        else:
            planned.append(variant.split_like(record.options if record else previous.options))
    return planned


def _is_unfinished(record: TypeRecord, folder: Path) -> bool:
    """A run may have stopped after it listed the type, and before the files took their names."""
    unsplit = re.sub(r"-\d{5}-of-\d{5}\.gguf$", ".gguf", record.files[0].path)
    return (folder / f"{unsplit}.partial").is_dir()
