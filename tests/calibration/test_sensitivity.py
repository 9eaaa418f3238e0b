"""What each tensor's error costs, as the way back measures it."""

import gc
import shutil

import numpy as np
import pytest
import torch
import transformers

from convert import calibrate, hf2gguf
from fixtures.edit import editing_tensors
from fixtures.families import IN_TRANSFORMERS, RECIPES
from tests.calibration.texts import CONTEXT, chunks_of, write_letters
from tests.support.activations import read_mean_squares
from tests.support.files import read_keys


class Stop(BaseException):
    pass


def sensitivities(path):
    keys = read_keys(path)
    return dict(zip(keys["moe2gguf.sensitivity.tensors"], keys["moe2gguf.sensitivity.values"], strict=True))


def with_exact_experts_at(model, chunks, sinks):
    """From now on, the experts give each chunk's first tokens what they give them in the first run."""
    is_sink, exact = (torch.arange(chunks.numel()) % chunks.shape[1] < sinks)[:, None], {}
    for module in (module for name, module in model.named_modules() if name.endswith(".experts")):
        module.register_forward_hook(lambda own, _, output: torch.where(is_sink, exact.setdefault(own, output), output))


def divergence_under_noise(model, parameter, rows, chunks, sinks, *, is_transposed=False):
    """KL divergence for each unit of relative squared error, found by adding noise to the whole model's weights."""
    size, found, generator = 1e-5, [], torch.Generator().manual_seed(0)
    with torch.no_grad():
        exact, original = model(chunks).logits.double().log_softmax(-1), parameter[rows].clone()
        spread = original.square().mean(dim=-2 if is_transposed else -1, keepdim=True).sqrt()
        for _ in range(8):
            parameter[rows] = original + size * spread * torch.randn(original.shape, generator=generator)
            noisy = model(chunks).logits.double().log_softmax(-1)
            found.append((exact.exp() * (exact - noisy)).sum(-1)[:, sinks:].mean().item() / size**2)
        parameter[rows] = original
    return np.median(found)  # now and then the noise flips an expert


@pytest.mark.parametrize(("name", "sinks"), [("glm-4.7-flash", 1), ("gpt-oss", 1), ("glm-4.7-flash", CONTEXT // 2)])
def test_they_predict_the_divergence_that_noise_causes(name, sinks, published, tmp_path, monkeypatch):
    monkeypatch.setattr("convert.layerwise.fisher._SINK_SHARE", CONTEXT // sinks)
    monkeypatch.setattr("convert.layerwise.device.CPU_BATCH_TOKENS", CONTEXT)
    monkeypatch.setattr("convert.layerwise.fisher.LOGITS_AT_ONCE", 6000)
    monkeypatch.setattr("convert.layerwise.device._LEAST_WEIGHTS", 0)
    folder, text = published(name), write_letters(tmp_path / "text.txt", 12 * CONTEXT)
    found = sensitivities(calibrate(folder, text, tmp_path, context=CONTEXT, sensitivity=True).path)

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    layer, chunks, everything = model.model.layers[1], torch.tensor(chunks_of(text, folder)), slice(None)
    stack, is_transposed = layer.mlp.experts.gate_up_proj, name == "gpt-oss"
    ups = np.s_[:, :, 1::2] if is_transposed else np.s_[:, stack.shape[1] // 2 :]
    places = {
        "token_embd.weight": (model.model.embed_tokens.weight, everything),
        "output.weight": (model.lm_head.weight, everything),
        "blk.0.attn_output.weight": (model.model.layers[0].self_attn.o_proj.weight, everything),
        "blk.1.ffn_up_exps.weight": (stack, ups),
        "blk.1.ffn_down_exps.weight": (layer.mlp.experts.down_proj, everything),
    }
    with_exact_experts_at(model, chunks, sinks)
    for tensor, (parameter, rows) in places.items():
        expected = divergence_under_noise(
            model, parameter, rows, chunks, sinks, is_transposed=is_transposed and "_exps" in tensor
        )
        assert found[tensor] == pytest.approx(expected, rel=0.25), tensor


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_every_matrix_of_every_family_has_one(name, published, tmp_path):
    folder, length = published(name), RECIPES[name].length
    text = write_letters(tmp_path / "text.txt", 2 * length)
    found = sensitivities(calibrate(folder, text, tmp_path, context=length, sensitivity=True).path)

    matrices = [each.name for each in hf2gguf(folder, outtype="bf16", dry_run=True).tensors if each.type == "BF16"]
    # An indexer only chooses what to attend to, so it has no gradient.
    assert [name for name in matrices if name not in found and "indexer" not in name] == []


def test_a_matrix_that_hardly_matters_costs_little(model, text, tmp_path):
    with editing_tensors(model) as tensors:
        tensors["model.layers.1.self_attn.o_proj.weight"] *= 0.01
    found = sensitivities(calibrate(model, text, tmp_path, context=CONTEXT, sensitivity=True).path)
    assert found["blk.1.attn_v_b.weight"] < 1e-2 * found["blk.2.attn_v_b.weight"]


def test_they_are_added_to_a_matrix_that_is_there(model, text, tmp_path):
    path = calibrate(model, text, tmp_path, context=CONTEXT).path
    before = read_mean_squares(path)

    result = calibrate(model, text, tmp_path, context=CONTEXT, sensitivity=True)

    assert result.notes[0].startswith("kept ")
    assert sensitivities(path)
    np.testing.assert_equal(read_mean_squares(path), before)


@pytest.mark.parametrize("share", [0.4, 0.7, 0.85])
@pytest.mark.parametrize("name", ["glm-4.7-flash", "gemma-4-sharing"])
def test_a_stop_costs_only_the_unfinished_step(name, share, published, text, tmp_path):
    def stop(done, total):
        if done > share * total:
            raise Stop

    settings = {"context": CONTEXT, "sensitivity": True}
    outfile = tmp_path / "out" / "imatrix.gguf"
    with pytest.raises(Stop):
        calibrate(published(name), text, outfile, progress=stop, **settings)

    result = calibrate(published(name), text, outfile, **settings)

    assert any(note.startswith("resuming after ") for note in result.notes)
    assert outfile.read_bytes() == calibrate(published(name), text, tmp_path, **settings).path.read_bytes()
    assert list(outfile.parent.iterdir()) == [outfile]


def test_no_step_leaves_tensors_behind(model, text, tmp_path):
    counts = []

    def count(*_):
        counts.append(sum(type(each) in (torch.Tensor, torch.nn.Parameter) for each in gc.get_objects()))

    calibrate(model, text, tmp_path, context=CONTEXT, sensitivity=True, progress=count)
    assert counts[-1] <= counts[-3]


def test_a_compressor_that_short_chunks_never_fill_may_have_none(published, text, tmp_path):
    found = sensitivities(calibrate(published("deepseek-v4"), text, tmp_path, context=CONTEXT, sensitivity=True).path)
    assert ["blk.1.attn_compressor_kv.weight" in found, "blk.2.attn_compressor_kv.weight" in found] == [True, False]


def test_the_experts_work_on_sinks_does_not_count_though_later_tokens_attend_to_them(published, tmp_path, monkeypatch):
    monkeypatch.setattr("convert.layerwise.fisher._SINK_SHARE", 2)
    folder, sinks = shutil.copytree(published("glm-4.7-flash"), tmp_path / "model"), CONTEXT // 2
    with editing_tensors(folder) as tensors:  # so that the predictions hang on all earlier tokens alike
        tensors["model.layers.2.self_attn.q_b_proj.weight"] *= 0.01
        tensors["model.layers.2.self_attn.o_proj.weight"] *= 100
    text = write_letters(tmp_path / "text.txt", 40 * CONTEXT)
    found = sensitivities(calibrate(folder, text, tmp_path, context=CONTEXT, sensitivity=True).path)

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chunks = torch.tensor(chunks_of(text, folder))
    with_exact_experts_at(model, chunks, sinks)
    expected = divergence_under_noise(model, model.model.layers[1].mlp.experts.down_proj, slice(None), chunks, sinks)
    assert found["blk.1.ffn_down_exps.weight"] == pytest.approx(expected, rel=0.25)
