"""Values for the whole text: in the device's memory if they fit there, and else in files."""

import io
import mmap
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch.utils._pytree import tree_leaves, tree_map_only

from convert import fileio
from convert.partial import require_space

_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Spill:
    folder: Path
    place: torch.device
    is_in_memory: bool
    most_row_bytes: int  # even if the rest does not fit, `Rows` of this size stay in memory: they are used the most
    advice: str  # how to get by with less space, or to put it elsewhere

    def require_space(self, needed: int) -> None:
        require_space(self.folder, f"scratch files in {self.folder.parent}", needed, self.advice)

    def rows(self, tokens: int, dtype: torch.dtype) -> "Rows":
        return Rows(self, tokens, dtype)


class Rows:
    """A row for each token, which experts take and add to in any order. They start as zeros, as wide as the first."""

    def __init__(self, spill: Spill, tokens: int, dtype: torch.dtype) -> None:
        self._spill, self._place, self._tokens, self.dtype = spill, spill.place, tokens, dtype
        self._values = torch.empty(0)
        self._mapping: mmap.mmap | None = None

    def take(self, tokens: torch.Tensor | slice) -> torch.Tensor:
        if isinstance(tokens, slice):
            taken = self._values[tokens].to(self._place, copy=True)
        else:
            taken = self._values.index_select(0, tokens.to(self._values.device)).to(self._place)
        self._unmap_pages()
        return taken

    def put(self, tokens: slice, values: torch.Tensor) -> None:
        self._allocate(values.shape[1])
        self._values[tokens] = values
        self._unmap_pages()

    def add(self, tokens: torch.Tensor, values: torch.Tensor) -> None:
        self._allocate(values.shape[1])
        self._values.index_add_(0, tokens.to(self._values.device), values.to(self._values))
        self._unmap_pages()

    def _allocate(self, width: int) -> None:
        if self._values.numel():
            return
        size = self._tokens * width * self.dtype.itemsize
        if self._spill.is_in_memory or size <= self._spill.most_row_bytes:
            self._values = torch.zeros(self._tokens, width, dtype=self.dtype, device=self._place)
            return
        self._spill.require_space(size)
        with tempfile.TemporaryFile(dir=self._spill.folder, buffering=0) as file:
            # A mapped page for which the disk has no room would kill the process, so all are allocated first.
            if not fileio.reserve(file.fileno(), 0, size):
                for start in range(0, size, 2**24):
                    fileio.write_at(file.fileno(), memoryview(bytes(min(2**24, size - start))), start)
            self._mapping = mmap.mmap(file.fileno(), size)
        self._values = torch.frombuffer(self._mapping, dtype=self.dtype).view(self._tokens, width)

    def _unmap_pages(self) -> None:
        """They stay in the page cache, and no longer count as our memory."""
        if self._mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            self._mapping.madvise(mmap.MADV_DONTNEED)


class Batches:
    """A value for each batch, in order: any nest of tensors. Each reading gives copies, which a layer may change."""

    def __init__(self, spill: Spill, name: str, count: int, checksum: str = "") -> None:
        """With a `checksum`, they are in their file already."""
        self._spill, self._count, self.path = spill, count, spill.folder / f"{name}.part"
        self._held: list[Any] | None = [] if spill.is_in_memory and not checksum else None
        self._checksum, self._digest, self._written = checksum, xxhash.xxh3_128(), 0

    def append(self, value: Any) -> None:
        if self._held is None:
            self._write(value)
        else:
            self._held.append(copy_of(value))

    def __iter__(self) -> Iterator[Any]:
        if self._held is not None:
            yield from map(copy_of, self._held)
            return
        with self.path.open("rb") as file:
            while length := int.from_bytes(file.read(_LENGTH_BYTES), "little"):
                yield torch.load(io.BytesIO(file.read(length)), map_location=self._spill.place, weights_only=True)

    @property
    def unsaved_bytes(self) -> int:
        return 0 if self._checksum else sum(tensor.nbytes for tensor in tensors_in(self._held))

    def save(self) -> str:
        """Make them last, and return the checksum of their file."""
        if not self._checksum:
            for value in self._held or ():
                self._write(value)
            fileio.sync_file(self.path)
            self._checksum = self._digest.hexdigest()
        return self._checksum

    def is_intact(self) -> bool:
        if not self.path.is_file():
            return False
        digest = xxhash.xxh3_128()
        with self.path.open("rb") as file:
            while block := file.read(2**22):
                digest.update(block)
        return digest.hexdigest() == self._checksum

    def _write(self, value: Any) -> None:
        buffer = io.BytesIO()
        # A view would bring along all the memory that it lies in.
        torch.save(tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), value), buffer)
        packed = buffer.getbuffer()
        if not self._written:  # only now does it show what layers hand on besides their hidden states
            self._spill.require_space(len(packed) * self._count)
        with self.path.open("ab" if self._written else "wb") as file:
            for part in (len(packed).to_bytes(_LENGTH_BYTES, "little"), packed):
                file.write(part)
                self._digest.update(part)
        self._written += 1


def tensors_in(nest: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def copy_of(nest: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), nest)
