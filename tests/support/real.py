"""Publishers' files, real models and conda-forge programs. Where one is absent, a test skips, or in CI fails."""

import os
import shutil
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
REAL_FILES = Path(os.environ.get("MOE2GGUF_REAL_FILES", ROOT.parent / "shared" / "real"))
SMALL_MLA = Path(os.environ.get("MOE2GGUF_SMALL_MLA", ROOT.parent / "shared" / "models" / "small-mla"))
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def skip_or_fail(reason):
    """For a missing file, model or tool. CI has them all, and must not pass without running their tests."""
    if os.environ.get("MOE2GGUF_REQUIRE_RESOURCES") == "1":
        pytest.fail(f"{reason} (MOE2GGUF_REQUIRE_RESOURCES is 1, so the test cannot be skipped)")
    pytest.skip(reason)


def real_file(relative):
    path = REAL_FILES / relative
    if not path.exists():
        skip_or_fail(f"the publisher's file {path} is absent")
    return path


def small_mla():
    """A trained DeepSeek V3 of 31 million weights."""
    if not SMALL_MLA.exists():
        skip_or_fail(f"the trained model {SMALL_MLA} is absent")
    return SMALL_MLA


@cache
def real_model(repo_id):
    from huggingface_hub import snapshot_download

    try:
        patterns = ["*.json", "*.txt", "*.md", "*.safetensors"]
        return Path(snapshot_download(repo_id, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:
        skip_or_fail(f"{repo_id} could not be downloaded: {error}")


def llama_program(name):
    folders = [ROOT / ".tools" / "bin", ROOT / ".tools" / name / "bin", os.environ.get("PATH", "")]
    path = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    if not path:
        skip_or_fail(f"{name} is not installed; `make tools` takes it from conda-forge")
    return path


def compat_program(name):
    """A program of llama.cpp b9222, the runtime of `--target compat`."""
    path = Path(llama_program(name))
    if not any(path.parents[1].glob("conda-meta/llama.cpp-9222-*")):  # It cannot tell its own version.
        skip_or_fail(f"{path} is not conda-forge's build 9222; `make tools` installs that")
    return path
