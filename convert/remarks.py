"""Warnings and notes: logged as they arise, and kept for the result."""

import logging
from dataclasses import dataclass, field

logger = logging.getLogger("moe2gguf")


@dataclass
class Remarks:
    """A warning says that the file may not compute what the checkpoint does. A note is all else."""

    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def warn(self, text: str) -> None:
        self.warnings.append(text)
        logger.warning("%s", text)

    def note(self, text: str) -> None:
        self.notes.append(text)
        logger.info("%s", text)
