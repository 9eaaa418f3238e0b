"""Whatever is done to a release, it stays true, or the step is refused and changes nothing."""

import hashlib
import json
import os
import random
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from convert import InputError, UsageError, edit, evaluate, release, verify
from fixtures.adapters import write_adapter
from fixtures.edit import editing_json, editing_tensors
from fixtures.families import RECIPES
from tests.calibration.texts import CONTEXT, write_letters
from tests.support.files import read_keys, read_raw_tensors
from tests.support.interrupting import Killed, killed_at
from tests.support.waiting import run_program

TYPES = ("bf16", "q8_0", "q4_0", "q4_0:moe", "800K", "7bpw")
ROW = re.compile(r"^\| (\S+) \| \[`[^`]+`\]\(([^)]+)\)[^|]*\|[^|]*\|[^|]*\| ([\d.e-]+) ± ", re.MULTILINE)
NORM = "output_norm.weight"  # it is F32 in every type, and tells the two checkpoints apart


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """In a folder with a telling name."""
    root = tmp_path_factory.mktemp("home") / "Alice Smith"
    RECIPES["glm-4.7-flash"].publish(root / "first", torch.bfloat16, num_hidden_layers=2)
    with editing_json(root / "first" / "tokenizer_config.json") as config:
        config["chat_template"] = "{% for %}"  # its warning names the file
    (root / "first" / "README.md").write_text(f"---\nlicense: mit\nbase_model: {root}/base\n---\n")
    with editing_tensors(shutil.copytree(root / "first", root / "second")) as tensors:
        tensors["model.norm.weight"] *= 2
    write_adapter(root / "first", root / "adapter", target_modules=["o_proj"])
    for seed in range(3):
        write_letters(root / f"{seed}.txt", 2 * CONTEXT, seed)
    for name, padding in (("short", 1), ("long", 9000)):
        (root / f"{name}.jinja").write_text("{{ messages[0].content }}{{ eos_token }}{#" + "x" * padding + "#}")
    return root


@pytest.fixture(scope="module")
def measured():
    """Fresh measurements, by the file's bytes and the reference."""
    return {}


class History:
    def __init__(self, seed, inputs, folder, measured):
        self.random, self.inputs, self.folder, self.measured = random.Random(seed), inputs, folder, measured
        self.lora = self.random.choice([(), (inputs / "adapter",)])
        self.source, self.log = inputs / "first", []

    def some(self, chance, **options):
        return {key: self.random.choice(values) for key, values in options.items() if self.random.random() < chance}

    def key_changes(self, chance):
        return self.some(
            chance,
            chat_template=[self.inputs / "short.jinja", self.inputs / "long.jinja"],
            model_name=["One", "Two"],
            override_kv=[{"general.license": "other"}, {"deepseek2.rope.freq_base": 50.0}],
        )

    def next_step(self):
        kinds = ["release"] * 4 + ["edit"] * 2 + ["delete", "touch", "other inputs"]
        kind = self.random.choice(kinds) if self.records else "release"
        if kind == "delete":
            for file in self.random.choice(list(self.records.values()))["files"]:
                (self.folder / file["path"]).unlink(missing_ok=True)
            return None
        if kind == "touch":
            return (self.source / "model.safetensors").touch()
        if kind == "edit":
            return edit, (self.folder,), self.key_changes(0.5) or {"model_name": "Three"}
        options = {"lora": self.lora, "threads": 1, **self.key_changes(0.12)}
        options |= self.some(0.8, types=[self.random.sample(TYPES, count) for count in (1, 2)])
        options |= self.some(0.15, calibrate=[self.inputs / "0.txt"], split_max_size=["600K", 0], pure=[True])
        options |= self.some(0.4, evaluate=[self.inputs / "1.txt"] * 3 + [self.inputs / "2.txt"])
        if not self.records:
            options |= {"context": CONTEXT, "evaluate": self.inputs / "1.txt"}
        source = self.source
        if kind == "other inputs":
            source = self.inputs / self.random.choice(["first", "second"])
            options |= self.some(0.5, lora=[(), (self.inputs / "adapter",)], replace_source=[True])
        return release, (source, self.folder), options

    def take_a_step(self):
        if not (step := self.next_step()):
            return
        call, arguments, options = step
        kill = self.random.randrange(14) if self.random.random() < 0.3 else 1000
        self.log.append((call.__name__, arguments[0].name, options, kill))
        before, stamp = self.contents(), self.manifest.get("source_stamp")
        try:
            with killed_at(kill):
                call(*arguments, **options)
        except (UsageError, InputError) as error:
            self.log.append(str(error))
            assert self.contents() == before
        except Killed:
            pass
        else:
            self.check_finished()
        if call is release and options.get("replace_source") and self.manifest.get("source_stamp") != stamp:
            self.source, self.lora = arguments[0], options["lora"]

    @property
    def manifest(self):
        path = self.folder / "manifest.json"
        return json.loads(path.read_text()) if path.exists() else {}

    @property
    def records(self):
        return self.manifest.get("types", {})

    def present(self):
        paths = {key: [self.folder / file["path"] for file in each["files"]] for key, each in self.records.items()}
        return {key: files for key, files in paths.items() if all(map(Path.exists, files))}

    def contents(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}

    def check(self):
        """What holds even after a kill."""
        for path, data in self.contents().items():
            assert b"Alice" not in data and b"pytest-" not in data, path  # noqa: PT018
        sums = self.folder / "SHA256SUMS"
        if sums.exists() and any((self.folder / line[66:]).exists() for line in sums.read_text().splitlines()):
            run_program(["sha256sum", "--quiet", "-c", "--ignore-missing", sums], cwd=self.folder, check=True)
        for key, files in self.present().items():
            if key in self.manifest["pending"]:
                continue
            size, tensors = sum(path.stat().st_size for path in files), read_raw_tensors(*files)
            limits = {"800k": 800_000, "7bpw": 7 * self.records[key]["weights"] / 8}
            assert size <= limits.get(key, size)
            assert tensors[NORM] == self.norm()
        card = (self.folder / "README.md").read_text() if (self.folder / "README.md").exists() else ""
        for _, name, figure in ROW.findall(card):
            parts = list(self.folder.glob(name.replace("-00001-of", "-*-of")))
            if len(parts) == int((re.findall(r"-of-(\d+)", name) or [1])[0]):
                assert (
                    figure
                    == f"{self.measure(self.folder / name, re.search('tokens of `(.*?)`. ?$', card, re.M)[1]):.3g}"
                )
        assert (self.folder / "quality.png").exists() or "quality.png" not in card or self.log[-1][-1] < 1000

    def check_finished(self):
        problems = [line for check in verify(self.folder).checks if check.status == "fail" for line in check.details]
        assert [line for line in problems if not line.startswith("chat template")] == []  # the source's is broken
        keys = [read_keys(files[0]) for files in self.present().values()]
        for key in ("general.name", "general.license", "tokenizer.chat_template", "deepseek2.rope.freq_base"):
            assert len({each.get(key) for each in keys}) <= 1, key
        card = (self.folder / "README.md").read_text()
        assert all(f"license: {each['general.license']}" in card for each in keys)
        assert (self.folder / "quality.png").exists() == ("](quality.png)" in card) == bool(ROW.search(card))
        assert all(any(path.glob("*.part")) for path in self.folder.rglob("*.partial"))

    def norm(self):
        return load_file(self.source / "model.safetensors")["model.norm.weight"].float().numpy().tobytes()

    def measure(self, path, text):
        facts = (hashlib.sha256(path.read_bytes()).digest(), path.name, self.source, self.lora, text)
        facts += tuple(each.read_bytes() for each in sorted(path.parent.glob(path.name.replace("-00001-of", "-*-of"))))
        if facts not in self.measured:
            result = evaluate(path, self.source, self.inputs / text, lora=self.lora, context=CONTEXT, threads=1)
            self.measured[facts] = result.files[0].kl_mean
        return self.measured[facts]


@pytest.mark.parametrize("seed", range(int(os.environ.get("MOE2GGUF_HISTORIES", "3"))))
def test_a_release_stays_true_after_random_steps(seed, inputs, measured, tmp_path):
    history = History(seed, inputs, tmp_path / "release", measured)
    for _ in range(12):
        try:
            history.take_a_step()
            history.check()
        except BaseException as error:
            error.add_note("\n".join(map(str, history.log)))
            raise
