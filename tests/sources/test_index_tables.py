"""Stored integers that llama.cpp indexes with must fit what they index."""

import shutil

import pytest

from convert import InputError, hf2gguf
from fixtures.edit import editing_tensors
from fixtures.families import RECIPES

EXPERTS = RECIPES["deepseek-v4"].config["n_routed_experts"]


@pytest.fixture
def planned(published, tmp_path):
    """A dry run, after `place` in the first tensor with this ending is set to what `value` makes of that tensor."""

    def plan(recipe, ending, place, value):
        folder = shutil.copytree(published(recipe), tmp_path / "model")
        with editing_tensors(folder) as tensors:
            tensor = tensors[min(name for name in tensors if name.endswith(ending))]
            tensor[place] = value(tensor)
        return hf2gguf(folder, dry_run=True)

    return plan


@pytest.mark.parametrize(
    ("place", "value", "warning"),
    [
        ((slice(None), 1), lambda table: table[:, 0], "the same expert twice, such as token 0"),
        ((7, -1), lambda table: table[7, 0], "gives 1 tokens the same expert twice, such as token 7"),
        (..., lambda table: 0, "is all zeros"),
    ],
)
def test_a_routing_table_with_repeats_draws_a_warning(place, value, warning, planned):
    (given,) = planned("deepseek-v4", "tid2eid", place, value).warnings
    assert "tid2eid" in given
    assert warning in given


@pytest.mark.parametrize("expert", [EXPERTS, -1, 2**32])
def test_a_routing_table_with_an_absent_expert_is_refused(expert, planned):
    with pytest.raises(InputError, match=f"tid2eid sends token 5 to expert {expert}, .* 0 to {EXPERTS - 1}"):
        planned("deepseek-v4", "tid2eid", (5, 1), lambda table: expert)


@pytest.mark.parametrize(("ending", "value"), [("heads_offsets", 10**6), ("vocab_sizes", 10**6), ("vocab_sizes", 0)])
def test_a_hash_range_outside_the_ngram_table_is_refused(ending, value, planned):
    with pytest.raises(InputError, match=f"{ending}.* give head 1 a range"):
        planned("qwen4-moe", ending, 1, lambda vector: value)
