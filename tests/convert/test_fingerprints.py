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
from convert.tensor_types import ENCODABLE, Encoder, facts_of
from fixtures.edit import editing_json

# By type and revision. When an encoder's bytes change, raise its revision in tensor_types.py, and add that here.
ENCODED = {
    ("F32", 0): "8ee26ca32ce5",
    ("F16", 0): "a5f157e568c0",
    ("BF16", 0): "5338450df428",
    ("Q8_0", 0): "d75911c4b187",
    ("Q4_0", 0): "4428abc93501",
    ("Q4_1", 0): "1780f993d1f0",
    ("Q5_0", 0): "d3bb39863df7",
    ("Q5_1", 0): "45053436c82c",
    ("Q2_K", 0): "7b75cd932d8c",
    ("Q3_K", 0): "16dfb80bea3a",
    ("Q4_K", 0): "8ca0cab3c425",
    ("Q5_K", 0): "f4ce2d1c5f69",
    ("Q6_K", 0): "c63431a56a49",
    ("MXFP4", 0): "293ff0168402",
}


def encoded_digest(type_):
    digest, steps = hashlib.sha256(), np.arange(8 * 512)
    rows = ((steps * 2654435761 % 4093 - 2046) * (1 + steps // 32 % 7) / 65536).astype(np.float32).reshape(8, 512)
    for importance in (None, (1 + steps[:512] % 11).astype(np.float32)):
        digest.update(encode(rows.copy(), type_, Scratch(), importance).tobytes())
    return digest.hexdigest()[:12]


@pytest.mark.parametrize("name", [each.name for each in ENCODABLE if facts_of(each).encoder is not Encoder.GGML])
def test_an_encoder_whose_bytes_change_has_a_new_revision(name):
    assert encoded_digest(Type[name]) == ENCODED[name, facts_of(Type[name]).revision]


@pytest.fixture
def again(model, tmp_path):
    """Make a release, and give the function that makes it again and tells which types that wrote."""

    def run():
        written = release(model, tmp_path / "release", types="bf16,q8_0").written
        return [path.stem.rpartition("-")[2] for path in written]

    assert run() == ["BF16", "Q8_0"]
    return run


def test_a_corrected_repacker(again, monkeypatch):
    def repack(self, output):
        return replace(output, repacker=output.repacker.scale(2)) if output.name == "output_norm.weight" else output

    monkeypatch.setattr(Glm4MoeLite, "repack", repack)
    assert again() == ["BF16", "Q8_0"]


def test_a_corrected_decoder(again, monkeypatch):
    monkeypatch.setattr("convert.plan.fingerprint._code_digest", lambda: "later")
    monkeypatch.setattr(
        "convert.sources.weights.PlainWeight.rows", lambda self, *span: self.stored.rows(*span)[:, ::-1].copy()
    )
    assert again() == ["BF16", "Q8_0"]


def test_a_corrected_encoder(again, monkeypatch):
    monkeypatch.setitem(tensor_types._TABLE, Type.Q8_0, replace(facts_of(Type.Q8_0), revision=99))
    assert again() == ["Q8_0"]


def test_changes_that_decide_no_byte(again, model, monkeypatch):
    monkeypatch.setattr("convert.plan.fingerprint._code_digest", lambda: "later")
    assert again() == []
    with editing_json(model / "config.json") as config:
        config["transformers_version"] = "9.0.0"
    assert again() == []
