"""The built wheel works without extras in a clean environment, at the oldest and newest dependencies allowed."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

import llama_cpp
import pytest
import torch
from packaging.requirements import Requirement

from fixtures.families import RECIPES
from fixtures.mistral_format import write_mistral_format
from fixtures.quantised import PRODUCERS, SCHEMES, quantise_checkpoint
from fixtures.tokenizers import write_json, write_tiny_tekken
from tests.convert.sources.test_mistral_format import DENSE
from tests.support.command import BAD_INPUT, run
from tests.support.real import GRANITE, ROOT, real_file, real_model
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
VARIABLES = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}


def call(*command):
    done = subprocess.run(command, env=VARIABLES, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def oldest_pins():
    pins = []
    for requirement in map(
        Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ):
        (lowest,) = [bound.version for bound in requirement.specifier if bound.operator == ">="]
        pins.append(f"{requirement.name}=={lowest}")
    return pins


class Install:
    def __init__(self, folder, wheel, pins):
        python, self.program = folder / "bin" / "python", folder / "bin" / "moe2gguf"
        call(sys.executable, "-m", "venv", "--without-pip", folder)
        pip = (sys.executable, "-m", "pip", "--python", python)
        call(*pip, "install", "--no-compile", wheel, *pins)
        self.packages = {package["name"] for package in json.loads(call(*pip, "list", "--format=json"))}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.driver = subprocess.Popen([python, "-c", DRIVER], cwd=folder, env=VARIABLES, **pipes)

    def run(self, *arguments, code=0):
        print(json.dumps(list(map(str, arguments))), file=self.driver.stdin, flush=True)
        found, out, err = json.loads(self.driver.stdout.readline())
        assert found == code, out + err
        return err if code else out


@pytest.fixture(scope="module")
def installs(tmp_path_factory):
    root = tmp_path_factory.mktemp("installs")
    source = root / "source"
    for package in ("arch", "convert", "tokenizer"):
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", root, source)
    shutil.rmtree(source)
    (wheel,) = root.glob("*.whl")
    pins = {"newest": [], "oldest": oldest_pins()}
    with ThreadPoolExecutor() as pool:
        installs = dict(zip(pins, pool.map(lambda age: Install(root / age, wheel, pins[age]), pins), strict=True))
    yield installs
    for install in installs.values():
        install.driver.communicate()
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


@pytest.mark.parametrize("kind", FORMATS)
def test_every_tokenizer_format(kind, source, assert_same_bytes, tmp_path):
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
def test_every_float_format(dtype, outtype, assert_same_bytes, tmp_path):
    folder = RECIPES["deepseek-v3"].publish(tmp_path / "model", dtype, hidden_size=256, num_hidden_layers=2)
    assert_same_bytes(folder, "--outtype", outtype)


@pytest.mark.parametrize("name", SCHEMES)
def test_every_quantised_format(name, source, assert_same_bytes, tmp_path):
    if name.startswith(("gptq", "awq", "auto-round")) and not PRODUCERS.exists():
        pytest.skip("AutoGPTQ, AutoAWQ and AutoRound are absent; `make test` installs them")
    scheme = SCHEMES[name]

    def scheme_of(tensor):
        return scheme if "_proj" in tensor and tensor.endswith("weight") else None

    quantise_checkpoint(source, tmp_path / "model", tmp_path / "twin", scheme_of, scheme.config)
    assert_same_bytes(tmp_path / "model")


def test_mistrals_own_format(published, assert_same_bytes, tmp_path):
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
