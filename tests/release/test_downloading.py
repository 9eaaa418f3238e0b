"""A release as those who download it meet it: its names, its card, and llama.cpp's `-hf`."""

import hashlib
import json
import os
import re
import shlex
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import torch
from huggingface_hub import ModelCard

from convert import edit, hf2gguf, release
from convert.checks.plot import Point, draw_plot, short_labels
from fixtures.edit import add_mtp_layer, editing_json, editing_tensors
from fixtures.families import RECIPES
from tests.calibration.texts import CONTEXT, write_letters
from tests.support.files import read_keys
from tests.support.quantising import random_entries, write_gguf_imatrix
from tests.support.real import llama_program
from tests.support.waiting import run_program

TYPES = "bf16,f16,q8_0,q4_k_m,q4_k_m:moe,7bpw,7.7bpw,1.1M"
COMMIT = "c" * 40
# The names that the Hub makes a label of.
LABEL = re.compile(r"[-_](BF16|F16|Q8_0|Q6_K|Q5_K_[SM]|Q4_K_[SM])(-\d{5}-of-\d{5})?\.gguf")


def card_of(folder):
    return (folder / "README.md").read_text()


def commands_in(folder, program):
    return [shlex.split(line) for line in card_of(folder).splitlines() if line.startswith(program)]


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """Its source is named after a type, and has multi-token prediction."""
    root = tmp_path_factory.mktemp("full")
    model = RECIPES["glm-4.7-flash"].publish(root / "Tiny-V3-BF16", torch.bfloat16)
    imatrix = write_gguf_imatrix(root / "calibration.gguf", random_entries(hf2gguf(model, dry_run=True).tensors))
    with editing_tensors(model) as tensors:
        add_mtp_layer(tensors, 3)
    for name in ("LICENSE-MODEL", "Notice.txt", "modeling.py"):
        (model / name).write_text(name)
    text = write_letters(root / "text.txt", 4 * CONTEXT)
    options = {"evaluate": text, "context": CONTEXT, "threads": 1, "imatrix": imatrix, "split_max_size": "2M"}
    return release(model, root / "release", types=TYPES, repo="us/Tiny-GGUF", **options)


def test_each_name_ends_in_a_type_and_no_tag_finds_a_sibling(full):
    names = sorted(str(path.relative_to(full.folder)) for path in full.folder.rglob("*.gguf"))
    models = [name for name in names if not re.search("imatrix|mtp-|-0000[2-9]-of", name)]
    assert len(models) == len(TYPES.split(","))
    assert all(LABEL.search(name) and "Tiny-V3-" in name for name in models)
    for tag in ("BF16", "F16", "Q8_0", "Q4_K_M", "Q6_K", "7BPW"):
        found = [name for name in models if re.search(rf"(^|[-./]){tag}[.-]", name, re.IGNORECASE)]
        assert found == [
            str(each.paths[0].relative_to(full.folder)) for each in full.types if each.name == tag.lower() != "7bpw"
        ]


class MockHub(BaseHTTPRequestHandler):
    """What `-hf` asks of the Hub, for the one folder `server.folder`."""

    def do_GET(self):
        folder, path = self.server.folder, unquote(self.path)
        files = sorted((each for each in folder.rglob("*") if each.is_file()), reverse=self.server.is_reversed)
        if path.endswith("/refs"):
            body = json.dumps({"branches": [{"name": "main", "targetCommit": COMMIT}]}).encode()
        elif "/tree/" in path:
            listed = ({"path": str(each.relative_to(folder)), "data": each.read_bytes()} for each in files)
            entries = [
                {"type": "file", "path": each["path"], "oid": hashlib.sha1(each["data"]).hexdigest()} for each in listed
            ]
            body = json.dumps(entries).encode()
        else:
            name = path.partition(f"/resolve/{COMMIT}/")[2]
            self.server.fetched.add(folder / name)
            body = (folder / name).read_bytes()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def fetched_by(tmp_path):
    """Runs llama.cpp with the arguments of a card's command, and returns the files that it fetched and loaded."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockHub)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def fetch(folder, arguments, *, is_reversed=False):
        server.folder, server.is_reversed, server.fetched = folder, is_reversed, set()
        home = tmp_path / f"home-{len(list(tmp_path.glob('home-*')))}"
        home.mkdir()
        variables = {"HOME": str(home), "LLAMA_CACHE": str(home), "PATH": os.environ["PATH"]}
        variables["MODEL_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}/"
        command = [llama_program("llama-completion"), *arguments, "-p", "A", "-n", "1", "-t", "1", "-no-cnv"]
        done = run_program(command, env=variables, capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, done.stderr
        return {path for path in server.fetched if path.suffix == ".gguf"}

    yield fetch
    server.shutdown()
    server.server_close()


def test_llama_cpp_fetches_the_right_file_for_every_tag_in_the_card(full, fetched_by):
    commands = [words[1:] for words in commands_in(full.folder, "llama-server") if "--spec-type" not in words]
    best = re.search(r"^\| (\S+) .*Recommended", card_of(full.folder), re.MULTILINE)[1].lower()
    in_the_cards_order = sorted(full.types, key=lambda each: (each.name != best, -each.size))

    assert all(words[1].startswith("us/Tiny-GGUF:") for words in commands)
    for number, (words, type_) in enumerate(zip(commands, in_the_cards_order, strict=True)):
        assert fetched_by(full.folder, words, is_reversed=number % 2) == set(type_.paths), words
    (plain,) = (each.paths for each in full.types if each.name == "q4_k_m")
    for where in ("us/Tiny-GGUF:Q4_K_M", "us/Tiny-GGUF"):
        assert fetched_by(full.folder, ["-hf", where]) == set(plain)


def test_a_published_name_that_a_tag_cannot_tell_is_fetched_by_its_path(model, fetched_by, tmp_path):
    folder = tmp_path / "release"
    plain, variant = release(model, folder, types="q4_0,q4_0:moe").paths
    variant.rename(folder / "model-Q4_0-MOE.gguf")
    with editing_json(folder / "manifest.json") as manifest:
        manifest["types"]["q4_0:moe"]["files"][0]["path"] = "model-Q4_0-MOE.gguf"
    assert release(model, folder, types="q4_0:moe").written == ()
    found = [fetched_by(folder, words[1:]) for words in commands_in(folder, "llama-server")]
    assert found == [{plain}, {folder / "model-Q4_0-MOE.gguf"}]


def test_the_card_recommends_by_the_figures(full):
    figures = {each.name.upper(): (each.size, each.quality.kl_mean) for each in full.types}
    rows = {line.split(" | ")[0][2:]: line for line in card_of(full.folder).splitlines() if line.startswith("| ")}
    (best,) = (name for name, row in rows.items() if "Recommended" in row)
    smallest = min(size for size, divergence in figures.values() if divergence <= 0.05)
    assert figures[best][1] == min(divergence for size, divergence in figures.values() if size <= 1.1 * smallest)
    for name, (size, divergence) in figures.items():
        is_beaten = any(other <= size and lower < divergence for other, lower in figures.values())
        assert ("is no larger, and better" in rows[name]) == is_beaten
    assert "](imatrix-calibration.gguf), measured on 2,048 tokens of `text.txt`" in card_of(full.folder)


def test_the_draft_and_the_licence_come_along(full):
    (command,) = (words for words in commands_in(full.folder, "llama-server") if "--spec-type" in words)
    assert (command[-2:], full.draft.name) == (["--spec-type", "draft-mtp"], "mtp-Tiny-V3-Q8_0.gguf")
    assert read_keys(full.draft)["deepseek2.nextn_predict_layers"] == 1
    assert f"]({full.draft.name})" in card_of(full.folder)
    names = {path.name for path in full.folder.iterdir()}
    assert names & {"LICENSE-MODEL", "Notice.txt", "modeling.py"} == {"LICENSE-MODEL", "Notice.txt"}


def test_the_publishers_own_licence_stays_and_an_edited_one_reaches_the_card(model, tmp_path):
    (model / "README.md").write_text("---\nlicense: other\nlicense_name: theirs\n---\n")
    (model / "LICENSE").write_text("Theirs")
    folder = release(model, tmp_path / "release", types="q4_0").folder
    (folder / "LICENSE").write_text("Ours")
    edit(folder, metadata={"general.license": "mit"})
    release(model, folder)
    data = ModelCard.load(folder / "README.md").data
    assert (data.license, data.license_name, (folder / "LICENSE").read_text()) == ("mit", None, "Ours")


def test_the_ollama_commands_work_as_they_stand(model, tmp_path):
    (path,) = release(model, tmp_path, types="q4_0").paths
    commands = "".join(re.findall(r"```sh\n(.*?)```", card_of(tmp_path), re.DOTALL))
    script = f'llama-server() {{ :; }}; ollama() {{ echo "$1"; }}\n{commands}cat Modelfile'
    lines = run_program(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True).stdout.splitlines()
    assert lines == ["create", "run", f"FROM ./{path.name}"]
    assert "build b9222" in card_of(tmp_path)


@pytest.mark.parametrize(
    ("name", "flags", "build"),
    [("glm-4.7-flash", "--yarn-beta-fast 1 --yarn-beta-slow 1", "b9222"), ("minimax-m3", "--flash-attn on", "2026")],
)
def test_a_model_that_needs_flags_or_a_newer_build_gets_no_ollama_command(name, flags, build, tmp_path):
    model = RECIPES[name].publish(tmp_path / "model")
    with editing_json(model / "config.json") as config:
        yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 1.0}
        config |= {"rope_scaling": yarn | {"beta_slow": 1.0}} if "yarn" in flags else {}
    folder = release(model, tmp_path / "release", types="bf16").folder
    (command,) = commands_in(folder, "llama-server")
    assert (flags in shlex.join(command), commands_in(folder, "ollama")) == (True, [])
    assert re.search(f"The oldest llama.cpp .*{build}", card_of(folder))
    assert flags in card_of(folder).partition("## Caveats")[2]


def test_a_gguf_source_does_not_pass_on_its_makers_folders(model, tmp_path):
    leaks = {"general.base_model.count": 1, "general.base_model.0.repo_url": "https://huggingface.co//home/alice/base"}
    leaks |= {"quantize.imatrix.file": "/home/alice/m.dat", "general.description": "Fine."}
    (source,) = hf2gguf(model, outtype="q4_0", override_kv=leaks).paths
    result = release(source, tmp_path / "release", types="auto")
    assert not any(b"alice" in path.read_bytes() for path in result.folder.iterdir())
    assert (
        read_keys(result.paths[0]).items() >= {"quantize.imatrix.file": "m.dat", "general.description": "Fine."}.items()
    )


def test_the_plot_labels_each_point_and_leaves_its_room_to_the_quantised_files(tmp_path):
    paths = [tmp_path / folder / "out" / "My-Model-Q4_K_M.gguf" for folder in ("ours", "theirs")]
    title, labels = short_labels([*paths, tmp_path / "My-Model-BF16-00001-of-00002.gguf"])
    assert (title, labels) == ("My-Model", ["ours/Q4_K_M", "theirs/Q4_K_M", "BF16"])
    figures = [(5e6, 4.9, 0.03), (5e6, 4.9, 0.05), (16e6, 16, 1e-5)]
    points = [Point(label, *each, 0.001) for label, each in zip(labels, figures, strict=True)]
    texts = re.findall("<!-- (.*) -->", draw_plot(title, points, ".svg").decode())
    assert {"My-Model: quality against size", *labels[:2]} <= set(texts)
    assert ("BF16" in texts, "Not shown: BF16, 16.00 MB" in " ".join(texts)) == (False, True)
