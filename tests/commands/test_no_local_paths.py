"""No local path reaches a file that is meant for others."""

import pytest
import yaml

from convert import hf2gguf
from tests.support.files import read_keys

LOCAL = [
    "/home/alice/models/base",
    "/alice",
    "~/alice",
    "./alice",
    "../alice/base",
    r"C:\Users\alice\base",
    "D:/alice",
    r"\\server\alice",
    "file:///home/alice/base",
    "runs/alice/final",
    "alice/train.jsonl",
    "alice/checkpoint-500",
    "alice/nearby",
    "https://huggingface.co//home/alice/base",
]


def keys_with(model, card):
    (model / "README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n")
    (path,) = hf2gguf(model, model.parent, vocab_only=True).paths
    return {key: value for key, value in read_keys(path).items() if key.startswith("general.")}


@pytest.mark.parametrize("path", LOCAL)
def test_the_source_s_card(path, model):
    (model.parent / "alice" / "nearby").mkdir(parents=True)
    card = {
        "base_model": [path, "Qwen/Qwen3-30B-A3B"],
        "datasets": path,
        "tags": [f"base_model:adapter:{path}", "base_model:adapter:Qwen/Qwen3-30B-A3B", "lora"],
    }
    keys = keys_with(model, card)
    assert "alice" not in str(keys).lower()
    assert keys["general.base_model.0.repo_url"] == "https://huggingface.co/Qwen/Qwen3-30B-A3B"
    assert keys["general.tags"] == card["tags"][1:]


def test_any_other_field_of_it(model):
    path = "/home/alice/run"
    card = {"model_name": path, "license_link": path, "description": f"Trained in {path}.", "url": f"file://{path}"}
    assert "alice" not in str(keys_with(model, card | {"base_model": [{"name": "Base", "repo_url": path}]}))


def test_what_only_looks_like_a_path_stays(model):
    card = {
        "description": "Chat and/or code, 24/7 (in/out) / more, see https://example.org/a/b.",
        "license_link": "https://example.org/~lab/LICENSE",
        "datasets": ["wikitext", "https://huggingface.co/datasets/allenai/c4"],
    }
    keys = keys_with(model, card)
    assert (keys["general.description"], keys["general.license.link"]) == (card["description"], card["license_link"])
    assert keys["general.dataset.count"] == 2
