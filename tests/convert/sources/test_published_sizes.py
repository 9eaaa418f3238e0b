"""The largest published checkpoints plan, from their headers, with every tensor accounted for."""

import json
import re
from math import prod

import pytest

from convert import fileio, hf2gguf
from fixtures.listed import write_listed_checkpoint
from tests.support.real import real_file

# Tensor list, config, and what is no part of the main text model.
MODELS = [
    ("zai-org--GLM-4.7-Flash", "zai-org--GLM-4.7-Flash", r"model\.layers\.47\."),
    ("deepseek-ai--DeepSeek-V3", "deepseek-ai--DeepSeek-V3", r"model\.layers\.61\."),
    ("moonshotai--Kimi-K2.5", "moonshotai--Kimi-K2.5", "vision_tower|mm_projector"),
    ("moonshotai--Kimi-Linear-48B-A3B-Instruct", "moonshotai--Kimi-Linear-48B-A3B-Base", "$"),
    ("Qwen--Qwen3-32B-AWQ", "Qwen--Qwen3-32B-AWQ", "$"),
]


@pytest.mark.parametrize(("listing", "config", "left_out"), MODELS, ids=[model[0] for model in MODELS])
def test_dry_run(listing, config, left_out, tmp_path, monkeypatch):
    folder = tmp_path / "model"
    write_listed_checkpoint(real_file(f"tensors/{listing}.json"), real_file(f"configs/{config}/config.json"), folder)
    weights = header_bytes = 0
    for shard in folder.glob("*.safetensors"):
        with shard.open("rb") as file:
            header = file.read(int.from_bytes(file.read(8), "little"))
        header_bytes += 64 + len(header)
        for name, entry in json.loads(header).items():
            if not re.match(left_out, name) and not re.search("__|_scale|_shape|qzeros|scales", name):
                weights += prod(entry["shape"]) * (8 if entry["dtype"] == "I32" else 1)
    read, read_at = [], fileio.read_at
    monkeypatch.setattr(fileio, "read_at", lambda *arguments: read.append(read_at(*arguments)) or read[-1])

    result = hf2gguf(folder, dry_run=True)

    assert sum(prod(tensor.shape) for tensor in result.tensors) == weights
    assert 0 < sum(read) <= header_bytes
    assert not result.warnings
