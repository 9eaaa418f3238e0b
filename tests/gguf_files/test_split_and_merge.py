"""`gguf2gguf` without a type: splitting and merging, beside llama.cpp's own tools."""

import json
import sys

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from convert import InputError, UsageError, gguf2gguf, hf2gguf, lora2gguf
from fixtures.adapters import write_adapter
from tests.support.command import ENVIRONMENT, IO_FAILURE, run
from tests.support.files import read_keys, read_raw_tensors
from tests.support.gguf_bytes import noise, write_gguf
from tests.support.interrupting import before_writing_piece
from tests.support.real import llama_program
from tests.support.runtime import runtime_logits, tokens
from tests.support.waiting import run_program


def llama(program, *arguments):
    run_program(list(map(str, [llama_program(program), *arguments])), check=True, capture_output=True)


def test_a_split_is_what_the_checkpoint_gives_and_merges_from_any_file(file, model):
    original = file.read_bytes()
    paths = gguf2gguf(file, split_max_tensors=20).paths
    direct = hf2gguf(model, model / "Tiny-BF16.gguf", model_name="Tiny", split_max_tensors=20).paths
    assert [(each.name, each.read_bytes()) for each in paths] == [(each.name, each.read_bytes()) for each in direct]
    for path in (paths[0], paths[-1]):
        file.unlink()
        assert gguf2gguf(path).paths == (file,)
        assert file.read_bytes() == original
    again = gguf2gguf(paths[1], split_max_tensors=7).paths
    assert read_keys(again[0])["split.count"] == len(again) > len(paths)
    assert read_raw_tensors(*again) == read_raw_tensors(file)


def test_files_of_llama_cpps_tools_keep_their_keys_and_logits(file, tmp_path):
    quantised = tmp_path / "theirs.gguf"
    llama("llama-quantize", file, quantised, "Q4_0", 1)
    llama("llama-gguf-split", "--split-max-tensors", 20, "--no-tensor-first-split", quantised, tmp_path / "part")
    first, *_, last = sorted(tmp_path.glob("part-*"))
    llama("llama-gguf-split", "--merge", first, tmp_path / "merged.gguf")
    for source in (quantised, last, tmp_path / "merged.gguf"):
        result = gguf2gguf(source, tmp_path / "ours.gguf")
        assert result.outtype == "q4_0"
        assert result.paths[0].read_bytes() == quantised.read_bytes()
    ours = gguf2gguf(quantised, split_max_size="100K").paths
    np.testing.assert_array_equal(runtime_logits(ours[0], tokens()), runtime_logits(quantised, tokens()))
    llama("llama-gguf-split", "--merge", ours[0], tmp_path / "back.gguf")
    assert read_raw_tensors(tmp_path / "back.gguf") == read_raw_tensors(quantised)


def test_a_missing_renamed_or_swapped_file_is_named(file, tmp_path):
    first, second, third, *_ = gguf2gguf(file, split_max_tensors=10).paths
    renamed = second.rename(tmp_path / "other.gguf")
    with pytest.raises(InputError, match=f"{second.name} is missing"):
        gguf2gguf(first, tmp_path / "out.gguf")
    with pytest.raises(InputError, match=r"other\.gguf has split\.no 1 .* renamed"):
        gguf2gguf(renamed, tmp_path / "out.gguf")
    third.rename(second)
    renamed.rename(third)
    with pytest.raises(InputError, match=rf"{second.name} has split\.no 2"):
        gguf2gguf(first, tmp_path / "out.gguf")


def test_no_input_is_overwritten(file, tmp_path):
    paths = gguf2gguf(file, split_max_tensors=20).paths
    (tmp_path / "link.gguf").symlink_to(file)
    for source, options in [
        (file, {}),
        (file, {"outtype": "bf16"}),
        (file, {"outfile": tmp_path / "link.gguf"}),
        (paths[0], {"outfile": paths[1]}),
        (paths[0], {"split_max_tensors": 20}),
    ]:
        with pytest.raises(UsageError, match="would overwrite the input"):
            gguf2gguf(source, **options)


@pytest.mark.parametrize("name", ["Tiny-BF16", "Tiny.fp16", "Tiny-UD-Q4_K_XL", "Tiny_f32", "Tiny"])
def test_the_default_name_has_the_new_type(name, file):
    source = file.rename(file.with_name(f"{name}.gguf"))
    assert gguf2gguf(source, outtype="q8_0", dry_run=True).paths == (file.with_name("Tiny-Q8_0.gguf"),)


def test_each_file_of_a_split_has_the_alignment(tmp_path):
    source = write_gguf(tmp_path / "in.gguf", tensors={f"t{n}": noise(3, 7, seed=n) for n in range(5)}, alignment=256)
    paths = gguf2gguf(source, split_max_size=900).paths
    assert len(paths) == 3
    assert all(tensor.data_offset % 256 == 0 for path in paths for tensor in gguf.GGUFReader(path).tensors)
    assert read_raw_tensors(*paths) == read_raw_tensors(source)
    assert gguf2gguf(paths[2], tmp_path / "out.gguf").paths[0].read_bytes() == source.read_bytes()


def test_vocabularies_and_adapters_pass(model, tmp_path):
    write_adapter(model, tmp_path / "adapter", target_modules=["o_proj"])
    (adapter,) = lora2gguf(tmp_path / "adapter", model, override_kv="general.name=str:Tuned").paths
    assert read_keys(adapter)["general.name"] == "Tuned"
    for source in (adapter, hf2gguf(model, vocab_only=True).paths[0]):
        result = gguf2gguf(source, tmp_path / "out.gguf", outtype="q8_0")
        assert result.paths[0].read_bytes() == source.read_bytes()
        assert "has no effect" in result.notes[0]


def test_odd_tensors_are_copied(tmp_path):
    tensors = {
        "empty.weight": (Type.F16, (0, 32), b""),
        "hollow.weight": (Type.F32, (2**50, 0), b""),
        "long.weight": noise(2, 2**20 + 32),
        "many.weight": noise(70_000, 2, 3),
        "table": (Type.I32, (2,), np.array([-1, 5], np.int32).tobytes()),
        "n" * 100: (Type.F64, (1,), bytes(8)),
    }
    source = write_gguf(tmp_path / "in.gguf", tensors=tensors)
    assert gguf2gguf(source, tmp_path / "out.gguf").paths[0].read_bytes() == source.read_bytes()


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_kept_bytes_that_are_not_finite_draw_a_warning(bad, tmp_path):
    data = np.array([1, -2, bad, 0], np.float16).tobytes()
    source = write_gguf(tmp_path / "in.gguf", tensors={"a.weight": (Type.F16, (2, 2), data)})
    with pytest.raises(InputError, match="NaN or infinity"):
        gguf2gguf(source, tmp_path / "out.gguf", strict=True)
    with pytest.raises(InputError, match=r"a\.weight"):
        gguf2gguf(source, tmp_path / "out.gguf", outtype="f32")
    assert list(tmp_path.iterdir()) == [source]
    result = gguf2gguf(source, tmp_path / "out.gguf")
    assert "a.weight holds NaN or infinity" in result.warnings[0]
    assert result.paths[0].read_bytes() == source.read_bytes()


def test_an_interrupted_copy_resumes(file, tmp_path, monkeypatch):
    def fail():
        raise OSError(28, "No space left on device")

    command = (file, "--outfile", tmp_path / "out.gguf", "--json")
    with monkeypatch.context() as patch:
        before_writing_piece(patch, 30, fail)
        assert run(*command, command="gguf2gguf").returncode == IO_FAILURE
    assert "resuming" in json.loads(run(*command, command="gguf2gguf").stdout)["notes"][0]
    assert (tmp_path / "out.gguf").read_bytes() == file.read_bytes()


def test_copying_loads_no_numba(file):
    script = (
        f"import convert, sys; convert.gguf2gguf({str(file)!r}, split_max_tensors=9); print('numba' in sys.modules)"
    )
    done = run_program([sys.executable, "-c", script], env=ENVIRONMENT, capture_output=True, text=True, check=True)
    assert done.stdout == "False\n"
