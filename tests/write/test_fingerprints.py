"""Earlier work is kept exactly when nothing that decides its bytes has changed."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from arch.families.glm import Glm4MoeLite
from convert import release, tensor_types
from convert.arrays import Scratch
from convert.kernels.encode import encode
from convert.tensor_types import ENCODABLE, facts_of, revision_of
from fixtures.edit import editing_json

pytestmark = pytest.mark.quick

# By type and revision: without an importance matrix, and with one.
# When an encoder's bytes change, raise its revision in tensor_types.py, and add that here.
ENCODED = {
    "F32": {0: ("60cb59ec1cea", "60cb59ec1cea")},
    "F16": {0: ("68b90c92f228", "68b90c92f228")},
    "BF16": {0: ("cffcc22b552d", "cffcc22b552d")},
    "Q8_0": {0: ("174f877d997f", "174f877d997f")},
    "Q4_0": {0: ("8539e962d8c6", "49ee05fd835a")},
    "Q4_1": {0: ("a202bb1ab200", "825148df7784"), 1: (None, "cf6410cc0d2f")},
    "Q5_0": {0: ("cb59cc655c7b", "93834706ef56"), 1: (None, "96d254c44025")},
    "Q5_1": {0: ("8e85996580fc", "a47ae29a7e2b"), 1: (None, "97ce06feca8a")},
    "Q2_K": {0: ("6f9668d14993", "f9a43e12198d")},
    "Q3_K": {0: ("c6bb81859f73", "7613a83d0afa"), 1: (None, "7613a83d0afa")},
    "Q4_K": {0: ("b14ebe9eb7d1", "ad4165f1e668")},
    "Q5_K": {0: ("5855984caa8e", "4521f3975f09")},
    "Q6_K": {0: ("d9d3d87faac0", "0ee515c43cc5")},
    "IQ1_S": {1: ("e772f9cf947a", "0401f90c1a6a")},
    "IQ1_M": {1: ("3de69ed67571", "7dd79f76d93a")},
    "IQ2_XXS": {1: ("f5739c9b241f", "6071c2e92b29")},
    "IQ2_XS": {1: ("7ebdc220b720", "e56d26636b49")},
    "IQ2_S": {1: ("463201e28bd6", "b8c4633c3309")},
    "IQ3_XXS": {1: ("dbdb6a4f7dd1", "2ad79a734576")},
    "IQ3_S": {1: ("fb791d344778", "13ad5ee81c27")},
    "IQ4_NL": {1: ("2732c7ed00dd", "b27bbc4f33fa")},
    "IQ4_XS": {1: ("d654eff3a135", "404681001e1d")},
    "Q2_0": {0: ("17fd06523f0d", "a5456b5bc246")},
    "MXFP4": {0: ("8698a76e82a7", "8698a76e82a7")},
}


def encoded_digest(type_, has_imatrix):
    steps = np.arange(8 * 512)
    rows = ((steps * 2654435761 % 4093 - 2046) * (1 + steps // 32 % 7) / 65536).astype(np.float32).reshape(8, 512)
    importance = (1 + steps[:512] % 11).astype(np.float32) if has_imatrix else None
    return hashlib.sha256(encode(rows, type_, Scratch(), importance).tobytes()).hexdigest()[:12]


@pytest.mark.parametrize("has_imatrix", [False, True], ids=["plain", "imatrix"])
@pytest.mark.parametrize("type_", ENCODABLE, ids=lambda each: each.name)
def test_an_encoder_whose_bytes_change_has_a_new_revision(type_, has_imatrix):
    revision = revision_of(type_, has_imatrix=has_imatrix)
    assert encoded_digest(type_, has_imatrix) == ENCODED[type_.name][revision][has_imatrix]


@pytest.fixture
def again(model, tmp_path):
    """Make a release, and give the function that makes it again and tells which types that wrote."""

    def run():
        written = release(model, tmp_path / "release", types="bf16,q8_0").written
        return [path.stem.rpartition("-")[2] for path in written]

    assert run() == ["BF16", "Q8_0"]
    return run


def upgrade(monkeypatch):
    """Any correction changes the source, and with it the digest that a release is stamped with."""
    monkeypatch.setattr("convert.releasing.source.code_digest", lambda: "later")


def test_a_corrected_repacker_remakes_every_type(again, monkeypatch):
    def repack(self, output):
        return replace(output, repacker=output.repacker.scale(2)) if output.name == "output_norm.weight" else output

    monkeypatch.setattr(Glm4MoeLite, "repack", repack)
    assert again() == ["BF16", "Q8_0"]


def test_a_corrected_decoder_remakes_every_type(again, monkeypatch):
    upgrade(monkeypatch)
    monkeypatch.setattr(
        "convert.sources.weights.PlainWeight.rows", lambda self, *span: self.stored.rows(*span)[:, ::-1].copy()
    )
    assert again() == ["BF16", "Q8_0"]


def test_a_corrected_encoder_remakes_only_its_type(again, monkeypatch):
    monkeypatch.setitem(tensor_types._TABLE, Type.Q8_0, replace(facts_of(Type.Q8_0), revision=99))
    assert again() == ["Q8_0"]


def test_changes_that_decide_no_byte(again, model, monkeypatch):
    upgrade(monkeypatch)
    assert again() == []
    with editing_json(model / "config.json") as config:
        config["transformers_version"] = "9.0.0"
    assert again() == []
