"""`calibrate` and `hf2gguf --calibrate`: the file, its coverage, resuming and refusals."""

import json
import os
import re
import shutil
import signal
import sys
import threading
from collections import namedtuple

import numpy as np
import pytest
import torch

from convert import InputError, StorageError, UsageError, calibrate, evaluate, hf2gguf, verify
from convert.layerwise.model import opened
from convert.model.checkpoint import load_runnable
from convert.remarks import Remarks
from convert.sources.checkpoint import open_checkpoint
from convert.specs import Request
from fixtures.edit import editing_tensors
from fixtures.families import RECIPES
from tests.calibration.texts import CONTEXT, write_letters
from tests.support.activations import read_mean_squares
from tests.support.command import ENVIRONMENT, USAGE, run
from tests.support.files import read_keys, read_raw_tensors, read_types
from tests.support.real import llama_program
from tests.support.waiting import run_program

KILLED_AT_A_LAYER = """
import os, signal, sys
from convert import calibrate

def progress(done, total):
    if done > 4:
        os.kill(os.getpid(), signal.SIGKILL)

calibrate(*sys.argv[1:], context=48, threads=1, progress=progress)
"""


class Stop(BaseException):
    pass


def stopped_after(layers, *arguments, **options):
    def progress(done, _):
        if done > 4 * layers:
            raise Stop

    with pytest.raises(Stop):
        calibrate(*arguments, progress=progress, **{"context": CONTEXT, **options})


@pytest.fixture
def outfile(tmp_path):
    return tmp_path / "out" / "imatrix.gguf"


@pytest.fixture
def whole(model, text, tmp_path):
    return calibrate(model, text, tmp_path / "whole.gguf", context=CONTEXT).path.read_bytes()


def test_the_command(model, text, outfile):
    done = run(model, "--text", text, "--text", text, "--outfile", outfile, "--context", CONTEXT, command="calibrate")
    report = json.loads(
        run(model, "--text", text, "--context", 8, "--tokens", 20, "--json", command="calibrate").stdout
    )

    keys = read_keys(outfile)
    assert (done.returncode, list(outfile.parent.iterdir())) == (0, [outfile])
    assert "384 tokens in 8 chunks" in done.stdout
    assert "100%" in done.stderr
    assert "left" in done.stderr
    assert (keys["general.type"], keys["imatrix.datasets"]) == ("imatrix", [text.name] * 2)
    assert (keys["imatrix.chunk_count"], keys["imatrix.chunk_size"]) == (8, CONTEXT)
    assert (report["chunks"], report["tokens"]) == (2, 16)
    assert [report["path"]] == list(map(str, model.glob("*-imatrix.gguf")))


def test_coverage_is_reported_and_the_file_keeps_the_true_counts(model, text, outfile):
    with editing_tensors(model) as tensors:
        tensors["model.layers.2.mlp.gate.e_score_correction_bias"][7] = -9

    result = calibrate(model, text, outfile, context=CONTEXT)

    entries = read_mean_squares(outfile)
    counts = {layer: entries[f"blk.{layer}.ffn_up_exps.weight"][1] for layer in (1, 2)}
    rare = [(layer, expert, count) for layer in counts for expert, count in enumerate(counts[layer]) if count < 32]
    assert (2, 7, 0) in rare
    assert counts[2].sum() == 4 * CONTEXT * RECIPES["glm-4.7-flash"].config["num_experts_per_tok"]
    assert [(each.layer, each.expert, each.tokens) for each in result.rare_experts] == rare
    assert f"{len(rare)} of {result.experts} experts saw fewer than 32 tokens" in result.notes[0]


def test_progress_counts_every_layer_of_every_chunk(published, text, outfile):
    reports = []
    calibrate(published("inkling-2-loop"), text, outfile, context=CONTEXT, progress=lambda *each: reports.append(each))
    assert reports == [(done, 32) for done in range(0, 33, 4)]  # four stored layers, of which two run three times


def test_a_kill_costs_only_the_unfinished_layer(model, text, outfile, whole):
    done = run_program([sys.executable, "-c", KILLED_AT_A_LAYER, model, text, outfile], env=ENVIRONMENT)
    assert (done.returncode, outfile.exists()) == (-signal.SIGKILL, False)
    reports = []

    result = calibrate(model, text, outfile, context=CONTEXT, progress=lambda *each: reports.append(each))

    assert "resuming after layer 1 of 3" in result.notes
    assert reports[0] == (4, 12)
    assert (outfile.read_bytes(), list(outfile.parent.iterdir())) == (whole, [outfile])


@pytest.mark.parametrize(
    ("name", "layers"), [("gemma-4-sharing", 3), ("glm-5-shared", 1), ("inkling-2-loop", 5), ("zaya", 1)]
)
def test_what_layers_hand_on_survives_a_stop(name, layers, published, text, outfile, tmp_path):
    stopped_after(layers, published(name), text, outfile)
    result = calibrate(published(name), text, outfile, context=CONTEXT)
    assert result.notes[0].startswith(f"resuming after layer {layers} ")
    assert outfile.read_bytes() == calibrate(published(name), text, tmp_path, context=CONTEXT).path.read_bytes()


def change_weight(name):
    def change(model, *_):
        with editing_tensors(model) as tensors:
            tensors[name][-1, -1] += 1

    return change


def damage(pattern):
    def change(_, __, partial):
        (path,) = partial.glob(pattern)
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)

    return change


@pytest.mark.parametrize(
    ("change", "is_kept"),
    [
        (lambda model, *_: os.utime(model / "model.safetensors", (0, 0)), True),
        (change_weight("model.layers.2.self_attn.o_proj.weight"), True),
        (change_weight("model.layers.1.mlp.experts.11.down_proj.weight"), False),
        (change_weight("model.embed_tokens.weight"), False),
        (lambda _, text, __: write_letters(text, 4 * CONTEXT, seed=1), False),
        (damage("states-1.part"), False),
        (damage("step-0.part"), False),
        (damage("step-1.part"), False),
    ],
)
def test_work_is_kept_only_if_all_that_it_used_is_unchanged(change, is_kept, model, text, outfile, tmp_path):
    stopped_after(2, model, text, outfile)
    change(model, text, outfile.with_name("imatrix.gguf.partial"))

    result = calibrate(model, text, outfile, context=CONTEXT)

    assert ("resuming after layer 2 of 3" in result.notes) == is_kept
    assert outfile.read_bytes() == calibrate(model, text, tmp_path, context=CONTEXT).path.read_bytes()


def test_scratch_space_is_checked_first_and_the_old_file_survives(model, text, outfile, monkeypatch):
    calibrate(model, text, outfile, context=CONTEXT, tokens=CONTEXT)
    before, reports = outfile.read_bytes(), []
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(100_000))
    with pytest.raises(StorageError, match="too little disk space"):
        calibrate(model, text, outfile, context=CONTEXT, progress=lambda *each: reports.append(each))
    assert (reports, outfile.read_bytes(), list(outfile.parent.iterdir())) == ([], before, [outfile])


def test_a_damaged_weight_is_named_by_its_layer(model, text, outfile):
    with editing_tensors(model) as tensors:
        tensors["model.layers.1.self_attn.o_proj.weight"][0, 0] = torch.nan
    with pytest.raises(InputError, match=r"layer 1 hold NaN"):
        calibrate(model, text, outfile, context=CONTEXT)
    assert list(outfile.parent.iterdir()) == []


def test_no_input_is_overwritten(model, text):
    for path in (text, model / "model.safetensors"):
        with pytest.raises(UsageError, match="would overwrite the input"):
            calibrate(model, text, path, context=CONTEXT)


def test_no_model_is_overwritten(model, text):
    with pytest.raises(UsageError, match="no importance matrix"):
        calibrate(model, text, hf2gguf(model).paths[0], context=CONTEXT)


def test_it_needs_the_extra(model, text, monkeypatch):
    monkeypatch.setattr("convert.extras.find_spec", lambda name: name != "torch")
    with pytest.raises(UsageError, match=r"needs torch.*\[transformers\]"):
        calibrate(model, text)


@pytest.mark.parametrize(
    ("module", "version", "oldest"), [("transformers", "5.25.0", "5.25.1"), ("torch", "2.5.1+cu121", "2.6")]
)
def test_a_library_that_is_too_old_is_refused(module, version, oldest, model, text, monkeypatch):
    (path,) = hf2gguf(model).paths
    monkeypatch.setattr(sys.modules[module], "__version__", version)
    for job in (
        lambda: calibrate(model, text),
        lambda: hf2gguf(model, outtype="q4_0", calibrate=text),
        lambda: evaluate(path, model, text),
        lambda: verify(path, model, logits=True),
    ):
        with pytest.raises(UsageError, match=f"needs {module} {oldest} or later, and {re.escape(version)} is"):
            job()


def test_torch_is_left_as_it_was(model, text):
    calibrate(model, text, context=CONTEXT, threads=2)
    assert (torch.get_num_threads(), torch.is_grad_enabled()) == (1, True)


@pytest.mark.parametrize("name", ["glm-4.7-flash", "qwen3.5-moe"])
def test_llama_quantize_takes_it(name, text, tmp_path):
    folder = RECIPES[name].publish(tmp_path / "model", hidden_size=256)
    matrix, (bf16,) = calibrate(folder, text, context=CONTEXT).path, hf2gguf(folder, outtype="bf16").paths
    command = [llama_program("llama-quantize"), "--imatrix", matrix, bf16, tmp_path / "q.gguf", "IQ2_XS", "1"]

    log = run_program(command, check=True, capture_output=True, text=True, errors="replace").stderr

    assert "did not find weights for blk." not in log
    assert "IQ2_XS" in read_types(tmp_path / "q.gguf").values()


def test_one_command_that_rounds_plainly_gives_what_two_give(model, text, tmp_path):
    arguments = (model, "--outtype", "q4_0", "--calibrate", text, "--context", CONTEXT, "--outfile", f"{tmp_path}/out/")
    arguments += ("--rounding", "nearest")
    planned = json.loads(run(*arguments, "--dry-run", "--json").stdout)
    assert not (tmp_path / "out").exists()

    result = json.loads(run(*arguments, "--json").stdout)

    assert {*map(str, (tmp_path / "out").iterdir())} == {*result["paths"], result["imatrix"]}
    assert [planned[key] for key in ("paths", "size", "imatrix")] == [
        result[key] for key in ("paths", "size", "imatrix")
    ]
    matrix = calibrate(model, text, tmp_path, context=CONTEXT).path
    (guided,), (plain,) = (
        hf2gguf(model, tmp_path / name, outtype="q4_0", imatrix=each).paths
        for name, each in (("a", matrix), ("b", None))
    )
    assert read_raw_tensors(result["paths"][0]) == read_raw_tensors(guided) != read_raw_tensors(plain)


def test_a_second_type_costs_no_second_calibration(model, text, tmp_path):
    def calibrations(outtype):
        reports = []
        options = {"calibrate": text, "context": CONTEXT, "calibration_progress": lambda *each: reports.append(each)}
        hf2gguf(model, tmp_path, outtype=outtype, **options)
        return reports.count((0, 12))

    assert (calibrations("q4_0"), calibrations("q5_0")) == (1, 0)
    change_weight("model.layers.2.self_attn.o_proj.weight")(model)
    assert calibrations("q5_0") == 1


def test_a_matrix_of_other_text_or_from_elsewhere_is_not_overwritten(model, text, tmp_path):
    options = {"outtype": "q4_0", "calibrate": text, "context": CONTEXT}
    first = hf2gguf(model, tmp_path, **options).imatrix
    for contents in (first.read_bytes(), b"mine"):
        first.write_bytes(contents)
        second = hf2gguf(model, tmp_path, tokens=CONTEXT, **options).imatrix
        assert (first.read_bytes(), second.parent, read_keys(second)["imatrix.chunk_count"]) == (contents, tmp_path, 1)


def test_a_shard_that_is_touched_during_the_run_costs_no_finished_layer(model, text, outfile, whole):
    def progress(done, _):
        if done == 8:
            os.utime(model / "model.safetensors", (0, 0))

    with pytest.raises(InputError, match="changed during the run"):
        calibrate(model, text, outfile, context=CONTEXT, progress=progress)
    assert calibrate(model, text, outfile, context=CONTEXT).notes[0].startswith("resuming after layer")
    assert outfile.read_bytes() == whole


def test_a_lack_of_memory_is_named(model, text, outfile, monkeypatch):
    monkeypatch.setattr("convert.layerwise.experts.Experts.outputs", lambda *_: torch.empty(2**50))
    with pytest.raises(StorageError, match="too little memory"):
        calibrate(model, text, outfile, context=CONTEXT)


def test_a_refusal_of_the_conversion_comes_before_the_calibration(model, text, tmp_path):
    done = run(model, "--calibrate", text, "--context", CONTEXT, "--outtype", "q4_0", "--outfile", text)
    assert (done.returncode, "calibrating" in done.stderr) == (USAGE, False)


@pytest.mark.parametrize("flag", ["--imatrix", "--vocab-only"])
def test_options_that_exclude_it(flag, model, text):
    done = run(model, "--calibrate", text, flag, *([text] if flag == "--imatrix" else []))
    assert (done.returncode, flag in done.stderr) == (USAGE, True)
    assert run(model, "--tokens", 1024).returncode == USAGE


def test_it_serves_a_file_for_an_older_runtime(published, text, tmp_path):
    result = hf2gguf(published("glm-5"), tmp_path, outtype="q4_0", target="compat", calibrate=text, context=CONTEXT)
    assert np.isfinite(read_mean_squares(result.imatrix)["blk.1.attn_v_b.weight"][0]).all()
    assert not any("no entry" in note for note in result.notes)


def test_a_finished_matrix_is_never_overwritten(model, text, tmp_path):
    twin = RECIPES["glm-4.7-flash"].publish(tmp_path / "elsewhere" / model.name, torch.bfloat16)
    change_weight("model.layers.2.mlp.experts.5.up_proj.weight")(twin)  # which the sample of weights misses
    other_text, folder = write_letters(tmp_path / "other.txt", 4 * CONTEXT, seed=1), f"{tmp_path}/out/"
    jobs = [(model, text), (model, other_text), (twin, text), (twin, other_text)]

    made = {(path := calibrate(*job, folder, context=CONTEXT).path): path.read_bytes() for job in jobs}

    assert len(set(made.values())) == len(jobs)
    again = [calibrate(*job, folder, context=CONTEXT) for job in jobs]
    assert [(each.path, each.notes[0][:4]) for each in again] == [(path, "kept") for path in made]
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == made


def test_a_matrix_that_has_the_name_of_the_outfile_is_moved_aside(model, text, outfile):
    first = calibrate(model, text, outfile, context=CONTEXT).path.read_bytes()
    result = calibrate(model, text, outfile, context=CONTEXT, tokens=CONTEXT)
    assert (result.path, read_keys(outfile)["imatrix.chunk_count"]) == (outfile, 1)
    assert outfile.with_name("imatrix-earlier.gguf").read_bytes() == first
    assert "is now imatrix-earlier.gguf" in result.notes[0]


def test_a_renamed_text_costs_neither_the_matrix_nor_its_sensitivities(model, text, outfile):
    before = calibrate(model, text, outfile, context=CONTEXT, sensitivity=True).path.read_bytes()
    for name in ("imatrix.gguf.partial", "imatrix.gguf.sensitivity.partial"):  # as a kill at the very end leaves them
        outfile.with_name(name).mkdir()
        (outfile.with_name(name) / "step-0.part").touch()
    calibrate(model, text.rename(text.with_name("renamed.txt")), outfile, context=CONTEXT)
    assert (outfile.read_bytes(), list(outfile.parent.iterdir())) == (before, [outfile])


@pytest.mark.parametrize(
    "product",
    [
        lambda inputs, weight: torch.mm(inputs, weight.T, out=inputs.new_empty(len(inputs), len(weight))),
        lambda inputs, weight: (inputs.double() @ weight.double().T).float(),
        lambda inputs, weight: inputs @ weight.clone().T,
    ],
    ids=["another overload", "a cast", "a copy"],
)
def test_a_product_is_seen_however_it_is_spelled(product, model, text, outfile, whole, tmp_path, monkeypatch):
    def linear(inputs, weight, bias=None):
        return product(inputs.reshape(-1, inputs.shape[-1]), weight).view(*inputs.shape[:-1], -1)

    monkeypatch.setattr(torch.nn.functional, "linear", linear)
    found, expected = (
        read_mean_squares(path)
        for path in (calibrate(model, text, outfile, context=CONTEXT).path, tmp_path / "whole.gguf")
    )
    assert found.keys() == expected.keys()
    for name, (means, _) in expected.items():
        np.testing.assert_allclose(found[name][0], means, rtol=1e-3, atol=1e-7, err_msg=name)


def test_a_product_that_is_not_seen_is_an_error(model, text, outfile, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, weight, bias=None: (x[..., None, :] * weight).sum(-1))
    with pytest.raises(InputError, match=r"never seen to multiply by blk\.0\."):
        calibrate(model, text, outfile, context=CONTEXT)
    assert not outfile.exists()


@pytest.mark.parametrize(
    ("zeroed", "words"),
    [
        ("mlp.shared_experts.up_proj", "every input of blk.1.ffn_down_shexp.weight was zero"),
        ("self_attn.o_proj", "the sensitivity of blk.1.attn_.* is 0"),
    ],
)
def test_a_statistic_that_is_zero_is_an_error(zeroed, words, model, text, outfile):
    with editing_tensors(model) as tensors:
        tensors[f"model.layers.1.{zeroed}.weight"] *= 0
    with pytest.raises(InputError, match=words):
        calibrate(model, text, outfile, context=CONTEXT, sensitivity=True)


def test_a_sensitivity_that_is_nan_is_an_error(model, text, outfile, monkeypatch):
    monkeypatch.setattr("convert.layerwise.fisher._Probes.next", lambda _, logits: torch.full_like(logits, torch.nan))
    with pytest.raises(InputError, match=r"the sensitivity of .* is nan"):
        calibrate(model, text, outfile, context=CONTEXT, sensitivity=True)


def test_only_one_thread_copies_to_a_device(model, monkeypatch):
    runnable = load_runnable(open_checkpoint(model), Request(), Remarks())
    threads, from_numpy = [], torch.from_numpy
    monkeypatch.setattr("convert.rows.RUN_WEIGHTS", 256)
    monkeypatch.setattr(torch, "from_numpy", lambda each: threads.append(threading.get_ident()) or from_numpy(each))
    with opened(runnable, "cpu", 4, is_exact=True) as loaded:
        device = torch.device("meta")
        loaded.parameters.read("lm_head.weight", device)
        list(loaded.parameters.each_expert([*loaded.experts[1].stacks], range(12), 12, device, torch.float32))
    assert threads == [threading.get_ident()] * 25
