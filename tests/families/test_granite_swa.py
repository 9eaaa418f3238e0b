"""Granite MoE SWA, whose experts transformers knows under other names than those of the earlier Granites."""

import shutil

from arch.matching.expert_names import ExpertName, saved_name
from convert import hf2gguf
from fixtures.edit import editing_tensors, load_tensors

EARLIER_NAMES = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}


def test_the_earlier_names_give_the_same_file(published, tmp_path):
    folder = shutil.copytree(published("granite-moe-swa"), tmp_path / "model")
    (expected,) = hf2gguf(folder, tmp_path / "expected.gguf").paths
    with editing_tensors(folder) as tensors:
        for block in (f"model.layers.{index}.block_sparse_moe" for index in range(3)):
            tensors |= {f"{block}.{old}": tensors.pop(f"{block}.{new}") for new, old in EARLIER_NAMES.items()}
    (path,) = hf2gguf(folder, tmp_path / "found.gguf").paths
    assert path.read_bytes() == expected.read_bytes()


def test_fused_experts_are_spelled_as_transformers_saves_them(published):
    name = ExpertName("model.layers.0.block_sparse_moe", None, "gate_up")
    assert saved_name(name, "granitemoe_swa", is_fused=True) in load_tensors(published("granite-moe-swa"))
