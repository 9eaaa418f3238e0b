"""Xing 4.0: its MTP module, its published sizes, and where llama.cpp departs from the publisher's code."""

import shutil

import numpy as np
import pytest
import torch

from arch.matching.binding import describe
from arch.registry.choice import load_family
from convert import calibrate, hf2gguf, verify
from fixtures.edit import add_mtp_layer, editing_tensors, load_tensors
from fixtures.families import RECIPES
from fixtures.families.shapes import MSCALE_YARN
from fixtures.references.xing import Xing
from tests.calibration.test_families import assert_same_entries, streamed
from tests.calibration.texts import CONTEXT, chunks_of, write_letters
from tests.support.activations import mean_squares_in_llama_cpp, read_mean_squares
from tests.support.full_size import bound_at_full_size
from tests.support.runtime import F32_GATE, draft_logits, nmse, reference_logits, runtime_logits, tokens

RECIPE = RECIPES["xing-4"]
MODULE = "model.layers.3."
SIZES_OF_29B = {
    "vocab_size": 131072,
    "hidden_size": 3584,
    "intermediate_size": 9216,
    "moe_intermediate_size": 1024,
    "num_hidden_layers": 40,
    "first_k_dense_replace": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 64,
    "n_shared_experts": 1,
    "max_position_embeddings": 262144,
    "rope_scaling": {**MSCALE_YARN, "factor": 64, "original_max_position_embeddings": 4096},
}


@pytest.fixture
def with_module(published, tmp_path):
    """As published, the module has no hyper-connections. Its layer has the negated weights of the last one."""
    folder = shutil.copytree(published(RECIPE.name), tmp_path / "model")
    with editing_tensors(folder) as tensors:
        add_mtp_layer(tensors, 3)
        for name in [name for name in tensors if name.startswith(MODULE) and "_hc." in name]:
            del tensors[name]
    return folder


def convert(folder, tmp_path, mtp):
    return hf2gguf(folder, tmp_path / f"{mtp}.gguf", outtype="f32", mtp=mtp, strict=True).paths[0]


@torch.no_grad()
def test_the_draft_has_one_residual_stream(with_module, published, tmp_path):
    model, tensors, ids = Xing.from_pretrained(published(RECIPE.name)), load_tensors(with_module), tokens(16)
    states, layer = torch.randn(16, 96, generator=torch.Generator().manual_seed(0)), model.model.layers[2]
    layer.load_state_dict({name: -value for name, value in layer.state_dict().items()})

    def weight(name):
        return tensors[f"{MODULE}{name}.weight"]

    def norm(values, name):
        return torch.rms_norm(values, (96,), weight(name), 1e-6)

    hidden = torch.cat([norm(weight("embed_tokens")[ids], "enorm"), norm(states, "hnorm")], dim=1) @ weight("eh_proj").T
    hidden += layer.attend(hidden, model.rotary)
    hidden += layer.feed_forward(hidden)
    expected = (weight("shared_head.head") @ norm(hidden[-1], "shared_head.norm")).numpy()

    omitted, kept, draft = (convert(with_module, tmp_path, mtp) for mtp in ("omit", "keep", "only"))

    np.testing.assert_array_equal(runtime_logits(kept, tokens()), runtime_logits(omitted, tokens()))
    for path in (kept, draft):
        assert nmse(draft_logits(path, ids, states), expected) < F32_GATE


def test_the_modules_entries_are_what_the_draft_multiplies_by(with_module, published, tmp_path):
    text, model = write_letters(tmp_path / "text.txt", 3 * CONTEXT), Xing.from_pretrained(published(RECIPE.name))
    chunks = chunks_of(text, with_module)
    with torch.no_grad():
        states = torch.stack([model.final_states(ids) for ids in torch.tensor(chunks)])

    ours = read_mean_squares(calibrate(with_module, text, tmp_path / "matrix.gguf", context=CONTEXT).path)

    theirs = mean_squares_in_llama_cpp(convert(with_module, tmp_path, "only"), chunks[:, 1:], states[:, :-1])
    assert_same_entries(
        {name: entry for name, entry in ours.items() if name.startswith("blk.3.")},
        {name: entry for name, entry in theirs.items() if "_head" not in name},
    )


def test_groups_of_experts_are_followed_with_a_warning(tmp_path):
    folder = RECIPE.publish(tmp_path / "model", n_group=6, topk_group=2)
    expected = reference_logits(folder, tokens(), Xing)

    result = hf2gguf(folder, outtype="f32")

    assert "2 of 6 groups" in result.warnings[0]
    assert nmse(runtime_logits(result.paths[0], tokens()), expected) < F32_GATE
    assert nmse(streamed(folder, [tokens()])[0], expected) < F32_GATE


def test_verify_shows_logits_beyond_the_clamp_as_the_note_says(published, tmp_path):
    folder = shutil.copytree(published(RECIPE.name), tmp_path / "model")
    with editing_tensors(folder) as tensors:
        tensors["model.layers.1.ffn_hc.hc_scale"][2] = 60

    result = hf2gguf(folder, outtype="f32")

    assert any("mhc_h_res_clamp_max" in note for note in result.notes)
    assert nmse(streamed(folder, [tokens()])[0], reference_logits(folder, tokens(), Xing)) < F32_GATE
    assert verify(result.paths[0], folder, logits=True).checks[-1].status == "fail"


def test_the_published_sizes_give_as_many_tensors_as_the_publishers_file():
    _, binding = bound_at_full_size(RECIPE.config_json(**SIZES_OF_29B))

    shapes = {output.name: output.repacker.shape for output in binding.outputs}
    assert len(shapes) == 953
    assert (shapes["blk.39.hc_ffn_fn.weight"], shapes["blk.0.attn_k_b.weight"]) == ((24, 14336), (32, 512, 128))


def test_yarn_may_be_called_rope():
    yarn = {"factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    sections = {
        "yarn": {**yarn, "type": "yarn", "original_max_position_embeddings": 4096},
        "rope": {**yarn, "type": "rope"},
    }
    usual, odd = (describe(load_family(RECIPE.config_json(rope_scaling=each))).metadata for each in sections.values())
    assert odd["xing4_0.rope.scaling.type"] == "yarn"
    assert odd == usual
