"""The choices that shape a plan."""

from dataclasses import dataclass
from pathlib import Path

from convert.errors import UsageError
from convert.plan.choice import TypeChoice
from convert.plan.splits import SplitLimits


@dataclass(frozen=True)
class Options:
    outfile: str | Path | None
    types: TypeChoice
    imatrix: Path | None
    vocab_only: bool
    model_name: str | None
    metadata: Path | None
    tokenizer_pre: str | None
    chat_template: Path | None
    strict: bool
    mtp: str
    split: SplitLimits

    def __post_init__(self) -> None:
        if self.mtp not in ("omit", "keep", "only"):
            raise UsageError(f"mtp cannot be {self.mtp!r}. Choose from omit, keep and only.")
        if self.split.max_tensors < 0:
            raise UsageError("--split-max-tensors cannot be negative. Give 0 for no limit.")
        files = {"--metadata": self.metadata, "--chat-template": self.chat_template, "--imatrix": self.imatrix}
        for option, path in files.items():
            if path and not path.is_file():
                raise UsageError(f"{option} {path}: no such file. Check the path.")
