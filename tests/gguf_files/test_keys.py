"""`verify` and `edit` know which types and lengths of keys llama.cpp takes, and which indices fit."""

import random

import numpy as np
import pytest
from gguf import GGUFValueType as Kind

from convert import UsageError, edit, gguf2gguf, verify
from tests.commands.test_verify import failures, rewritten
from tests.gguf_files.key_sweep import Specimen, forking_runtime, is_refused_for_the_key, may_fail_though_it_runs
from tests.support.gguf_bytes import write_gguf


@pytest.fixture(scope="module")
def run():
    with forking_runtime() as run:
        yield run


@pytest.fixture
def specimen(converted, tmp_path):
    return lambda family: Specimen(converted(family), tmp_path / "specimen.gguf")


@pytest.mark.parametrize(
    "family", ["lfm2-moe", "deepseek-v4.1", "qwen4-moe", "mistral-large-4", "step-3.7", "nemotron-h", "inkling-2"]
)
def test_verify_fails_just_the_damaged_keys_that_llama_cpp_refuses(family, specimen, run):
    """Each absent key, all damage to the architecture's arrays, and a sample of the rest."""
    file, draw = specimen(family), random.Random(family).random
    sound, refused = run(file.path), 0
    assert "logits" in sound
    for key, damage, form in file.cases():
        is_own_array = file.keys[key][0] == Kind.ARRAY and key.startswith(file.architecture)
        if not is_own_array and damage != "absent" and draw() > 0.12:
            continue
        outcome = run(file.write({key: form}))
        passes = verify(file.path, threads=1).ok
        if is_refused_for_the_key(damage, outcome):
            refused += 1
            assert not passes, (key, damage, outcome)
        elif outcome == sound and not may_fail_though_it_runs(key, damage):
            assert passes, (key, damage)
    assert refused > 10


def test_a_pruned_layer_that_an_array_still_counts(converted, tmp_path, run):
    def prune(tensors):
        for name in [name for name in tensors if name.startswith("blk.1.")]:
            del tensors[name]

    path = rewritten(converted("lfm2-moe", tmp_path), {"lfm2moe.block_count": (1, Kind.UINT32)}, prune)
    assert "wrong array length" in run(path)["complaint"]
    assert "lfm2moe.attention.head_count_kv has 2 items" in failures(path)["structure"]
    assert "head_count_kv has 2 items" in gguf2gguf(path, tmp_path / "out.gguf").warnings[0]


def test_an_array_in_another_order_than_the_layers(specimen, run):
    path = specimen("lfm2-moe").write({"lfm2moe.attention.head_count_kv": (Kind.ARRAY, (Kind.INT32, [2, 0]))})
    assert "complaint" in run(path)
    assert "head_count_kv is 0 for blk.1" in failures(path)["architecture"]


@pytest.mark.parametrize(
    "keys",
    [
        {"tokenizer.ggml.scores": (Kind.ARRAY, (Kind.FLOAT32, [0.0] * 299))},
        {"tokenizer.ggml.suppress_tokens": (Kind.ARRAY, (Kind.UINT32, [5]))},
        {"general.tensor_extra.name": (Kind.ARRAY, (Kind.STRING, ["output.weight"]))},
        {"lfm2moe.pooling_type": (Kind.INT32, 0)},
        {"split.count": (Kind.UINT32, 1)},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_keys_that_only_other_tools_write(keys, specimen, run):
    path = specimen("lfm2-moe").write(keys)
    assert "complaint" in run(path)
    assert next(iter(keys)) in failures(path)["structure"]


def test_of_another_architecture_only_the_keys_of_every_model_count(tmp_path):
    keys = {"foreign.block_count": (Kind.UINT64, 2), "foreign.ssm.state_size": (Kind.UINT64, 2)}
    (problem,) = verify(write_gguf(tmp_path / "in.gguf", keys)).checks[0].details
    assert problem.startswith("foreign.block_count is UINT64")


@pytest.mark.parametrize(
    ("key", "kind"),
    [
        ("lfm2moe.context_length", Kind.UINT64),
        ("lfm2moe.expert_count", Kind.FLOAT32),
        ("lfm2moe.rope.freq_base", Kind.FLOAT64),
        ("tokenizer.ggml.add_bos_token", Kind.UINT8),
    ],
)
def test_the_edit_that_verify_advises_mends_the_key(key, kind, specimen, run):
    file = specimen("lfm2-moe")
    sound = run(file.path)
    file.write({key: (kind, file.keys[key][1])})
    edit(file.path, override_kv=failures(file.path)["structure"].partition("--override-kv ")[2].split()[0])
    assert (run(file.path), failures(file.path)) == (sound, {})


def test_an_edit_that_llama_cpp_would_refuse(converted):
    warnings = edit(converted("lfm2-moe"), override_kv="lfm2moe.block_count=int:1", dry_run=True).warnings
    assert "head_count_kv has 2 items" in " ".join(warnings)
    with pytest.raises(UsageError, match="as an array"):
        edit(converted("lfm2-moe"), override_kv="tokenizer.ggml.suppress_tokens=int:5", dry_run=True)
    sections = "qwen4exp.rope.dimension_sections"
    (change,) = edit(converted("qwen4-moe"), remove_key=sections, override_kv=f"{sections}=int:2", dry_run=True).changes
    assert change.new_type == "INT32"


def test_a_projectors_key_of_another_type(tmp_path):
    path = write_gguf(tmp_path / "in.gguf", {"clip.vision.patch_size": (Kind.INT32, 14)}, architecture="clip")
    assert "clip.vision.patch_size is INT32" in failures(path)["structure"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda table: table + 1, "but the experts are numbered"),
        (lambda table: table - 1, "to expert -1"),
        (lambda table: table[:, [0] * table.shape[1]], "the same expert twice"),
        (lambda table: table.astype(np.int64), "a matrix of I32"),
    ],
)
def test_a_routing_table_that_does_not_fit(damage, cause, converted, tmp_path):
    def change(tensors):
        tensors[name] = np.ascontiguousarray(damage(tensors[name]))

    name = "blk.0.ffn_gate_tid2eid.weight"
    path = rewritten(converted("deepseek-v4", tmp_path), change=change)
    assert cause in failures(path)["architecture"]
    assert cause in gguf2gguf(path, tmp_path / "out.gguf", dry_run=True).warnings[0]


def test_hashes_that_reach_past_their_table(specimen):
    path = specimen("qwen4-moe").write({"qwen4exp.ple.head_offsets": (Kind.ARRAY, (Kind.UINT64, [0, 101, 204, 500]))})
    assert "give head 3 a range" in failures(path)["architecture"]
