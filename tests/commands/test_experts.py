"""`experts` keeps every byte, and transformers reads what it writes."""

import errno
import json

import numpy as np
import pytest
import torch

from convert import fileio
from fixtures.edit import editing_tensors, fuse_experts, load_tensors, stack_experts
from fixtures.quantised import SCHEMES, block_fp8, quantise_checkpoint
from tests.support.command import BAD_INPUT, IO_FAILURE, USAGE, convert, run
from tests.support.runtime import reference_logits, tokens


def rewrite(layout, source, output, *options):
    done = run(layout, source, output, *options, command="experts")
    assert done.returncode == 0, done.stderr
    return output


def exactly(tensors):
    return {
        name: (each.dtype, each.shape, each.reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, each in tensors.items()
    }


def quantised(model, scheme):
    folder = model.parent / "quantised"
    quantise_checkpoint(
        model, folder, model.parent / "twin", lambda name: scheme if "_proj" in name else None, scheme.config
    )
    return folder


@pytest.mark.parametrize(
    "scheme", [None, block_fp8((16, 40)), SCHEMES["fp8-channel"]], ids=["bf16", "block", "channel"]
)
def test_changing_the_layout_keeps_every_byte(scheme, model, tmp_path):
    source = quantised(model, scheme) if scheme else model
    original = load_tensors(source)

    stacked = rewrite("stack", source, tmp_path / "stacked", "--max-shard-size", "300K")
    fused = rewrite("fuse", stacked, tmp_path / "fused")
    split = rewrite("split", fused, tmp_path / "split")

    assert exactly(load_tensors(stacked)) == exactly(stack_experts(original))
    assert exactly(load_tensors(fused)) == exactly(fuse_experts(original))
    assert exactly(load_tensors(split)) == exactly(original)
    assert 100_000 < max(path.stat().st_size for path in stacked.iterdir()) <= 300_000
    assert (
        json.loads((stacked / "model.safetensors.index.json").read_text())["weight_map"].keys()
        == load_tensors(stacked).keys()
    )
    assert convert(stacked).read_bytes() == convert(source, name="source.gguf").read_bytes()


@pytest.mark.parametrize("family", ["glm-4.7-flash", "mixtral", "qwen3-moe", "deepseek-v4"])
def test_transformers_gives_the_same_logits(family, published, tmp_path):
    expected = reference_logits(published(family), tokens())
    fused = rewrite("fuse", published(family), tmp_path / "fused")
    assert (
        run("split", "--merge_hf_path", fused, "--split_hf_path", tmp_path / "split", command="experts").returncode == 0
    )
    for folder in (fused, tmp_path / "split"):
        # BLAS rounds by the alignment of the mapped file, so equal weights need not give equal bits.
        np.testing.assert_allclose(reference_logits(folder, tokens()), expected, atol=1e-5)


def test_granites_own_fused_names(published, tmp_path):
    split = rewrite("split", published("granite-moe"), tmp_path / "split")
    assert exactly(load_tensors(rewrite("fuse", split, tmp_path / "fused"))) == exactly(
        load_tensors(published("granite-moe"))
    )


@pytest.mark.parametrize("scheme", ["fp8-tensor", "fp8-128"])
def test_scales_that_cannot_be_fused_can_be_stacked(scheme, model, tmp_path):
    source = quantised(model, SCHEMES[scheme])
    done = run("fuse", source, tmp_path / "fused", command="experts")
    assert (done.returncode, "does not line up" in done.stderr) == (BAD_INPUT, True)
    split = rewrite("split", rewrite("stack", source, tmp_path / "stacked"), tmp_path / "split")
    assert exactly(load_tensors(split)) == exactly(load_tensors(source))


def test_bad_sources_and_outputs_are_refused(model, published, tmp_path):
    def refusal(code, source, output=tmp_path / "new"):
        done = run("stack", source, output, command="experts")
        assert (done.returncode, list(tmp_path.glob("new*"))) == (code, [])
        return done.stderr

    assert "not an empty folder" in refusal(USAGE, model, model)
    assert "no routed experts" in refusal(BAD_INPUT, published("llama"))
    assert "interleaved" in refusal(BAD_INPUT, published("gpt-oss"))
    with editing_tensors(model) as tensors:
        del tensors["model.layers.1.mlp.experts.11.up_proj.weight"]
    assert "experts.11.up_proj.weight is missing" in refusal(BAD_INPUT, model)
    with editing_tensors(model) as tensors:
        for projection in ("gate", "down"):
            del tensors[f"model.layers.1.mlp.experts.11.{projection}_proj.weight"]
    assert "has 11 experts, but config.json counts 12" in refusal(BAD_INPUT, model)


def test_the_folder_appears_whole_and_resumes(model, tmp_path, monkeypatch):
    write_at, writes = fileio.write_at, []

    def filling(*arguments):
        writes.append(write_at(*arguments))
        if len(writes) == 50:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(fileio, "write_at", filling)
    assert run("fuse", model, tmp_path / "fused", command="experts").returncode == IO_FAILURE
    assert not (tmp_path / "fused").exists()
    assert "resuming" in run("fuse", model, tmp_path / "fused", command="experts").stderr
    assert exactly(load_tensors(tmp_path / "fused")) == exactly(fuse_experts(load_tensors(model)))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fused", "model"]
