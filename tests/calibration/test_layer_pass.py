"""What takes the time on a GPU is counted here: the bytes that are read, and the copies to the host."""

import json
import re
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch.utils._python_dispatch import TorchDispatchMode

from convert import UsageError, calibrate, evaluate, hf2gguf
from convert.cli.console import Display
from convert.containers.stored import LocalFile
from convert.layerwise import device
from fixtures.edit import editing_tensors
from fixtures.families import CALIBRATED, RECIPES
from tests.calibration.texts import CONTEXT, write_letters
from tests.support.activations import read_mean_squares
from tests.support.command import run
from tests.support.files import read_keys


class Stop(BaseException):
    pass


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(device, "CPU_BATCH_TOKENS", 2 * CONTEXT)


@pytest.fixture
def readings(model, monkeypatch):
    """Gives how many times each tensor's bytes have been read."""
    path, read_into = model / "model.safetensors", LocalFile.read_into
    times = np.zeros(path.stat().st_size)
    length = int.from_bytes(path.read_bytes()[:8], "little")
    header = json.loads(path.read_bytes()[8 : 8 + length])
    reads = []

    def counting(file, buffer, offset):
        if file.path == path:
            reads.append(slice(offset, offset + len(buffer)))
        read_into(file, buffer, offset)

    def by_tensor():
        for each in reads:
            times[each] += 1
        with safe_open(path, "pt") as file:
            return {name: np.median(times[8 + length :][slice(*header[name]["data_offsets"])]) for name in file.keys()}  # noqa: SIM118

    monkeypatch.setattr(LocalFile, "read_into", counting)
    return by_tensor


@pytest.mark.parametrize("state_bytes", [0, 10**9], ids=["in files", "in memory"])
@pytest.mark.parametrize("chunks", [4, 40])
def test_each_weight_is_read_once_with_its_checksum(
    chunks, state_bytes, model, readings, small_batches, tmp_path, monkeypatch
):
    monkeypatch.setattr(device, "CPU_STATE_BYTES", state_bytes)
    calibrate(model, write_letters(tmp_path / "text.txt", chunks * CONTEXT), tmp_path, context=CONTEXT)
    found = readings()
    assert sum(".experts." in name for name in found) == 2 * 12 * 3
    assert {times for name, times in found.items() if ".layers." in name} == {1}


@pytest.mark.parametrize("chunks", [4, 40])
def test_sensitivities_read_the_layers_once_each_way_and_the_head_once(
    chunks, model, readings, small_batches, tmp_path, monkeypatch
):
    monkeypatch.setattr("convert.layerwise.fisher.LOGITS_AT_ONCE", 6000)
    text = write_letters(tmp_path / "text.txt", chunks * CONTEXT)
    calibrate(model, text, tmp_path, context=CONTEXT, sensitivity=True)
    found = readings()
    assert max(times for name, times in found.items() if ".layers." in name) == 1 + 2
    assert found["lm_head.weight"] == 1 + 1  # the matrix needs its checksum


def test_evaluate_reads_the_head_once(model, text, small_batches, tmp_path, request):
    (path,) = hf2gguf(model, tmp_path, outtype="q8_0").paths
    readings = request.getfixturevalue("readings")
    evaluate(path, model, text, context=CONTEXT)
    assert readings()["lm_head.weight"] == 1


class Waits(TorchDispatchMode):
    """Counts the operations for which the host would wait for a GPU."""

    OPERATIONS = ("_local_scalar_dense", "nonzero", "_unique2", "bincount")

    def __init__(self, patch):
        super().__init__()
        self.count = 0
        for name in ("cpu", "tolist"):
            patch.setattr(torch.Tensor, name, self._counting(getattr(torch.Tensor, name)))

    def _counting(self, method):
        def counted(*arguments):
            self.count += 1
            return method(*arguments)

        return counted

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket.__name__ in self.OPERATIONS
        return func(*args, **(kwargs or {}))


def test_copies_to_the_host_grow_with_neither_the_tokens_of_a_batch_nor_the_experts(tmp_path, monkeypatch):
    def waits(experts, chunks):
        folder = RECIPES["glm-4.7-flash"].publish(tmp_path / f"{experts}-{chunks}", n_routed_experts=experts)
        with monkeypatch.context() as patch, Waits(patch) as counter:
            calibrate(folder, write_letters(folder / "text.txt", chunks * CONTEXT), context=CONTEXT)
        return counter.count

    assert waits(12, 4) == waits(12, 40) == waits(48, 4) < 3 * 30


@pytest.mark.parametrize("name", ["glm-4.7-flash", "gemma-4-sharing", "inkling-2-loop"])
def test_states_in_files_give_the_same_bytes(name, published, text, small_batches, tmp_path, monkeypatch):
    options = {"context": CONTEXT, "sensitivity": True}
    in_memory = calibrate(published(name), text, tmp_path / "memory.gguf", **options).path
    monkeypatch.setattr(device, "CPU_STATE_BYTES", 0)
    assert (
        calibrate(published(name), text, tmp_path / "files.gguf", **options).path.read_bytes() == in_memory.read_bytes()
    )


def stop_at(share):
    def progress(done, total):
        if done > share * total:
            raise Stop

    return progress


def test_large_states_are_saved_only_now_and_then_and_a_stop_goes_back_to_those(model, text, tmp_path, monkeypatch):
    whole, outfile = calibrate(model, text, tmp_path, context=CONTEXT).path, tmp_path / "out" / "imatrix.gguf"
    monkeypatch.setattr("convert.layerwise.journal._SAVED_BYTES_PER_SECOND", 0)

    def progress(done, total):
        if done == 8:  # the second layer is about to be committed
            monkeypatch.setattr("convert.layerwise.journal.ALWAYS_SAVED_BYTES", 0)
        stop_at(0.9)(done, total)

    with pytest.raises(Stop):
        calibrate(model, text, outfile, context=CONTEXT, progress=progress)
    left = sorted(path.name for path in outfile.parent.rglob("*.part"))
    result = calibrate(model, text, outfile, context=CONTEXT)

    assert left == ["states-0.part", "step-0.part", "step-1.part"]
    assert (result.notes[0], outfile.read_bytes()) == ("resuming after layer 1 of 3", whole.read_bytes())


def test_a_run_goes_on_in_the_batches_that_it_began_with(model, text, tmp_path, monkeypatch):
    """As on another device, or after an upgrade from records that name no batch, since theirs was one chunk."""
    outfile = tmp_path / "out" / "imatrix.gguf"
    with monkeypatch.context() as patch:
        patch.setattr(device, "CPU_BATCH_TOKENS", CONTEXT)
        whole = calibrate(model, text, tmp_path, context=CONTEXT).path
        with pytest.raises(Stop):
            calibrate(model, text, outfile, context=CONTEXT, progress=stop_at(0.5))
    (path,) = outfile.parent.rglob("step-*.part")
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    record = {key: value for key, value in json.loads(members["step.json"]).items() if key not in ("batch", "stamp")}
    with zipfile.ZipFile(path, "w") as file:
        for name, data in (members | {"step.json": json.dumps(record)}).items():
            file.writestr(name, data)

    result = calibrate(model, text, outfile, context=CONTEXT)

    assert result.notes[0] == "resuming after layer 1 of 3"
    found = read_mean_squares(outfile)
    for name, (means, _) in read_mean_squares(whole).items():
        np.testing.assert_allclose(found[name][0], means, rtol=1e-3, atol=1e-7, err_msg=name)


@pytest.fixture
def in_bf16(monkeypatch):
    """As for a large model, on any CPU."""
    usable_device = device.usable_device
    monkeypatch.setattr(
        "convert.layerwise.model.usable_device", lambda name: replace(usable_device(name), has_fast_bf16=True)
    )
    return lambda: monkeypatch.setattr("convert.layerwise.model.LEAST_WEIGHTS_FOR_BF16", 0)


@pytest.mark.parametrize("name", CALIBRATED)
def test_bf16_gives_about_what_f32_does(name, published, in_bf16, tmp_path):
    options = {"context": RECIPES[name].length, "sensitivity": True}
    text = write_letters(tmp_path / "text.txt", 2 * RECIPES[name].length)
    exact = calibrate(published(name), text, tmp_path / "f32.gguf", **options).path
    in_bf16()

    narrow = calibrate(published(name), text, tmp_path / "bf16.gguf", **options).path

    expected, found = read_mean_squares(exact), read_mean_squares(narrow)
    # Rounding may send a token to another expert, and here each has only a few. So all experts' tokens count together.
    errors = [
        np.abs(found[key][1] @ found[key][0] / (counts @ means + 1e-30) - 1).mean()
        for key, (means, counts) in expected.items()
        if len(counts) == len(means) and means.all()
    ]
    assert found.keys() == expected.keys()
    assert 0 < np.median(errors) < 0.02
    ratios = np.divide(*(read_keys(path)["moe2gguf.sensitivity.values"] for path in (narrow, exact)))
    assert np.median(np.abs(ratios - 1)) < 0.5  # in a random model, one token can have most of the gradient


def test_the_source_of_an_evaluation_never_runs_in_bf16(model, text, in_bf16, tmp_path):
    in_bf16()
    (path,) = hf2gguf(model, tmp_path, outtype="f32").paths
    assert evaluate(path, model, text, context=CONTEXT).files[0].kl_mean < 1e-6


def test_experts_that_have_been_erased_need_no_statistics(model, text, tmp_path):
    with editing_tensors(model) as tensors:
        for name in (name for name in tensors if ".2.mlp.experts." in name):
            tensors[name].zero_()
    result = hf2gguf(model, tmp_path, target_size="7bpw", calibrate=text, context=CONTEXT)
    assert not read_mean_squares(result.imatrix)["blk.2.ffn_down_exps.weight"][0].any()


def test_auto_takes_a_gpu_if_there_is_one(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    assert device.usable_device("auto").is_cpu
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xla"))
    with pytest.raises(UsageError, match="--device xla cannot be used"):
        device.usable_device("auto")


def test_a_run_and_its_dry_run_say_what_it_costs(model, text, tmp_path):
    arguments = (model, "--target-size", "7bpw", "--calibrate", text, "--context", CONTEXT, "--outfile", tmp_path)
    notes = [run(*arguments, *more).stderr for more in (["--dry-run"], [])]
    dry, real = (re.search("note: calibrating and .*", each)[0] for each in notes)
    assert "never reached" not in notes[0]  # nothing has been measured yet
    assert dry == real
    assert re.search(r"on 192 tokens takes roughly a minute or less on 1 thread, and [\d.]+ MB of scratch space", dry)


def test_each_wait_is_named(model, text, tmp_path, monkeypatch):
    """Here every change of activity counts as a long wait."""
    emit = Display.emit
    monkeypatch.setattr("convert.cli.console._LONGEST_SILENCE", 0)
    monkeypatch.setattr(Display, "emit", lambda display, record: (emit(display, record), display._refresh()))
    monkeypatch.setattr("tests.support.command.without_waits", str)

    shown = run(model, "--target-size", "7bpw", "--calibrate", text, "--context", CONTEXT, "--outfile", tmp_path).stderr

    for activity in (
        "preparing",
        "reading the text",
        r"calibrating, layer 2 of 3 +\d+%",
        "measuring sensitivities, the output head",
        "measuring sensitivities, back through layer 1 of 3",
        "choosing types",
    ):
        assert re.search(f"^working: {activity}", shown, re.MULTILINE), activity
