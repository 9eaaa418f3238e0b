"""Quantised files from the command line: what they hold, that they run, and what is refused."""

import json
import re
import shutil
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
import torch

from convert import gguf2gguf, hf2gguf
from convert.tensor_types import PRESETS
from fixtures.edit import editing_tensors
from fixtures.families import RECIPES
from fixtures.quantised import SCHEMES, quantise_checkpoint
from tests.support.activations import read_mean_squares
from tests.support.command import USAGE, convert, refusal, run
from tests.support.files import read_keys, read_raw_tensors, read_tensors, read_types
from tests.support.quantising import (
    ggml_encode,
    random_entries,
    squared_error,
    write_gguf_imatrix,
    write_legacy_imatrix,
)
from tests.support.real import llama_program
from tests.support.runtime import median_nmse, runtime_logits, tokens
from tests.support.waiting import run_program

DOWN, UP, KEYS = "blk.1.ffn_down_exps.weight", "blk.1.ffn_up_exps.weight", "blk.1.attn_k_b.weight"
Q4_K_M = ("--outtype", "q4_k_m")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """K types fit the rows of 256, and the others fall back."""
    folder = tmp_path_factory.mktemp("source") / "model"
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "qk_rope_head_dim": 32, "num_hidden_layers": 2}
    return RECIPES["deepseek-v3"].publish(folder, torch.bfloat16, **sizes)


@pytest.fixture(scope="module")
def unquantised(source):
    return convert(source, "--outtype", "f32", name="f32.gguf")


@pytest.fixture
def model(source, tmp_path):
    return shutil.copytree(source, tmp_path / "model")


@pytest.fixture
def entries(source):
    return random_entries(hf2gguf(source, dry_run=True).tensors)


@pytest.fixture
def imatrix(entries, tmp_path):
    return write_gguf_imatrix(tmp_path / "imatrix.gguf", entries)


def planned(model, *options):
    done = run(model, "--dry-run", "--json", *options)
    assert done.returncode == 0, done.stderr
    plan = json.loads(done.stdout)
    return {tensor["name"]: tensor["type"] for tensor in plan["tensors"]}, "\n".join(plan["notes"])


@pytest.mark.parametrize(
    ("outtype", "file_type"),
    [("q4_0", 2), ("Q4_1", 3), ("q5_0", 8), ("q5_1", 9), ("Q2_K", 10), ("q3_k_s", 11), ("q4_k", 15), ("q5_k_m", 17)],
)
def test_files_run_as_well_as_those_of_llama_quantize(outtype, file_type, model, unquantised, tmp_path):
    theirs = tmp_path / "theirs.gguf"
    run_program([llama_program("llama-quantize"), unquantised, theirs, outtype], capture_output=True, check=True)
    ours = convert(model, "--outtype", outtype)

    assert read_keys(ours)["general.file_type"] == file_type
    assert read_types(ours) == read_types(theirs)
    exact, found, expected = map(read_tensors, (unquantised, ours, theirs))
    for name, rows in exact.items():
        assert squared_error(found[name], rows) <= 1.005 * squared_error(expected[name], rows), name
    reference = runtime_logits(unquantised, tokens())
    errors = [median_nmse(runtime_logits(path, tokens()), reference) for path in (ours, theirs)]
    assert errors[0] < 1.5 * errors[1]  # rounding flips experts, which is noisy


def test_the_dry_run_shows_types_bits_and_the_exact_size(model):
    shown = run(model, *Q4_K_M, "--dry-run", "--verbose", "--model-name", "Tiny").stdout
    grouped = run(model, *Q4_K_M, "--dry-run").stdout
    assert re.search(r"^blk\.\*\.attn_q_a\.weight +4\.50 bpw +\S+ KB +2 Q4_K$", grouped, re.MULTILINE)
    assert "blk.1." not in grouped
    path = convert(model, *Q4_K_M)
    tensors = gguf.GGUFReader(path).tensors
    bits = 8 * sum(each.n_bytes for each in tensors) / sum(each.n_elements for each in tensors)
    assert re.search(rf"{UP} +Q4_K .* 4.50 bpw", shown)
    assert f"({path.stat().st_size:,} bytes); {bits:.2f} bits per weight" in shown
    assert "-Q4_K_M.gguf" in shown


@pytest.mark.parametrize("preset", ["q4_k_m", "iq1_m", "iq2_m", "iq3_xxs", "iq4_xs"])
def test_threads_chunks_and_splits_change_no_tensor(preset, model, imatrix, monkeypatch):
    options = ("--outtype", preset, "--imatrix", imatrix)
    expected = read_raw_tensors(convert(model, *options, "--threads", 1))
    monkeypatch.setattr("convert.write.pieces.PIECE_WEIGHTS", 15_000)
    convert(model, *options, "--threads", 5, "--split-max-tensors", 9, name="split.gguf")
    assert read_raw_tensors(*model.parent.glob("split-*.gguf")) == expected


@pytest.mark.parametrize("is_changed", [False, True], ids=["same imatrix", "changed imatrix"])
def test_a_run_resumes_unless_its_imatrix_changed(is_changed, model, entries, imatrix, tmp_path):
    with editing_tensors(model) as tensors:  # so that the run stops late
        tensors["model.layers.1.mlp.shared_experts.up_proj.weight"][0, 0] = 1e6
    options = (*Q4_K_M, "--imatrix", imatrix, "--threads", 1)

    def fail(rows, type_, *rest):
        if rows.dtype == np.uint16 and rows.flat[0] == torch.tensor(1e6).bfloat16().view(torch.uint16).item():
            raise OSError(5, "Input/output error")
        return real_encode(rows, type_, *rest)

    from convert.kernels.encode import encode as real_encode

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("convert.kernels.encode.encode", fail)
        assert run(model, "--outfile", tmp_path / "out.gguf", "--model-name", "Tiny", *options).returncode == 4
    if is_changed:
        write_gguf_imatrix(imatrix, {name: means[:, ::-1] for name, means in entries.items()})
    starts = []
    settings = {"outtype": "q4_k_m", "imatrix": imatrix, "model_name": "Tiny"}
    hf2gguf(model, tmp_path / "out.gguf", progress=lambda done, total: starts.append(done), **settings)

    assert (starts[0] == 0) == is_changed
    assert (tmp_path / "out.gguf").read_bytes() == convert(model, *options, name="clean.gguf").read_bytes()


@pytest.mark.parametrize("scheme", ["int4", "mxfp4", "nvfp4", next(name for name in SCHEMES if "fp8" in name)])
def test_a_quantised_source_gives_the_tensors_of_its_twin(scheme, source, tmp_path):
    folder, twin, chosen = tmp_path / "model", tmp_path / "twin", SCHEMES[scheme]
    quantise_checkpoint(source, folder, twin, lambda name: chosen if ".experts." in name else None, chosen.config)
    assert read_raw_tensors(convert(folder, *Q4_K_M)) == read_raw_tensors(convert(twin, *Q4_K_M, name="twin.gguf"))
    if scheme == "int4":
        exact = read_tensors(convert(twin, "--outtype", "f32", name="twin.gguf"))[DOWN]
        for options in (("--outtype", "q4_0"), (*Q4_K_M, "--tensor-type", "exps=q4_0")):
            assert "3 tensors are repacked to Q4_0 losslessly" in planned(folder, *options)[1]
            np.testing.assert_array_equal(read_tensors(convert(folder, *options))[DOWN], exact)


def test_each_expert_and_head_follows_its_own_importance(model, unquantised, entries, imatrix):
    path = convert(model, *Q4_K_M, "--imatrix", imatrix)
    exact, found, types = read_tensors(unquantised), read_tensors(path), read_types(path)
    for name in (UP, DOWN, KEYS):
        type_ = gguf.GGMLQuantizationType[types[name]]
        for rows, ours, importance in zip(exact[name], found[name], entries[name], strict=True):
            theirs = gguf.quants.dequantize(ggml_encode(rows, type_, importance), type_)
            assert squared_error(ours, rows, importance) <= 1.005 * squared_error(theirs, rows, importance), name
    recorded = {key.rpartition(".")[2]: value for key, value in read_keys(path).items() if "imatrix" in key}
    assert recorded == {"file": "imatrix.gguf", "dataset": "text.txt", "entries_count": len(entries), "chunks_count": 4}


@pytest.mark.parametrize("trailer", [False, True])
def test_the_legacy_format_gives_the_same_tensors(trailer, model, entries, imatrix, tmp_path):
    entries[f"{KEYS} (reshaped)"] = entries.pop(KEYS)
    legacy = write_legacy_imatrix(tmp_path / "imatrix.dat", entries, trailer=trailer)
    expected = read_raw_tensors(convert(model, *Q4_K_M, "--imatrix", imatrix))
    assert read_raw_tensors(convert(model, *Q4_K_M, "--imatrix", legacy)) == expected


def test_files_of_llama_imatrix(model, unquantised, tmp_path):
    text, paths = tmp_path / "text.txt", (tmp_path / "made.gguf", tmp_path / "made.dat")
    text.write_text(" ".join(map(str, range(200))))
    for path in paths:
        options = ["-m", unquantised, "-f", text, "-o", path, "--output-format", path.suffix[1:], "-c", "64", "-t", "1"]
        run_program([llama_program("llama-imatrix"), *options, "--chunks", "10"], capture_output=True, check=True)
    measured = {name: read_mean_squares(paths[0])[name] for name in (UP, DOWN, KEYS, "blk.0.attn_output.weight")}
    plain = write_gguf_imatrix(tmp_path / "plain.gguf", {name: means for name, (means, _) in measured.items()})
    expected = read_tensors(convert(model, "--outtype", "iq4_nl", "--imatrix", plain))

    for path in paths:
        found = read_tensors(convert(model, "--outtype", "iq4_nl", "--imatrix", path))
        for name, (_, counts) in measured.items():
            is_same = found[name] == expected[name]
            is_same = is_same[counts >= 32] if "_exps" in name else is_same  # rarely seen experts lean on others
            assert np.mean(is_same) > 0.99, name


def test_gaps_are_reported(model, entries, imatrix):
    del entries[KEYS]
    entries[UP][10] = 0
    options = (*Q4_K_M, "--imatrix", write_gguf_imatrix(imatrix, entries))
    notes = planned(model, *options)[1]
    assert f"no entry for 1 tensors, so they go without: {KEYS}" in notes
    assert f"never reached 1 matrices of experts, so they take the average of their layer: {UP}[10]" in notes
    guided, plain = read_tensors(convert(model, *options)), read_tensors(convert(model, *Q4_K_M))
    np.testing.assert_array_equal(guided[KEYS], plain[KEYS])
    assert "--imatrix has no effect" in planned(model, "--imatrix", imatrix)[1]


@pytest.mark.parametrize("name", [UP, DOWN])
@pytest.mark.parametrize("seen", [0, 4, 31, 32])
def test_a_rarely_seen_expert_leans_on_its_layer(seen, name, model, entries, imatrix, tmp_path):
    counts = np.full(12, 64.0)
    counts[10] = seen
    average = counts @ entries[name] / counts.sum()
    if name == DOWN:  # each expert has neurons of its own
        average = average.mean()
    meant = entries[name].copy()
    meant[10] = (seen * meant[10] + (32 - seen) * average) / 32
    options = ("--outtype", "q4_1", "--imatrix")

    found = read_tensors(convert(model, *options, write_gguf_imatrix(imatrix, {name: entries[name]}, counts)))[name]

    expected = read_tensors(convert(model, *options, write_gguf_imatrix(tmp_path / "meant.gguf", {name: meant})))[name]
    assert np.mean(found[10] == expected[10]) > 0.99
    np.testing.assert_array_equal(found[:10], expected[:10])


def test_a_large_imatrix_stays_on_disk(model, entries, imatrix):
    others = {f"blk.{layer}.ffn_up_exps.weight": np.ones((256, 1024), np.float32) for layer in range(2, 66)}
    write_gguf_imatrix(imatrix, entries | others)
    tracemalloc.start()
    planned(model, *Q4_K_M, "--imatrix", imatrix)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < imatrix.stat().st_size / 4


@pytest.mark.parametrize("preset", [name for name in PRESETS if name.startswith("iq")])
def test_iq_presets_run_as_they_decode(preset, model, unquantised, entries, imatrix):
    path = convert(model, "--outtype", preset, "--imatrix", imatrix)
    exact, found, types = read_tensors(unquantised), read_tensors(path), read_types(path)
    for name in (UP, DOWN, KEYS):
        type_ = gguf.GGMLQuantizationType[types[name]]
        for ours, rows, guide in list(zip(found[name], exact[name], entries[name], strict=True))[:2]:
            theirs = gguf.quants.dequantize(ggml_encode(rows, type_, guide), type_)
            assert squared_error(ours, rows, guide) <= 1.005 * squared_error(theirs, rows, guide), name
    decoded = gguf2gguf(path, path.with_name("decoded.gguf"), outtype="f32").paths[0]
    assert median_nmse(runtime_logits(path, tokens()), runtime_logits(decoded, tokens())) < 1e-2


@pytest.mark.parametrize(
    ("outtype", "hidden", "inward", "down"),
    [("q4_k_m", 256, "Q4_K", "Q6_K"), ("q2_k", 256, "Q2_K", "Q3_K"), ("q4_k_s", 192, "Q5_0", "Q5_0")],
)
def test_the_types_of_the_moe_recipe(outtype, hidden, inward, down, tmp_path):
    sizes = {"hidden_size": hidden, "moe_intermediate_size": 256, "num_hidden_layers": 2}
    folder = RECIPES["deepseek-v3"].publish(tmp_path / "model", **sizes)
    types, _ = planned(folder, "--outtype", outtype, "--recipe", "moe", "--tensor-type", "attn_q_a=f16")
    assert [types.pop(name) for name in (UP, "blk.1.ffn_gate_exps.weight", DOWN)] == [inward, inward, down]
    eight_bits = planned(folder, "--outtype", "q8_0", "--tensor-type", "attn_q_a=f16")[0]
    assert types.items() < eight_bits.items()


def test_a_pattern_that_finds_nothing_is_reported(model):
    assert "--tensor-type ffn_dwon matches no tensor" in planned(model, "--tensor-type", "ffn_dwon=q6_k")[1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--outtype iq2_xs", "Give --imatrix FILE"),
        ("--outtype q2_k_s", "Give --imatrix FILE"),
        ("--tensor-type ffn_up=iq1_s", "blk.0.ffn_up.weight would be IQ1_S"),
        ("--tensor-type ffn_up", "is not PATTERN=TYPE"),
        ("--tensor-type ffn_(=q4_k", "Mend the regular expression"),
        ("--tensor-type ffn_up=q4_k_m", "'q4_k_m' is not a type for a tensor"),
        ("--output-tensor-type q9", "--output-tensor-type: 'q9'"),
        ("--recipe moe", "such as --outtype q4_k_m"),
        ("--recipe best --outtype q4_0", "Choose from moe"),
        ("--recipe moe --outtype q4_0 --pure", "exclude each other"),
        ("--imatrix absent.gguf", "--imatrix absent.gguf: no such file"),
    ],
)
def test_wrong_options_are_refused(options, words, model):
    assert words in refusal(model, *options.split(), code=USAGE)


def test_the_recipe_needs_experts(published):
    assert "routed experts" in refusal(published("llama"), *Q4_K_M, "--recipe", "moe", code=USAGE)


def test_the_output_cannot_replace_the_imatrix(model, imatrix):
    before = imatrix.read_bytes()
    assert "would overwrite the input" in run(model, *Q4_K_M, "--imatrix", imatrix, "--outfile", imatrix).stderr
    assert imatrix.read_bytes() == before


@pytest.mark.parametrize(("value", "words"), [(np.nan, "holds NaN"), (1e7, "overflows Q4_K")])
def test_bad_weights_are_named(value, words, model):
    with editing_tensors(model) as tensors:
        tensors["model.layers.1.mlp.experts.10.up_proj.weight"][5, 7] = value
    assert re.search(rf"experts.10.up_proj.weight \(for {UP}\) .*{words}", refusal(model, *Q4_K_M))


@pytest.mark.parametrize("write", [write_gguf_imatrix, write_legacy_imatrix])
def test_an_imatrix_that_does_not_fit(write, model, entries, imatrix, unquantised):
    cases = {
        "holds NaN": entries | {UP: entries[UP] * np.nan},
        "a negative value": entries | {UP: -entries[UP]},
        f"for {UP}, which has 12 x 256": entries | {UP: entries[UP][:11]},
        "names no tensor of this model": {"other.weight": entries[UP]},
    }
    for words, changed in cases.items():
        assert words in refusal(model, "--outtype", "iq2_xs", "--imatrix", write(imatrix, changed))
    assert "it is a model" in refusal(model, "--imatrix", unquantised)


@pytest.mark.parametrize("write", [write_gguf_imatrix, write_legacy_imatrix])
def test_a_damaged_imatrix_is_refused(write, model, entries, imatrix):
    whole = write(imatrix, {KEYS: entries[KEYS]}).read_bytes()
    for size in (0, 3, 4, 20, 100, 300, len(whole) - 40):
        imatrix.write_bytes(whole[:size])
        assert f"{imatrix} is damaged" in refusal(model, *Q4_K_M, "--imatrix", imatrix)
    for position in range(0, 340, 5):
        imatrix.write_bytes(whole[:position] + struct.pack("<i", 2**31 - 1 - position) + whole[position + 4 :])
        assert run(model, *Q4_K_M, "--imatrix", imatrix, "--dry-run").returncode in (0, 3)
