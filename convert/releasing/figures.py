"""--evaluate: the measured quality of each type of a release."""

import hashlib
import math
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from convert.containers.gguf_model import ModelFiles, read_model
from convert.errors import UsageError
from convert.model.checkpoint import Runnable
from convert.pipeline.evaluator import Evaluator, runnable_source
from convert.releasing.card import PLOT
from convert.releasing.folder import absent_files, is_someone_elses
from convert.releasing.manifest import EvaluationRecord, Manifest, Options, QualityRecord, TypeRecord
from convert.releasing.source import Source
from convert.remarks import Remarks
from convert.specs.values import Text
from convert.texts.chunks import digest_of, read_chunks
from convert.threads import OnProgress

_ADVICE = "lower --evaluate-tokens, or set TMPDIR to another folder"


class Figures:
    """The source's model and llama.cpp are loaded only if a figure may be missing."""

    def __init__(self, source: Source, manifest: Manifest, folder: Path) -> None:
        self._source, self._manifest, self._folder = source, manifest, folder
        self._texts, self._remarks = source.request.release.evaluate, source.remarks
        # The source's warnings have been shown.
        self._conversion = source.conversion(_own_limit(source, manifest), Remarks(quiet=True))
        if source.request.given.get("mtp") == "only":
            raise UsageError("--evaluate and --mtp exclude each other. Give one of them.")
        if is_someone_elses(PLOT, manifest, folder) and not source.request.release.overwrite:
            raise UsageError(f"{folder / PLOT} is not from --evaluate, which would overwrite it. Move it.")
        self._conversion.request.text.check_context(source.main.loaded.model.own_keys.get("context_length"))
        self._digests = {text: _digest_of(text) for text in self._texts}
        self._runnable: Runnable | None = None
        if not self._are_complete():
            self.check_source()
        self._repeated = list(filter(self._is_calibration_text, self._texts))
        for text in self._repeated:
            self._remarks.warn(
                f"{text.name} is also the text of the importance matrix, so the figures will flatter the files that "
                "use it; give --evaluate another text"
            )

    def check_source(self) -> None:
        """Refuse a checkpoint that cannot be run on the texts. Call it before hours go into the files."""
        if self._source.checkpoint and not self._runnable:
            from tokenizer.encoding import Encoder

            self._runnable = runnable_source(self._source.checkpoint, self._conversion, None)
            keys = self._runnable.model.keys
            read_chunks(self._texts, Encoder(keys), keys, self._conversion.request.text, Remarks(quiet=True))

    def measure(self, progress: OnProgress | None) -> None:
        """The types that are in the folder, and have no figures for these tokens and this reference."""
        if not self._present_types():
            self._remarks.note("no type is in the folder, so nothing is evaluated")
            return
        if not self._are_complete():
            self.check_source()
            self._measure_missing(progress)
        if self._source.request.release.overwrite and is_someone_elses(PLOT, self._manifest, self._folder):
            (self._folder / PLOT).unlink()

    def _is_calibration_text(self, text: Text) -> bool:
        """Of a matrix from elsewhere, only the names of the texts are known."""
        if text.is_builtin:  # which is another text than the one to calibrate on
            return False
        digests = set(self._source.calibration_digests)
        names = set(given.texts) if (given := self._source.given_imatrix) else set()
        for matrix in () if self._source.is_new else self._manifest.imatrices:
            digests.update(matrix.text_digests)
            names.update(() if matrix.text_digests else matrix.texts)
        return text.name in names or self._digests[text] in digests

    def _present_types(self) -> dict[str, TypeRecord]:
        types = self._manifest.models
        return {key: record for key, record in types.items() if not absent_files(record.files, self._folder)}

    def _stamp(self) -> str:
        source, digests = self._source, list(self._digests.values())
        return source.stamp_of(self._texts, digests, self._conversion.request.text, source.member, source.run_flags)

    def _are_complete(self) -> bool:
        """Whether each type in the folder has figures, and they were measured as this run would measure them."""
        evaluation = self._manifest.evaluation
        if self._source.is_new or not evaluation or evaluation.stamp != self._stamp():
            return False
        return all(record.quality for record in self._present_types().values())

    def _measure_missing(self, progress: OnProgress | None) -> None:
        manifest, types = self._manifest, self._manifest.models
        models = {key: read_model(self._folder / record.first_path) for key, record in self._present_types().items()}
        reference, name = self._reference(models)
        conversion = replace(self._conversion, progress=progress)
        evaluator = Evaluator(conversion, reference, list(models.values()), self._texts)
        config = self._source.main.loaded.origin.settings_digest
        facts = (evaluator.chunks.shape, name, evaluator.flags, config)
        key = hashlib.sha256(repr(facts).encode() + evaluator.chunks.tobytes()).hexdigest()
        is_same_measure = manifest.evaluation and manifest.evaluation.key == key
        if due := {each: model for each, model in models.items() if not (is_same_measure and types[each].quality)}:
            of_source, qualities, _ = evaluator.measure(list(due.values()), Path(tempfile.gettempdir()), _ADVICE)
            evaluation = EvaluationRecord(
                key=key,
                texts=[text.name for text in self._texts],
                scored_tokens=len(of_source.losses),
                source_perplexity=of_source.perplexity.value,
                reference=name,
                config=config,
                is_calibration_text=bool(self._repeated),
            )
            if not _are_comparable(manifest.evaluation, evaluation):
                for record in types.values():
                    record.quality = None
            by_path = {each.path: QualityRecord.model_validate(asdict(each)) for each in qualities}
            for each, model in due.items():
                types[each].quality = by_path.get(model.path.absolute())
            manifest.evaluation = evaluation
        assert manifest.evaluation
        manifest.evaluation.stamp = self._stamp()
        self._remarks.take_over(conversion.remarks)

    def _reference(self, models: dict[str, ModelFiles]) -> tuple[Runnable | ModelFiles, str]:
        if self._runnable:
            return self._runnable, "the source"
        if member := self._source.member:
            return models.get(member) or read_model(self._source.path), f"the {member.upper()} file"
        return read_model(self._source.path), "the source"


def _digest_of(text: Text) -> str:
    if not text.is_builtin:
        return digest_of(text)
    from convert.texts import builtin

    return builtin.digest("evaluation")


def _own_limit(source: Source, manifest: Manifest) -> Options:
    """--evaluate-tokens, as the option that it takes the place of."""
    tokens, context = manifest.options.get("evaluate_tokens"), source.conversion().request.text.context
    if tokens is not None and tokens < context:
        raise UsageError(
            f"--evaluate-tokens {tokens} is less than one chunk of {context}. Raise it, or lower --context."
        )
    return {"tokens": tokens} if tokens else {}


def _are_comparable(old: EvaluationRecord | None, new: EvaluationRecord) -> bool:
    """Figures share a table only if they share the text and the reference, which the perplexity shows."""
    if not old or old.scored_tokens != new.scored_tokens:
        return False
    return math.isclose(old.source_perplexity, new.source_perplexity, rel_tol=1e-5)
