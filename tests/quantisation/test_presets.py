"""Each tensor gets the type that llama-quantize gives it."""

from functools import cache

import pytest
import torch

from convert import UsageError, hf2gguf
from fixtures.families import RECIPES
from tests.support.quantising import llama_quantize_types, random_entries, write_gguf_imatrix
from tests.support.real import GRANITE, llama_program, real_model

PRESETS = [
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q2_K_S", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M"),
    *("Q5_K_S", "Q5_K_M", "Q6_K", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "IQ3_XXS", "IQ3_XS"),
    *("IQ3_S", "IQ3_M", "IQ4_NL", "IQ4_XS", "MXFP4_MOE"),
]
CHANGED_BY_AN_IMATRIX = ("Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS")
# Rules go by eighths and sixteenths of the layers, and most apply only to rows of 256.
DEEP = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 17}
MODELS = {
    "mla": ("deepseek-v3", DEEP | {"moe_intermediate_size": 256, "q_lora_rank": 256, "v_head_dim": 256}),
    "mla with awkward widths": ("glm-4.7-flash", {"intermediate_size": 48}),
    "eight experts": ("mixtral", DEEP | {"num_local_experts": 8, "head_dim": 32}),
    "like 70B": ("llama", DEEP | {"num_hidden_layers": 80}),
    "tied and ungrouped": ("llama", DEEP | {"tie_word_embeddings": True, "num_key_value_heads": 8}),
    "hybrid": ("qwen3-next", {"hidden_size": 256}),
}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A model's folder, its BF16 file and an importance matrix."""
    llama_program("llama-quantize")

    @cache
    def prepare(name):
        place = tmp_path_factory.mktemp("presets")
        if name == "granite":
            folder = real_model(GRANITE)
        else:
            recipe, changes = MODELS[name]
            folder = RECIPES[recipe].publish(place / "model", torch.bfloat16, **changes)
        result = hf2gguf(folder, place / "bf16.gguf", outtype="bf16")
        return folder, result.paths[0], write_gguf_imatrix(place / "imatrix.gguf", random_entries(result.tensors))

    return prepare


def planned_types(folder, outtype, **options):
    try:
        result = hf2gguf(folder, outtype=outtype, dry_run=True, **options)
    except UsageError as error:
        if "Give --imatrix" in str(error):
            return None
        raise
    return {tensor.name: tensor.type for tensor in result.tensors}


@pytest.mark.parametrize("name", [*MODELS, "granite"])
def test_every_preset_chooses_as_llama_quantize(name, prepared):
    folder, unquantised, imatrix = prepared(name)
    for preset in PRESETS:
        if name == "mla with awkward widths" and preset in (
            "Q4_0",
            "Q4_1",
            "Q5_0",
            "Q5_1",
            "Q8_0",
            "IQ4_NL",
            "MXFP4_MOE",
        ):
            continue  # llama-quantize gives up where 32 does not divide a row
        expected = llama_quantize_types(unquantised, preset)
        assert planned_types(folder, preset) == expected, preset
        if expected is None or (name == "mla" and preset in CHANGED_BY_AN_IMATRIX):
            expected = llama_quantize_types(unquantised, preset, "--imatrix", imatrix)
            assert planned_types(folder, preset, imatrix=imatrix) == expected, f"{preset} with an imatrix"


@pytest.mark.parametrize("name", ["mla", "tied and ungrouped"])
@pytest.mark.parametrize(
    "options",
    [
        {"output_tensor_type": "q8_0"},
        {"token_embedding_type": "f16", "output_tensor_type": "Q5_K"},
        {"tensor_type": ["ffn_down=q5_k", "FFN_=q3_k", "attn_k_b=q6_k", "norm=q8_0"]},
        {"tensor_type": ["embd=q2_k", "^output=q2_k"], "output_tensor_type": "f32"},
        # A tensor that is named does not count for the rules that go by position.
        {"tensor_type": [r"blk\.[03]\.(attn_v|ffn_down)=q8_0"]},
    ],
    ids=str,
)
def test_overrides_choose_as_llama_quantize(name, options, prepared):
    folder, unquantised, _ = prepared(name)
    flags = [
        word
        for option, values in options.items()
        for value in ([values] if isinstance(values, str) else values)
        for word in ("--" + option.replace("_", "-"), value)
    ]
    assert planned_types(folder, "q4_k_m", **options) == llama_quantize_types(unquantised, "Q4_K_M", *flags)


def test_mxfp4_for_single_tensors(prepared):
    folder, unquantised, _ = prepared("mla")
    expected = llama_quantize_types(unquantised, "Q4_K_M", "--tensor-type", "ffn_up=mxfp4")
    assert planned_types(folder, "q4_k_m", tensor_type="ffn_up=mxfp4") == expected
    assert "MXFP4" in expected.values()


def test_pure_chooses_as_llama_quantize(prepared):
    folder, unquantised, _ = prepared("tied and ungrouped")
    assert planned_types(folder, "q4_k", pure=True) == llama_quantize_types(unquantised, "Q4_K", "--pure")
