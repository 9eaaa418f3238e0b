"""A GPU measures what the CPU does. These run only where there is one."""

import numpy as np
import pytest
import torch
from gguf import GGUFReader

from convert import calibrate
from fixtures.families import RECIPES
from tests.calibration.texts import CONTEXT

if not torch.cuda.is_available():
    pytest.skip("there is no CUDA device", allow_module_level=True)


@pytest.mark.parametrize("name", RECIPES)
def test_the_matrix_is_that_of_the_cpu(name, published, text, tmp_path):
    cpu, cuda = (
        GGUFReader(
            calibrate(
                published(name), text, tmp_path / f"{device}.gguf", context=CONTEXT, sensitivity=True, device=device
            ).path
        )
        for device in ("cpu", "cuda")
    )

    assert [each.name for each in cuda.tensors] == [each.name for each in cpu.tensors]
    for ours, expected in zip(cuda.tensors, cpu.tensors, strict=True):
        np.testing.assert_allclose(
            ours.data, expected.data, rtol=2e-3, atol=1e-5 * expected.data.mean(), err_msg=ours.name
        )
    names, values = "moe2gguf.sensitivity.tensors", "moe2gguf.sensitivity.values"
    assert cuda.fields[names].contents() == cpu.fields[names].contents()
    np.testing.assert_allclose(cuda.fields[values].contents(), cpu.fields[values].contents(), rtol=0.02)
