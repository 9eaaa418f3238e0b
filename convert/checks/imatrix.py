"""What an importance matrix covers, and whether it belongs to a model."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from convert.containers.imatrix import FEW_TOKENS, Imatrix
from convert.errors import InputError, UsageError
from convert.extras import Extra, require_extras
from convert.model.checkpoint import load_runnable
from convert.model.model import Model
from convert.plan.imatrix import entry_for, has_inputs, tensors_with_other_weights
from convert.plan.types import free_matrices
from convert.remarks import Remarks
from convert.sources.checkpoint import Checkpoint
from convert.specs import Request

_EXPERTS = re.compile(r"blk\.(\d+)\.ffn_down_exps\.weight")


@dataclass(frozen=True)
class RareExpert:
    layer: int
    expert: int
    tokens: int


@dataclass(frozen=True)
class ImatrixInfo:
    """None stands for what the file does not record."""

    entries: int  # one for each matrix, or stack of matrices
    texts: tuple[str, ...]
    tokens: int | None
    chunks: int | None
    experts: int | None  # in all layers together
    rare_experts: tuple[RareExpert, ...]  # those that saw few tokens or none
    sensitivities: int  # the number of tensors that have one

    @classmethod
    def of(cls, imatrix: Imatrix) -> "ImatrixInfo":
        experts = tokens_by_expert(imatrix)
        return cls(
            entries=len(imatrix.entries),
            texts=imatrix.texts,
            tokens=imatrix.tokens or None,
            chunks=imatrix.chunk_count or None,
            experts=len(experts) or None,
            rare_experts=tuple(each for each in experts if each.tokens < FEW_TOKENS),
            sensitivities=len(imatrix.sensitivities),
        )

    def summary(self) -> dict[str, str]:
        """A phrase on each subject."""
        amounts = {"tokens": self.tokens, "chunks": self.chunks}
        coverage = f"{self.entries:,} entries"
        if self.experts:
            covered = self.experts - len(self.rare_experts)
            coverage += f"; {covered:,} of {self.experts:,} experts saw at least {FEW_TOKENS} tokens"
        return {
            "tokens": " in ".join(f"{count:,} {unit}" for unit, count in amounts.items() if count) or "not recorded",
            "texts": ", ".join(self.texts) or "not recorded",
            "coverage": coverage,
            "sensitivities": f"of {self.sensitivities:,} tensors" if self.sensitivities else "none",
        }


def tokens_by_expert(imatrix: Imatrix) -> list[RareExpert]:
    """The tokens that each expert saw, rare or not. Empty for a legacy file, which does not count them."""
    return [
        RareExpert(int(match[1]), expert, int(count))
        for name, entry in imatrix.entries.items()
        if (match := _EXPERTS.fullmatch(name)) and not entry.is_legacy
        for expert, count in enumerate(entry.counts)
    ]


def empty_entries(imatrix: Imatrix) -> Iterator[str]:
    for name, entry in imatrix.entries.items():
        if not entry.sums(0, entry.size).any():
            yield f"the entry for {name} is all zeros"


def entry_problems(imatrix: Imatrix, model: Model) -> Iterator[str]:
    """The matrices of a model whose entries are missing or have the wrong size."""
    for output in filter(has_inputs, free_matrices(model)):
        try:
            if not entry_for(output.name, output.repacker.shape, imatrix):
                yield f"there is no entry for {output.name}"
        except InputError as error:
            yield str(error)


def other_weights(
    imatrix: Imatrix, model: Model, checkpoint: Checkpoint | None, request: Request, threads: int
) -> str | None:
    """A sentence if a matrix of ours was measured on other weights than the model's. Others' matrices do not say."""
    problem = f"{imatrix.name} was measured on other weights than this model's"
    if imatrix.weight_sample:
        differing = tensors_with_other_weights(imatrix, model)
        return f"{problem} ({len(differing)} tensors differ, such as {differing[0]})" if differing else None
    if "weights" in imatrix.calibration and checkpoint and not request.source.remote:
        # Without a sample there is only the checksum of transformers' parameters, which takes all of them to compute.
        with suppress(UsageError, InputError):
            require_extras({"checking it": [Extra.TRANSFORMERS]})
            from convert.layerwise.calibration import was_measured_on

            runnable = load_runnable(checkpoint, request, Remarks(quiet=True))
            return None if was_measured_on(imatrix, runnable, None, threads) else problem
    return None
