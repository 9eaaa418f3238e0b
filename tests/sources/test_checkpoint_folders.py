"""A checkpoint as people keep it gives the bytes of a tidy one."""

import json
import os
import resource
import shutil

import pytest
import torch

from convert import hf2gguf
from fixtures.edit import editing_json, load_tensors, save_file, save_tensors
from fixtures.families import RECIPES
from tests.support.command import convert, run, run_process

INDEX = "model.safetensors.index.json"


def leftover_weights(folder):
    stale = {name: tensor + 1 for name, tensor in load_tensors(folder).items()}
    for name in ("consolidated", "model-00001-of-00002"):
        save_file(stale, folder / f"{name}.safetensors")
    torch.save(stale, folder / "pytorch_model.bin")
    (folder / "._model-00001-of-00003.safetensors").write_bytes(b"\0")


def no_index(folder):
    (folder / INDEX).unlink()
    save_file({"lora_A": torch.ones(2)}, folder / "adapter_model.safetensors")
    save_file({"tok_embeddings.weight": torch.ones(2)}, folder / "consolidated.safetensors")


def leftover_index(folder):
    index = (folder / INDEX).read_text()
    save_tensors(folder, load_tensors(folder))
    (folder / INDEX).write_text(index)


def saved_on_windows(folder):
    for file in folder.glob("*.json"):
        text = json.dumps(json.loads(file.read_text()), indent=1, ensure_ascii=False)
        file.write_text(text, encoding="utf-8-sig", newline="\r\n")


def loose_numbers(folder):
    with editing_json(folder / "config.json") as config:
        config |= {key: float(value) for key, value in config.items() if type(value) is int}
        config["time_step_limit"] = [0, float("inf")]
        config |= dict.fromkeys(
            [
                "rope_scaling",
                "quantization_config",
                "head_dim",
                "hidden_act",
                "tie_word_embeddings",
                "pad_token_id",
                "text_config",
            ]
        )


def card(contents):
    return lambda folder: (folder / "README.md").write_bytes(contents)


@pytest.mark.parametrize(
    "change",
    [
        leftover_weights,
        no_index,
        leftover_index,
        saved_on_windows,
        loose_numbers,
        card(b"---\nlicense: [unclosed\n---\n"),
        card(b"---\n- a list\n---\n\xff\xfe"),
        card(b"---\ntags: {a: b}\nlicense: {a: b}\nlanguage: [[x]]\n---\n"),
        card(b"---\n" + b"[" * 5000 + b"\n---\n"),
    ],
)
def test_an_untidy_folder_gives_the_same_bytes(change, model):
    save_tensors(model, load_tensors(model), shards=3)
    expected = convert(model).read_bytes()
    change(model)
    assert convert(model).read_bytes() == expected


@pytest.mark.parametrize("name", ["my modèle 模型 [v2] {ftype}", os.fsdecode(b"latin-\xe9")])
def test_an_awkward_path_gives_the_same_bytes(name, model, tmp_path):
    expected = convert(model).read_bytes()
    folder = shutil.copytree(model, tmp_path / name)
    assert convert(folder, name="résultat final.gguf").read_bytes() == expected
    assert run(folder).returncode == 0
    assert len(list(folder.glob("*.gguf"))) == 1


def test_a_read_only_source(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = set(model.iterdir())
    model.chmod(0o555)
    done = run(model)
    model.chmod(0o755)
    assert "is read-only" in done.stderr
    assert (set(model.iterdir()), len(list(tmp_path.glob("*.gguf")))) == (before, 1)


def test_hundreds_of_shards_and_splits_with_few_open_files(tmp_path):
    folder = RECIPES["glm-4.7-flash"].publish(tmp_path / "model", num_hidden_layers=17)
    expected = [path.read_bytes() for path in split_into(tmp_path / "expected", folder, run)]
    save_tensors(folder, load_tensors(folder), shards=400)

    def limited(*arguments):
        return run_process(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)))

    assert len(expected) > 256
    assert [path.read_bytes() for path in split_into(tmp_path / "limited", folder, limited)] == expected


def split_into(output, folder, runner):
    done = runner(folder, "--outfile", output / "out.gguf", "--split-max-tensors", 1, "--threads", 32)
    assert done.returncode == 0, done.stderr
    return sorted(output.iterdir())


def test_a_stray_safetensors_file_does_not_hide_pytorch_weights(model):
    expected, tensors = convert(model).read_bytes(), load_tensors(model)
    torch.save(tensors, model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    save_file({name: tensor + 1 for name, tensor in tensors.items()}, model / "old.safetensors")
    assert convert(model).read_bytes() == expected


def test_an_adapters_config_without_its_weights_draws_a_warning(model):
    (model / "adapter_config.json").write_text("{}")
    assert "but no adapter_model.safetensors" in hf2gguf(model, dry_run=True).warnings[0]


def test_a_tilde_that_names_no_home():
    assert "no such folder" in run("~nobody-at-all/model").stderr
