"""The command's options and output."""

import json
import os
import pty
import sys
from pathlib import Path

import gguf
import pytest
import torch

import convert as package
from fixtures.edit import editing_json, load_tensors, save_tensors
from tests.support.command import COMMAND, ENVIRONMENT, USAGE, convert, refusal, run
from tests.support.files import read_keys, read_raw_tensors, read_types
from tests.support.waiting import run_program

CARD = """---
license: mit
language: [en, no]
tags: [moe]
base_model: some-org/Base-Model-7B
---
# Text
"""


@pytest.mark.parametrize(("dtype", "type_"), [(torch.bfloat16, "BF16"), (torch.float16, "F16"), (torch.float32, "F16")])
def test_the_default_is_16_bit_with_small_tensors_in_f32(dtype, type_, model):
    save_tensors(model, {name: tensor.to(dtype) for name, tensor in load_tensors(model).items()})
    for name, found in read_types(convert(model)).items():
        assert found == ("F32" if any(part in name for part in ("norm", "gate_inp", "bias")) else type_), name


def test_q8_0_has_the_bytes_of_gguf(model):
    wide = {
        tensor.name: tensor.data
        for tensor in gguf.GGUFReader(convert(model, "--outtype", "f32", name="wide.gguf")).tensors
    }
    quantised = [
        tensor
        for tensor in gguf.GGUFReader(convert(model, "--outtype", "Q8_0")).tensors
        if tensor.tensor_type.name == "Q8_0"
    ]
    assert len(quantised) == 35
    for tensor in quantised:
        assert tensor.data.tobytes() == gguf.quants.quantize(wide[tensor.name], tensor.tensor_type).tobytes()


def test_the_same_bytes_at_any_thread_count_and_chunk_size(model, monkeypatch):
    expected = convert(model, "--outtype", "q8_0", "--threads", 1).read_bytes()
    monkeypatch.setattr("convert.write.pieces.PIECE_WEIGHTS", 3000)
    assert convert(model, "--outtype", "q8_0", "--threads", 7).read_bytes() == expected


def test_the_same_bytes_without_positioned_io(model, monkeypatch):
    expected = convert(model).read_bytes()
    for name in ("preadv", "pwrite", "posix_fallocate"):
        monkeypatch.delattr(os, name, raising=False)
    assert convert(model).read_bytes() == expected


def test_default_and_templated_paths(model, tmp_path):
    folder = model.rename(tmp_path / "Tiny-Chat-v1")

    def written(*options):
        (path,) = json.loads(run(folder, "--json", *options).stdout)["paths"]
        assert Path(path).is_file()
        return os.path.relpath(path, tmp_path)

    assert written() == "Tiny-Chat-v1/Tiny-12x1.0M-Chat-v1-BF16.gguf"
    assert written("--outfile", f"{tmp_path}/new/", "--vocab-only") == "new/Tiny-Chat-v1-vocab.gguf"
    assert written("--outfile", tmp_path / "a-{ftype}-{FTYPE}-{x}.gguf") == "a-bf16-BF16-{x}.gguf"


def test_general_keys_come_from_the_card_and_the_options(model, tmp_path):
    (model / "README.md").write_text(CARD)
    (model / "generation_config.json").write_text('{"temperature": 0.5, "top_k": null}')
    (tmp_path / "keys.json").write_text(
        '{"general.author": "A team", "general.license": "other", "general.name": "Lost"}'
    )
    keys = read_keys(convert(model, "--metadata", tmp_path / "keys.json"))
    expected = {
        "general.name": "Tiny",
        "general.author": "A team",
        "general.license": "other",
        "general.languages": ["en", "no"],
        "general.tags": ["moe"],
        "general.base_model.0.repo_url": "https://huggingface.co/some-org/Base-Model-7B",
        "general.sampling.temp": 0.5,
        "general.file_type": 32,
        "general.quantization_version": 2,
    }
    assert {key: keys[key] for key in expected} == expected


@pytest.mark.parametrize("text", ['{"general.autor": "x"}', '{"general.tags": 3}', '{"general.author": {}}', "[]"])
def test_a_bad_metadata_file(text, model, tmp_path):
    (tmp_path / "keys.json").write_text(text.replace("{}", '{"a": 1}'))
    assert "keys.json" in refusal(model, "--metadata", tmp_path / "keys.json")


def test_the_tokenizer_options_reach_the_file(model, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    keys = read_keys(convert(model, "--chat-template", tmp_path / "chat.jinja", "--tokenizer-pre", "qwen2"))
    assert (keys["tokenizer.chat_template"], keys["tokenizer.ggml.pre"]) == ("{{ messages }}", "qwen2")


def test_vocab_only_needs_no_weights(model):
    (model / "model.safetensors").unlink()
    path = convert(model, "--vocab-only")
    assert (len(read_keys(path)["tokenizer.ggml.tokens"]), read_raw_tensors(path)) == (300, {})


def test_a_dry_run_tells_the_exact_size_and_writes_nothing(model, tmp_path):
    done = run(model, "--dry-run", "--outfile", tmp_path / "new" / "out.gguf", "--model-name", "Tiny")
    assert not (tmp_path / "new").exists()
    assert "blk.*.ffn_down_exps.weight" in done.stdout
    assert "blk.2.ffn_down_exps.weight" in run(model, "--dry-run", "--verbose").stdout
    assert f"({convert(model).stat().st_size:,} bytes)" in done.stdout


def test_json_and_the_python_call_agree(model, tmp_path):
    printed = json.loads(run(model, "--json", "--outfile", tmp_path / "out.gguf").stdout)
    seen = []
    result = package.hf2gguf(str(model), tmp_path / "out.gguf", progress=lambda done, total: seen.append(done / total))

    assert printed.keys() >= {"paths", "size", "architecture", "outtype", "dry_run", "tensors", "warnings", "notes"}
    assert printed["paths"] == [str(path) for path in result.paths] == [str(tmp_path / "out.gguf")]
    assert printed["size"] == result.size == result.paths[0].stat().st_size
    assert {each["name"]: each["type"] for each in printed["tensors"]} == read_types(result.paths[0])
    assert (seen[0], seen[-1]) == (0, 1)


def test_warnings_are_lines_and_strict_refuses_them(model):
    with editing_json(model / "config.json") as config:
        config["rope_scaling"] = {"type": "yarn", "factor": 2, "beta_fast": 1}
    assert "beta_fast" in refusal(model, "--strict")
    done = run(model)
    assert done.returncode == 0
    assert any(line.startswith("warning: rope_scaling.beta_fast") for line in done.stderr.splitlines())


def test_supported_models_and_verbose(model):
    assert "Glm4MoeLiteForCausalLM" in run("--print-supported-models").stdout.split()
    assert "blk.0.attn_k_b.weight BF16 [3, 128, 64]" in run(model, "--verbose").stderr


def test_flags_of_llama_cpps_converter(model):
    assert (
        convert(model, "--use-temp-file", "--no-lazy", "--no-mtp").read_bytes() == convert(model, name="b").read_bytes()
    )
    for options in (["--bigendian"], ["--fuse-qkv=x"], ["--outtype", "tq9_0"]):
        assert f"{' '.join(options).split('=')[0]} is not supported" in refusal(model, *options, code=USAGE)


@pytest.mark.parametrize(
    "options",
    [
        ["--threads", 0],
        ["--metadata", "none.json"],
        ["--chat-template", "none"],
        ["--split-max-size", "big"],
        ["--mtp", "--no-mtp"],
    ],
)
def test_a_usage_error_names_the_option(options, model):
    assert options[0] in refusal(model, *options, code=USAGE)


def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(model):
    plain = run(model).stderr
    assert "100%" in plain
    assert "B/s" in plain
    assert not set(plain) & {"\r", "\x1b"}
    ours, theirs = pty.openpty()
    run_program([*COMMAND, model], env=ENVIRONMENT | {"TERM": "xterm"}, stderr=theirs, check=True)
    os.set_blocking(ours, False)
    shown = os.read(ours, 2**16).decode()
    os.close(ours)
    os.close(theirs)
    assert "━" in shown


def test_a_conversion_imports_neither_torch_nor_transformers(model):
    program = "import sys, convert; convert.hf2gguf(sys.argv[1]); print({'torch', 'transformers'} & set(sys.modules))"
    done = run_program(
        [sys.executable, "-c", program, model], env=ENVIRONMENT, capture_output=True, text=True, check=True
    )
    assert done.stdout == "set()\n"


def test_a_name_that_llama_cpp_acts_on(model):
    assert "choose another with --model-name" in refusal(model, "--model-name", "Phi-3 distilled", "--strict")


@pytest.mark.parametrize(("target", "rules"), [("compat", "tekken-num3"), ("ollama", "youtu")])
def test_split_rules_that_a_target_lacks(target, rules, model):
    assert f"lacks the split rules `{rules}`" in refusal(model, "--target", target, "--tokenizer-pre", rules)
