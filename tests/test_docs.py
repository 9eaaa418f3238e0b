"""The manual's commands run as they are written, page by page, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from convert import calibrate, hf2gguf
from fixtures.adapters import write_adapter
from fixtures.drafts import DRAFTS
from fixtures.edit import editing_json
from fixtures.families import RECIPES
from fixtures.towers import TOWERS
from tests.calibration.texts import write_letters
from tests.support.command import run
from tests.support.real import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
# These need the Hub, a cluster or a real model, and have tests of their own.
ELSEWHERE = re.compile(r"SmolLM2|granite|--scheduler")
SIZES = {"hidden_size": 256, "moe_intermediate_size": 256, "qk_rope_head_dim": 32, "num_hidden_layers": 2}
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """The file and the anchor, which may be empty, of each link within the repository."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    return [(page.parent / name if name else page, anchor) for name, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines())
    return [line for line in lines if line.startswith("moe2gguf ") and not ELSEWHERE.search(line)]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """What the manual's examples name."""
    folder = tmp_path_factory.mktemp("inputs")
    model = RECIPES["deepseek-v3"].publish(folder / "path/to/model", torch.bfloat16, **SIZES)
    with editing_json(model / "config.json") as config:
        config["max_position_embeddings"] = max(512, config["max_position_embeddings"])
    DRAFTS["eagle3"].publish(folder / "path/to/draft", hidden_size=256, eagle_aux_hidden_state_layer_ids=[0, 1, 1])
    TOWERS["qwen3.5"].publish(folder / "path/to/vision-model")
    for name in ("adapter", "other-adapter"):
        write_adapter(model, folder / "path/to" / name, target_modules=["o_proj"])
    for seed, name in enumerate(("calibration.txt", "heldout.txt")):
        write_letters(folder / name, 600, seed)
    (folder / "template.jinja").write_text(TEMPLATE)
    hf2gguf(model, folder / "model.gguf")
    calibrate(model, folder / "calibration.txt", folder / "imatrix.gguf", threads=1)
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_the_commands_run(page, inputs, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "here"))
    for toml in blocks(page, "toml"):
        Path("release.toml").write_text(toml)
    for line in commands(page):
        _, command, *words = shlex.split(line.partition(" > ")[0], comments=True)
        arguments = [found for word in words for found in (".gguf" in word and sorted(Path().glob(word))) or [word]]
        done = run(*arguments, command=command)
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
    for program in blocks(page, "python"):
        if "convert" in program:
            exec(program, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), (target.name, anchor)


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {target for target, _ in links(readme)} == {readme}
