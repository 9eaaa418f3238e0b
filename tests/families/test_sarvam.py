"""Sarvam 30B, whose queries, keys and values are three matrices in transformers and one in the checkpoint."""

import pytest

from convert import InputError, hf2gguf, lora2gguf
from fixtures.adapters import logits_of, write_adapter
from fixtures.families import RECIPES
from tests.support.runtime import F32_GATE, nmse, runtime_logits, tokens

pytestmark = [pytest.mark.family("sarvam-moe"), pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.mark.parametrize(
    ("modules", "is_fused"), [(["q_proj", "v_proj", "o_proj"], True), (["k_proj"], True), (["q_proj", "v_proj"], False)]
)
def test_an_adapter_on_a_part_of_the_fused_matrix_is_merged_and_not_exported(modules, is_fused, tmp_path):
    base, adapter = RECIPES["sarvam-moe"].save(tmp_path / "model", original_format=is_fused), tmp_path / "adapter"
    expected = logits_of(write_adapter(base, adapter, target_modules=modules), tokens())

    (path,) = hf2gguf(base, tmp_path / "merged.gguf", outtype="f32", lora=[adapter]).paths

    assert nmse(runtime_logits(path, tokens()), expected) < F32_GATE
    with pytest.raises(InputError, match=r"query_key_value.*--lora"):
        lora2gguf(adapter, base, tmp_path / "lora.gguf")
