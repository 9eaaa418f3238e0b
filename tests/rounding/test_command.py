"""Rounding with error feedback as users meet it: options, reports, stops, clusters, `verify` and releases."""

import json
import shutil
import signal
import sys

import pytest
import torch
from distributed import LocalCluster
from gguf import GGUFReader

from convert import InputError, StorageError, calibrate, edit, evaluate, gguf2gguf, hf2gguf, release, verify
from convert.layerwise.rounding.jobs import Job
from convert.plan.type_costs import expected_costs
from convert.remarks import STATUS
from fixtures.edit import editing_tensors
from fixtures.families import RECIPES
from fixtures.quantised import SCHEMES, quantise_checkpoint
from tests.benchmark.quality import write_texts
from tests.calibration.test_mtp_entries import with_module
from tests.calibration.texts import CONTEXT, write_letters
from tests.support.command import ENVIRONMENT, USAGE, refusal, run
from tests.support.files import read_keys, read_raw_tensors
from tests.support.real import llama_program, small_mla
from tests.support.waiting import run_program

METHOD = "quantize.rounding.method"
SIZES = {"hidden_size": 256, "moe_intermediate_size": 256, "qk_rope_head_dim": 32, "num_hidden_layers": 3}
KILLED = f"""
import os, signal, sys
from convert import hf2gguf

def progress(done, total):
    if done > 0.6 * total:
        os.kill(os.getpid(), signal.SIGKILL)

hf2gguf(*sys.argv[1:3], calibrate=sys.argv[3], context={CONTEXT}, target_size="4bpw", split_max_tensors=20,
        progress=progress)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return RECIPES["deepseek-v3"].publish(tmp_path_factory.mktemp("source") / "model", torch.bfloat16, **SIZES)


@pytest.fixture(scope="module")
def text(source):
    return write_letters(source.parent / "text.txt", 16 * CONTEXT)


@pytest.fixture
def make(source, text, tmp_path):
    def make(name="out/m.gguf", model=source, **options):
        wanted = {} if options.keys() & {"target_size", "tensor_type_file"} else {"outtype": "q4_k_m"}
        return hf2gguf(model, tmp_path / name, **{"calibrate": text, "context": CONTEXT, **wanted, **options})

    return make


def contents(result):
    return [path.read_bytes() for path in result.paths]


def stop_at(share):
    def progress(done, total):
        if done > share * total:
            raise KeyboardInterrupt

    return progress


def test_it_is_the_default_and_nearest_gives_what_the_matrix_alone_gives(make, source, tmp_path):
    feedback, nearest = make(), make("out/nearest.gguf", rounding="nearest")
    alone = hf2gguf(source, tmp_path / "alone.gguf", outtype="q4_k_m", imatrix=feedback.imatrix)

    assert contents(nearest) == contents(alone)
    assert (read_keys(*feedback.paths)[METHOD], METHOD in read_keys(*nearest.paths)) == ("feedback", False)
    assert feedback.tensors == nearest.tensors
    ours, plain = read_raw_tensors(*feedback.paths), read_raw_tensors(*nearest.paths)
    changed = {name for name in ours if ours[name] != plain[name]}
    assert changed >= {"output.weight", "blk.1.attn_k_b.weight", "blk.1.attn_v_b.weight", "blk.2.ffn_up_exps.weight"}
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"m.gguf", "nearest.gguf", feedback.imatrix.name}


def test_each_layers_errors_are_reported(source, text, tmp_path):
    arguments = [source, "--outtype", "q4_0", "--calibrate", text, "--context", CONTEXT, "--outfile", tmp_path]

    errors = json.loads(run(*arguments, "--json").stdout)["layer_errors"]

    assert [each["layer"] for each in errors] == [0, 1, 2, None]
    assert all(0 < each["feedback"] < 0.95 * each["nearest"] < 0.15 for each in errors)
    row = next(line for line in run(*arguments).stdout.splitlines() if line.strip().startswith("layer 1"))
    assert row.split()[2:] == [f"{errors[1][each]:.2%}" for each in ("nearest", "feedback")]
    assert "rounding with error feedback takes" in run(*arguments, "--dry-run").stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [(["--rounding", "feedback"], "Add --calibrate"), (["--rounding", "gptq"], "Choose from feedback, nearest")],
)
def test_wrong_options_are_refused(options, words, model):
    assert words in refusal(model, *options, code=USAGE)


def test_types_of_8_bits_need_no_rounding(make, monkeypatch):
    monkeypatch.delattr(Job, "run")
    result = make(outtype="q8_0")
    assert (METHOD in read_keys(*result.paths), result.layer_errors) == (False, ())


def test_no_layer_runs_after_the_last_that_gets_feedback(make, caplog):
    with caplog.at_level(STATUS, "moe2gguf"):
        result = make(outtype="q8_0", tensor_type=r"blk\.0\.=q4_0", tokens=2 * CONTEXT)

    assert read_keys(*result.paths)[METHOD] == "feedback"
    assert [each for each in caplog.messages if each.startswith("rounding, layer")] == ["rounding, layer 1 of 3"]


def test_a_dry_run_that_would_calibrate_does_not_advise_it(make):
    notes = make(target_size="15bpw", dry_run=True).notes
    assert "a dry run does not calibrate, so the real run will choose other types" in notes
    assert [note for note in notes if "--calibrate" in note] == []


def test_a_text_of_a_few_tokens_gives_plain_rounding(make):
    few = {"context": 8, "tokens": 8}
    assert read_raw_tensors(*make(**few).paths) == read_raw_tensors(*make("b.gguf", rounding="nearest", **few).paths)


def test_codes_that_the_source_holds_exactly_stay(make, tmp_path):
    source = RECIPES["qwen3-moe"].publish(tmp_path / "source", hidden_size=128, moe_intermediate_size=128)
    scheme, folder = SCHEMES["int4"], tmp_path / "model"
    quantise_checkpoint(
        source, folder, tmp_path / "twin", lambda name: scheme if "experts" in name else None, scheme.config
    )

    ours, exact = read_raw_tensors(*make(model=folder, outtype="q4_0").paths), read_raw_tensors(*hf2gguf(folder).paths)

    assert [ours[name] == exact[name] for name in ours if "_exps" in name] == [True] * 6


@pytest.mark.parametrize("options", [{}, {"remove_key": "deepseek2.nextn_predict_layers"}], ids=["stated", "hidden"])
def test_an_mtp_layer_is_rounded_plainly(options, make, published, tmp_path):
    options = {"model": with_module("deepseek-v3", published, tmp_path), "mtp": "keep", "outtype": "q4_0", **options}

    ours, plain = (
        read_raw_tensors(*make(f"{each}.gguf", rounding=each, **options).paths) for each in ("feedback", "nearest")
    )

    layer = next(name for name in ours if ".nextn." in name).partition("nextn")[0]
    assert {ours[name] == plain[name] for name in ours if name.startswith(layer)} == {True}
    assert ours["blk.0.attn_q_a.weight"] != plain["blk.0.attn_q_a.weight"]


@pytest.mark.parametrize(
    ("name", "target"), [("glm-4.7-flash", "ollama"), ("gpt-oss", "ollama"), ("deepseek-v3.2", "compat")]
)
def test_for_other_targets(name, target, make, published):
    result = make(model=published(name), target=target, target_size="6bpw")
    assert result.layer_errors
    assert [check.name for check in verify(*result.paths, published(name)).checks if check.status == "fail"] == []


def test_a_saved_choice_of_types_gives_the_same_tensors(make):
    chosen = make(target_size="4bpw")
    again = make("elsewhere/m.gguf", tensor_type_file=chosen.tensor_type_file)
    assert read_raw_tensors(*again.paths) == read_raw_tensors(*chosen.paths)


def test_a_matrix_that_calibrate_made_is_extended_and_llama_quantize_still_reads_it(make, source, text, tmp_path):
    matrix = calibrate(source, text, tmp_path / "out" / "", context=CONTEXT, sensitivity=True).path
    (tmp_path / "later").mkdir()
    matrix = matrix.rename(tmp_path / "later" / make(dry_run=True).imatrix.name)
    entries, preset = read_raw_tensors(matrix), contents(make("later/preset.gguf"))

    later, at_once = make("later/m.gguf", target_size="4bpw"), make("at-once/m.gguf", target_size="4bpw")

    assert contents(later) == contents(at_once)
    assert contents(make("later/preset.gguf")) == preset
    extended = read_raw_tensors(matrix)
    assert extended.items() > entries.items()
    assert verify(matrix, source).ok
    (whole,) = hf2gguf(source, tmp_path / "whole.gguf").paths
    command = [llama_program("llama-quantize"), "--imatrix", matrix, whole, tmp_path / "theirs.gguf", "q4_0"]
    run_program(command, check=True, capture_output=True)


# Stops


def test_after_a_kill_the_same_command_gives_the_same_bytes(make, source, text, tmp_path, monkeypatch):
    monkeypatch.undo()  # the other process has all cores
    options = {"target_size": "4bpw", "split_max_tensors": 20}
    done = run_program([sys.executable, "-c", KILLED, source, tmp_path / "out" / "m.gguf", text], env=ENVIRONMENT)
    assert done.returncode == -signal.SIGKILL

    resumed, whole = make(**options), make("whole/m.gguf", **options)

    assert any(note.startswith("resuming after layer") for note in resumed.notes)
    assert (contents(resumed), resumed.layer_errors) == (contents(whole), whole.layer_errors)
    assert not list((tmp_path / "out").glob("*.partial"))


@pytest.mark.parametrize("share", [0.02, 0.5, 0.9, 0.999])
@pytest.mark.parametrize("loses_states", [False, True])
def test_a_stop_anywhere_changes_no_byte(share, loses_states, make, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        make(progress=stop_at(share))
    if loses_states:
        shutil.rmtree(tmp_path / "out" / "m.gguf.partial" / "states", ignore_errors=True)
    assert contents(make()) == contents(make("whole/m.gguf"))


def test_a_failing_device_costs_no_finished_layer(make):
    def progress(done, total):
        if done > 0.6 * total:
            raise RuntimeError("CUDA error: unspecified launch failure")

    with pytest.raises(StorageError, match=r"launch failure.*again to continue"):
        make(progress=progress)
    assert any(note.startswith("resuming after layer") for note in make().notes)


def test_work_from_before_a_norm_was_changed_is_not_kept(make, source, tmp_path):
    model = shutil.copytree(source, tmp_path / "model")
    with pytest.raises(KeyboardInterrupt):
        make(model=model, progress=stop_at(0.6))
    with editing_tensors(model) as tensors:
        tensors["model.layers.0.input_layernorm.weight"][::2] *= 3

    resumed, whole = make(model=model), make("whole/m.gguf", model=model)

    assert read_raw_tensors(*resumed.paths) == read_raw_tensors(*whole.paths)


def test_a_damaged_head_is_named_and_nothing_is_left(make, source, tmp_path):
    model = shutil.copytree(source, tmp_path / "model")
    with editing_tensors(model) as tensors:
        tensors["lm_head.weight"][40, 3] = float("nan")
    with pytest.raises(InputError, match=r"lm_head\.weight \(for output\.weight\) holds NaN"):
        make(model=model)
    assert not list((tmp_path / "out").glob("m.gguf*"))


@pytest.mark.xdist_group("cluster")
def test_a_cluster_rounds_the_experts(make, monkeypatch):
    local = make("local/m.gguf", target_size="4bpw", threads=1)
    monkeypatch.delattr(Job, "run")  # in this process
    options = {"host": "127.0.0.1", "dashboard_address": None, "env": {"PYTHONPATH": ENVIRONMENT["PYTHONPATH"]}}
    with LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster:
        result = make(target_size="4bpw", threads=1, scheduler=cluster.scheduler_address)
    assert result.tensors == local.tensors
    assert [each.feedback for each in result.layer_errors] == pytest.approx(
        [each.feedback for each in local.layer_errors], rel=0.02
    )
    assert verify(*result.paths).ok


# The files


@pytest.mark.parametrize("type_", ["q6_k", "q4_k", "q2_k", "iq2_xxs", "iq1_s"])
def test_verify_passes_them_and_still_finds_swapped_or_erased_experts(type_, make, source):
    (path,) = make(tensor_type=f"_exps={type_}").paths
    assert verify(path, source).ok
    experts = next(each.data for each in GGUFReader(path, "r+").tensors if each.name == "blk.1.ffn_up_exps.weight")

    for damaged in (experts[[4, 3]], 0):
        experts[[3, 4]] = damaged
        experts.flush()
        failed = [detail for check in verify(path, source).checks if check.status == "fail" for detail in check.details]
        assert any(
            "blk.1.ffn_up_exps.weight differs from the source, first in row 0 of expert 3" in each for each in failed
        )


def test_the_keys_last_as_long_as_the_tensors(make, tmp_path):
    (path,) = make().paths
    (copy,), (wide,) = (gguf2gguf(path, tmp_path / f"{each}.gguf", outtype=each).paths for each in ("auto", "f16"))
    assert (METHOD in read_keys(copy), METHOD in read_keys(wide)) == (True, False)


def test_a_trained_model_loses_less(tmp_path, monkeypatch):
    monkeypatch.undo()
    calibration, other = write_texts(tmp_path)
    options = {"target_size": "3.5bpw", "calibrate": calibration, "tokens": 10240}
    files = [
        hf2gguf(small_mla(), tmp_path / f"{each}.gguf", rounding=each, **options).paths[0]
        for each in ("feedback", "nearest")
    ]

    feedback, nearest = evaluate(files, small_mla(), other, tokens=6144).files

    assert feedback.kl_mean < 0.85 * nearest.kl_mean
    assert verify(files[0], small_mla()).ok


# Releases


def actions(result):
    return {each.name: each.action for each in result.types}


def test_a_release_rounds_all_its_types_in_one_pass_as_hf2gguf_would(make, source, text, tmp_path, caplog):
    caplog.set_level("INFO", "moe2gguf")
    result = release(source, tmp_path / "release", types="bf16,q4_k_m,4bpw", calibrate=text, context=CONTEXT)

    assert caplog.text.count("rounding with error feedback takes") == 1
    by_name = {each.name: each for each in result.types}
    assert [len(by_name[name].layer_errors) for name in ("bf16", "q4_k_m", "4bpw")] == [0, 4, 4]
    assert read_raw_tensors(*by_name["q4_k_m"].paths) == read_raw_tensors(*make().paths)
    records = json.loads((result.folder / "manifest.json").read_text())["types"].values()
    assert len({record["source_checksum"] for record in records}) == 1
    assert "The weights of Q4_K_M, 4BPW were rounded with error feedback" in (result.folder / "README.md").read_text()
    passage = text.read_bytes()[:40]
    assert not any(passage in path.read_bytes() for path in result.folder.rglob("*") if path.is_file())


def test_later_runs_of_a_release(source, text, tmp_path):
    folder, calibrating = tmp_path / "release", {"calibrate": text, "context": CONTEXT}
    (first,) = release(source, folder, types="4bpw", **calibrating).paths
    tensors = read_raw_tensors(first)

    assert actions(release(source, folder, **calibrating)) == actions(release(source, folder)) == {"4bpw": "keep"}
    later = release(source, folder, types="4bpw,5bpw")
    assert actions(later) == {"4bpw": "keep", "5bpw": "make"}
    assert [note.split()[0] for note in later.notes if "is rounded plainly" in note] == ["5BPW"]
    assert "Those of 5BPW were each rounded to the nearest value." in (folder / "README.md").read_text()

    better = release(source, folder, **calibrating)
    assert actions(better) == {"4bpw": "keep", "5bpw": "make"}
    assert "it is rounded with error feedback now" in better.types[1].reason

    edit(folder, override_kv="general.author=str:Someone")
    assert (read_keys(first)[METHOD], read_raw_tensors(first)) == ("feedback", tensors)

    assert set(actions(release(source, folder, rounding="nearest", **calibrating)).values()) == {"make"}
    assert set(actions(release(source, folder, **calibrating)).values()) == {"keep"}
    assert METHOD not in read_keys(first)


def test_no_type_loses_its_feedback_in_silence(source, text, tmp_path):
    folder, calibrating = tmp_path / "release", {"calibrate": text, "context": CONTEXT}
    release(source, folder, types="4bpw", **calibrating)
    release(source, folder, types="q5_0", rounding="nearest")

    for options in ({"types": "4bpw,q5_0"}, calibrating):
        assert actions(release(source, folder, **options)) == {"4bpw": "keep", "q5_0": "keep"}
    split = release(source, folder, types="4bpw", split_max_tensors=20)
    assert any(note.startswith("4BPW is rounded plainly") for note in split.notes)


def test_each_size_is_chosen_for_its_own_rounding(source, text, tmp_path, monkeypatch):
    folder, asked = tmp_path / "release", []

    def costs(model, candidates, imatrix, threads, *, has_feedback):
        asked.append(has_feedback)
        return expected_costs(model, candidates, imatrix, 0, has_feedback=has_feedback)

    monkeypatch.setattr("convert.plan.sizing.expected_costs", costs)
    release(source, folder, types="14bpw")
    release(source, folder, types="15bpw", rounding="nearest")
    for path in folder.glob("*.gguf"):
        path.write_bytes(b"damaged")
    asked.clear()

    release(source, folder, calibrate=text, context=CONTEXT, dry_run=True)

    assert asked == [True, False]


def test_a_stopped_release_takes_in_a_further_type(source, text, tmp_path):
    options = {"calibrate": text, "context": CONTEXT}
    with pytest.raises(KeyboardInterrupt):
        release(source, tmp_path / "release", types="q4_k_m", progress=stop_at(0.6), **options)

    resumed, whole = (
        release(source, tmp_path / name, types="q4_k_m,q3_k_m", **options) for name in ("release", "whole")
    )

    assert contents(resumed) == contents(whole)
