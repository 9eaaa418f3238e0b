"""Multi-token prediction: left out, embedded, or written as a draft file."""

import copy
import shutil
from functools import cache

import numpy as np
import pytest
import torch

from convert import InputError, hf2gguf
from fixtures.edit import add_mtp_layer, editing_json, editing_tensors, load_tensors
from fixtures.families import RECIPES
from tests.support.files import read_keys, read_tensors
from tests.support.runtime import F32_GATE, draft_logits, nmse, runtime_logits, tokens

NEXT_LAYER = {
    "eh_proj": "eh_proj",
    "enorm": "enorm",
    "hnorm": "hnorm",
    "embed_tokens": "embed_tokens",
    "shared_head_norm": "shared_head.norm",
    "shared_head_head": "shared_head.head",
}
OWN_MODULE = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head_norm": "norm",
}
FAMILIES = [
    *("deepseek-v3", "deepseek-v3.2", "glm-4.5", "glm-4.7-flash", "glm-5"),
    *("qwen3-next", "qwen3.5-moe-wrapped", "qwen3.5-wrapped"),
]


def is_qwen(name):
    return name.startswith("qwen")


def depth(name):
    return RECIPES[name].config["num_hidden_layers"]


def twin(name):
    """The layer whose negated weights the MTP layer has."""
    return 1 if is_qwen(name) else depth(name) - 1


def add_qwen_module(tensors):
    tensors |= {f"mtp.layers.0.{key.split('.layers.1.')[1]}": -tensors[key] for key in tensors if ".layers.1." in key}
    noise = torch.randn(259, 128, generator=torch.Generator().manual_seed(0))
    values = [noise[3:].T / 16, *noise[:3] / 4]
    tensors |= {f"mtp.{module}.weight": value for module, value in zip(OWN_MODULE.values(), values, strict=True)}


def module_tensors(name, folder):
    """What the file must hold around the MTP layer."""
    source = load_tensors(folder)
    if not is_qwen(name):
        return {key: source[f"model.layers.{depth(name)}.{module}.weight"] for key, module in NEXT_LAYER.items()}
    return {key: source[f"mtp.{module}.weight"] + ("norm" in key) for key, module in OWN_MODULE.items()}


@pytest.fixture(scope="module")
def with_mtp(published, tmp_path_factory):
    @cache
    def build(name):
        folder = shutil.copytree(published(name), tmp_path_factory.mktemp("mtp") / "model")
        with editing_tensors(folder) as tensors:
            add_qwen_module(tensors) if is_qwen(name) else add_mtp_layer(tensors, depth(name))
        return folder

    return build


def convert(folder, tmp_path, mtp):
    return hf2gguf(folder, tmp_path / f"{mtp}.gguf", outtype="f32", mtp=mtp, strict=True).paths[0]


@torch.no_grad()
def reference_draft_logits(name, folder, around, ids, states):
    """transformers has no MTP layer, so one of the model's own takes its weights."""
    model = RECIPES[name].model_class.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    decoder = model.get_decoder()
    layer = copy.deepcopy(decoder.layers[twin(name)])
    layer.load_state_dict({key: -value for key, value in layer.state_dict().items()})
    decoder.layers, decoder.norm = torch.nn.ModuleList([layer]), torch.nn.Identity()
    if is_qwen(name):
        decoder.config.layer_types = ["full_attention"]

    def norm(values, key):
        return torch.rms_norm(values, values.shape[-1:], around[key], decoder.config.rms_norm_eps)

    embedded = around.get("embed_tokens", decoder.embed_tokens.weight)[ids]
    joined = torch.cat([norm(embedded, "enorm"), norm(states, "hnorm")], dim=1) @ around["eh_proj"].T
    last = decoder(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0, -1]
    return (around.get("shared_head_head", model.lm_head.weight) @ norm(last, "shared_head_norm")).numpy()


@pytest.mark.parametrize("name", FAMILIES)
def test_embedding_it_adds_its_tensors_and_changes_no_logit(name, with_mtp, published, tmp_path):
    plain = convert(published(name), tmp_path / "plain", "omit")
    omitted, kept = (convert(with_mtp(name), tmp_path, mtp) for mtp in ("omit", "keep"))

    before, after, keys = read_tensors(plain), read_tensors(kept), read_keys(kept)
    block, architecture = f"blk.{depth(name)}.", keys["general.architecture"]
    assert read_tensors(omitted).keys() == before.keys()
    assert (keys[f"{architecture}.block_count"], keys[f"{architecture}.nextn_predict_layers"]) == (depth(name) + 1, 1)
    expected = {f"{block}nextn.{key}.weight": value for key, value in module_tensors(name, with_mtp(name)).items()}
    for key, value in before.items():
        if key.startswith(f"blk.{twin(name)}."):
            # Qwen's norms are stored less one.
            expected[block + key.split(".", 2)[2]] = 2 - value if is_qwen(name) and "norm" in key else -value
    assert after.keys() == before.keys() | expected.keys()
    for key, value in (before | expected).items():
        np.testing.assert_allclose(after[key], value, rtol=0, atol=3e-7 * ("norm" in key), err_msg=key)
    np.testing.assert_array_equal(runtime_logits(kept, tokens()), runtime_logits(plain, tokens()))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_draft_computes_what_the_module_does(name, with_mtp, published, tmp_path):
    kept, draft = (convert(with_mtp(name), tmp_path, mtp) for mtp in ("keep", "only"))
    ids = tokens(16)  # within index_topk: the runtime's draft runs no indexer
    states = torch.randn(16, RECIPES[name].config["hidden_size"], generator=torch.Generator().manual_seed(0))
    expected = reference_draft_logits(name, published(name), module_tensors(name, with_mtp(name)), ids, states)

    assert {key for key in read_tensors(draft) if not key.startswith(f"blk.{depth(name)}.")} == {
        "token_embd.weight",
        "output_norm.weight",
        "output.weight",
    }
    for path in (kept, draft):
        assert nmse(draft_logits(path, ids, states), expected) < F32_GATE


@torch.no_grad()
def test_the_module_of_glm_5_3_has_one_residual_stream(published, tmp_path):
    folder, prefix = shutil.copytree(published("glm-5.3-flash"), tmp_path / "model"), "model.language_model.layers"
    model = RECIPES["glm-5.3-flash"].model_class.from_pretrained(folder, attn_implementation="eager")
    decoder, ids, noise = (
        model.get_decoder(),
        tokens(16),
        torch.randn(211, 96, generator=torch.Generator().manual_seed(0)),
    )
    states, (enorm, hnorm, head_norm), projection = noise[:16], noise[16:19], noise[19:].T / 14
    around = {"enorm": enorm, "hnorm": hnorm, "shared_head.norm": head_norm, "eh_proj": projection}
    with editing_tensors(folder) as tensors:
        copied = [name for name in tensors if name.startswith(f"{prefix}.1.") and ".hc_" not in name]
        tensors |= {name.replace(".1.", ".3.", 1): tensors[name] for name in copied}
        tensors |= {f"{prefix}.3.{name}.weight": value for name, value in around.items()}

    def norm(values, weight):
        return torch.rms_norm(values, (96,), weight, 1e-5)

    layer = decoder.layers[1]
    hidden = torch.cat([norm(decoder.embed_tokens.weight[ids], enorm), norm(states, hnorm)], dim=1)[None] @ projection.T
    hidden += layer.self_attn(layer.input_layernorm(hidden), attention_mask=torch.arange(17)[None])[0]
    hidden += layer.mlp(layer.post_attention_layernorm(hidden))
    expected = model.lm_head(norm(hidden[0, -1], head_norm)).numpy()

    omitted, kept, draft = (convert(folder, tmp_path, mtp) for mtp in ("omit", "keep", "only"))

    np.testing.assert_array_equal(runtime_logits(kept, tokens()), runtime_logits(omitted, tokens()))
    for path in (kept, draft):
        assert nmse(draft_logits(path, ids, states), expected) < F32_GATE


def test_a_list_of_layer_types_grows_with_the_mtp_layer(tmp_path):
    kinds = ["full_attention", "full_attention", "linear_attention"]
    folder = RECIPES["qwen3-next"].publish(tmp_path / "model", layer_types=kinds)
    with editing_tensors(folder) as tensors:
        add_qwen_module(tensors)

    logits = [runtime_logits(convert(folder, tmp_path, mtp), tokens()) for mtp in ("omit", "keep")]

    np.testing.assert_array_equal(*logits)


def test_only_the_first_of_several_modules_is_written(with_mtp, tmp_path):
    folder = shutil.copytree(with_mtp("deepseek-v3"), tmp_path / "model")
    with editing_tensors(folder) as tensors:
        add_mtp_layer(tensors, 4)

    first, second = (convert(each, tmp_path / each.parent.name, "keep") for each in (folder, with_mtp("deepseek-v3")))

    assert read_tensors(first).keys() == read_tensors(second).keys()


@pytest.mark.parametrize(("name", "prefix"), [("glm-4.5", "model.layers.2."), ("qwen3-next", "mtp.layers.0.")])
def test_a_damaged_module_matters_only_when_it_is_written(name, prefix, with_mtp, tmp_path):
    folder = shutil.copytree(with_mtp(name), tmp_path / "model")
    with editing_tensors(folder) as tensors:
        tensors[f"{prefix}stray.weight"] = tensors.pop(f"{prefix}input_layernorm.weight")

    convert(folder, tmp_path, "omit")
    with pytest.raises(InputError, match=rf"missing: {prefix}input_layernorm.weight\n  unexpected: {prefix}stray"):
        convert(folder, tmp_path, "keep")


@pytest.mark.parametrize("name", ["glm-4.7-flash", "qwen3-next"])
def test_a_declared_layer_without_weights_can_only_be_omitted(name, published, tmp_path):
    folder = shutil.copytree(published(name), tmp_path / "model")
    with editing_json(folder / "config.json") as config:
        config |= {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}

    runtime_logits(convert(folder, tmp_path, "omit"), tokens())
    for mtp in ("keep", "only"):
        with pytest.raises(InputError, match="has no multi-token prediction weights"):
            convert(folder, tmp_path, mtp)


@pytest.mark.parametrize("name", ["moonlight-square", "ernie-4.5-moe"])
def test_where_the_runtime_cannot_use_it(name, published, tmp_path):
    folder = shutil.copytree(published(name), tmp_path / "model")
    with editing_tensors(folder) as tensors:
        add_mtp_layer(tensors, depth(name))
        tensors["model.mtp_emb_norm.0.weight"] = torch.ones(128)  # as ERNIE names it

    convert(folder, tmp_path, "omit")
    with pytest.raises(InputError, match="multi-token prediction cannot be written"):
        convert(folder, tmp_path, "keep")
