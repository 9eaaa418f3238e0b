"""How many requests and bytes `--remote` takes, with spans that are as small beside the tensors as real ones are."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from convert.sources.hub.spool import Spool
from fixtures.edit import fuse_experts, load_tensors, save_tensors
from fixtures.families import RECIPES
from fixtures.hub_layouts import write_as_published
from fixtures.quantised import SCHEMES, quantise_checkpoint
from tests.support.capped import run_capped
from tests.support.command import convert, run
from tests.support.hub import REPO, as_the_hub, environment_for, from_hub, serving

SPAN = 2**16  # eight of the experts' matrices
SHARDS = 2
LAYERS = 5


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"moe_intermediate_size": 64, "qk_rope_head_dim": 32, "num_hidden_layers": LAYERS, "n_routed_experts": 32}
    return RECIPES["deepseek-v3"].publish(tmp_path_factory.mktemp("source") / "model", torch.bfloat16, **sizes)


@pytest.fixture
def serve(source, tmp_path, monkeypatch):
    monkeypatch.setattr("convert.sources.hub.spool.SPAN_BYTES", SPAN)

    def serve(kind="bf16"):
        folder = tmp_path / "model"
        if kind not in ("bf16", "fused"):
            scheme = SCHEMES[kind]
            quantise_checkpoint(
                source, folder, tmp_path / "twin", lambda name: scheme if ".experts." in name else None, scheme.config
            )
        else:
            shutil.copytree(source, folder)
        tensors = load_tensors(folder)
        save_tensors(folder, fuse_experts(tensors) if kind == "fused" else tensors, SHARDS)
        return as_the_hub(folder, monkeypatch)

    return serve


def assert_read_once_in_spans(hub):
    size = sum(path.stat().st_size for path in hub.shards())
    assert hub.served <= 1.1 * size
    assert hub.reads - 2 * SHARDS <= 3 * size / SPAN  # as 100 a GB are to real spans


@pytest.mark.parametrize("kind", ["bf16", "fused", "fp8-ragged", "int4-asymmetric", "nf4-double"])
def test_each_byte_is_fetched_once(kind, serve):
    with serve(kind) as hub:
        done, path = from_hub(hub, "--remote", "--threads", 8)
    assert done.returncode == 0, done.stderr
    assert path.read_bytes() == convert(hub.folder).read_bytes()
    assert_read_once_in_spans(hub)


def test_a_release_fetches_once_for_all_types(serve, tmp_path):
    with serve("int4") as hub:
        done = run(REPO, "--remote", "--outdir", tmp_path / "out", "--types", "bf16,q8_0,auto", command="release")
    assert done.returncode == 0, done.stderr
    assert_read_once_in_spans(hub)


def test_the_temporary_file_holds_about_a_layer(serve, monkeypatch):
    ends, append = [0], Spool._append
    monkeypatch.setattr(
        Spool, "_append", lambda self, slot, piece: (ends.append(slot.offset), append(self, slot, piece))
    )
    with serve() as hub:
        from_hub(hub, "--remote", "--threads", 1)
    assert 0 < max(ends) < 0.6 * hub.served


@pytest.mark.parametrize("spans", [0, 3])
def test_a_disk_with_room_for_little_but_the_output(spans, serve, monkeypatch):
    with serve() as hub:
        expected = convert(hub.folder).read_bytes()
        usage = SimpleNamespace(free=len(expected) + spans * SPAN)
        monkeypatch.setattr("shutil.disk_usage", lambda folder: usage)
        monkeypatch.setattr("convert.write.read_ahead._DISK_RESERVE", 0)
        done, path = from_hub(hub, "--remote")
    assert "takes many more requests" in done.stderr
    assert path.read_bytes() == expected


def test_real_sizes_within_the_limits_on_requests_and_memory(tmp_path):
    sizes = {"hidden_size": 512, "num_hidden_layers": 2, "moe_intermediate_size": 1024}
    # Compiling the kernels takes memory of its own, once.
    convert(write_as_published("fp8", tmp_path / "few", n_routed_experts=4, **sizes), "--outtype", "q8_0")
    folder = write_as_published("fp8", tmp_path / "model", 3 * 10**8, n_routed_experts=192, **sizes)
    with serving(folder) as hub:
        options = ["--remote", "--outtype", "q8_0", "--outfile", tmp_path / "out.gguf"]
        done = run_capped("hf2gguf", REPO, *options, env=environment_for(hub))
    assert done.returncode == 0, done.stderr
    size = sum(path.stat().st_size for path in hub.shards())
    assert len(hub.requests) <= 100 * size / 1e9
    assert hub.served <= 1.05 * size
