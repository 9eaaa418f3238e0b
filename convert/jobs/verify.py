"""Proof that a GGUF file is sound, whichever converter made it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from arch.drafts import GGUF_ARCHITECTURES as DRAFTS
from arch.drafts import draft_method
from arch.projectors import is_projector
from arch.registry.choice import load_family_despite_biases
from arch.runtimes.architectures import runtime_of
from convert.checks import logits as runtime
from convert.checks.contents import Check, content_checks, open_model, verdict
from convert.checks.imatrix import ImatrixInfo, empty_entries, entry_problems, other_weights
from convert.checks.llama import LoadError
from convert.checks.source import options_of
from convert.containers.gguf_file import split_paths
from convert.containers.gguf_model import ModelFiles
from convert.containers.imatrix import is_imatrix, read_imatrix
from convert.errors import InputError, UsageError, public_errors
from convert.extras import Extra, require_extras
from convert.fileio import user_path
from convert.lora.adapter import read_adapter
from convert.model.checkpoint import load_checkpoint, load_runnable
from convert.model.model import Model
from convert.releasing.folder import absent_files, checksum_problems, leftovers, read_manifest, require_release
from convert.remarks import Remarks
from convert.sources.checkpoint import Checkpoint, open_checkpoint
from convert.specs import ModelSpec, Request
from convert.specs.values import WeightedPath, weighted_paths
from convert.threads import OnProgress, thread_count
from tokenizer import TokenizerError

_Adapters = tuple[tuple[Path, float], ...]  # folders and scales


@dataclass(frozen=True)
class Verification:
    ok: bool
    checks: tuple[Check, ...]
    warnings: tuple[str, ...]  # those that converting the source would draw


def verify(
    file: str | Path,
    source: str | Path | None = None,
    *,
    lora: Iterable[WeightedPath] = (),
    mistral_format: bool = False,
    target_model_dir: str | Path | None = None,
    logits: bool = False,
    layers: int | None = None,
    threads: int | None = None,
    progress: OnProgress | None = None,
) -> Verification:
    """Check a GGUF model, given any of its files: alone, against its checkpoint, and with `logits` by running both.

    Given the folder of a release, it checks the checksums and each type. It also takes an importance matrix.
    `lora` names the adapters that were merged into it, and `target_model_dir` a draft's target, as for `hf2gguf`.
    """
    adapters = weighted_paths(lora, "--lora")
    if adapters and not source:
        raise UsageError("--lora needs the base model that the adapters were merged into. Add --source.")
    if target_model_dir and not source:
        raise UsageError("--target-model-dir is for comparing a draft with its checkpoint. Add --source.")
    if logits and not source:
        raise UsageError("--logits needs the checkpoint to compare with. Add --source.")
    if layers is not None and (not logits or layers < 1):
        raise UsageError("--layers goes with --logits, and must be at least 1.")
    if logits:
        require_extras({"--logits": [Extra.TRANSFORMERS, Extra.LLAMA]})
    path, threads, remarks = user_path(file), thread_count(threads), Remarks(quiet=True)
    with public_errors():
        if not path.is_file() and not path.is_dir():
            raise InputError(f"{file}: no such file. Give a GGUF file, any one file of a split, or a release's folder.")

        def checks_of(model_path: Path) -> list[Check]:
            files, problems = open_model(split_paths(model_path))
            checks = [verdict("structure", problems)]
            if not problems:
                checkpoint = open_checkpoint(source, mistral_format=mistral_format) if source else None
                model = _read_source(files, checkpoint, adapters, target_model_dir, remarks) if checkpoint else None
                checks += content_checks(files, model, threads, progress)
                if checkpoint and logits:
                    checks += _runtime_checks(files, checkpoint, adapters, layers, threads)
            return checks

        if path.is_dir():
            checks = list(_release_checks(path, checks_of, threads))
        elif is_imatrix(path):
            checkpoint = open_checkpoint(source, mistral_format=mistral_format) if source else None
            checks = list(_imatrix_checks(path, checkpoint, adapters, threads, logits=logits))
        else:
            checks = checks_of(path)
    return Verification(all(check.status != "fail" for check in checks), tuple(checks), tuple(remarks.warnings))


def _release_checks(folder: Path, checks_of: Callable[[Path], list[Check]], threads: int) -> Iterator[Check]:
    """One for the checksums, and one for each type, whose details are all its problems."""
    manifest = read_manifest(require_release(folder))
    yield verdict("checksums", checksum_problems(manifest, folder, threads))
    for key, record in manifest.records.items():
        name = key.upper()
        if absent := absent_files(record.files, folder):
            yield Check(name, "skip", tuple(f"{file.path} is not in the folder" for file in absent))
            continue
        failed = (check for check in checks_of(folder / record.first_path) if check.status == "fail")
        problems = [f"{check.name}: {detail}" for check in failed for detail in check.details]
        if record.has_old_keys:
            problems.append("it lacks the release's latest keys; the `edit` or `release` that was stopped adds them")
        yield verdict(name, problems)
    if sentences := tuple(leftovers(manifest, folder)):
        yield Check("other files", "skip", sentences)


def _imatrix_checks(
    path: Path, checkpoint: Checkpoint | None, adapters: _Adapters, threads: int, *, logits: bool
) -> Iterator[Check]:
    try:
        imatrix = read_imatrix(path)
    except InputError as error:
        yield verdict("structure", [str(error)])
        return
    yield verdict("structure", [])
    yield verdict("values", empty_entries(imatrix))
    for subject, phrase in ImatrixInfo.of(imatrix).summary().items():
        yield Check(subject, "skip" if phrase in ("none", "not recorded") else "pass", (phrase,))
    if checkpoint:
        request = Request(model=ModelSpec(lora=adapters))
        model = load_runnable(checkpoint, request, Remarks(quiet=True), "default").model  # any split rules will do
        yield verdict("entries", entry_problems(imatrix, model))
        if problem := other_weights(imatrix, model, checkpoint, request, threads):
            yield verdict("weights", [problem])
        elif imatrix.weight_sample or (imatrix.calibration and Extra.TRANSFORMERS.is_installed):
            yield verdict("weights", [])
        else:
            yield Check("weights", "skip", ("the matrix holds no sample of the weights that it was measured on",))
    if logits:
        yield Check("logits", "skip", ("an importance matrix has none",))


def _read_source(
    files: ModelFiles, checkpoint: Checkpoint, adapters: _Adapters, target: str | Path | None, remarks: Remarks
) -> Model:
    if is_projector(files.keys):
        from convert.model.projector import load_projector

        return load_projector(checkpoint, Request(model=ModelSpec(lora=adapters)), remarks).model
    if target or files.architecture in DRAFTS:
        is_module = files.architecture in DRAFTS and not draft_method(checkpoint.config)
        spec = ModelSpec(lora=adapters, target_model_dir=target, dspark=is_module)
    else:
        family, _ = load_family_despite_biases(checkpoint.config)
        spec = replace(options_of(files, family), lora=adapters)
    try:
        return load_checkpoint(checkpoint, Request(model=spec), remarks).model
    except TokenizerError:  # its split rules may have needed the name that the file has
        spec = replace(spec, tokenizer_pre=files.keys.get("tokenizer.ggml.pre"))
        return load_checkpoint(checkpoint, Request(model=spec), remarks).model


def _runtime_checks(
    files: ModelFiles, checkpoint: Checkpoint, adapters: _Adapters, layers: int | None, threads: int
) -> Iterator[Check]:
    if is_projector(files.keys):
        yield Check("logits", "skip", ("a projector has none",))
        return
    if files.architecture in DRAFTS:
        yield Check("logits", "skip", ("a draft has none without its target",))
        return
    if runtime_of(files.architecture).is_ollama_dialect:
        yield Check("logits", "skip", ("llama.cpp does not run Ollama's dialect",))
        return
    from convert.layerwise.skeleton import require_class

    request = Request(model=ModelSpec(lora=adapters))
    of_the_source = Remarks(quiet=True)
    runnable = load_runnable(checkpoint, request, of_the_source, files.keys.get("tokenizer.ggml.pre"))
    require_class(runnable.family)
    layers = layers if layers and layers < runnable.family.config.num_hidden_layers else None
    try:
        output = runtime.run_in_llama_cpp(files, layers, threads, of_the_source.run_flags)
    except LoadError as error:
        subject = f"the first {layers} layers alone (try another --layers)" if layers else "the file"
        yield verdict("logits", [f"llama.cpp cannot run {subject}: {error}"])
        return
    merged = [read_adapter(folder, Remarks(quiet=True), select=dict) for folder, _ in runnable.origin.adapters]
    tokenizers = [checkpoint.store.folder, *(adapter.folder for adapter in merged if adapter.has_tokenizer)]
    if tokens := runtime.source_tokens(tokenizers[-1]):
        yield verdict("tokenisation", runtime.token_problems(output.tokens, tokens))
    else:
        yield Check("tokenisation", "skip", ("transformers cannot load the tokenizer without the checkpoint's code",))
    expected = runtime.source_logits(runnable, output.ids, layers, threads)
    agrees, figures = runtime.judge(files, output.logits, expected, of_the_source.run_flags)
    yield Check("logits", "pass" if agrees else "fail", (figures,))
