"""Memory grows with the context and not with its square, and going through the queries in blocks changes nothing."""

import sys
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from convert.layerwise.attention import squares_deferred
from convert.layerwise.collector import ImatrixCollector
from convert.layerwise.deferred import SCORES_AT_ONCE, Deferred
from convert.layerwise.inputs import InputObserver
from convert.layerwise.model import opened
from convert.layerwise.passes import Pass
from convert.model.checkpoint import load_runnable
from convert.remarks import Remarks
from convert.sources.checkpoint import open_checkpoint
from convert.specs import Request
from fixtures.families import IN_TRANSFORMERS
from tests.support.runtime import nmse, tokens

LENGTH = 128
# Their indexers' scores outgrow the queries, and are deferred, only with more than 128 keys of four tokens each.
LONGER = {"deepseek-v4": 520, "glm-5.3-flash": 520}
# Smaller squares go unseen. Mamba 2 has one, of its chunks: 4 MB for 64 heads and 32,768 tokens in chunks of 256.
LEAST_BYTES = 2**13


class LargestTensors(TorchDispatchMode):
    """For each line of transformers, so that a small square cannot hide behind something large and linear."""

    def __init__(self):
        super().__init__()
        self.sizes = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if (
            type(result) is torch.Tensor
            and not result.is_meta
            and result.untyped_storage().nbytes() >= LEAST_BYTES // 8
        ):
            frame = sys._getframe()
            while frame and not frame.f_globals["__name__"].startswith("transformers."):
                frame = frame.f_back
            place = frame and (frame.f_globals["__name__"], frame.f_lineno)
            self.sizes[place] = max(self.sizes[place], result.untyped_storage().nbytes())
        return result


def use_small_blocks(monkeypatch):
    monkeypatch.setattr("convert.layerwise.attention.LARGEST_WHOLE_MASK", 0)
    monkeypatch.setattr("convert.layerwise.deferred._LEAST_QUERIES", 60)
    monkeypatch.setitem(SCORES_AT_ONCE, "cpu", 1)


def matrix_and_logits(runnable, length, folder, chunk_count=1):
    chunks = np.reshape(tokens(chunk_count * length), (chunk_count, length))
    with opened(runnable, "cpu", 1, is_exact=True) as model:
        run, matrix = Pass(model, chunks, folder, "", is_durable=False), {}
        run.observer = InputObserver(
            model.parameters.name_of, [ImatrixCollector(model.parameters.name_of, lambda _: False)]
        )
        model.load(chunks, folder)
        while run.layers_left:
            run.run_next_layer()
            matrix |= run.observer.results()
        return matrix, np.stack(list(run.logits(slice(None))))


def assert_same(found, expected):
    assert nmse(found[1], expected[1]) < 1e-11
    assert found[0]
    assert found[0].keys() == expected[0].keys()
    for name, sums in expected[0].items():
        assert nmse(found[0][name], sums) < 1e-10, name


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_no_tensor_grows_with_the_square(name, published, tmp_path, monkeypatch):
    length = LONGER.get(name, LENGTH)
    runnable = load_runnable(open_checkpoint(published(name)), Request.parse({}), Remarks())
    unblocked = matrix_and_logits(runnable, length, tmp_path)
    use_small_blocks(monkeypatch)

    with LargestTensors() as short:
        blocked = matrix_and_logits(runnable, length, tmp_path)
    with LargestTensors() as long:
        matrix_and_logits(runnable, 2 * length, tmp_path)

    assert_same(blocked, unblocked)
    assert len(short.sizes) > 10
    assert [place for place, size in short.sizes.items() if long.sizes[place] > max(2.5 * size, LEAST_BYTES)] == []


@pytest.mark.parametrize("name", ["glm-5-shared", "qwen4-moe", "minimax-m3", "inkling-2"])
def test_several_chunks_in_a_batch(name, published, tmp_path, monkeypatch):
    runnable = load_runnable(open_checkpoint(published(name)), Request.parse({}), Remarks())
    unblocked = matrix_and_logits(runnable, LENGTH, tmp_path, 2)
    use_small_blocks(monkeypatch)
    assert_same(matrix_and_logits(runnable, LENGTH, tmp_path, 2), unblocked)


def distances():
    return torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)


def changed_in_place(square):
    earlier = square + 1
    square[3:9] = 0
    square *= 2
    return square + earlier


@pytest.mark.parametrize(
    "use",
    [
        lambda square: square.sum(0),
        lambda square: square.sum(),
        lambda square: square.topk(3, dim=0).values,
        lambda square: square.gather(0, square.clamp(min=0)),
        lambda square: square[1:],
        lambda square: square[:100],
        lambda square: square[torch.arange(LENGTH).flip(0)],
        lambda square: square.T + square,
        lambda square: square[:, :, None] + square[None],
        lambda square: square.float() @ square.float(),
        lambda square: square.expand(2, LENGTH, LENGTH),
        lambda square: torch.cat([square, square]),
        lambda square: torch.nn.functional.pad(square, (0, 0, 1, -1)),
        changed_in_place,
    ],
)
def test_what_does_not_go_query_by_query_gives_the_same(use, monkeypatch):
    use_small_blocks(monkeypatch)
    with torch.no_grad(), squares_deferred(LENGTH):
        square = distances()
        assert isinstance(square, Deferred)
        found = use(square)
    assert torch.equal(found, use(distances()))


def test_a_change_that_a_deferred_tensor_would_get_wrong_is_refused(monkeypatch):
    use_small_blocks(monkeypatch)
    with torch.no_grad(), squares_deferred(LENGTH):
        positions = torch.arange(LENGTH)
        square = positions[:, None] - positions
        with pytest.raises(RuntimeError, match="changes a view"):
            square[:, :5].zero_()
        positions += 1
        with pytest.raises(RuntimeError, match="changed in place"):
            square.topk(1, dim=-1)


def test_nothing_is_deferred_at_the_default_context():
    with torch.no_grad(), squares_deferred(512):
        assert type(torch.arange(512)[:, None] - torch.arange(512)) is torch.Tensor
