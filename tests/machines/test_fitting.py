"""--vram and --ram: the types fit the machine, and the command puts each tensor where it was counted."""

import json
import re
import shlex
import shutil
import socket
import time
from bisect import bisect_right
from collections import Counter
from contextlib import suppress
from itertools import accumulate
from math import prod
from pathlib import Path

import pytest
import requests
import torch

from convert import UsageError, gguf2gguf, hf2gguf, lora2gguf, model_info
from fixtures.adapters import write_adapter
from fixtures.edit import editing_json
from fixtures.families import RECIPES
from tests.calibration.texts import CONTEXT, write_letters
from tests.sources.test_published_sizes import write_published
from tests.support.command import USAGE, refusal, run
from tests.support.files import read_types
from tests.support.real import GRANITE, llama_program, real_model
from tests.support.waiting import WAIT_SECONDS, running_program

MIB = 2**20
SIZES = {"hidden_size": 256, "moe_intermediate_size": 256, "qk_rope_head_dim": 32, "num_hidden_layers": 6}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return RECIPES["deepseek-v3"].publish(tmp_path_factory.mktemp("wide") / "model", torch.bfloat16, **SIZES)


def machine_for(source, vram=(), ram=None):
    """Options that leave about so many MB in each memory, after the reserve that the manual states and the buffers."""
    fixed = model_info(source, ram="1G", ctx_size=256).fit.placement.memories[0].compute_buffer
    gpus = [int((512 * MIB + fixed + 1e6 * room) * 32 / 31) for room in vram]
    return {"vram": gpus, "ram": ram and int((256 * MIB + fixed + 1e6 * ram) * 16 / 15), "ctx_size": 256}


def bits_of(result, kind):
    tensors = [each for each in result.tensors if kind in each.name]
    return 8 * sum(each.size for each in tensors) / sum(prod(each.shape) for each in tensors)


def option(command, flag, default=None):
    words = shlex.split(command)
    return words[words.index(flag) + 1] if flag in words else default


def where_llama_cpp_puts(result, layers):
    """Bytes by GPU's number or "RAM", as llama.cpp's loader and --n-cpu-moe deal them out."""
    shares = [float(each) for each in option(result.run_command, "--tensor-split", "1").split(",")]
    ends, in_ram = (
        [each / sum(shares) for each in accumulate(shares)],
        int(option(result.run_command, "--n-cpu-moe", 0)),
    )
    found = Counter()
    for tensor in result.tensors:
        layer = int(match[1]) if (match := re.match(r"blk\.(\d+)", tensor.name)) else layers
        is_in_ram = tensor.name == "token_embd.weight" or ("_exps" in tensor.name and layer < in_ram)
        found["RAM" if is_in_ram else bisect_right(ends, layer / (layers + 1))] += tensor.size
    return found


@pytest.mark.parametrize("vram", [[4], [6], [3, 4], [2.5, 1.5, 3]], ids=str)
def test_experts_fill_the_gpus_and_then_the_ram(vram, source, tmp_path):
    result = hf2gguf(source, tmp_path, dry_run=True, **machine_for(source, vram, ram=4))

    *gpus, ram = memories = result.placement.memories
    real = where_llama_cpp_puts(result, SIZES["num_hidden_layers"])
    assert [real[each] for each in (*range(len(gpus)), "RAM")] == [each.weights + each.experts for each in memories]
    assert min(each.free for each in memories) >= 0
    assert ram.experts
    layer = max(each.size for each in result.tensors if "_exps" in each.name) * 3
    assert sum(each.free for each in memories) < len(memories) * layer


def test_a_small_gpu_limits_only_what_every_token_uses(source, tmp_path):
    result = hf2gguf(source, tmp_path, dry_run=True, **machine_for(source, [3.4], ram=40))

    gpu, ram = result.placement.memories
    routed, shared = (bits_of(result, kind) for kind in ("_exps", "_shexp"))
    assert 3 < shared < routed < 9  # a larger stack of experts would take more of the GPU for its copy
    assert gpu.experts == 0
    assert 0 <= gpu.free < 0.05 * gpu.weights
    assert ram.free > 0


def test_a_tied_embedding_shares_a_small_gpu_with_the_layers(tmp_path):
    sizes = SIZES | {"tie_word_embeddings": True, "vocab_size": 8192}
    tied = RECIPES["deepseek-v3"].publish(tmp_path / "model", torch.bfloat16, **sizes)
    result = hf2gguf(tied, dry_run=True, **machine_for(tied, [5.5], ram=40))
    assert bits_of(result, "token_embd") < 7
    assert bits_of(result, "_shexp") > 3.4


def test_a_model_that_fits_as_it_is_is_not_calibrated(source, tmp_path):
    result = hf2gguf(source, tmp_path, calibrate="builtin", **machine_for(source, [12], ram=40))
    assert (result.imatrix, {each.type for each in result.tensors}) == (None, {"BF16", "F32"})


def test_needless_bits_in_ram_draw_a_note(tmp_path):
    write_published("zai-org--GLM-4.7-Flash", "zai-org--GLM-4.7-Flash", tmp_path / "model")
    for ram, is_needless in (("128GiB", True), ("8GiB", False)):
        notes = model_info(tmp_path / "model", vram="24GiB", ram=ram).notes
        assert any("smaller and faster" in note for note in notes) == is_needless


@pytest.mark.parametrize("memory", [{"vram": [8]}, {"ram": 8}], ids=["vram", "ram"])
def test_either_alone_holds_the_whole_file(memory, source, tmp_path):
    result = hf2gguf(source, tmp_path, **machine_for(source, **memory))

    (only,) = result.placement.memories
    assert only.weights + only.experts == sum(each.size for each in result.tensors)
    assert 0 <= only.free < 0.02 * result.size
    assert ("--n-gpu-layers" in result.run_command, "--n-cpu-moe" in result.run_command) == ("vram" in memory, False)
    again = hf2gguf(source, tmp_path / "again.gguf", tensor_type_file=result.tensor_type_file)
    assert read_types(again.paths[0]) == read_types(result.paths[0])


def test_a_longer_context_leaves_less_for_the_weights(source, tmp_path):
    options = machine_for(source, ram=12)
    short, long = (hf2gguf(source, tmp_path, dry_run=True, **options | {"ctx_size": each}) for each in (256, 1024))
    assert short.size - long.size > long.placement.memories[0].cache - short.placement.memories[0].cache > 0
    assert short.paths != long.paths


def test_with_calibration_and_from_a_gguf_file(source, tmp_path):
    options, text = machine_for(source, [4], ram=2), write_letters(tmp_path / "text.txt", 4 * CONTEXT)
    result = hf2gguf(source, tmp_path, calibrate=text, context=CONTEXT, threads=1, **options)
    (whole,) = hf2gguf(source, tmp_path).paths
    again = gguf2gguf(whole, tmp_path / "again.gguf", imatrix=result.imatrix, **options)

    assert result.layer_errors
    for each in (result, again):
        fit = model_info(each.paths[0], **options).fit
        assert (fit.placement, fit.run_command) == (each.placement, each.run_command)
        assert fit.placement.fits


def test_info_tells_what_converting_will_give(source, tmp_path):
    options = machine_for(source, [5], ram=5)
    found = model_info(source, **options)

    assert found.fit.bits_per_weight == pytest.approx(hf2gguf(source, dry_run=True, **options).bits_per_weight, rel=0.1)
    assert {"q2_k", "q8_0"} & set(found.fit.outtypes) == {"q2_k"}
    tensors = hf2gguf(source, dry_run=True).tensors
    assert found.expert_bytes == sum(each.size for each in tensors if "_exps" in each.name)
    assert found.expert_bytes + found.other_bytes == sum(each.size for each in tensors)
    text = write_letters(tmp_path / "text.txt", 4 * CONTEXT)
    with pytest.raises(UsageError, match="smallest file takes") as refused:
        hf2gguf(source, tmp_path, target_size=1, calibrate=text, context=CONTEXT)
    smallest = int(re.search(r"takes ([\d,]+)", str(refused.value))[1].replace(",", ""))
    assert found.smallest_size == pytest.approx(
        smallest, abs=2000
    )  # it leaves out general.* and the keys of quantising


def test_info_says_where_nothing_fits(source):
    done = run(source, "--ram", "100MiB", command="info")
    assert done.returncode == 0
    assert "Even the smallest file does not fit" in done.stdout


def test_a_file_that_does_not_run_by_itself_has_no_fit(model):
    (path,) = hf2gguf(model, vocab_only=True).paths
    found = model_info(path, ram="1G")
    assert (found.fit, "runs by itself" in found.notes[-1]) == (None, True)


def test_the_default_context_is_one_that_the_file_is_exact_for(published, tmp_path):
    folder = shutil.copytree(published("mistral"), tmp_path / "model")
    with editing_json(folder / "config.json") as config:
        config["sliding_window"] = 64
    assert model_info(folder, ram="1G").fit.placement.context == hf2gguf(folder, ram="1G").placement.context == 64


def test_a_large_table_stays_on_the_disk_and_is_not_active(tmp_path):
    name, folder = "Qwen--Qwen3.8-Flash-Next", tmp_path / "model"
    write_published(name, name, folder)
    found = model_info(folder, vram="24GiB", ram="64GiB", ctx_size=32768)

    assert round(found.active_parameters / 1e9) == 7
    assert found.smallest_size < found.fit.placement.on_disk + found.expert_bytes / 16
    assert found.fit.placement.on_disk == pytest.approx(51.2e9 * 8.5 / 8, rel=0.01)
    assert 0.8 < (found.fit.size - found.fit.placement.on_disk) / (88 * 2**30) < 0.9


def test_there_is_room_for_the_projector(multimodal, tmp_path):
    folder = multimodal("qwen3.5").folder
    gpu, ram = hf2gguf(folder, tmp_path, vram="8G", ram="8G", dry_run=True).placement.memories
    assert gpu.projector > hf2gguf(folder, tmp_path, mmproj=True, dry_run=True).size > ram.projector == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--vram", "24"], "--vram 24 is only 24 bytes"),
        (["--ram", "3bpw"], "--ram 3bpw is not a size"),
        (["--ram", "1G", "--target-size", "1G"], "--target-size chooses the types, so it excludes --ram"),
        (["--vram", "1G", "--outtype", "q8_0"], "--vram chooses the types, so it excludes --outtype"),
        (["--ram", "1G", "--vocab-only"], "--ram is for a text model"),
        (["--ctx-size", "512"], "Add --vram, --ram or both"),
        (["--ram", "1G", "--ctx-size", "0"], "--ctx-size 0 is no number of tokens"),
        (["--vram", "500MiB", "--ram", "8G"], "does not fit --vram 500MiB --ram 8G: .* GPU is short of .* --ram alone"),
        (["--ram", "1G", "--ctx-size", "9000000"], "RAM is short of .* Lower --ctx-size"),
    ],
)
def test_refusals(options, words, model):
    assert re.search(words, refusal(model, *options, code=USAGE))


def test_every_conversion_ends_with_its_command(model, tmp_path):
    outfile = tmp_path / "it's $(here).gguf"
    last = run(model, "--outfile", outfile, "--split-max-tensors", 30).stdout.splitlines()[-1]
    result = json.loads(run(model, "--outfile", outfile, "--split-max-tensors", 30, "--json").stdout)
    assert shlex.split(last) == shlex.split(result["run_command"]) == ["llama-server", "--model", result["paths"][0]]


def test_the_commands_of_other_files(model, multimodal, published, tmp_path):
    write_adapter(model, tmp_path / "adapter", target_modules=["o_proj"])
    by_flag = {
        "--lora": lora2gguf(tmp_path / "adapter", model),
        "--mmproj": hf2gguf(multimodal("qwen3.5").folder, tmp_path, mmproj=True),
    }
    for flag, result in by_flag.items():
        assert option(result.run_command, flag) == str(result.paths[0])
    assert hf2gguf(model, vocab_only=True).run_command is None
    assert "--flash-attn on --parallel 1" in hf2gguf(published("minimax-m3"), tmp_path).run_command
    assert hf2gguf(published("minimax-m3"), tmp_path, ram="1G").run_command.count("--parallel") == 1


def test_ollama_gets_its_own_command_and_the_context(model, tmp_path):
    result = hf2gguf(model, tmp_path / "My Model+.gguf", target="ollama", ram="1G", ctx_size=128)
    assert shlex.split(result.run_command) == ["ollama", "create", "my-model", "--file", str(result.modelfile)]
    assert "\nPARAMETER num_ctx 128\n" in result.modelfile.read_text()


def test_the_real_server_answers_within_the_budget(tmp_path):
    budget, server = 1400 * MIB, llama_program("llama-server")
    result = hf2gguf(real_model(GRANITE), tmp_path, ram=budget, ctx_size=4096)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address, words = f"http://127.0.0.1:{port}", [server, *shlex.split(result.run_command)[1:]]
    question = "Some filler that is to be ignored. " * 8 + "What is the capital of France? Answer in one word."

    with running_program([*words, "--port", str(port), "--threads", "1", "--log-disable"]) as process:
        while process.poll() is None:
            with suppress(requests.ConnectionError):
                if requests.get(f"{address}/health", timeout=WAIT_SECONDS).ok:
                    break
            time.sleep(0.2)
        request = {"messages": [{"role": "user", "content": question}], "max_tokens": 12, "temperature": 0}
        reply = requests.post(f"{address}/v1/chat/completions", json=request, timeout=WAIT_SECONDS).json()
        peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])

    assert "Paris" in reply["choices"][0]["message"]["content"]
    assert 0.6 * budget < peak < budget
