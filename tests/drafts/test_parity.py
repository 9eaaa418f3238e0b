"""A draft loads beside its target in real llama.cpp, and proposes what its reference does."""

import numpy as np
import pytest
import torch

from convert import gguf2gguf, hf2gguf, verify
from fixtures.drafts import BLOCK, DRAFTS
from fixtures.edit import editing_json, editing_tensors
from tests.drafts.driver import runtime_proposal
from tests.support.runtime import F32_GATE, MEDIAN_GATES, nmse, tokens

VARIANTS = [
    pytest.param(name, changes, id=f"{name}-{number}")
    for name, recipe in DRAFTS.items()
    for number, changes in enumerate([{}, *recipe.variants])
]


def convert(folder, target, outtype="f32", **options):
    return hf2gguf(folder, folder.parent / "draft.gguf", outtype=outtype, target_model_dir=target.folder, **options)


def error_of(scores, expected):
    expected = expected.numpy()
    can_be_chosen = np.isfinite(expected)
    assert (np.isfinite(scores) == can_be_chosen).all()
    return nmse(scores[can_be_chosen], expected[can_be_chosen])


def assert_parity(reference, result, target):
    expected, found = reference.propose(tokens(), target.reference), runtime_proposal(target.file, result, tokens())
    assert found.tokens == expected.tokens
    assert error_of(found.scores, expected.scores) < F32_GATE
    assert list(found.confidences) == pytest.approx(list(expected.confidences), abs=1e-5)


@pytest.mark.parametrize(("name", "changes"), VARIANTS)
def test_it_proposes_the_references_tokens(name, changes, target, tmp_path):
    reference = DRAFTS[name].publish(tmp_path / "draft", **changes)
    result = convert(tmp_path / "draft", target, strict=True)

    assert_parity(reference, result, target)
    checks = verify(result.paths[0], tmp_path / "draft", target_model_dir=target.folder).checks
    assert [check for check in checks if check.status == "fail"] == []


@pytest.mark.parametrize(
    ("name", "recipe", "changes"),
    [
        ("eagle3", "llama", {}),
        ("eagle3", "gpt-oss", {"eagle_aux_hidden_state_layer_ids": [2, 5, 7]}),
        ("dflash", "qwen3.5-moe", {"partial_rotary_factor": 0.5}),  # M-RoPE
        ("dspark", "minimax-m2", {}),
    ],
)
def test_other_targets(name, recipe, changes, target_of, tmp_path):
    target = target_of(recipe)
    reference = DRAFTS[name].publish(tmp_path / "draft", **changes)

    assert_parity(reference, convert(tmp_path / "draft", target, strict=True), target)


@pytest.mark.parametrize("name", ["eagle3", "dspark-speculators"])
def test_names_may_begin_with_model(name, target, tmp_path):
    reference = DRAFTS[name].publish(tmp_path / "draft")
    with editing_tensors(tmp_path / "draft") as tensors:
        for inner in tensors.keys() - {"lm_head.weight", "d2t", "t2d"}:
            tensors[f"model.{inner}"] = tensors.pop(inner)

    assert_parity(reference, convert(tmp_path / "draft", target), target)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("eagle3", {"norm_before_residual": True}),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [2, 3, 5]}),
        ("dflash", {"is_causal": True}),
        ("dflash", {"dflash_config": {**BLOCK, "mask_token_id": 298}}),
        ("dflash2", {"output_multiplier": 1.1}),
        ("dspark", {"rope_theta": 600.0}),
    ],
)
def test_a_planted_fault_is_found(name, fault, target, tmp_path):
    reference = DRAFTS[name].publish(tmp_path / "draft")
    with editing_json(tmp_path / "draft/config.json") as config:
        config |= fault
    result = convert(tmp_path / "draft", target)

    with pytest.raises(AssertionError):
        assert_parity(reference, result, target)


@pytest.mark.parametrize("name", ["eagle3", "dflash", "dflash2", "dspark-speculators"])
def test_smaller_types_run_and_verify(name, target, tmp_path):
    folder = tmp_path / "draft"
    expected = DRAFTS[name].publish(folder, torch.bfloat16).propose(tokens(), target.reference)
    whole = hf2gguf(folder, tmp_path / "whole.gguf", target_model_dir=target.folder)
    for outtype, gate in {"q8_0": MEDIAN_GATES["q8_0"], "q4_k_m": 0.1}.items():
        result = convert(folder, target, outtype)
        first, wanted = runtime_proposal(target.file, result, tokens()).scores[0], expected.scores[0].numpy()
        shared = np.isfinite(first) & np.isfinite(wanted)  # rounding may change DFlash 2's candidates
        again = gguf2gguf(whole.paths[0], tmp_path / "again.gguf", outtype=outtype)

        assert nmse(first[shared], wanted[shared]) < gate
        assert result.size < whole.size
        assert verify(result.paths[0]).ok
        assert verify(result.paths[0], folder, target_model_dir=target.folder).ok
        assert again.paths[0].read_bytes() == result.paths[0].read_bytes()
