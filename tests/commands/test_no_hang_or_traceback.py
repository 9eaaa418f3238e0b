"""Inputs and surroundings that could hang a run, exhaust memory or end in a traceback. All run under caps."""

import json
import os
import re
import shutil

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from fixtures.adapters import write_adapter
from fixtures.edit import editing_tensors, load_tensors, save_tensors
from fixtures.families import RECIPES
from tests.support.capped import run_capped
from tests.support.command import IO_FAILURE, USAGE, convert, refusal, run
from tests.support.files import read_keys
from tests.support.real import ROOT
from tests.support.waiting import run_program


def conversion(model, *options):
    return "hf2gguf", model, "--outfile", model.parent / "capped.gguf", "--model-name", "Tiny", *options


def written(model):
    return (model.parent / "capped.gguf").read_bytes()


def nested_aliases(key, first="[x, x, x, x, x, x, x, x, x]"):
    levels = [f"a{level + 1}: &a{level + 1} [{', '.join([f'*a{level}'] * 9)}]" for level in range(12)]
    return "\n".join([f"a0: &a0 {first}", *levels, f"{key}: *a12"])


@pytest.mark.parametrize(
    "front_matter",
    [
        nested_aliases("base_model"),
        nested_aliases("datasets", "{name: x}"),
        f"long: &long {'x' * 100_000}\ntags: [{', '.join(['*long'] * 20_000)}]",
        'license: "\\U00110000"',
        'license: "\\UFFFFFFFF"',
        'license: "\\ud800"',
        "tags: &loop [*loop]",
    ],
    ids=["base_model", "datasets", "long", "past Unicode", "past an int", "surrogate", "loop"],
)
def test_hostile_front_matter_changes_nothing(front_matter, model):
    expected = convert(model, "--vocab-only").read_bytes()
    (model / "README.md").write_text(f"---\n{front_matter}\n---\n")
    assert run_capped(*conversion(model, "--vocab-only")).returncode == 0
    assert written(model) == expected


def test_ordinary_aliases_are_followed(model):
    (model / "README.md").write_text("---\nlanguage: &spoken [en, de]\ntags: *spoken\n---\n")
    assert read_keys(convert(model))["general.tags"] == ["en", "de"]


def test_a_kernel_cache_that_is_damaged_or_cannot_be_written(model, tmp_path):
    f16 = ("--outtype", "f16")  # copying BF16 needs no kernel
    expected, cache = convert(model, *f16).read_bytes(), tmp_path / "cache"

    def converts(**variables):
        done = run_capped(*conversion(model, *f16), env={"NUMBA_CACHE_DIR": str(cache), **variables})
        return done.returncode == 0 and written(model) == expected

    def sizes(pattern):
        return [path.stat().st_size for path in cache.rglob(pattern)]

    assert converts()
    for pattern, kept in ("*.nbi", 0), ("*.nbc", 100):
        for path in cache.rglob(pattern):
            os.truncate(path, kept)
        assert converts()
        assert min(sizes(pattern)) > kept  # mended, so that later runs need not compile

    # A full disk: the folder can be opened, but nothing that is written to it stays.
    shutil.rmtree(cache)
    (tmp_path / "sitecustomize.py").write_text(
        "import errno, os\n"
        "def replace(source, target, real=os.replace):\n"
        "    if str(target).endswith(('.nbi', '.nbc')):\n"
        "        raise OSError(errno.ENOSPC, 'No space left on device')\n"
        "    real(source, target)\n"
        "os.replace = replace\n"
    )
    assert converts(PYTHONPATH=os.pathsep.join([str(tmp_path), str(ROOT)]))
    assert sizes("*.nbi") == []


def write_one_tensor(path, type_, shape, data=None):
    """Without data the file is sparse."""
    writer = gguf.GGUFWriter(path, "unknown")
    block, block_bytes = gguf.GGML_QUANT_SIZES[type_]
    byte_shape = (*shape[:-1], shape[-1] // block * block_bytes)
    writer.add_tensor_info("odd.weight", byte_shape, np.dtype(np.uint8), int(np.prod(byte_shape)), type_)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % 32))
        file.write(data) if data else file.truncate(file.tell() + int(np.prod(byte_shape)))
    return path


def verdicts(path):
    checks = json.loads(run_capped("verify", path, "--json").stdout)["checks"]
    return {check["name"]: (check["status"], " ".join(check["details"])) for check in checks}


@pytest.mark.parametrize("value", [1.5, np.nan])
@pytest.mark.parametrize("type_", [Type.F64, Type.Q1_0], ids=lambda type_: type_.name)
def test_verify_on_rare_types(type_, value, tmp_path):
    data = np.full(256, value).tobytes() if type_ == Type.F64 else (np.float16(value).tobytes() + b"\x55" * 16) * 2
    status, _ = verdicts(write_one_tensor(tmp_path / "odd.gguf", type_, (2, 128), data))["finite values"]
    assert status == ("fail" if np.isnan(value) else "pass")


@pytest.mark.parametrize("type_", [Type.Q8_1, Type.Q8_K], ids=lambda type_: type_.name)
def test_verify_on_the_types_of_activations(type_, tmp_path):
    status, detail = verdicts(write_one_tensor(tmp_path / "odd.gguf", type_, (2, 256)))["structure"]
    assert (status, detail.startswith(f"odd.weight is {type_.name}")) == ("fail", True)


@pytest.mark.parametrize(
    ("type_", "shape"), [(Type.F16, (2, 2**28 + 1)), (Type.I8, (2**27, 2, 1))], ids=["long", "many"]
)
def test_verify_on_huge_shapes(type_, shape, tmp_path):
    status, detail = verdicts(write_one_tensor(tmp_path / "odd.gguf", type_, shape))["unwritten regions"]
    assert (status, detail.startswith("odd.weight is all zeros from row 0")) == ("fail", True)


def test_verify_decodes_one_bit_weights(tmp_path):
    from convert.containers.gguf_decoding import decode

    block = np.frombuffer(np.float16(0.5).tobytes() + bytes([0b00000110] + [0] * 14 + [0b10000000]), np.uint8)
    (values,) = decode(block[None], Type.Q1_0)
    assert (np.flatnonzero(values == 0.5).tolist(), np.sum(values == -0.5)) == ([1, 2, 127], 125)


@pytest.mark.parametrize("outtype", ["f16", "q4_k_m"])
def test_more_threads_than_cores(outtype, tmp_path):
    folder = RECIPES["llama"].publish(tmp_path / "model", num_hidden_layers=1, hidden_size=256, head_dim=16)
    tensors = load_tensors(folder)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):  # 80 full chunks
        tensors[name] = tensors[name].bfloat16().repeat(547, 1)
    save_tensors(folder, tensors)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 300 * 547}))
    expected = convert(folder, "--outtype", outtype).read_bytes()  # which also compiles the kernels
    assert run_capped(*conversion(folder, "--outtype", outtype, "--threads", 64)).returncode == 0
    assert written(folder) == expected


@pytest.mark.parametrize("trouble", ["closed", "full", "unread"])
def test_standard_streams_that_take_nothing(trouble, model):
    expected = convert(model).read_bytes()
    reading, writing = os.pipe()
    os.close(reading)
    with open("/dev/full", "wb") as full:  # noqa: PTH123
        stream = {"closed": None, "full": full, "unread": writing}[trouble]
        prepare = (lambda: os.closerange(0, 3)) if trouble == "closed" else (lambda: None)
        done = run_capped(*conversion(model, "--verbose"), stdout=stream, stderr=stream, prepare=prepare)
        refused = run_capped(*conversion(model / "nothing"), stdout=stream, stderr=stream, prepare=prepare)
    os.close(writing)
    assert (done.returncode, written(model), refused.returncode) == (0, expected, 3)


def test_a_result_that_cannot_be_printed_is_a_failure(model):
    with open("/dev/full", "wb") as full:  # noqa: PTH123
        done = run_capped(*conversion(model, "--json"), stdout=full)
    assert (done.returncode, written(model)) == (IO_FAILURE, convert(model).read_bytes())
    assert b"standard output could not be written (No space left on device)" in done.stderr


def test_a_tilde_after_an_equals_sign(model, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}")
    (tmp_path / "m.json").write_text('{"general.author": "Someone"}')
    options = ("--chat-template=~/t.jinja", "--metadata=~/m.json", "--vocab-only")
    assert run_capped(*conversion(model, *options), env={"HOME": str(tmp_path)}).returncode == 0
    keys = read_keys(tmp_path / "capped.gguf")
    assert (keys["tokenizer.chat_template"], keys["general.author"]) == ("{{ messages[0].content }}", "Someone")


def test_a_tilde_in_every_other_path(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    write_adapter(model, tmp_path / "a=b", target_modules=["o_proj"])
    (tmp_path / "imatrix").write_bytes(b"")
    assert "is damaged or no importance matrix" in refusal(model, "--imatrix=~/imatrix")
    for command, *arguments in (
        ("hf2gguf", "~/model", "--outfile=~/m.gguf", "--lora=~/a=b"),
        ("info", "~/m.gguf"),
        ("verify", "~/m.gguf", "--source=~/model", "--lora=~/a=b"),
        ("lora2gguf", "~/a=b", "--base=~/model", "--outfile=~/a.gguf"),
        ("lora-merge", "--adapter=~/a=b", "--output=~/merged"),
        ("release", "~/model", "--outdir=~/release", "--types=bf16"),
        ("experts", "fuse", "~/model", "~/fused"),
        ("hf2npz", "~/model", "--outfile=~/m.npz"),
    ):
        assert run(*arguments, command=command).returncode == 0, command
    assert not (tmp_path / "~").exists()


@pytest.mark.parametrize("value", ["NaN", "-Infinity", "1e300", '"warm"', "[1]"])
def test_a_sampling_default_that_is_no_number(value, model):
    (model / "generation_config.json").write_text(f'{{"temperature": {value}, "top_k": {value}, "top_p": 0.5}}')
    done = run_capped(*conversion(model, "--vocab-only"))
    sampling = {key: each for key, each in read_keys(model.parent / "capped.gguf").items() if "sampling" in key}
    assert sampling == {"general.sampling.top_p": 0.5}
    assert b"note: generation_config.json: temperature is" in done.stderr


def test_nan_in_the_metadata_file(model, tmp_path):
    (tmp_path / "m.json").write_text('{"general.sampling.temp": NaN}')
    assert "general.sampling.temp cannot be nan" in refusal(model, "--metadata", tmp_path / "m.json")


ODD_NAMES = {"latin-1": os.fsdecode(b"caf\xe9"), "controls": "a\x1b[2J\rb\nerror: forged"}


def assert_harmless(done):
    for text in (done.stdout, done.stderr):
        assert not re.search(r"[\x00-\x09\x0b-\x1f\ud800-\udfff]|^error: forged", text, re.MULTILINE), text


@pytest.mark.parametrize("name", ODD_NAMES.values(), ids=ODD_NAMES)
def test_odd_names_in_every_path(name, model, tmp_path):
    write_adapter(model, tmp_path / "adapter", target_modules=["o_proj"])
    home = tmp_path / name
    home.mkdir()
    source, adapter = model.rename(home / f"m{name}"), (tmp_path / "adapter").rename(home / f"a{name}")
    (source / "model.safetensors").rename(source / f"{name}.safetensors")
    (source / "adapter_config.json").write_text("{}")  # for a warning that names the folder
    (source / "model-1.txt").touch()
    (home / name).write_text("{{ messages[0].content }}")
    tuned = ("--lora", adapter, "--chat-template", home / name)
    for command, *arguments in (
        ("hf2gguf", source, *tuned),
        ("hf2gguf", source, "--outfile", home / f"{name}.gguf", "--verbose"),
        ("info", home / f"{name}.gguf"),
        ("verify", home / f"{name}.gguf", "--source", source),
        ("lora2gguf", adapter, "--base", source),
        ("lora-merge", "--adapter", adapter, "--output", home / f"merged{name}"),
        ("release", source, "--outdir", home / f"r{name}", "--types", "bf16", *tuned),
        ("experts", "fuse", source, home / f"fused{name}"),
        ("hf2npz", source, "--outfile", home / f"{name}.npz"),
    ):
        done = run(*arguments, command=command)
        assert done.returncode == 0, done.stderr
        assert_harmless(done)

    again = run(source, "--outdir", home / f"r{name}", "--types", "bf16", *tuned, command="release")
    assert again.stdout.startswith("kept ")
    shell = ["bash", "-c", f'hf() {{ printf %s "$3"; }}; {again.stdout.splitlines()[-1]}']
    assert run_program(shell, capture_output=True, check=True).stdout == os.fsencode(home / f"r{name}")


def test_a_name_that_is_not_utf8_in_a_real_process(model, tmp_path):
    path = tmp_path / f"{ODD_NAMES['latin-1']}.gguf"
    assert b"caf\\xe9.gguf" in run_capped("hf2gguf", model, "--outfile", path, "--vocab-only").stdout
    assert json.loads(run_capped("hf2gguf", model, "--outfile", path, "--dry-run", "--json").stdout)["paths"] == [
        str(path)
    ]
    assert "is not UTF-8" in refusal(model, "--model-name", ODD_NAMES["latin-1"], code=USAGE)


def test_control_characters_in_a_checkpoints_own_names(model):
    with editing_tensors(model) as tensors:
        tensors[ODD_NAMES["controls"]] = tensors["model.norm.weight"]
    for command in ("hf2gguf", "info"):
        done = run(model, command=command)
        assert "a\\x1b[2J\\rb" in done.stdout + done.stderr
        assert_harmless(done)
