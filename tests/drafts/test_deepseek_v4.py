"""The DSpark module inside DeepSeek V4, against transformers' V4 layers driven as DeepSeek's code drives them."""

import shutil

import pytest
import torch

from convert import InputError, UsageError, hf2gguf, verify
from fixtures.edit import editing_json, editing_tensors, load_tensors
from fixtures.families import RECIPES
from fixtures.families.deepseek import V4
from fixtures.references.drafts import Proposal
from tests.calibration.texts import write_letters
from tests.drafts.driver import runtime_proposal
from tests.support.hub import REPO, as_the_hub
from tests.support.runtime import F32_GATE, nmse, tokens

RECIPE, HIDDEN, WINDOW = RECIPES["deepseek-v4"], V4["hidden_size"], V4["sliding_window"]
BLOCK, NOISE, RANK, READ, STAGES = 5, 298, 64, [0, 2], 2
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / shape[-1] ** 0.5


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    """A second model, whose layers and final norms stand in for the module's."""
    folder = tmp_path_factory.mktemp("stages") / "model"
    RECIPE.publish(folder, num_hidden_layers=STAGES, compress_ratios=[0] * STAGES, num_hash_layers=0)
    with editing_tensors(folder) as tensors:
        tensors |= {name: -value for name, value in tensors.items()}
    return folder


@pytest.fixture
def folder(published, stages, tmp_path):
    folder, last = shutil.copytree(published("deepseek-v4"), tmp_path / "model"), f"mtp.{STAGES - 1}."
    with editing_tensors(folder) as tensors:
        for name, value in load_tensors(stages).items():
            if name not in ("embed.weight", "head.weight"):
                tensors[name.replace("layers.", "mtp.") if name.startswith("layers.") else last + name] = value
        tensors |= {
            "mtp.0.main_proj.weight": noise(1, HIDDEN, len(READ) * HIDDEN),
            "mtp.0.main_norm.weight": 1 + noise(2, HIDDEN),
            f"{last}markov_head.markov_w1.weight": 8 * noise(3, 300, RANK),
            f"{last}markov_head.markov_w2.weight": noise(4, 300, RANK),
            f"{last}confidence_head.proj.weight": noise(5, 1, HIDDEN + RANK),
        }
    with editing_json(folder / "config.json") as config:
        config |= {
            "compress_ratios": [*V4["compress_ratios"][:3], *[0] * STAGES],
            "num_nextn_predict_layers": 1,  # as published, whatever the number of stages
            "dspark_block_size": BLOCK,
            "dspark_noise_token_id": NOISE,
            "dspark_target_layer_ids": READ,
            "dspark_markov_rank": RANK,
        }
    return folder


@torch.no_grad()
def reference_proposal(folder, target_folder, stages, ids, *, window_moves=False):
    own, read, length = load_tensors(folder), [], len(ids) - 1
    target = RECIPE.model_class.from_pretrained(target_folder, **EAGER)
    for index in READ:
        target.model.layers[index].register_forward_hook(lambda *each: read.append(each[-1].mean(2)))
    target(torch.tensor([ids[:-1]]), use_cache=False)
    context = torch.cat(read, -1) @ own["mtp.0.main_proj.weight"].T
    context = torch.rms_norm(context, (HIDDEN,), own["mtp.0.main_norm.weight"], 1e-6)

    # The text's places are there only so that each stage's attention makes keys of the context for the block.
    def with_context(_, arguments, keywords):
        block = keywords["hidden_states"][:, length:]
        return arguments, {**keywords, "hidden_states": torch.cat([context, block], 1)}

    module, joined = RECIPE.model_class.from_pretrained(stages, **EAGER).model, []
    for layer in module.layers:
        layer.self_attn.register_forward_pre_hook(with_context, with_kwargs=True)
    module.norm.register_forward_pre_hook(lambda _, inputs: joined.append(inputs[0][0, length:]))
    places = torch.arange(length + BLOCK)
    oldest = places[:, None] - WINDOW + 1 if window_moves else length - WINDOW
    mask = torch.zeros(1, 1, len(places), len(places)).masked_fill(places < oldest, -torch.inf)
    embedded = own["embed.weight"][[*ids, *[NOISE] * (BLOCK - 1)]][None]
    normed = module(inputs_embeds=embedded, attention_mask={"sliding_attention": mask}, use_cache=False)[0][0, length:]

    last, chosen, scores, confidences = f"mtp.{STAGES - 1}.", [ids[-1]], [], []
    for logits, state in zip(normed @ own["head.weight"].T, joined[0], strict=True):
        memory = own[f"{last}markov_head.markov_w1.weight"][chosen[-1]]
        scores.append(logits + own[f"{last}markov_head.markov_w2.weight"] @ memory)
        confidences.append(float((own[f"{last}confidence_head.proj.weight"] @ torch.cat([state, memory])).sigmoid()))
        chosen.append(int(scores[-1].argmax()))
    return Proposal(chosen[1:], torch.stack(scores).numpy(), confidences)


def test_it_proposes_the_references_tokens_but_for_the_window_that_the_warning_names(folder, published, stages):
    (target,) = hf2gguf(folder, outtype="f32").paths
    result = hf2gguf(folder, outtype="f32", dspark=True)

    for ids, window_moves in ((tokens(WINDOW - BLOCK + 1), False), (tokens(), True)):
        expected = reference_proposal(folder, published("deepseek-v4"), stages, ids, window_moves=window_moves)
        found = runtime_proposal(target, result, ids)
        assert found.tokens == expected.tokens
        assert nmse(found.scores, expected.scores) < F32_GATE
        assert found.confidences == pytest.approx(expected.confidences, abs=1e-5)
    assert nmse(found.scores, reference_proposal(folder, published("deepseek-v4"), stages, ids).scores) > F32_GATE
    (warning,) = result.warnings
    assert "sliding_window" in warning
    assert result.paths[0].name.startswith("dspark-")
    assert verify(result.paths[0], folder).ok


def test_a_smaller_type_runs_and_verifies(folder, published):
    (target,) = hf2gguf(folder, outtype="f32").paths
    result = hf2gguf(folder, outtype="q4_k_m", dspark=True, target_model_dir=published("deepseek-v4"))

    assert len(runtime_proposal(target, result, tokens()).tokens) == BLOCK
    assert verify(result.paths[0], folder).ok


def test_of_a_model_on_the_hub_only_the_module_is_fetched(folder, monkeypatch, tmp_path):
    local = hf2gguf(folder, tmp_path / "local.gguf", dspark=True, model_name="tiny")
    with as_the_hub(folder, monkeypatch) as hub:
        remote = hf2gguf(REPO, tmp_path / "remote.gguf", dspark=True, model_name="tiny")

    assert remote.paths[0].read_bytes() == local.paths[0].read_bytes()
    assert 0 < hub.served < (folder / "model.safetensors").stat().st_size


def test_refusals(folder, published, tmp_path):
    write_letters(tmp_path / "text.txt", 600, 0)
    with pytest.raises(UsageError, match="cannot be calibrated"):
        hf2gguf(folder, outtype="q4_k_m", dspark=True, calibrate=tmp_path / "text.txt")
    with pytest.raises(InputError, match="has no DSpark module"):
        hf2gguf(published("deepseek-v4"), dspark=True)
    with pytest.raises(InputError, match="this model is deepseek41"):
        hf2gguf(published("deepseek-v4.1"), dspark=True)
    with pytest.raises(InputError, match="does not fit this target"):
        hf2gguf(folder, dspark=True, target_model_dir=published("qwen3-moe"))
    with editing_tensors(folder) as tensors:
        tensors["mtp.0.stray.weight"] = torch.ones(2)
    with pytest.raises(InputError, match=r"mtp\.0\.stray\.weight"):
        hf2gguf(folder, dspark=True)
