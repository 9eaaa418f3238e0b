"""A text model that we know converts in any wrapper: at any depth, under any prefix, and without a name."""

import shutil
from functools import reduce

import pytest
import torch
import transformers

from arch import ArchError
from arch.matching.binding import describe
from arch.matching.naming import plain_names
from arch.registry.choice import load_family
from arch.registry.wrappers import with_text_model
from convert import calibrate, hf2gguf
from fixtures.edit import editing_json, editing_tensors, load_tensors
from fixtures.families import RECIPES
from fixtures.families.qwen import OMNI_WRAPPER
from fixtures.models import randomise
from fixtures.tokenizers import write_tiny_tokenizer
from tests.calibration.test_families import SAME, streamed
from tests.calibration.texts import CONTEXT, write_letters
from tests.support.files import read_raw_tensors
from tests.support.runtime import F32_GATE, nmse, runtime_logits, tokens

pytestmark = pytest.mark.quick

UNKNOWN = {"architectures": ["AcmeForConditionalGeneration"], "model_type": "acme"}
KIMI_VL = {"architectures": ["KimiVLForConditionalGeneration"], "model_type": "kimi_vl"}
LING_VL = {
    "architectures": ["BailingMoeV3VLForConditionalGeneration"],
    "model_type": "bailing_moe_v3_vl",
    "mrope_section": [2, 3, 3],
}
BOLT = {
    "architectures": ["NemotronH_Omni_Reasoning_V3"],
    "model_type": "nemotron_h_omni",
    "auto_map": {"AutoModelForCausalLM": "modeling.NemotronH_Omni_Reasoning_V3"},
}


def wrapped_config(text, path, wrapper=UNKNOWN, is_named=True):
    text = {key: value for key, value in text.items() if is_named or key not in ("architectures", "model_type")}
    others = {"talker_config": {"text_config": RECIPES["llama"].config_json()}, "vision_config": {"depth": 2}}
    return wrapper | others | reduce(lambda inner, key: {key: inner}, reversed(path.split(".")), text)


def wrap(folder, prefix, other, **how):
    with editing_tensors(folder) as tensors, editing_json(folder / "config.json") as config:
        tensors |= {prefix + name: tensors.pop(name) for name in list(tensors)}
        tensors[f"{other}.layers.0.weight"] = torch.ones(8, 3)
        text = {key: config.pop(key) for key in list(config)}
        config |= wrapped_config(text, **how)
    return folder


def assert_converts_and_calibrates_like(twin, folder, tmp_path):
    text = write_letters(tmp_path / "text.txt", CONTEXT + 5)

    def results(model, name):
        matrix = calibrate(model, text, tmp_path / f"{name}-imatrix.gguf", context=CONTEXT, threads=1)
        return read_raw_tensors(hf2gguf(model, tmp_path / f"{name}.gguf").paths[0]), read_raw_tensors(matrix.path)

    assert results(folder, "wrapped") == results(twin, "twin")


def test_kimi_vl(published, tmp_path):
    folder = shutil.copytree(published("deepseek-v3"), tmp_path / "model")
    wrap(folder, "language_model.", "vision_tower", path="text_config", wrapper=KIMI_VL, is_named=False)

    assert not hf2gguf(folder, dry_run=True).warnings
    assert_converts_and_calibrates_like(published("deepseek-v3"), folder, tmp_path)


def test_ling_3_vl(published, tmp_path):
    """Its text model is simply `model`, with the tower inside and the projector beside it."""
    folder = shutil.copytree(published("ling-3"), tmp_path / "model")
    wrap(folder, "", "linear_proj", path="text_config", wrapper=LING_VL, is_named=False)
    with editing_tensors(folder) as tensors:
        tensors["model.visual.blocks.0.norm1.weight"] = torch.ones(8)

    assert not hf2gguf(folder, dry_run=True).warnings
    assert_converts_and_calibrates_like(published("ling-3"), folder, tmp_path)


def test_a_wrappers_own_code_counts_as_its_text_models():
    config = wrapped_config(RECIPES["ling-3"].config_json(use_nGPT=True), "text_config", LING_VL, is_named=False)
    config["auto_map"] = {"AutoModelForCausalLM": "modeling.BailingMoeV3VLForConditionalGeneration"}
    assert [remark.is_warning for remark in describe(load_family(config)).remarks if "use_nGPT" in remark.text] == [
        True
    ]


def test_nemotron_3_5_bolt(published, tmp_path):
    folder = shutil.copytree(published("nemotron-puzzle"), tmp_path / "model")
    wrap(folder, "language_model.", "mlp1", path="llm_config", wrapper=BOLT)

    assert not hf2gguf(folder, dry_run=True).warnings
    assert_converts_and_calibrates_like(published("nemotron-puzzle"), folder, tmp_path)


def test_nemotron_as_nemo_saves_it(published, tmp_path):
    folder = shutil.copytree(published("nemotron-h"), tmp_path / "model")
    with editing_tensors(folder) as tensors:
        experts, mamba = "backbone.layers.1.mixer.experts", "backbone.layers.0.mixer"
        for stack, projection in (("gate_and_up_projs", "up_proj"), ("down_projs", "down_proj")):
            matrices = [tensors.pop(f"{experts}.{number}.{projection}.weight").T for number in range(12)]
            tensors[f"{experts}.{stack}"] = torch.stack(matrices)
        tensors[f"{mamba}._fp32_params.A_log"] = tensors.pop(f"{mamba}.A_log")
    wrap(folder, "llm.", "perception", path="text_config")

    assert_converts_and_calibrates_like(published("nemotron-h"), folder, tmp_path)


def whole_qwen3_omni():
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"num_experts": 8, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    talker = {"text_config": sizes | experts, "code_predictor_config": sizes | {"num_code_groups": 2}}
    config = transformers.Qwen3OmniMoeConfig(
        thinker_config={**OMNI_WRAPPER, "text_config": dict(RECIPES["qwen3-omni"].config)},
        talker_config=talker | {"spatial_merge_size": 2, "thinker_hidden_size": 128},
        code2wav_config=sizes | {"codebook_size": 4, "num_quantizers": 2, "decoder_dim": 32},
    )
    model = transformers.Qwen3OmniMoeForConditionalGeneration(config)
    return model, model.thinker


def nemotron_h_omni():
    tower = {"model_type": "radio", "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        "nemotron_h_omni",
        text_config=RECIPES["nemotron-h"].config_json(),
        vision_config=tower | {"max_img_size": 32, "video_temporal_patch_size": 2},
        vision_hidden_size=16,
        projector_hidden_size=16,
        force_image_size=32,
    )
    model = transformers.NemotronH_Omni_Reasoning_V3(config)
    return model, model


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("build", [whole_qwen3_omni, nemotron_h_omni])
def test_transformers_own_wrappers(build, original_format, tmp_path):
    model, of_text = build()
    randomise(model.eval())
    model.save_pretrained(tmp_path, save_original_format=original_format)
    write_tiny_tokenizer(tmp_path, 300)
    with torch.no_grad():
        expected = of_text(input_ids=torch.tensor([tokens()]), use_cache=False).logits[0].numpy()

    (path,) = hf2gguf(tmp_path, outtype="f32", strict=True).paths

    assert nmse(runtime_logits(path, tokens()), expected) < F32_GATE
    assert nmse(streamed(tmp_path, [tokens()])[0], expected) < SAME


@pytest.mark.parametrize("name", ["qwen3-moe", "nemotron-h", "ling-3", "dbrx"])  # each names its embedding otherwise
@pytest.mark.parametrize(
    ("prefix", "other"), [("llm.", "vpm"), ("omni.brain.", "omni.eyes"), ("language.", "aligner"), ("", "eyes")]
)
def test_what_lies_beside_the_text_model_is_left_out(name, prefix, other, published):
    names = list(load_tensors(published(name)))
    others = [f"{other}.layers.0.weight", f"{other}.patches.embeddings.weight"]
    plain = plain_names([*(prefix + name for name in names), *others], is_wrapped=True)
    assert (list(plain.stored), plain.other_modalities) == (list(plain_names(names).stored), others)


def test_the_innermost_wrapper_ties_the_head():
    config = wrapped_config(RECIPES["qwen3-moe"].config_json(), "thinker_config.text_config")
    config["thinker_config"]["tie_word_embeddings"] = True
    assert load_family(with_text_model(config, read_inventory=pytest.fail)[0]).config.tie_word_embeddings


@pytest.mark.parametrize("path", ["llm_config", "thinker_config.text_config", "a.b.decoder", "text_config.text_config"])
def test_the_text_model_is_found_at_any_depth(path):
    text = RECIPES["qwen3-moe"].config_json()
    config, remarks = with_text_model(wrapped_config(text, path), read_inventory=pytest.fail)
    assert (config["text_config"], remarks) == (text, [])


def test_a_plain_model_stays_as_it_is():
    config = RECIPES["qwen3-moe"].config_json(teacher=RECIPES["llama"].config_json())
    assert with_text_model(config, read_inventory=pytest.fail) == (config, [])


def identified(name, folder):
    shapes = {key: tuple(tensor.shape) for key, tensor in load_tensors(folder).items()}
    return with_text_model(wrapped_config(RECIPES[name].config_json(), "text_config", is_named=False), lambda: shapes)


@pytest.mark.parametrize("name", ["deepseek-v2", "deepseek-v3", "qwen3-moe", "granite-moe"])
def test_a_text_model_without_a_name_goes_by_its_keys_and_tensors(name, published):
    config, (remark,) = identified(name, published(name))
    assert load_family(config).architectures[0] == RECIPES[name].architecture
    assert remark.is_warning
    assert RECIPES[name].architecture in remark.text


def test_one_that_fits_two_families_is_refused_with_advice_that_works(published):
    config, _ = identified("glm-5", published("glm-5"))
    with pytest.raises(ArchError, match=r'names no class or model_type.*add "architectures"'):
        load_family(config)

    config["text_config"]["architectures"] = [RECIPES["glm-5"].architecture]
    assert load_family(config).gguf_architecture == "glm-dsa"


@pytest.mark.parametrize(("name", "is_named"), [("qwen3-moe", False), ("qwen3-vl-moe", True)])
def test_an_unknown_wrapper_converts_and_calibrates(name, is_named, published, tmp_path):
    twin = shutil.copytree(published(name), tmp_path / "twin")
    with editing_json(twin / "config.json") as config:
        config |= {"model_type": config["model_type"], **config.pop("text_config", {})}
        config.pop("vision_config", None)
    folder = shutil.copytree(twin, tmp_path / "model")
    wrap(folder, "omni.brain.", "omni.eyes", path="thinker_config.llm_config", is_named=is_named)

    assert_converts_and_calibrates_like(twin, folder, tmp_path)
