"""Quality in plain words, and the limit on it."""

import json

import pytest

from convert import UsageError, evaluate, hf2gguf, release
from convert.checks.grades import grade_of
from tests.calibration.texts import CONTEXT
from tests.support.command import run
from tests.support.real import small_mla


@pytest.mark.parametrize(
    ("kl", "perplexity", "name"),
    [
        (0, 10, "excellent"),
        (0.01, 10, "good"),
        (0.1, 11, "fair"),
        (0.3, 13, "poor"),
        (0.5, 16, "damaged"),
        (0.1, 30, "damaged"),
    ],
)
def test_the_scale(kl, perplexity, name):
    assert grade_of(kl, perplexity, 10).name == name


def test_a_ruined_file_draws_a_warning_and_a_sound_one_none(tmp_path):
    sound, ruined = (
        hf2gguf(small_mla(), tmp_path / name, **options).paths[0]
        for name, options in (("sound.gguf", {"outtype": "q8_0"}), ("ruined.gguf", {"tensor_type": ".=q2_0"}))
    )
    done = run(sound, ruined, "--source", small_mla(), "--text", "builtin", "--tokens", 1024, command="evaluate")

    assert done.returncode == 0
    assert "warning: ruined.gguf is badly damaged" in done.stderr
    assert "sound.gguf is" not in done.stderr
    assert "excellent (mean KL under 0.01): you are unlikely to notice" in done.stdout


def test_evaluate_fails_above_the_limit(model, text, tmp_path):
    fine, coarse = (hf2gguf(model, tmp_path, outtype=each).paths[0] for each in ("f16", "q4_0"))
    figures = [each.kl_mean for each in evaluate([fine, coarse], model, text, context=CONTEXT).files]
    arguments = [fine, coarse, "--source", model, "--text", text, "--context", CONTEXT, "--json", "--max-kl"]

    strict, lenient = (run(*arguments, limit, command="evaluate") for limit in (figures[1] * 0.9, figures[1] * 1.1))

    assert (strict.returncode, json.loads(strict.stdout)["over_limit"]) == (1, [str(coarse)])
    assert f"not within --max-kl: {coarse.name}" in strict.stderr
    assert (lenient.returncode, json.loads(lenient.stdout)["over_limit"]) == (0, [])


def test_a_release_above_the_limit_keeps_its_files_and_fails_each_time(model, text, tmp_path):
    arguments = [model, "--outdir", tmp_path / "out", "--types", "f32,q4_0", "--evaluate", text, "--context", CONTEXT]
    for verb in ("wrote", "kept"):
        done = run(*arguments, "--max-kl", "1e-3", command="release")
        assert (done.returncode, done.stdout.split()[0], "hf upload" in done.stdout) == (1, verb, False)
        assert done.stderr.endswith("not within --max-kl: Q4_0\n")
    assert release(model, tmp_path / "out", types="f32", evaluate=text, max_kl=1e-3).over_limit == ("q4_0",)
    assert "hf upload" in run(*arguments, "--max-kl", "100", command="release").stdout
    assert "| Grade |" in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_kl": 0.1}, "--max-kl needs figures"),
        ({"evaluate_tokens": 1000}, "--evaluate-tokens needs figures"),
        ({"evaluate": "builtin", "max_kl": float("nan")}, "--max-kl nan is no divergence"),
        (
            {"evaluate": "builtin", "context": CONTEXT, "evaluate_tokens": 5},
            "--evaluate-tokens 5 is less than one chunk",
        ),
    ],
)
def test_refusals(options, words, model, tmp_path):
    with pytest.raises(UsageError, match=words):
        release(model, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
