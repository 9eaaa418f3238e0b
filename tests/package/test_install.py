"""The built wheel works without extras in a clean environment, at the oldest and newest dependencies allowed."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from concurrent.futures import ThreadPoolExecutor
from zipfile import ZipFile

import llama_cpp
import numpy as np
import pyarrow
import pytest
import torch
from packaging.requirements import Requirement
from pyarrow import parquet

from convert.extras import OLDEST
from fixtures.families import RECIPES
from fixtures.mistral_format import write_mistral_format
from fixtures.quantised import SCHEMES, quantise_checkpoint
from fixtures.tokenizers import write_json, write_tiny_tekken
from tests.calibration.texts import CONTEXT, write_letters
from tests.sources.test_mistral_format import DENSE
from tests.support.activations import read_mean_squares
from tests.support.command import BAD_INPUT, run
from tests.support.real import GRANITE, ROOT, real_file, real_model
from tests.support.twins import require_producer
from tests.support.waiting import WAIT_SECONDS, ask, run_program
from tests.tokenizer.builders import FORMAT_ROWS, FORMATS, sentencepiece_style_document
from tests.tokenizer.publishers import mistral_file

pytestmark = pytest.mark.xdist_group("install")

# Runs one command for each line of its input, so that an environment starts and compiles its kernels only once.
DRIVER = """
import contextlib, io, json, sys, traceback
from convert.cli import main

for line in sys.stdin:
    sys.argv, out, err, code = ["moe2gguf", *json.loads(line)], io.StringIO(), io.StringIO(), 1
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main()
        except SystemExit as exit_:
            code = exit_.code
        except Exception:
            traceback.print_exc()
    print(json.dumps([code, out.getvalue(), err.getvalue()]), flush=True)
"""
ON_A_CLUSTER = """
import sys, convert, distributed

with distributed.LocalCluster(1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None) as cluster:
    convert.hf2gguf(*sys.argv[1:], outtype="f32", scheduler=cluster.scheduler_address)
"""
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
VARIABLES = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}


def call(*command):
    done = run_program(command, env=VARIABLES, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def lower_bounds(requirements):
    parsed = map(Requirement, requirements)
    return {each.name: next(bound.version for bound in each.specifier if bound.operator == ">=") for each in parsed}


def pinned(versions):
    return [f"{name}=={version}" for name, version in versions.items()]


EXTRAS = lower_bounds(
    each for name, extra in PROJECT["optional-dependencies"].items() if name != "test" for each in extra
)


class Install:
    def __init__(self, folder, wheel, pins, *, borrows=False):
        """With `borrows`, it sees the tests' own packages where it has none itself."""
        python, self.program = folder / "bin" / "python", folder / "bin" / "moe2gguf"
        call(sys.executable, "-m", "venv", "--without-pip", folder)
        if borrows:
            (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        pip = (sys.executable, "-m", "pip", "--python", python)
        call(*pip, "install", "--no-compile", wheel, *pins)
        self.packages = {package["name"] for package in json.loads(call(*pip, "list", "--format=json"))}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.driver = subprocess.Popen([python, "-c", DRIVER], cwd=folder, env=VARIABLES, **pipes)

    def run(self, *arguments, code=0):
        found, out, err = json.loads(ask(self.driver, json.dumps(list(map(str, arguments)))))
        assert found == code, out + err
        return err if code else out

    def close(self):
        self.driver.kill()
        self.driver.communicate(timeout=WAIT_SECONDS)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    root = tmp_path_factory.mktemp("wheel")
    source = root / "source"
    for package in ("arch", "convert", "tokenizer"):
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", root, source)
    shutil.rmtree(source)
    (path,) = root.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def installs(wheel, tmp_path_factory):
    root = tmp_path_factory.mktemp("installs")
    pins = {"newest": [], "oldest": pinned(lower_bounds(PROJECT["dependencies"]))}
    with ThreadPoolExecutor() as pool:
        installs = dict(zip(pins, pool.map(lambda age: Install(root / age, wheel, pins[age]), pins), strict=True))
    yield installs
    for install in installs.values():
        install.close()
    shutil.rmtree(root)


@pytest.fixture
def assert_same_bytes(installs, tmp_path):
    """Converts a folder here and in each install, and compares the files and the warnings."""

    def check(folder, *options):
        arguments = (folder, "--model-name", "Tiny", *options, "--outfile")
        done = run(*arguments, tmp_path / "here.gguf", "--json")
        assert done.returncode == 0, done.stderr

        def convert_in(age):
            return json.loads(installs[age].run("hf2gguf", *arguments, tmp_path / f"{age}.gguf", "--json"))

        with ThreadPoolExecutor() as pool:
            for age, result in zip(installs, pool.map(convert_in, installs), strict=True):
                assert result["warnings"] == json.loads(done.stdout)["warnings"], age
                assert (tmp_path / f"{age}.gguf").read_bytes() == (tmp_path / "here.gguf").read_bytes(), age

    return check


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Widths that every packer takes."""
    sizes = {"moe_intermediate_size": 64, "qk_rope_head_dim": 32, "num_hidden_layers": 2, "vocab_size": FORMAT_ROWS}
    return RECIPES["deepseek-v3"].publish(tmp_path_factory.mktemp("source") / "model", torch.bfloat16, **sizes)


def config_only(folder, size):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(RECIPES["deepseek-v3"].config_json(vocab_size=size)))
    return folder


@pytest.mark.parametrize("age", ["newest", "oldest"])
def test_the_commands_work_without_extras(age, installs, source, tmp_path):
    install = installs[age]
    assert not install.packages & {"torch", "transformers", "llama_cpp_python", "dask", "safetensors"}
    assert "hf2gguf" in call(install.program, "--help")
    assert "--outtype" in install.run("hf2gguf", source, "--outtype", "none", code=2)
    assert "(supported)" in install.run("info", source)
    install.run("release", source, "--outdir", tmp_path, "--types", "bf16")
    install.run("verify", *tmp_path.glob("*.gguf"), "--source", source)
    assert "[transformers]" in install.run("calibrate", source, "--text", source / "config.json", code=2)


def test_the_built_in_texts_are_in_the_wheel(wheel):
    texts = {path.relative_to(ROOT).as_posix() for path in (ROOT / "convert/texts/builtin").glob("*/*.toml")}
    assert len(texts) > 2
    assert texts <= set(ZipFile(wheel).namelist())


def test_the_versions_that_a_run_demands_are_the_extras_bounds():
    assert dict(OLDEST.values()).items() <= EXTRAS.items()


def test_the_extras_at_their_lower_bounds(wheel, published, tmp_path):
    bounds = {name: version for name, version in EXTRAS.items() if name != "torch"}
    install = Install(tmp_path / "env", wheel, pinned(bounds | {"distributed": bounds["dask"]}), borrows=True)
    letters = write_letters(tmp_path / "letters.txt", 2 * CONTEXT).read_text()
    parquet.write_table(pyarrow.table({"text": [letters]}), tmp_path / "text.parquet")
    text = ("--text", tmp_path / "text.parquet", "--context", CONTEXT, "--threads", 1)
    try:
        for name in ("granite-moe", "deepseek-v3"):  # whose experts and attn_v_b older versions get wrong
            for place, runner in (("there", install.run), ("here", lambda job, *rest: run(*rest, command=job))):
                runner("calibrate", published(name), *text, "--sensitivity", "--outfile", tmp_path / name / place)
            found, expected = (read_mean_squares(tmp_path / name / place) for place in ("there", "here"))
            assert found.keys() == expected.keys()
            for tensor, (means, _) in expected.items():
                np.testing.assert_allclose(found[tensor][0], means, rtol=1e-4, err_msg=tensor)
        model, path = published("deepseek-v3"), tmp_path / "model.gguf"
        call(install.program.with_name("python"), "-P", "-c", ON_A_CLUSTER, model, path)
        report = install.run("evaluate", path, "--source", model, *text, "--plot", tmp_path / "kl.png", "--json")
    finally:
        install.close()
        shutil.rmtree(tmp_path / "env")
    assert json.loads(report)["files"][0]["kl_mean"] < 1e-4
    assert (tmp_path / "kl.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("kind", FORMATS)
def test_every_tokenizer_format_gives_the_same_bytes(kind, source, assert_same_bytes, tmp_path):
    folder = shutil.copytree(source, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    FORMATS[kind](folder)
    assert_same_bytes(folder)


def test_every_version_of_tokenizers_finds_a_word_that_no_merge_makes(installs, source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "model")
    document = sentencepiece_style_document()
    document["model"]["vocab"]["cc"] = 268
    write_json(folder / "tokenizer.json", document)
    for install in installs.values():
        assert "makes: 'cc'" in install.run("hf2gguf", folder, "--dry-run", "--strict", code=BAD_INPUT)


@pytest.mark.parametrize(
    ("dtype", "outtype"), [(torch.float32, "f16"), (torch.float16, "q8_0"), (torch.bfloat16, "q4_k_m")], ids=str
)
def test_every_float_format_gives_the_same_bytes(dtype, outtype, assert_same_bytes, tmp_path):
    folder = RECIPES["deepseek-v3"].publish(tmp_path / "model", dtype, hidden_size=256, num_hidden_layers=2)
    assert_same_bytes(folder, "--outtype", outtype)


@pytest.mark.parametrize("name", SCHEMES)
def test_every_quantised_format_gives_the_same_bytes(name, source, assert_same_bytes, tmp_path):
    scheme = SCHEMES[name]
    require_producer(scheme)

    def scheme_of(tensor):
        return scheme if "_proj" in tensor and tensor.endswith("weight") else None

    quantise_checkpoint(source, tmp_path / "model", tmp_path / "twin", scheme_of, scheme.config)
    assert_same_bytes(tmp_path / "model")


def test_mistrals_own_format_gives_the_same_bytes(published, assert_same_bytes, tmp_path):
    folder = write_mistral_format(published("mistral"), tmp_path / "model", DENSE)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    write_tiny_tekken(folder)
    assert_same_bytes(folder, "--mistral-format")


def test_the_real_kimi_tokenizer(assert_same_bytes):
    assert_same_bytes(real_file("configs/moonshotai--Kimi-K2-Instruct"), "--vocab-only")


@pytest.mark.parametrize(
    ("find", "published", "name", "size"),
    [
        (real_file, "tokenizers/mistral-7b-v0.3/tokenizer.json", "tokenizer.json", 32768),
        (mistral_file, "mistral_instruct_tokenizer_240323.model.v3", "tokenizer.model.v3", 32768),
        (mistral_file, "tekken_240718.json", "tekken.json", 131072),
    ],
    ids=["json", "sentencepiece", "tekken"],
)
def test_the_real_mistral_tokenizers(find, published, name, size, assert_same_bytes, tmp_path):
    folder = config_only(tmp_path / "model", size)
    shutil.copyfile(find(published), folder / name)
    assert_same_bytes(folder, "--vocab-only")


def test_the_real_granite_answers(installs, tmp_path):
    path = tmp_path / "granite.gguf"
    call(installs["newest"].program, "hf2gguf", real_model(GRANITE), "--strict", "--outtype", "q8_0", "--outfile", path)
    model = llama_cpp.Llama(str(path), n_ctx=256, n_threads=2, n_threads_batch=2, verbose=False)
    chat = [{"role": "user", "content": "What is the capital of France? Answer in one short sentence."}]
    (choice,) = model.create_chat_completion(chat, max_tokens=64, temperature=0)["choices"]
    model.close()
    assert ("Paris" in choice["message"]["content"], choice["finish_reason"]) == (True, "stop")
