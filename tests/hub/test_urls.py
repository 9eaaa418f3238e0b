"""A model's URL in place of its id."""

import pytest

from convert.sources.locate import is_url, parse_url
from tests.support.command import BAD_INPUT, USAGE, convert, run
from tests.support.hub import REPO, from_hub


@pytest.mark.parametrize(
    ("url", "revision"),
    [
        ("https://huggingface.co/org/m-1.5", None),
        ("http://www.HuggingFace.co/org/m-1.5/", None),
        ("hf.co/org/m-1.5", None),
        ("https://hf.co/org/m-1.5?library=transformers#usage", None),
        ("https://huggingface.co/org/m-1.5.git", None),
        ("https://huggingface.co/org/m-1.5/discussions/3", None),
        ("huggingface.co/org/m-1.5/tree/v2/", "v2"),
        ("https://huggingface.co/org/m-1.5/tree/refs%2Fpr%2F7", "refs/pr/7"),
        ("https://huggingface.co/org/m-1.5/blob/refs/pr/7/config.json", "refs/pr/7"),
        ("https://huggingface.co/org/m-1.5/resolve/main/model.safetensors?download=true", "main"),
        ("https://huggingface.co/org/m-1.5/commit/abc123", "abc123"),
        ("https://mirror.example/hub/org/m-1.5", None),
    ],
)
def test_each_form_of_url_gives_the_id_and_revision(url, revision, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", "https://mirror.example/hub")
    assert is_url(url)
    assert parse_url(url, None) == ("org/m-1.5", revision)


@pytest.mark.parametrize(
    ("url", "code", "cause"),
    [
        ("https://huggingface.co/datasets/org/tiny", BAD_INPUT, "is a dataset"),
        ("https://hf.co/spaces/org/tiny", BAD_INPUT, "is a Space"),
        ("https://huggingface.co/org", BAD_INPUT, "names no model"),
        ("https://huggingface.co.example/org/tiny", BAD_INPUT, "set HF_ENDPOINT"),
        ("https://huggingface.co/org/tiny/tree/main/4bit", BAD_INPUT, "subfolder"),
        ("https://huggingface.co/org/tiny/tree/v2", USAGE, "names the revision v2"),
    ],
)
def test_a_bad_url_is_refused_before_any_request(url, code, cause, hub):
    done, _ = from_hub(hub, "--revision", "main", repo=url)
    assert (done.returncode, cause in done.stderr, hub.requests) == (code, True, [])


def test_every_command_takes_a_url(hub, tmp_path):
    url = f"{hub.url}/{REPO}/tree/refs%2Fpr%2F1"
    _, path = from_hub(hub, "--remote", repo=url)
    assert path.read_bytes() == convert(hub.folder).read_bytes()
    for command, arguments in {
        "info": [url],
        "verify": [path, "--source", url],
        "release": [url, "--outdir", tmp_path / "release", "--types", "bf16", "--remote"],
        "experts": ["fuse", url, tmp_path / "fused"],
        "hf2npz": [url, "--outfile", tmp_path / "out.npz"],
    }.items():
        done = run(*arguments, command=command)
        assert done.returncode == 0, done.stderr
    assert {path for _, path, _ in hub.requests if "/revision/" in path} == {f"/api/models/{REPO}/revision/refs/pr/1"}
