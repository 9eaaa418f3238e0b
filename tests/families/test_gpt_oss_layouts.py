"""gpt-oss as other libraries save it gives the file of transformers' layout."""

import shutil

import pytest

from convert import InputError, hf2gguf
from fixtures.edit import editing_tensors
from fixtures.families import RECIPES


def pop_experts(tensors):
    """Each fused module's name, its matrices as [experts, out, in], and its biases."""
    for name in [name for name in tensors if name.endswith("_proj")]:
        yield name, tensors.pop(name).transpose(1, 2), tensors.pop(f"{name}_bias")


def as_unsloth(tensors):
    for name, weights, biases in pop_experts(tensors):
        for expert, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
            tensors |= {f"{name}s.{expert}.weight": weight, f"{name}s.{expert}.bias": bias}
    for name in [name for name in tensors if ".router." in name]:
        tensors[name.replace(".router.", ".router.linear.")] = tensors.pop(name)


def as_mlx(tensors):
    for name, weights, biases in pop_experts(tensors):
        rows = {"gate": slice(0, None, 2), "up": slice(1, None, 2)} if "gate_up" in name else {"down": slice(None)}
        for projection, taken in rows.items():
            module = name.replace("gate_up", projection)
            tensors |= {f"{module}.weight": weights[:, taken], f"{module}.bias": biases[:, taken]}


@pytest.fixture(scope="module", params=[128, 96], ids=["square", "oblong"])
def twin(request, tmp_path_factory):
    return RECIPES["gpt-oss"].publish(tmp_path_factory.mktemp("twin") / "model", intermediate_size=request.param)


@pytest.mark.parametrize("outtype", ["f32", "q8_0"])
@pytest.mark.parametrize("layout", [as_unsloth, as_mlx])
def test_each_layout_gives_the_same_file(layout, outtype, twin, tmp_path):
    folder = shutil.copytree(twin, tmp_path / "model")
    with editing_tensors(folder) as tensors:
        layout(tensors)

    (ours,) = hf2gguf(folder, tmp_path / "ours.gguf", outtype=outtype, strict=True).paths
    (theirs,) = hf2gguf(twin, tmp_path / "theirs.gguf", outtype=outtype).paths

    assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize(("layout", "lost"), [(as_unsloth, "down_projs.7.bias"), (as_mlx, "gate_proj.weight")])
def test_a_missing_tensor_goes_by_the_name_of_its_layout(layout, lost, twin, tmp_path):
    folder = shutil.copytree(twin, tmp_path / "model")
    with editing_tensors(folder) as tensors:
        layout(tensors)
        del tensors[f"model.layers.1.mlp.experts.{lost}"]

    with pytest.raises(InputError, match=f"missing: model.layers.1.mlp.experts.{lost}"):
        hf2gguf(folder, dry_run=True)
