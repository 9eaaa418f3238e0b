"""`evaluate` against torch's arithmetic and against llama-perplexity."""

import json
import re
import shutil
import signal
import sys
from collections import namedtuple
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image

from convert import InputError, StorageError, UsageError, calibrate, edit, evaluate, hf2gguf, verify
from convert.checks.divergence import percentile
from convert.fileio import scratch_folder
from fixtures.families import RECIPES
from tests.calibration.texts import CONTEXT, chunks_of, write_letters
from tests.support.command import ENVIRONMENT, run
from tests.support.real import llama_program
from tests.support.runtime import reference_logits, runtime_logits
from tests.support.waiting import run_program

ADD_BOS = "tokenizer.ggml.add_bos_token"
AS_USERS_RUN_IT = {"type_k": 1, "type_v": 1, "flash_attn_type": -1}  # an F16 cache, and flash attention if it can


@pytest.fixture(scope="module")
def source(published):
    return published("mixtral")


@pytest.fixture(scope="module")
def files(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    return {each: hf2gguf(source, folder, outtype=each, model_name="Tiny").paths[0] for each in ("f32", "q8_0", "q4_0")}


def test_every_figure(source, files, text):
    chunks = chunks_of(text, source)

    def log_probabilities(logits_of):
        rows = np.concatenate([logits_of(ids.tolist())[CONTEXT // 2 : -1] for ids in chunks])
        return torch.from_numpy(rows).double().log_softmax(-1)

    theirs = log_probabilities(lambda ids: reference_logits(source, ids))
    ours = log_probabilities(lambda ids: runtime_logits(files["q4_0"], ids, **AS_USERS_RUN_IT))
    targets = torch.from_numpy(chunks[:, CONTEXT // 2 + 1 :].ravel())
    divergences = torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="none").sum(1)
    losses = torch.nn.functional.nll_loss(ours, targets, reduction="none")

    result = evaluate([files["f32"], files["q4_0"]], source, text, context=CONTEXT, threads=1)

    exact, rough = result.files
    assert (result.chunks, result.scored_tokens) == (4, len(targets))
    assert result.source_perplexity == pytest.approx(
        float(torch.nn.functional.nll_loss(theirs, targets).exp()), rel=1e-5
    )
    assert (exact.kl_mean < 1e-5, exact.top1_agreement, exact.bits_per_weight) == (True, 1, 32)
    assert rough.size == files["q4_0"].stat().st_size
    expected = {
        "kl_mean": divergences.mean(),
        "kl_mean_error": divergences.std() / len(targets) ** 0.5,
        "kl_p99": divergences.quantile(0.99),
        "top1_agreement": (ours.argmax(1) == theirs.argmax(1)).double().mean(),
        "perplexity": losses.mean().exp(),
        "perplexity_error": losses.mean().exp() * losses.std() / len(targets) ** 0.5,
    }
    assert {key: getattr(rough, key) for key in expected} == pytest.approx(
        {key: float(value) for key, value in expected.items()}, rel=2e-2
    )


def test_the_error_of_a_percentile_is_its_spread_over_samples():
    estimates = [percentile(sample, 0.99) for sample in np.random.default_rng(0).exponential(size=(300, 5000))]
    spread = np.std([each.value for each in estimates])
    assert np.mean([each.error for each in estimates]) == pytest.approx(spread, rel=0.15)


def whole_report(command):
    """llama-perplexity exits without waiting for the thread that prints, so a run can lose its last lines."""
    for _ in range(30):
        report = run_program(command, check=True, capture_output=True, text=True).stdout
        if re.search(r"Same top p:.*\n", report):
            return report
    pytest.fail(f"llama-perplexity never printed its last line:\n{report}")


def test_against_llama_perplexity(files, tmp_path):
    text, saved = write_letters(tmp_path / "text.txt", 20 * 128), tmp_path / "logits"
    command = [llama_program("llama-perplexity"), "-c", "128", "-t", "1", "--no-repack", "--kl-divergence-base", saved]
    run_program([*command, "-m", files["f32"], "-f", text], check=True, capture_output=True)
    report = whole_report([*command, "-m", files["q4_0"], "--kl-divergence"])

    def printed(label):
        line = re.search(rf"{label} *:(.*)", report)[1]
        return [float(number) for number in re.findall(r"[\d.]+", line)]

    result = evaluate(files["q4_0"], files["f32"], text, context=128, threads=1)

    (ours,) = result.files
    assert [ours.kl_mean, ours.kl_mean_error] == pytest.approx(printed("Mean +KLD"), rel=0.05)
    assert [ours.kl_p99] == pytest.approx(printed(r"99\.0% +KLD"), rel=0.1)
    assert 100 * ours.top1_agreement == pytest.approx(printed("Same top p")[0], abs=1)
    assert [ours.perplexity, ours.perplexity_error] == pytest.approx(printed(r"Mean PPL\(Q\)"), rel=0.01)
    assert result.source_perplexity == pytest.approx(printed(r"Mean PPL\(base\)")[0], rel=0.001)


def test_the_command_on_a_whole_folder(source, files, text, tmp_path):
    folder, scratch = tmp_path / "release", tmp_path / "scratch"
    scratch.mkdir()
    split = hf2gguf(source, folder / "Tiny $5$ 模型.gguf", outtype="q5_0", split_max_tensors=10).paths
    shutil.copy(files["q8_0"], folder)
    calibrate(source, text, folder, context=CONTEXT)
    arguments = (*sorted(folder.iterdir()), "--source", source, "--text", text, "--context", CONTEXT)

    table = run(*arguments, "--plot", tmp_path / "kl.PNG", "--scratch", scratch, command="evaluate")
    report = json.loads(run(*arguments, "--plot", tmp_path / "kl.svg", "--json", command="evaluate").stdout)

    assert [each["size"] for each in report["files"]] == [
        sum(path.stat().st_size for path in split),
        files["q8_0"].stat().st_size,
    ]
    assert "imatrix.gguf, which is no model" in report["notes"][0]
    assert f"{report['files'][1]['kl_mean']:.3g} ±" in table.stdout.splitlines()[3]
    assert Image.open(tmp_path / "kl.PNG").size == (1200, 750)
    assert ElementTree.parse(tmp_path / "kl.svg").getroot().tag.endswith("svg")
    assert "Tiny $5$ 模型" in (tmp_path / "kl.svg").read_text()
    assert list(scratch.iterdir()) == []


def test_a_gguf_source_needs_no_torch(files, text, monkeypatch):
    monkeypatch.setattr("convert.extras.find_spec", lambda name: name == "llama_cpp")
    assert evaluate(files["q8_0"], files["q8_0"], text, context=CONTEXT).files[0].kl_mean < 1e-7


def test_refusals_come_before_any_work(source, files, text, tmp_path, monkeypatch):
    def refused(error, words, paths=files["q8_0"], model=source, **options):
        reports = []
        with pytest.raises(error, match=words):
            evaluate(paths, model, text, context=CONTEXT, progress=lambda *each: reports.append(each), **options)
        assert reports == []

    other = RECIPES["mixtral"].publish(tmp_path / "other", vocab_size=320)
    cut = tmp_path / "cut.gguf"
    cut.write_bytes(files["q8_0"].read_bytes()[:-100])
    unknown = shutil.copy(files["q8_0"], tmp_path / "unknown.gguf")
    edit(unknown, override_kv={"tokenizer.ggml.pre": "novel"})

    refused(InputError, "another vocabulary", model=other)
    refused(InputError, "cut.gguf", [files["q8_0"], cut])
    refused(InputError, "llama.cpp cannot run .*unknown.gguf.*novel", [files["q8_0"], unknown])
    refused(UsageError, "no such file", tmp_path / "absent.gguf")
    refused(UsageError, r"\.png, \.svg, \.pdf", plot=tmp_path / "plot.bmp")
    refused(UsageError, "--lora is for a checkpoint", model=files["f32"], lora=[tmp_path])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(10_000))
    refused(StorageError, "too little disk space")


def test_a_file_that_cannot_run_does_not_cost_the_others_their_results(files, text, tmp_path):
    broken = shutil.copy(files["q8_0"], tmp_path / "broken.gguf")
    edit(broken, override_kv={"llama.block_count": 9})

    done = run(
        broken, files["q8_0"], "--source", files["f32"], "--text", text, "--context", CONTEXT, command="evaluate"
    )

    assert (done.returncode, files["q8_0"].name in done.stdout) == (3, True)
    assert re.search(r"warning: llama.cpp cannot run .*broken.gguf: .*blk\.\d", done.stderr)


def test_bos_is_added_where_llama_cpp_adds_it_by_default(files, text, tmp_path):
    perplexities = []
    for number, change in enumerate(({"remove_key": [ADD_BOS]}, {"override_kv": {ADD_BOS: True}})):
        edit(path := shutil.copy(files["f32"], tmp_path / f"{number}.gguf"), **change)
        perplexities.append(evaluate(path, path, text, context=CONTEXT).source_perplexity)
    assert (
        perplexities[0]
        == perplexities[1]
        != evaluate(files["f32"], files["f32"], text, context=CONTEXT).source_perplexity
    )


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    """With Kimi K2's YaRN betas, which llama.cpp takes only from its flags."""
    rope = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}
    rope |= {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    folder = RECIPES["deepseek-v3"].publish(tmp_path_factory.mktemp("kimi") / "model", rope_parameters=rope)
    return folder, hf2gguf(folder, outtype="f32").paths[0]


def test_the_flags_that_a_model_needs_are_applied(kimi, text):
    folder, path = kimi
    result = evaluate(path, folder, text, context=CONTEXT)
    assert result.files[0].kl_mean < 1e-4
    assert verify(path, folder, logits=True).checks[-1].status == "pass"
    against_itself = evaluate(path, path, text, context=CONTEXT)
    assert against_itself.source_perplexity == pytest.approx(result.source_perplexity, rel=1e-3)


def test_verify_turns_on_flash_attention_where_an_indexer_needs_it(published, tmp_path):
    (path,) = hf2gguf(published("minimax-m3"), tmp_path, outtype="f32").paths
    check = verify(path, published("minimax-m3"), logits=True).checks[-1]
    assert (check.status, "--flash-attn on" in check.details[0]) == ("pass", True), check


STOPPED_AMONG_THE_LAYERS = """
import os, sys
from convert.cli import main
from convert.layerwise.passes import Pass

number = int(sys.argv.pop())
Pass.commit = lambda *_: os.kill(os.getpid(), number)
main()
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_no_scratch_files_outlast_a_signal(number, source, files, text, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    arguments = [files["f32"], "--source", source, "--text", text, "--context", CONTEXT, "--scratch", scratch]
    command = [sys.executable, "-c", STOPPED_AMONG_THE_LAYERS, "evaluate", *map(str, arguments), str(int(number))]

    done = run_program(command, env=ENVIRONMENT, capture_output=True)

    if number == signal.SIGKILL:  # then only the next run can remove them
        assert (done.returncode, len(list(scratch.iterdir()))) == (-number, 1)
        run(*arguments, command="evaluate")
    else:
        assert done.returncode == 128 + number, done.stderr
    assert list(scratch.iterdir()) == []


def test_the_scratch_folder_of_a_run_that_is_under_way_stays(tmp_path):
    with scratch_folder(tmp_path) as first, scratch_folder(tmp_path) as second:
        assert {*tmp_path.iterdir()} == {first, second}
