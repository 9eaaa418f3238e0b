"""Types that keep 4-bit weights exactly, and the notes on those that do not."""

import shutil
from functools import cache

import numpy as np
import pytest

from convert import hf2gguf, release, verify
from convert.units import format_size
from fixtures.edit import editing_json, editing_tensors
from fixtures.quantised import SCHEMES, quantise_checkpoint
from tests.support.files import read_keys, read_tensors, read_types
from tests.support.quantising import squared_error
from tests.support.real import llama_program
from tests.support.runtime import median_nmse, runtime_logits, tokens
from tests.support.waiting import run_program

AGAIN, IGNORED = "quantised again", "ignore the experts' scales"


@pytest.fixture(scope="module")
def quantised(published, tmp_path_factory):
    """A checkpoint whose routed experts are in a scheme, and its twin in floats."""

    @cache
    def build(name):
        root, scheme = tmp_path_factory.mktemp(name), SCHEMES[name]
        folders = root / "model", root / "twin"
        source = published("glm-4.7-flash")
        quantise_checkpoint(source, *folders, lambda name: scheme if ".experts." in name else None, scheme.config)
        return folders

    return build


def notes_with(words, folder, **options):
    return [note for note in hf2gguf(folder, dry_run=True, **options).notes if words in note]


def test_float_experts_as_mxfp4_are_as_good_as_llama_quantizes(published, tmp_path):
    folder, theirs = published("qwen3-moe"), tmp_path / "theirs.gguf"
    (exact,) = hf2gguf(folder, tmp_path, outtype="f32").paths
    run_program([llama_program("llama-quantize"), exact, theirs, "mxfp4_moe"], capture_output=True, check=True)

    (ours,) = hf2gguf(folder, tmp_path, outtype="MXFP4_MOE").paths

    assert ours.name.endswith("-MXFP4_MOE.gguf")
    assert read_keys(ours)["general.file_type"] == read_keys(theirs)["general.file_type"]
    assert read_types(ours) == read_types(theirs)
    found, expected = read_tensors(ours), read_tensors(theirs)
    for name, rows in read_tensors(exact).items():
        assert squared_error(found[name], rows) <= squared_error(expected[name], rows), name
    reference = runtime_logits(exact, tokens())
    errors = [median_nmse(runtime_logits(path, tokens()), reference) for path in (ours, theirs)]
    assert errors[0] < 1.5 * errors[1]  # rounding flips experts, which is noisy
    assert verify(ours, folder).ok


@pytest.mark.parametrize("options", [{"outtype": "mxfp4_moe"}, {"outtype": "q4_k_m", "tensor_type": "_exps=mxfp4"}])
def test_mxfp4_experts_are_kept(options, quantised, tmp_path):
    folder, twin = quantised("mxfp4")
    result = hf2gguf(folder, tmp_path / "m.gguf", **options)
    found, expected = read_tensors(*result.paths), read_tensors(*hf2gguf(twin, tmp_path, outtype="f32").paths)
    experts = [tensor for tensor in result.tensors if "_exps." in tensor.name]
    for tensor in experts:
        assert tensor.type == "MXFP4"
        np.testing.assert_array_equal(found[tensor.name], expected[tensor.name])
    assert f"{len(experts)} tensors are repacked to MXFP4 losslessly" in "".join(result.notes)
    assert AGAIN not in "".join(result.notes)
    assert verify(result.paths[0], folder).ok


def test_a_release_has_both_types_that_keep_mxfp4(quantised, tmp_path):
    made = release(quantised("mxfp4")[0], tmp_path, types="auto,mxfp4_moe")
    assert [path.stem.rpartition("-")[2] for path in made.paths] == ["MXFP4", "MXFP4_MOE"]
    assert "NVFP4" not in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("scheme", "outtype", "keeping"),
    [
        ("mxfp4", "q4_k_m", ["auto", "mxfp4_moe"]),
        ("mxfp4", "q4_0", ["auto", "mxfp4_moe"]),
        ("nvfp4", "q8_0", ["auto"]),
        ("int4", "q5_k_m", ["auto", "q4_0"]),
        ("int4-channel", "q4_k_m", ["auto", "q4_0"]),
    ],
)
def test_a_type_that_is_larger_and_worse_is_named_with_the_sizes(scheme, outtype, keeping, quantised):
    folder, _ = quantised(scheme)

    def size(outtype):
        return format_size(sum(tensor.size for tensor in hf2gguf(folder, outtype=outtype, dry_run=True).tensors))

    (note,) = notes_with(AGAIN, folder, outtype=outtype)
    assert f"{size(outtype)} as {outtype}" in note
    assert note.count("--outtype") == len(keeping)
    for other in keeping:
        assert f"{size(other)} with --outtype {other}" in note
        assert not notes_with(AGAIN, folder, outtype=other)


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("int4", {"outtype": "mxfp4_moe"}),  # which is smaller
        ("mxfp4", {"outtype": "bf16"}),
        ("int4-asymmetric", {"outtype": "q8_0"}),
        ("nvfp4", {"outtype": "q8_0", "target": "compat"}),
    ],
)
def test_no_note_where_nothing_better_could_be_had(scheme, options, quantised):
    assert not notes_with(AGAIN, quantised(scheme)[0], **options)


def test_nvfp4_that_is_kept_comes_with_its_caveat(quantised, tmp_path):
    folder, _ = quantised("nvfp4")
    assert "--outtype" in notes_with(IGNORED, folder)[0]
    assert not notes_with(IGNORED, folder, outtype="q8_0")
    assert not notes_with(IGNORED, folder, target="compat")

    release(folder, tmp_path, types="q8_0")
    assert IGNORED not in (tmp_path / "README.md").read_text()
    release(folder, tmp_path, types="auto")
    assert IGNORED in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("has_input_scales", "algorithm", "is_forbidden"),
    [(True, "NVFP4", False), (False, "NVFP4", True), (True, "W4A16_NVFP4", True)],
)
def test_only_nvfp4_with_4_bit_activations_may_get_them(has_input_scales, algorithm, is_forbidden, quantised, tmp_path):
    folder = shutil.copytree(quantised("nvfp4-modelopt")[0], tmp_path / "model")
    with editing_tensors(folder) as tensors, editing_json(folder / "config.json") as config:
        config["quantization_config"]["quant_algo"] = algorithm
        for name in [name for name in tensors if name.endswith("input_scale") and not has_input_scales]:
            del tensors[name]
    (path,) = hf2gguf(folder).paths
    keys, names = read_keys(path), [name for name, type_ in read_types(path).items() if type_ == "NVFP4"]
    assert names
    assert keys.get("general.tensor_extra.name") == (names if is_forbidden else None)
    assert keys.get("general.tensor_extra.prec_a4") == ([False] * len(names) if is_forbidden else None)
    assert np.isfinite(runtime_logits(path, tokens())).all()
