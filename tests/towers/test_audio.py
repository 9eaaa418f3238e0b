"""libmtmd makes of a sound what Gemma's audio towers do in transformers."""

import json

import numpy as np
import pytest
import torch
import transformers

from convert import hf2gguf
from fixtures.edit import editing_json
from tests.support.files import read_keys
from tests.support.runtime import nmse
from tests.support.vision import GATES, runtime_embeddings

EXTRACTORS = {"gemma-4-audio": "Gemma4AudioFeatureExtractor", "gemma-4-unified": "Gemma4UnifiedAudioFeatureExtractor"}


@torch.no_grad()
def reference_embeddings(case, features):
    return case.reference.model.get_audio_features(**features).pooler_output[0].numpy()


def as_libmtmd_floors(features):
    """transformers adds mel_floor to a band before taking the logarithm, and libmtmd takes the larger of the two."""
    return (features.double().exp() - 0.001).clamp(min=0.001).log().float()


@pytest.mark.parametrize("outtype", ["f32", "q8_0"])
@pytest.mark.parametrize("name", EXTRACTORS)
def test_audio_embeddings_match_transformers(name, outtype, multimodal, tmp_path):
    case, times = multimodal(name), np.arange(25_600) / 16_000  # several windows of attention
    chirp, hiss = np.sin(2 * np.pi * (200 + 900 * times) * times), np.random.default_rng(0).normal(size=len(times))
    sound = (0.3 * chirp + 0.1 * hiss).astype(np.float32)
    features = getattr(transformers, EXTRACTORS[name])()([sound], return_tensors="pt")
    plain = reference_embeddings(case, features)
    is_floored = name == "gemma-4-audio"
    if is_floored:
        features["input_features"] = as_libmtmd_floors(features["input_features"])

    result = hf2gguf(case.folder, tmp_path, mmproj=True, outtype=outtype)

    embeddings = runtime_embeddings(case.text, result.paths[0], sound)
    assert nmse(embeddings, reference_embeddings(case, features)) < GATES[outtype]
    assert any("mel_floor" in note for note in result.notes) == is_floored
    assert nmse(embeddings, plain) < max(GATES[outtype], GATES["f16"])  # this sound is loud


def test_the_extractors_own_settings_are_taken(own_copy):
    folder = own_copy("gemma-4-audio")
    settings = json.loads(transformers.Gemma4AudioFeatureExtractor().to_json_string())
    (folder / "processor_config.json").write_text(json.dumps({"feature_extractor": settings}))
    assert read_keys(hf2gguf(folder, mmproj=True, strict=True).paths[0])["clip.audio.projector_type"] == "gemma4a"


@pytest.mark.parametrize(
    ("key", "value"), [("attention_context_left", 7), ("rms_norm_eps", 0.1), ("preemphasis", 0.97)]
)
def test_what_libmtmd_cannot_run_is_left_out_with_a_warning(key, value, own_copy):
    folder = own_copy("gemma-4-audio")
    if key == "preemphasis":
        (folder / "processor_config.json").write_text(json.dumps({"feature_extractor": {key: value}}))
    with editing_json(folder / "config.json") as config:
        config["audio_config"][key] = value

    result = hf2gguf(folder, mmproj=True, dry_run=True)

    assert key in result.warnings[0]
    assert {tensor.name.split(".")[0] for tensor in result.tensors} == {"v", "mm"}
