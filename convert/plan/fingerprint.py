"""What tells whether work from an earlier run belongs to a plan."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from gguf import GGMLQuantizationType as Type

import arch
from arch.repack import Repacker
from convert.tensor_types import revision_of


@dataclass(frozen=True)
class Fingerprint:
    # Of the headers, the encoders and the importance matrix. With the checksum of the values that are encoded, it
    # decides every byte.
    plan: str
    # Also of the repackers, of our code, and of the source's settings, sizes and times. Where it is equal, the values
    # need not be read again to know that they are.
    stamped: str
    # As journals and manifests of version 1 have it.
    stamped_v1: str = ""

    def marked(self, mark: str) -> "Fingerprint":
        """For the same plan carried out in a way that leaves other traces."""
        return Fingerprint(f"{self.plan} {mark}", f"{self.stamped} {mark}", f"{self.stamped_v1} {mark}")


def fingerprint_of(
    headers: list[bytes],
    encoded: set[tuple[Type, bool]],
    repackers: Iterable[Repacker],
    imatrix_digest: str,
    stamp: str,
) -> Fingerprint:
    """`encoded` has each type that is encoded, and whether it is encoded with an importance matrix."""
    encoders = _encoder_versions(encoded)
    plan = _sha256([f"{imatrix_digest} {encoders}".encode(), *headers])
    stamped = _sha256([f"{plan} {stamp} {code_digest()}".encode(), *(repr(each).encode() for each in repackers)])
    return Fingerprint(plan, stamped, _sha256([f"0.1.0 {stamp}{encoders}".encode(), *headers]))


def _encoder_versions(encoded: set[tuple[Type, bool]]) -> str:
    """Empty for our own encoders as release 0.1.0 had them."""
    revisions = {(type_, revision_of(type_, has_imatrix=with_imatrix)) for type_, with_imatrix in encoded}
    return "".join(f" {type_.name}/{revision}" for type_, revision in sorted(revisions) if revision)


@cache
def code_digest() -> str:
    packages = (Path(arch.__file__).parent, Path(__file__).parents[1])
    return _sha256(path.read_bytes() for package in packages for path in sorted(package.rglob("*.py")))


def _sha256(pieces: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()
