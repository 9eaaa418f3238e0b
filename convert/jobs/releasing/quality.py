"""--evaluate: the measured quality of each type of a release."""

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from convert.errors import UsageError
from convert.extras import Extra, require_extras
from convert.jobs.evaluate import EVALUATE_OPTIONS, evaluate
from convert.jobs.releasing.source import ReleaseSource
from convert.publishing.card import PLOT, measured_types
from convert.publishing.manifest import DRAFT_PREFIX, Manifest, QualityRecord, absent_files
from convert.remarks import Remarks
from convert.texts.chunks import digest_of, read_chunks
from convert.write.writer import OnProgress


def check_evaluation(source: ReleaseSource, previous: Manifest, folder: Path) -> None:
    """What can be refused is, before hours go into the files."""
    from tokenizer.encoding import Encoder

    request, model = source.conversion.request, source.loaded.model
    if request.source.remote or source.prefix:
        raise UsageError("--evaluate excludes --remote and --mtp. Leave out one of them.")
    if (folder / PLOT).exists() and not previous.text_digest:
        raise UsageError(f"{folder / PLOT} is not from an earlier --evaluate, which would overwrite it. Move it.")
    for_the_source = [Extra.TRANSFORMERS] if source.checkpoint else []
    require_extras("--evaluate", *for_the_source, Extra.LLAMA, Extra.PLOT)
    request.text.check_context(model.own_keys.get("context_length"))
    if source.checkpoint:
        from convert.model.checkpoint import load_runnable
        from convert.streaming.skeleton import require_class, usable_device

        usable_device(request.text.device)
        runnable = load_runnable(source.checkpoint, request, Remarks(quiet=True))
        require_class(runnable.family)
        keys = runnable.model.keys
        read_chunks(request.release.evaluate, Encoder(keys), keys, request.text, Remarks(quiet=True))


def measure_quality(
    source: ReleaseSource,
    given_source: str | Path,
    manifest: Manifest,
    folder: Path,
    remarks: Remarks,
    progress: OnProgress | None,
) -> None:
    """Measure the types that are in the folder, and have no figures for this text yet."""
    request = source.conversion.request
    texts = request.release.evaluate
    facts = [*(digest_of(text) for text in texts), request.text.context, request.text.tokens]
    manifest.text_digest = hashlib.sha256(repr(facts).encode()).hexdigest()
    measured = measured_types(manifest)
    unmeasured = {
        key: each for key, each in manifest.types.items() if key not in measured and not key.startswith(DRAFT_PREFIX)
    }
    records = {}
    for key, record in unmeasured.items():
        if absent_files(record.files, folder):
            remarks.note(f"{key.upper()} is not in the folder, so it has no figures for this text")
        else:
            records[folder / record.files[0].path] = record
    if not records:
        return
    options: dict[str, Any] = {key: value for key, value in request.given.items() if key in EVALUATE_OPTIONS}
    options["chat_template"] = request.keys.chat_template
    given = request.given["evaluate"]
    result = evaluate(records, given_source, given, threads=source.conversion.threads, progress=progress, **options)
    for quality in result.files:
        figures = {key: value for key, value in asdict(quality).items() if key in QualityRecord.model_fields}
        records[quality.path].quality = QualityRecord(
            texts=[text.name for text in texts],
            text_digest=manifest.text_digest,
            scored_tokens=result.scored_tokens,
            source_perplexity=result.source_perplexity,
            **figures,
        )
    for path in result.failed:
        remarks.warn(f"{path.name} does not run in llama.cpp, so it has no figures")
