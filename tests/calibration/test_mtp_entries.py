"""The MTP module's entries in an importance matrix."""

import re
import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from convert import StorageError, calibrate, hf2gguf
from convert.layerwise.mtp import ModulePass
from convert.layerwise.reading import WeightReader
from convert.pipeline.calibrator import Calibrator
from convert.pipeline.conversion import Conversion
from fixtures.edit import add_mtp_layer, editing_tensors, load_tensors
from fixtures.families import RECIPES
from tests.calibration.test_families import assert_same_entries
from tests.calibration.texts import CONTEXT, chunks_of, write_letters
from tests.families.test_mtp import FAMILIES, add_qwen_module, depth, is_qwen
from tests.families.test_mtp_hyper_connections import EAGER, QWEN, fuse_experts, noise
from tests.support.activations import mean_squares_in_llama_cpp, read_mean_squares
from tests.support.files import read_keys, read_tensors
from tests.support.hub import REPO, as_the_hub

KEY = "moe2gguf.calibration."
MODULE = "model.layers.3."  # of deepseek-v3


def add_glm_5_3_module(tensors):
    prefix = "model.language_model.layers"
    copied = [name for name in tensors if name.startswith(f"{prefix}.1.") and ".hc_" not in name]
    tensors |= {name.replace(".1.", ".3.", 1): -tensors[name] for name in copied}
    # So small that the epsilon of the norm behind it tells one stream from the sum of several.
    around = {"enorm": 1 + noise(1, 96), "hnorm": 1 + noise(2, 96), "eh_proj": noise(3, 96, 192) / 100}
    tensors |= {f"{prefix}.3.{name}.weight": value for name, value in around.items()}


def add_deepseek_v4_module(tensors):
    own = {name.removeprefix("layers.2."): -value for name, value in tensors.items() if name.startswith("layers.2.")}
    own = {name: value for name, value in own.items() if not re.search("compressor|indexer", name)}
    own |= {name: value for name, value in tensors.items() if name.startswith(("hc_head", "norm."))}
    own |= {"e_proj.weight": noise(1, 96, 96), "h_proj.weight": noise(2, 96, 96)}
    own |= {"enorm.weight": 1 + noise(3, 96), "hnorm.weight": 1 + noise(4, 96)}
    tensors |= {f"mtp.0.{name}": value for name, value in own.items()}


def add_qwen4_module(tensors):
    for name in [name for name in tensors if ".layers.1." in name or "hyper_connection_mixer" in name]:
        tensors[name.replace("model.language_model", "mtp").replace("layers.1", "layers.0")] = -tensors[name]
    fuse_experts(tensors, "mtp.layers.0.mlp.experts")
    tensors |= {"mtp.fc_embedding.weight": noise(1, 128, 128), "mtp.fc_hidden.weight": noise(2, 128, 128)}
    tensors |= {"mtp.pre_fc_norm_embedding.weight": noise(3, 128), "mtp.pre_fc_norm_hidden.weight": noise(4, 384)}


OWN_WAYS = {"glm-5.3-flash": add_glm_5_3_module, "deepseek-v4": add_deepseek_v4_module, QWEN: add_qwen4_module}


def with_module(name, published, tmp_path):
    folder = shutil.copytree(published(name), tmp_path / "model")
    with editing_tensors(folder) as tensors:
        if name in OWN_WAYS or is_qwen(name):
            OWN_WAYS.get(name, add_qwen_module)(tensors)
        else:
            add_mtp_layer(tensors, depth(name))
    return folder


@pytest.fixture
def folder(published, tmp_path):
    return with_module("deepseek-v3", published, tmp_path)


@torch.no_grad()
def states_for_the_module(name, folder, chunks):
    """llama.cpp's `t_h_nextn`, from the whole model in transformers."""
    decoder = RECIPES[name].model_class.from_pretrained(folder, dtype=torch.float32, **EAGER).get_decoder()
    streams = []
    decoder.layers[-1].register_forward_hook(lambda *arguments: streams.append(arguments[-1]))
    normalised = decoder(torch.tensor(chunks), use_cache=False).last_hidden_state
    return streams[0].flatten(2) if name in ("deepseek-v4", QWEN) else normalised


def of_module(entries, layer=3):
    return {name: entry for name, entry in entries.items() if name.startswith(f"blk.{layer}.")}


@pytest.mark.parametrize("name", [*FAMILIES, *OWN_WAYS])
def test_they_are_what_the_draft_of_llama_cpp_multiplies_by(name, published, tmp_path, monkeypatch):
    folder, text = with_module(name, published, tmp_path), write_letters(tmp_path / "text.txt", 3 * CONTEXT)
    monkeypatch.setattr("convert.layerwise.device.CPU_BATCH_TOKENS", 2 * CONTEXT)
    monkeypatch.setattr("convert.layerwise.device.CPU_STATE_BYTES", 0)
    conversion = Conversion.of({"calibrate": [text], "context": CONTEXT}, 1, None)
    calibrator, path = Calibrator(conversion, conversion.open_checkpoint(folder)), tmp_path / "matrix.gguf"
    rehearsed = calibrator.expected(path)

    measured = calibrator.run(path, None, with_sensitivities=False)

    assert not [note for note in conversion.remarks.notes if "MTP" in note]
    sizes = {key: entry.size for key, entry in measured.entries.items() if "gate_inp_shexp" not in key}  # a vector
    assert sizes == {key: entry.size for key, entry in rehearsed.entries.items()}
    (draft,), chunks = hf2gguf(folder, tmp_path, outtype="f32", mtp="only").paths, chunks_of(text, folder)
    states = states_for_the_module(name, published(name), chunks)
    theirs = mean_squares_in_llama_cpp(draft, chunks[:, 1:], states[:, :-1])
    theirs = {key: entry for key, entry in theirs.items() if "_head" not in key}
    ours = of_module(read_mean_squares(path), calibrator.runnable.family.config.num_hidden_layers)
    assert any("eh_proj" in key for key in ours)
    assert_same_entries({key: entry for key, entry in ours.items() if key in theirs or "indexer" not in key}, theirs)


def test_a_module_of_glm_5_needs_no_indexer(published, text, tmp_path):
    folder = with_module("glm-5", published, tmp_path)
    layer = depth("glm-5")
    with editing_tensors(folder) as tensors:
        first = [name for name in tensors if name.startswith("model.layers.0.self_attn.indexer.")]
        indexer = {name.replace(".0.", f".{layer}."): -tensors[name] for name in first}
        tensors |= indexer
    with_it = of_module(read_mean_squares(calibrate(folder, text, tmp_path / "a.gguf", context=CONTEXT).path), layer)
    with editing_tensors(folder) as tensors:
        for name in indexer:
            del tensors[name]

    without = of_module(read_mean_squares(calibrate(folder, text, tmp_path / "b.gguf", context=CONTEXT).path), layer)

    assert len(without) < len(with_it)
    assert_same_entries(without, {name: entry for name, entry in with_it.items() if "indexer" not in name})


def test_the_rest_of_the_matrix_is_as_without_a_module(folder, published, text, tmp_path):
    with_it, without = (
        calibrate(source, text, tmp_path / f"{number}.gguf", context=CONTEXT).path
        for number, source in enumerate((folder, published("deepseek-v3")))
    )

    keys, plain_keys, tensors = read_keys(with_it), read_keys(without), read_tensors(with_it)
    assert keys.keys() - plain_keys.keys() == {"imatrix.n_layer_nextn", f"{KEY}mtp"}
    assert [keys[KEY + key] for key in ("fingerprint", "weights")] == [
        plain_keys[KEY + key] for key in ("fingerprint", "weights")
    ]
    for name, values in read_tensors(without).items():
        np.testing.assert_array_equal(tensors[name], values)
    assert calibrate(folder, text, without, context=CONTEXT).notes[0].startswith("kept")


def test_a_matrix_is_kept_until_the_module_changes(folder, text, tmp_path):
    def is_kept():
        return calibrate(folder, text, tmp_path / "matrix.gguf", context=CONTEXT).notes[0].startswith("kept")

    assert [is_kept(), is_kept()] == [False, True]
    with editing_tensors(folder) as tensors:
        tensors[f"{MODULE}hnorm.weight"][5] += 1  # which no sample holds
    assert not is_kept()


@pytest.mark.parametrize("damage", ["missing", "nan", "unbuilt"])
def test_a_damaged_module_costs_only_its_own_entries(damage, folder, text, tmp_path, monkeypatch):
    with editing_tensors(folder) as tensors:
        if damage == "missing":
            del tensors[f"{MODULE}input_layernorm.weight"]
        elif damage == "nan":
            tensors[f"{MODULE}eh_proj.weight"][3, 3] = torch.nan
        else:
            monkeypatch.setattr("convert.layerwise.mtp._DeeperModel.__init__", lambda *_: 1 / 0)

    result = calibrate(folder, text, tmp_path / "matrix.gguf", context=CONTEXT)

    (note,) = (note for note in result.notes if "no entries for the MTP module" in note)
    assert {"missing": "input_layernorm", "nan": "NaN", "unbuilt": "cannot run"}[damage] in note
    assert {name.split(".")[1] for name in read_mean_squares(result.path)} == {"0", "1", "2"}
    assert "imatrix.n_layer_nextn" not in read_keys(result.path)


def test_an_interruption_in_the_module_loses_no_layer(folder, text, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    clean = calibrate(folder, text, tmp_path / "clean.gguf", context=CONTEXT).path
    with monkeypatch.context() as patch:
        patch.setattr(ModulePass, "report_experts", interrupt)
        with pytest.raises(KeyboardInterrupt):
            calibrate(folder, text, tmp_path / "matrix.gguf", context=CONTEXT)

    result = calibrate(folder, text, tmp_path / "matrix.gguf", context=CONTEXT)

    assert "resuming after layer 3 of 3" in result.notes
    assert result.path.read_bytes() == clean.read_bytes()


def test_each_expert_is_read_once(folder, text, tmp_path, monkeypatch):
    readings, read = Counter(), WeightReader._read

    def counting(reader, name, *arguments):
        readings[name] += 1
        return read(reader, name, *arguments)

    monkeypatch.setattr(WeightReader, "_read", counting)
    monkeypatch.setattr("convert.layerwise.device.CPU_BATCH_TOKENS", CONTEXT)

    calibrate(folder, text, tmp_path / "matrix.gguf", context=CONTEXT)

    assert {readings[name] for name in load_tensors(folder) if name.startswith(f"{MODULE}mlp.experts.")} == {1}


def test_a_size_is_met_with_the_module(folder, text, tmp_path):
    result = hf2gguf(folder, tmp_path / "m.gguf", calibrate=text, context=CONTEXT, mtp="keep", target_size="1.5MB")

    assert 1.4e6 < result.paths[0].stat().st_size <= 1.5e6
    assert not [note for note in result.notes if "no entr" in note]


@pytest.mark.parametrize("mtp", ["keep", "only"])
def test_from_the_hub_the_matrix_is_the_same_and_the_traffic_as_stated(mtp, folder, text, tmp_path, monkeypatch):
    local = read_tensors(calibrate(folder, text, tmp_path / "local.gguf", context=CONTEXT).path)
    options = {"calibrate": text, "context": CONTEXT, "mtp": mtp, "outtype": "q4_0", "remote": True}
    monkeypatch.setattr("convert.layerwise.costs.format_size", str)
    monkeypatch.setattr("convert.sources.hub.spool.SPAN_BYTES", 2**17)  # or the writer fetches the tiny file whole
    with as_the_hub(folder, monkeypatch) as hub:
        planned = hf2gguf(REPO, tmp_path / "remote" / "m.gguf", dry_run=True, **options)
        remote = hf2gguf(REPO, tmp_path / "remote" / "m.gguf", **options)

    np.testing.assert_equal(read_tensors(remote.imatrix), local)
    assert not [note for note in remote.notes if "no entr" in note]
    stated = int(re.search(r"fetches about (\d+)", " ".join(planned.notes))[1])
    assert hub.served == pytest.approx(stated, rel=0.03)


def test_a_refusal_of_the_hub_is_no_fault_of_the_module(folder, text, tmp_path, monkeypatch):
    measure = ModulePass.measure

    def refused(*arguments, **options):
        hub.fault = lambda _: 404
        return measure(*arguments, **options)

    monkeypatch.setattr(ModulePass, "measure", refused)
    with as_the_hub(folder, monkeypatch) as hub, pytest.raises(StorageError):
        calibrate(REPO, text, tmp_path / "matrix.gguf", context=CONTEXT, remote=True)

    assert not (tmp_path / "matrix.gguf").exists()
