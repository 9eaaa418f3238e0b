"""Publishers' files, real models and conda-forge programs. A test skips where one is absent."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
REAL_FILES = Path(os.environ.get("MOE2GGUF_REAL_FILES", ROOT.parent / "shared" / "real"))
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def real_file(relative):
    path = REAL_FILES / relative
    if not path.exists():
        pytest.skip(f"the publisher's file {path} is absent")
    return path


def real_model(repo_id):
    from huggingface_hub import snapshot_download

    try:
        patterns = ["*.json", "*.txt", "*.md", "*.safetensors"]
        return Path(snapshot_download(repo_id, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:
        pytest.skip(f"{repo_id} could not be downloaded: {error}")


def llama_program(name):
    folders = [ROOT / ".tools" / "bin", ROOT / ".tools" / name / "bin", os.environ.get("PATH", "")]
    path = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    if not path:
        pytest.skip(f"{name} is not installed; `make tools` takes it from conda-forge")
    return path
