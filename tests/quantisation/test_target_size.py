"""--target-size and --tensor-type-file: what they choose, keep, save and refuse."""

import json
import re
import shutil
from itertools import product
from math import prod

import numpy as np
import pytest
import torch

from convert import gguf2gguf, hf2gguf, verify
from convert.plan.knapsack import Options, cheapest_choice
from fixtures.edit import editing_tensors
from fixtures.families import RECIPES
from tests.calibration.texts import CONTEXT, write_letters
from tests.support.command import USAGE, convert, refusal, run
from tests.support.files import read_raw_tensors, read_types
from tests.support.quantising import random_entries, write_gguf_imatrix
from tests.support.real import llama_program
from tests.support.runtime import median_nmse, runtime_logits, tokens
from tests.support.waiting import run_program

UP = "blk.1.ffn_up_exps.weight"
SIZES = {"hidden_size": 256, "moe_intermediate_size": 256, "qk_rope_head_dim": 32, "num_hidden_layers": 3}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return RECIPES["deepseek-v3"].publish(tmp_path_factory.mktemp("source") / "model", torch.bfloat16, **SIZES)


@pytest.fixture
def model(source, tmp_path):
    return shutil.copytree(source, tmp_path / "model")


@pytest.fixture
def imatrix(source, tmp_path):
    return write_gguf_imatrix(tmp_path / "imatrix.gguf", random_entries(hf2gguf(source, dry_run=True).tensors))


def planned(model, size, **options):
    return hf2gguf(model, target_size=size, dry_run=True, **options)


def types_of(result):
    return {tensor.name: tensor.type for tensor in result.tensors}


@pytest.mark.parametrize("seed", range(20))
def test_the_knapsack_against_every_choice(seed):
    rng = np.random.default_rng(seed)
    sizes = [np.sort(rng.integers(1, 10 ** rng.integers(2, 10), 4)) for _ in range(6)]
    items = [Options(each, rng.random() * np.sort(rng.random(4))[::-1] ** 4) for each in sizes]
    budget = int(rng.uniform(sum(map(min, sizes)), sum(map(max, sizes))))

    def totals(choice):
        return [sum(item[part][number] for item, number in zip(items, choice, strict=True)) for part in (0, 1)]

    size, cost = totals(cheapest_choice(items, budget))
    assert size <= budget
    assert cost <= 1.001 * min(cost for size, cost in map(totals, product(range(4), repeat=6)) if size <= budget)


@pytest.mark.parametrize(
    ("given", "size", "ending"),
    [
        ("3M", 3e6, "3M"),
        ("2.5 MB", 2.5e6, "2.5M"),
        ("3MiB", 3 * 2**20, "3MIB"),
        (2_700_000, 2.7e6, "2700000"),
        ("2,700,000", 2.7e6, "2700000"),
        ("3.5BPW", None, "3.5BPW"),
    ],
)
def test_the_size_is_met_and_not_wasted(given, size, ending, model, imatrix):
    result = hf2gguf(model, target_size=given, imatrix=imatrix)
    size = size or 3.5 / 8 * sum(prod(tensor.shape) for tensor in result.tensors)
    assert 0.99 * size < result.paths[0].stat().st_size <= size
    assert result.paths[0].name.endswith(f"-{ending}.gguf")


def test_the_headers_of_a_split_count_too(model):
    result = hf2gguf(model, target_size="3M", split_max_size="300K")
    assert len(result.paths) > 5
    assert 2.97e6 < sum(path.stat().st_size for path in result.paths) <= 3e6


def test_it_beats_a_preset_in_llama_cpp_and_calibrates_once(model, tmp_path, monkeypatch):
    with editing_tensors(model) as tensors:  # so that bits are wasted on one layer, as no guess could know
        for name in (name for name in tensors if re.search(r"layers\.2\.mlp.*down_proj", name)):
            tensors[name] *= 0.02
    options = {"calibrate": write_letters(tmp_path / "text.txt", 8 * CONTEXT), "context": CONTEXT}
    preset = hf2gguf(model, outtype="q4_k_m", **options)
    guessed = hf2gguf(model, tmp_path / "guessed.gguf", target_size=preset.size, imatrix=preset.imatrix)
    measured = hf2gguf(model, target_size=preset.size, **options)

    def divergence(result):
        ids = np.random.default_rng(1).integers(0, 300, 64).tolist()
        exact, own = (torch.tensor(runtime_logits(each, ids)).log_softmax(-1) for each in (f32, result.paths[0]))
        return (exact.exp() * (exact - own)).sum(-1).median()

    f32 = convert(model, "--outtype", "f32")
    assert divergence(measured) < 0.5 * min(divergence(preset), divergence(guessed))
    assert "is guessed" in "".join(guessed.notes)
    assert "is guessed" not in "".join(measured.notes)

    monkeypatch.setattr("convert.layerwise.calibration.Calibration.run", None)
    second = hf2gguf(model, target_size="3M", **options)
    assert types_of(planned(model, "3M", **options)) == types_of(second)
    nearest = planned(model, "3M", rounding="nearest", **options)
    assert types_of(gguf2gguf(f32, target_size="3M", imatrix=second.imatrix))[UP] == types_of(nearest)[UP]


def test_the_choice_is_shown_saved_and_replayed(model, imatrix, tmp_path):
    options = ("--imatrix", imatrix, "--tensor-type", "attn_q_a=f16")
    shown = run(model, "--target-size", "2.5M", "--dry-run", *options).stdout
    path = convert(model, "--target-size", "2.5M", *options)
    saved = tmp_path / "out.tensor-types.txt"

    assert re.search(r"^blk\.\*\.attn_q_a\.weight +16\.00 bpw +\S+ KB +3 F16$", shown, re.MULTILINE)
    assert (
        convert(model, "--tensor-type-file", saved, "--imatrix", imatrix, name="2.gguf").read_bytes()
        == path.read_bytes()
    )
    command = ["--imatrix", imatrix, "--tensor-type", "attn_q_a=f16", "--tensor-type-file", saved]
    command += [convert(model, name="bf16.gguf"), tmp_path / "theirs.gguf", "Q8_0"]
    run_program([llama_program("llama-quantize"), *command], capture_output=True, check=True)
    assert read_types(tmp_path / "theirs.gguf") == read_types(path)


def test_a_file_of_types_as_people_write_it(model, tmp_path):
    path = tmp_path / "types.txt"
    path.write_bytes(b"\xef\xbb\xbfblk.1.ffn_up=Q5_K\r\n\r\nFFN_UP=q4_0 attn_nothing=q6_k\tffn_down=q6_k\r\n")
    result = hf2gguf(model, outtype="q8_0", tensor_type_file=path, tensor_type="blk.2.ffn_down=f16", dry_run=True)
    types = types_of(result)
    names = (
        UP,
        "blk.2.ffn_up_exps.weight",
        "blk.1.ffn_down_exps.weight",
        "blk.2.ffn_down_exps.weight",
        "output.weight",
    )
    assert [types[name] for name in names] == ["Q5_K", "Q4_0", "Q6_K", "F16", "Q8_0"]
    assert "1 entries of types.txt match no tensor" in "".join(result.notes)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"", "is empty"),
        (b"ffn_up q4_k", "not PATTERN=TYPE"),
        (b"ffn_up=q4_k_m", "not a type"),
        (b"nothing=q4_k", "names no matrix"),
        ("ffn_up=q4_k".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_files_of_types(contents, words, model, tmp_path):
    (tmp_path / "types.txt").write_bytes(contents)
    message = refusal(model, "--tensor-type-file", tmp_path / "types.txt", code=USAGE)
    assert words in message
    assert "types.txt" in message


def test_named_types_win(model, imatrix):
    options = {"tensor_type": {UP: "q8_0"}, "output_tensor_type": "q2_k", "token_embedding_type": "f32"}
    result = planned(model, "3.4M", imatrix=imatrix, **options)
    assert [types_of(result)[name] for name in (UP, "output.weight", "token_embd.weight")] == ["Q8_0", "Q2_K", "F32"]
    assert result.size <= 3.4e6


@pytest.mark.parametrize("has_imatrix", [False, True])
def test_too_small_a_size_is_refused_with_the_smallest(has_imatrix, model, imatrix):
    options = ("--imatrix", imatrix) * has_imatrix
    message = refusal(model, "--target-size", "1bpw", *options, code=USAGE)
    smallest = int(re.search(r"takes ([\d,]+) bytes", message)[1].replace(",", ""))

    assert ("calibrate" in message) != has_imatrix
    assert "cannot be reached" in refusal(model, "--target-size", smallest - 1, *options, code=USAGE)
    path = convert(model, "--target-size", smallest, *options)
    assert path.stat().st_size == smallest
    assert f"{UP}$={'iq1_s' if has_imatrix else 'q2_k'}" in path.with_suffix(".tensor-types.txt").read_text().replace(
        "\\", ""
    )


def test_that_refusal_comes_before_calibrating(model, tmp_path):
    text = write_letters(tmp_path / "text.txt", 2 * CONTEXT)
    assert "smallest" in refusal(model, "--target-size", "1K", "--calibrate", text, "--context", CONTEXT, code=USAGE)


def test_a_size_with_room_for_everything(model, imatrix):
    result = hf2gguf(model, target_size="1G", imatrix=imatrix)
    assert read_raw_tensors(result.paths[0]) == read_raw_tensors(convert(model))
    assert "quantises nothing" in "".join(result.notes)
    assert "by the kinds of tensor and the weights alone" in "".join(planned(model, "3M").notes)


def test_exact_codes_stay_where_they_fit(model, tmp_path):
    exact = convert(model, "--tensor-type", "_exps=mxfp4", name="exact.gguf")
    others_in_5_bits = gguf2gguf(exact, outtype="q5_0", tensor_type="_exps=mxfp4", dry_run=True).size

    result = gguf2gguf(exact, target_size=others_in_5_bits, allow_requantize=True)

    assert read_raw_tensors(result.paths[0])[UP] == read_raw_tensors(exact)[UP]
    refused = run(exact, "--target-size", "3.6bpw", command="gguf2gguf")
    assert (refused.returncode, "--allow-requantize" in refused.stderr) == (USAGE, True)
    done = run(exact, "--target-size", "3.6bpw", "--allow-requantize", "--json", command="gguf2gguf")
    assert json.loads(done.stdout)["bits_per_weight"] < 3.6


def test_a_damaged_weight_is_named(model):
    with editing_tensors(model) as tensors:
        tensors["model.layers.0.mlp.up_proj.weight"][:] = torch.nan
    assert "layers.0.mlp.up_proj.weight (for blk.0.ffn_up.weight) holds NaN" in refusal(model, "--target-size", "3M")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--target-size big", "not a size"),
        ("--target-size 3,5G", "not a size"),
        ("--target-size 3M --outtype q4_k_m", "excludes --outtype"),
        ("--target-size 3M --pure", "excludes --pure"),
        ("--target-size 3M --vocab-only", "excludes --vocab-only"),
    ],
)
def test_wrong_options_are_refused(options, words, model):
    assert words in refusal(model, *options.split(), code=USAGE)


@pytest.mark.parametrize("size", ["2.6bpw", "3bpw", "3.4bpw", "4.2bpw", "5bpw"])
def test_the_types_suit_cuda(size, model, imatrix):
    types = types_of(planned(model, size, imatrix=imatrix))
    ups = {name: type_ for name, type_ in types.items() if ".ffn_up" in name}
    assert len(ups) == 5
    assert ups == {name: types[name.replace("_up", "_gate")] for name in ups}
    assert "IQ1_M" not in {type_ for name, type_ in types.items() if "_exps" in name}


def test_rows_that_256_does_not_divide_can_take_q2_0_where_the_target_has_it(tmp_path):
    model = RECIPES["qwen3-moe"].publish(tmp_path / "model", torch.bfloat16, hidden_size=192, moe_intermediate_size=192)

    result = hf2gguf(model, target_size="3.6bpw")

    assert types_of(result)["blk.0.ffn_up_exps.weight"] == "Q2_0"
    assert any("Q2_0, which llama.cpp b9222 lacks" in note for note in result.notes)
    (decoded,) = gguf2gguf(*result.paths, tmp_path / "decoded.gguf", outtype="f32").paths
    assert median_nmse(*(runtime_logits(path, tokens()) for path in (*result.paths, decoded))) < 1e-2
    assert verify(*result.paths, model).ok
    assert "cannot be reached" in refusal(model, "--target-size", "3.6bpw", "--target", "compat", code=USAGE)
    assert "only a current llama.cpp" in refusal(model, "--tensor-type", "_exps=q2_0", "--target", "compat", code=USAGE)


def test_a_massive_activation_does_not_hide_the_errors_of_all_other_columns(model, tmp_path):
    """The encoder fits that one column almost exactly in any type."""
    name, entries = "blk.1.ffn_down_shexp.weight", random_entries(hf2gguf(model, dry_run=True).tensors)
    usual = planned(model, "5bpw", imatrix=write_gguf_imatrix(tmp_path / "usual.gguf", entries))
    entries[name][..., 7] *= 1e7

    massive = planned(model, "5bpw", imatrix=write_gguf_imatrix(tmp_path / "massive.gguf", entries))

    sizes = [next(each.size for each in result.tensors if each.name == name) for result in (massive, usual)]
    assert sizes[0] > 0.6 * sizes[1]


def test_large_columns_call_for_a_type_whose_activations_go_by_small_blocks(model, tmp_path):
    name, entries = "blk.1.attn_kv_a_mqa.weight", random_entries(hf2gguf(model, dry_run=True).tensors)
    entries[name][..., 7] *= 1e4
    result = planned(model, "6.5bpw", imatrix=write_gguf_imatrix(tmp_path / "imatrix.gguf", entries))
    assert types_of(result)[name] in ("Q5_0", "Q5_1", "Q8_0")
    assert types_of(result)["blk.1.attn_q_a.weight"] in ("Q5_K", "Q6_K", "Q8_0")
