"""What the converting jobs share: opening a source, loading its model, and planning and writing an output."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from convert.checks.imatrix import other_weights
from convert.collector import collector_paused
from convert.containers.imatrix import Imatrix, read_imatrices
from convert.extras import Extra, require_extras
from convert.fileio import user_path
from convert.model.checkpoint import load_checkpoint
from convert.model.edits import with_edits
from convert.model.gguf import load_gguf
from convert.model.model import LoadedModel
from convert.partial import write_if_changed
from convert.plan.build import build_plan
from convert.plan.destination import check_replaceable
from convert.plan.placement import Placer, note_needless_bits
from convert.plan.plan import Plan
from convert.plan.rounding import LayerError
from convert.plan.running import flags_in_keys, ollama_command
from convert.plan.sizing import TypeChooser
from convert.plan.type_files import type_file_contents, type_file_path, with_copied_types
from convert.remarks import Remarks
from convert.result import Result
from convert.sources.checkpoint import Checkpoint, open_checkpoint
from convert.specs import KeySpec, MachineSpec, OutputSpec, Request
from convert.specs.values import HubFile
from convert.targets import Description, target_of
from convert.targets.ollama.modelfile import modelfile_for
from convert.threads import OnProgress, thread_count
from convert.write.staging import Staging
from convert.write.writer import Rounder, threads_for, write_plans


@dataclass(frozen=True)
class Conversion:
    """One call: what it asks for, how it runs, and what it has to say."""

    request: Request
    threads: int | None  # as given
    progress: OnProgress | None
    remarks: Remarks

    @classmethod
    def of(cls, options: Mapping[str, Any], threads: int | None, progress: OnProgress | None) -> Self:
        """Wrong options are refused here, before the source is opened."""
        request = Request.parse(with_copied_types(options))
        target_of(request)
        thread_count(threads)
        return cls(request, threads, progress, Remarks(strict=request.run.strict))

    def require_extras(self, *, has_checkpoint: bool = True) -> None:
        """Refuse options whose packages are not installed."""
        request = self.request
        to_run_source = [Extra.TRANSFORMERS] if has_checkpoint else []
        needs = {
            "--calibrate": to_run_source if request.calibration.calibrate else [],
            "--evaluate": [*to_run_source, Extra.LLAMA, Extra.PLOT] if request.release.evaluate else [],
            "--scheduler": [Extra.DASK] if request.run.scheduler else [],
        }
        require_extras(needs)

    def read_imatrix(self) -> Imatrix | None:
        return read_imatrices(map(_local, self.request.types.imatrix)) if self.request.types.imatrix else None

    def check_imatrix(self, imatrix: Imatrix, loaded: LoadedModel, checkpoint: Checkpoint | None) -> None:
        """Warn if a matrix of ours was measured on another model."""
        for part in imatrix.parts or [imatrix]:
            if problem := other_weights(part, loaded.model, checkpoint, self.request, thread_count(self.threads)):
                self.remarks.warn(f"{problem}, so it may fit them badly; `calibrate` makes one of their own")
        self.remarks.refuse_if_strict()

    @collector_paused()
    def open_checkpoint(self, source: str | Path, *, headers_only: bool = False) -> Checkpoint:
        spec = self.request.source
        return open_checkpoint(
            source,
            revision=spec.revision,
            remote=spec.remote,
            headers_only=headers_only,
            mistral_format=spec.mistral_format,
        )

    def load_projector(self, checkpoint: Checkpoint) -> LoadedModel:
        from convert.model.projector import load_projector  # here, so that text models start no later for it

        return self._with_overrides(load_projector(checkpoint, self.request, self.remarks))

    @collector_paused()
    def load_checkpoint(
        self, checkpoint: Checkpoint, *, vocab_only: bool = False, tower_advice: str = ""
    ) -> LoadedModel:
        return self._with_overrides(
            load_checkpoint(checkpoint, self.request, self.remarks, vocab_only=vocab_only, tower_advice=tower_advice)
        )

    @collector_paused()
    def load_gguf(self, source: str | Path) -> LoadedModel:
        return load_gguf(user_path(source), self.request.keys, self.remarks)

    def _with_overrides(self, loaded: LoadedModel) -> LoadedModel:
        """Loading a checkpoint has applied the other options for keys."""
        keys = self.request.keys
        return self.edited(loaded, KeySpec(override_kv=keys.override_kv, remove_key=keys.remove_key))

    def edited(self, loaded: LoadedModel, keys: KeySpec) -> LoadedModel:
        edited = with_edits(loaded, keys, self.remarks)
        if loaded.modelfile_settings is None or edited.model.tokenizer == loaded.model.tokenizer:
            return edited
        description = Description(edited.model.architecture, edited.model.keys, edited.model.tokenizer)
        return replace(edited, modelfile_settings=target_of(self.request).modelfile_settings(description, self.remarks))

    def convert(
        self,
        loaded: LoadedModel,
        output: OutputSpec,
        imatrix: Imatrix | None,
        *,
        dry_run: bool,
        checkpoint: Checkpoint | None = None,
        rounder: Rounder | None = None,
    ) -> Result:
        """Plan one output and, unless this is a dry run, write it."""
        if output.limit:
            output = self.chooser(loaded, output, imatrix).choose(output, self.remarks)
        plan = build_plan(loaded, output, imatrix, self.remarks)
        if imatrix and plan.imatrix_digest and self.request.types.imatrix and not dry_run:
            self.check_imatrix(imatrix, loaded, checkpoint)
        note_needless_bits(output.machine, plan.size, plan.weight_count, self.remarks)
        side_files = {}
        if loaded.modelfile_settings is not None:
            side_files["modelfile"] = self._modelfile(plan, loaded.modelfile_settings, output.machine)
        if output.limit:
            side_files["tensor_type_file"] = type_file_path(plan), type_file_contents(plan, loaded.model)
            self.check_type_file(plan, loaded)
        errors: Sequence[LayerError] = ()
        if not dry_run:
            with self.writing([plan], rounder) as (staging,):
                errors = staging.layer_errors
            for path, contents in side_files.values():
                write_if_changed(path, contents)
        paths: dict[str, Any] = {field: path.absolute() for field, (path, _) in side_files.items()}
        placement = Placer(output.machine, loaded.model, plan.tensors).place() if output.machine else None
        if loaded.model.has_types:
            self.remarks.run_flags = flags_in_keys(loaded.model.architecture, loaded.model.own_keys)
        result = Result.of(plan, self.remarks, placement, dry_run=dry_run)
        if modelfile := paths.get("modelfile"):
            result = replace(result, run_command=ollama_command(plan.path, modelfile))
        return replace(result, layer_errors=tuple(errors), **paths)

    def _modelfile(self, plan: Plan, settings: str, machine: MachineSpec) -> tuple[Path, bytes]:
        context = f"PARAMETER num_ctx {machine.ctx_size}\n" if machine else ""
        path, contents = modelfile_for(plan.path, settings + context)
        if context.encode() not in contents:
            self.remarks.note(f"{path} has your edits, so it is kept; give it the line {context.strip()}")
        return path, contents

    def check_type_file(self, plan: Plan, loaded: LoadedModel) -> None:
        inputs = [*loaded.origin.inputs, *self.request.types.files, *self.request.calibration.files]
        check_replaceable([type_file_path(plan)], inputs)

    def chooser(self, loaded: LoadedModel, output: OutputSpec, imatrix: Imatrix | None) -> TypeChooser:
        planner = partial(build_plan, loaded, imatrix=imatrix, remarks=Remarks(quiet=True))
        threads = thread_count(self.threads, remote=self.request.source.remote)
        return TypeChooser(loaded.model, planner, output, imatrix, threads)

    @contextmanager
    def writing(self, plans: Sequence[Plan], rounder: Rounder | None = None) -> Iterator[list[Staging]]:
        """Write plans of one model, here or on the cluster that the request names. The block may still refuse them."""
        address = self.request.run.scheduler
        # The layer pass writes its files here, and hands only its own jobs to the cluster.
        local = [plan for plan in plans if plan.feedback_digest or not address]
        with ExitStack() as stack:
            threads = threads_for(local, self.threads, remote=self.request.source.remote)
            stagings = stack.enter_context(write_plans(local, threads, self.progress, self.remarks, rounder))
            if address and (others := [plan for plan in plans if not plan.feedback_digest]):
                from convert.write.cluster import write_on_cluster

                progress = None if local else self.progress
                stagings = stagings + stack.enter_context(
                    write_on_cluster(others, address, self.threads, progress, self.remarks)
                )
            yield [next(each for each in stagings if each.plan is plan) for plan in plans]


def _local(imatrix: Path | HubFile) -> Path:
    if isinstance(imatrix, Path):
        return imatrix
    from convert.sources.hub.files import download  # here, since huggingface_hub is slow to import

    return download(imatrix, "--imatrix")
