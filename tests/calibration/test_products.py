"""Products through oneDNN, against NumPy's in F64."""

import numpy as np
import pytest
import torch

from convert.layerwise.device import FastProducts
from tests.support.runtime import nmse

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture(autouse=True)
def shapes_met(monkeypatch):
    """The shapes that reach oneDNN, which is used whatever this machine's CPU is."""
    shapes, linear = [], torch.ops.mkldnn._linear_pointwise

    def recording(inputs, weight, *others):
        shapes.append((*inputs.shape, len(weight)))
        return linear(inputs, weight, *others)

    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", recording)
    return shapes


def random_matrix(rows, columns):
    return np.random.default_rng([rows, columns]).standard_normal((rows, columns), np.float32)


@pytest.mark.parametrize("rows", [16, 33, 512, 700])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_product_and_its_gradients_are_right(rows, order, shapes_met):
    arrays = random_matrix(rows, 512), random_matrix(512, 1024)
    inputs, matrix = (torch.from_numpy(each.copy(order)).requires_grad_() for each in arrays)
    gradient = random_matrix(rows, 1024)

    with FastProducts():
        result = inputs @ matrix
        result.backward(torch.from_numpy(gradient))

    left, right = (each.astype(np.float64) for each in arrays)
    assert shapes_met[0][1:] == (512, 1024)
    assert result.shape == (rows, 1024)
    assert nmse(result.detach().numpy(), left @ right) < 1e-12
    assert nmse(inputs.grad.numpy(), gradient @ right.T) < 1e-12
    assert nmse(matrix.grad.numpy(), left.T @ gradient) < 1e-12


def test_any_number_of_tokens_makes_one_of_few_shapes(shapes_met):
    inputs, matrix = torch.ones(2048, 512), torch.ones(512, 512)

    with FastProducts():
        for rows in range(1, 2049, 13):
            assert (inputs[:rows] @ matrix == 512).all()

    assert len(set(shapes_met)) == 20
    assert max(shapes_met) == (2048, 512, 512)


def test_factors_of_two_types_are_widened_and_a_named_type_of_the_result_is_left_alone():
    narrow = torch.ones(4, 4, dtype=torch.bfloat16)
    with FastProducts():
        mixed = torch.ones(4, 4) @ narrow
        named = torch.mm(narrow.to("meta"), narrow.to("meta"), out_dtype=torch.float32)  # as routers do on a GPU
    assert (mixed.tolist(), mixed.dtype, named.dtype) == ([[4] * 4] * 4, torch.float32, torch.float32)
