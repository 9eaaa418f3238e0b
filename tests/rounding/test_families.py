"""Each family's matrices, judged on the inputs that llama.cpp's own graph gives them."""

import numpy as np
import pytest

from convert import hf2gguf
from convert.layerwise.rounding.fit import Fit
from fixtures.families import CALIBRATED, RECIPES
from tests.calibration.texts import chunks_of, write_letters
from tests.support.activations import inputs_in_llama_cpp
from tests.support.files import read_tensors, read_types

TOKENS = 512


@pytest.mark.parametrize("name", CALIBRATED)
def test_every_matrix_errs_less(name, published, tmp_path, monkeypatch):
    # So few held-out tokens would now and then choose plain rounding by chance, which would hide a wrong covariance.
    rounded = Fit.rounded
    monkeypatch.setattr(Fit, "rounded", lambda *arguments: rounded(*arguments, row_gain=0))
    folder, length = published(name), RECIPES[name].length
    text = write_letters(tmp_path / "text.txt", -(-TOKENS // length) * length)
    (exact,) = hf2gguf(folder, tmp_path / "exact.gguf", outtype="f32").paths
    options = {"outtype": "q4_0", "pure": True}

    result = hf2gguf(folder, tmp_path / "feedback.gguf", calibrate=text, context=length, threads=1, **options)

    nearest = hf2gguf(folder, tmp_path / "nearest.gguf", imatrix=result.imatrix, **options)
    source, *files = map(read_tensors, (exact, *result.paths, *nearest.paths))
    types, shares = read_types(*result.paths), {}
    for tensor, inputs in inputs_in_llama_cpp(exact, chunks_of(text, folder, length)).items():
        if types.get(tensor) == "Q4_0" and source[tensor].any():
            misses = [(file[tensor] - source[tensor]).reshape(len(inputs), -1, inputs[0].shape[1]) for file in files]
            after, before = (
                sum(np.square(x @ miss.T).sum() for x, miss in zip(inputs, each, strict=True)) for each in misses
            )
            shares[tensor] = after / before
    assert {tensor: share for tensor, share in shares.items() if share > 0.999} == {}
    assert np.mean(list(shares.values())) < 0.9
    assert result.layer_errors[-1].layer is None
