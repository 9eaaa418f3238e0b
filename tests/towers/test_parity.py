"""libmtmd makes of an image what transformers does."""

from functools import partial

import pytest

from convert import InputError, hf2gguf
from fixtures.models import Inexact
from fixtures.towers import TOWERS
from tests.support import runtime
from tests.support.runtime import median_nmse, nmse, tokens
from tests.support.vision import (
    F32_GATE,
    GATES,
    load_reference,
    picture,
    reference_embeddings,
    reference_logits_after,
    runtime_embeddings,
    runtime_logits_after,
)

RESIZED_OTHERWISE = ("gemma-4", "gemma-4-audio", "gemma-4-unified", "glm-4.5v")


def error_of(case, projector, image, recipe=None, reference=None):
    expected = reference_embeddings(recipe or case.recipe, reference or case.reference, image)
    found = runtime_embeddings(case.text, projector, image)
    assert found.shape == expected.shape
    return nmse(found, expected)


@pytest.mark.parametrize("outtype", GATES)
@pytest.mark.parametrize("name", TOWERS)
def test_image_embeddings_match_transformers(name, outtype, multimodal, tmp_path):
    case = multimodal(name)
    result = hf2gguf(case.folder, tmp_path, mmproj=True, outtype=outtype)
    assert outtype.upper() in {tensor.type for tensor in result.tensors}
    assert error_of(case, result.paths[0], picture(*case.recipe.size)) < GATES[outtype]


@pytest.mark.parametrize("size", [(291, 395), (29, 43), (9, 14)], ids=["large", "uneven", "small"])
@pytest.mark.parametrize("name", [name for name in TOWERS if name not in RESIZED_OTHERWISE])
def test_an_image_that_needs_resizing(name, size, multimodal):
    case = multimodal(name)
    assert error_of(case, case.projector, picture(*size)) < F32_GATE


@pytest.mark.parametrize("name", TOWERS)
def test_a_note_says_where_resizing_differs(name, multimodal):
    assert any("needs resizing" in note for note in multimodal(name).notes) == (name in RESIZED_OTHERWISE)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-vl", "glm-4.5v"])
def test_logits_of_text_after_an_image(name, multimodal):
    case = multimodal(name)
    image, ids = picture(*case.recipe.size), tokens(16, vocabulary=290)
    found = runtime_logits_after(case.text, case.projector, image, ids[:5], ids[5:])
    reference = partial(reference_logits_after, case.recipe, case.reference, image, ids[:5], ids[5:])

    # The tower rounds to F16, which flips some choices of experts. Given its embeddings, the text model is exact.
    assert median_nmse(found, reference()) < runtime.MEDIAN_GATES["f16"]
    assert nmse(found, reference(runtime_embeddings(case.text, case.projector, image))) < runtime.F32_GATE


CHANGES = [
    (name, key, value) for name, recipe in TOWERS.items() for key, values in recipe.options.items() for value in values
]


@pytest.mark.parametrize(("name", "key", "value"), CHANGES, ids=str)
def test_another_value_gives_parity_or_is_named(name, key, value, multimodal, tmp_path):
    is_exact = not isinstance(value, Inexact)
    recipe = TOWERS[name].changed(key, value if is_exact else value.value)
    folder = recipe.publish(tmp_path / "model")
    if not is_exact:
        with pytest.raises(InputError, match=key.rpartition("/")[2].replace("rope_parameters", "rope_theta")):
            hf2gguf(folder, tmp_path, mmproj=True, strict=True)
        return
    case = multimodal(name)
    if key == "deepstack_visual_indexes":  # the text file declares their number
        case = type(case)(**{**vars(case), "text": hf2gguf(folder, tmp_path).paths[0]})
    (projector,) = hf2gguf(folder, tmp_path, mmproj=True, outtype="f32", strict=True).paths
    assert error_of(case, projector, picture(*recipe.size), recipe, load_reference(recipe, folder)) < F32_GATE


@pytest.mark.parametrize("name", TOWERS)
def test_what_transformers_saves_gives_the_same_file(name, multimodal, tmp_path):
    saved = TOWERS[name].publish(tmp_path / "model", original_format=False)
    (path,) = hf2gguf(saved, tmp_path / "saved.gguf", mmproj=True, outtype="f32", strict=True).paths
    assert path.read_bytes() == multimodal(name).projector.read_bytes()
