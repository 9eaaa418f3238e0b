"""A GPU measures what the CPU does. These run only where there is one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gguf import GGUFReader

from convert import calibrate
from convert.layerwise.device import usable_device
from fixtures.families import CALIBRATED
from tests.calibration.test_mtp_entries import with_module
from tests.calibration.texts import CONTEXT

if not torch.cuda.is_available():
    pytest.skip("there is no CUDA device", allow_module_level=True)

SENSITIVITIES = "moe2gguf.sensitivity.values"


def on_both(folder, text, tmp_path):
    options = {"context": CONTEXT, "sensitivity": True}
    return (
        GGUFReader(calibrate(folder, text, tmp_path / f"{device}.gguf", device=device, **options).path)
        for device in ("cpu", "auto")
    )


def assert_the_same(cpu, cuda):
    assert [each.name for each in cuda.tensors] == [each.name for each in cpu.tensors]
    for ours, expected in zip(cuda.tensors, cpu.tensors, strict=True):
        floor = 1e-5 * expected.data.mean()
        np.testing.assert_allclose(ours.data, expected.data, rtol=2e-3, atol=floor, err_msg=ours.name)
    np.testing.assert_allclose(cuda.fields[SENSITIVITIES].contents(), cpu.fields[SENSITIVITIES].contents(), rtol=0.02)


@pytest.mark.parametrize("name", CALIBRATED)
def test_the_matrix_is_that_of_the_cpu(name, published, text, tmp_path):
    assert_the_same(*on_both(published(name), text, tmp_path))


@pytest.mark.parametrize("name", CALIBRATED)
def test_with_states_in_files_and_deferred_masks(name, published, text, tmp_path, monkeypatch):
    def small_device(name):
        return replace(usable_device(name), state_bytes=0, batch_tokens=2 * CONTEXT)

    monkeypatch.setattr("convert.layerwise.model.usable_device", small_device)
    monkeypatch.setattr("convert.layerwise.attention.LARGEST_WHOLE_MASK", 0)
    assert_the_same(*on_both(published(name), text, tmp_path))


@pytest.mark.parametrize("name", ["deepseek-v3", "deepseek-v4", "glm-5.3-flash", "qwen3-next"])
def test_with_an_mtp_module(name, published, text, tmp_path):
    cpu, cuda = on_both(with_module(name, published, tmp_path), text, tmp_path)
    assert any("nextn" in each.name for each in cpu.tensors)
    assert_the_same(cpu, cuda)


@pytest.mark.parametrize("name", CALIBRATED)
def test_bf16_gives_about_the_same(name, published, text, tmp_path, monkeypatch):
    monkeypatch.setattr("convert.layerwise.model.LEAST_WEIGHTS_FOR_BF16", 0)
    cpu, cuda = on_both(published(name), text, tmp_path)
    ratios = [ours.data.sum() / expected.data.sum() for ours, expected in zip(cuda.tensors, cpu.tensors, strict=True)]
    np.testing.assert_allclose(ratios, 1, atol=0.1)
