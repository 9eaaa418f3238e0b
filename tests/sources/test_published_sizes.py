"""The largest published checkpoints plan, from their headers, with every tensor accounted for."""

import json
import re
from math import prod

import numpy as np
import pytest

from convert import fileio, hf2gguf
from fixtures.listed import write_listed_checkpoint
from tests.support.real import real_file

HASH_CONSTANTS = r".*\.(layer_multipliers|ngram_heads_)"  # these become keys of the header
# Tensor list, config, and what is no part of the main text model.
MODELS = [
    ("zai-org--GLM-4.7-Flash", "zai-org--GLM-4.7-Flash", r"model\.layers\.47\."),
    ("deepseek-ai--DeepSeek-V3", "deepseek-ai--DeepSeek-V3", r"model\.layers\.61\."),
    ("moonshotai--Kimi-K2.5", "moonshotai--Kimi-K2.5", "vision_tower|mm_projector"),
    ("moonshotai--Kimi-Linear-48B-A3B-Instruct", "moonshotai--Kimi-Linear-48B-A3B-Base", "$"),
    ("Qwen--Qwen3-32B-AWQ", "Qwen--Qwen3-32B-AWQ", "$"),
    ("Qwen--Qwen3.8-Flash-Next", "Qwen--Qwen3.8-Flash-Next", HASH_CONSTANTS),
    ("deepseek-ai--DeepSeek-V4-Flash-0731", "deepseek-ai--DeepSeek-V4-Flash-0731", r"mtp\."),
    ("google--gemma-4-31B-it", "google--gemma-4-31B-it", r"model\.(vision_tower|embed_vision)"),
    ("openai--gpt-oss-20b", "openai--gpt-oss-20b", "$"),
    ("zai-org--GLM-5.3-Flash", "zai-org--GLM-5.3-Flash", r".*\.layers\.45\."),
]
WEIGHTS_PER_ITEM = {"I32": 8, "U8": 2, "I8": 2}  # these all hold 4 bits
SIDE_TENSORS = r"__|(?<!attn)(?<!ffn)(?<!head)_scale|\.scale$|_shape|qzeros|scales"


def fill_with_indices(shard, offset, entry):
    """These tables are read and checked, so they cannot stay holes. Returns their size."""
    values = (np.arange(prod(entry["shape"])) % 16 + 1).astype(f"int{entry['dtype'][1:]}")
    with shard.open("r+b") as file:
        file.seek(offset)
        return file.write(values)


def write_published(listing, config, folder, left_out="$"):
    """Returns the number of its weights, and the bytes of its headers and tables."""
    write_listed_checkpoint(real_file(f"tensors/{listing}.json"), real_file(f"configs/{config}/config.json"), folder)
    weights = header_bytes = 0
    for shard in folder.glob("*.safetensors"):
        with shard.open("rb") as file:
            header = file.read(int.from_bytes(file.read(8), "little"))
        header_bytes += 64 + len(header)
        for name, entry in json.loads(header).items():
            if re.search(f"{HASH_CONSTANTS}|tid2eid", name):
                header_bytes += fill_with_indices(shard, 8 + len(header) + entry["data_offsets"][0], entry)
            if not re.match(left_out, name) and not re.search(SIDE_TENSORS, name):
                weights += prod(entry["shape"]) * WEIGHTS_PER_ITEM.get(entry["dtype"], 1)
    return weights, header_bytes


@pytest.mark.parametrize(("listing", "config", "left_out"), MODELS, ids=[model[0] for model in MODELS])
def test_a_dry_run_plans_from_the_headers_alone(listing, config, left_out, tmp_path, monkeypatch):
    folder = tmp_path / "model"
    weights, header_bytes = write_published(listing, config, folder, left_out)
    read, read_at = [], fileio.read_at
    monkeypatch.setattr(fileio, "read_at", lambda *arguments: read.append(read_at(*arguments)) or read[-1])

    result = hf2gguf(folder, dry_run=True)

    assert sum(prod(tensor.shape) for tensor in result.tensors if tensor.name != "rope_freqs.weight") == weights
    assert 0 < sum(read) <= header_bytes
    assert all("truncate is false" in warning and "gpt-oss" in config for warning in result.warnings)
