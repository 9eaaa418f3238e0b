"""Keys that a publisher's code reads, where transformers takes the value from elsewhere."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from arch.base.component import Part
from arch.base.config import DecoderConfig
from arch.base.output import Remark


@dataclass(frozen=True)
class UnreadKeys(Part):
    config: DecoderConfig
    # The key -> the value that transformers behaves by, and the key that it takes that from.
    keys: Mapping[str, tuple[object, str]]

    def remarks(self) -> Iterator[Remark]:
        for key, (used, source) in self.keys.items():
            value = getattr(self.config, key, None)
            if value not in (None, used):
                yield Remark(
                    f"{key} is {value!r:.60}, but transformers goes by {source}, and so does the file: "
                    f"they behave as if it were {used!r:.60}"
                )
