"""The text `builtin`."""

import json
import re
import tomllib
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

from convert import calibrate, evaluate, hf2gguf, release
from tests.calibration.texts import CONTEXT, chunks, write_letters
from tests.support.files import read_keys
from tests.support.real import GRANITE, REAL_FILES, ROOT, real_model

HOME = ROOT / "convert" / "texts" / "builtin"
TEMPLATES = sorted(REAL_FILES.glob("*/*/chat_template.jinja")) + sorted(REAL_FILES.glob("*/*/tokenizer_config.json"))
TALK = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


def passages_of(purpose):
    """All that is said, and all that is thought."""
    for path in (HOME / purpose).glob("*.toml"):
        for record in tomllib.loads(path.read_text(encoding="utf-8"))["records"]:
            for part in record.get("messages", [record]):
                yield from (part[field].strip() for field in ("text", "content", "reasoning") if part.get(field))


def rendered(template, *texts, **options):
    """As the reader hands it to a tokenizer."""
    pieces = []

    def encode(text, _):
        pieces.append(text)
        return list(text.encode())

    keys = {"tokenizer.ggml.tokens": [f"t{number}" for number in range(256)]}
    ids = chunks(keys | ({"tokenizer.chat_template": template} if template else {}), *texts, encode=encode, **options)
    return "".join(pieces), ids


@pytest.mark.parametrize(("purpose", "least"), [("calibration", 150_000), ("evaluation", 20_000)])
def test_it_is_long_and_varied_and_labelled(purpose, least):
    text = "\n".join(passages_of(purpose))
    assert len(Tokenizer.from_file(str(real_model(GRANITE) / "tokenizer.json")).encode(text).ids) > 1.2 * least
    assert len(text) > 4.2 * least  # no tokenizer packs more characters into a token
    assert len(zlib.compress(text.encode(), 9)) > 0.3 * len(text.encode())  # filled templates pack far better
    assert len({unicodedata.name(letter).split()[0] for letter in set(text) if letter.isalpha()}) > 6  # scripts
    assert all(path.read_text(encoding="utf-8").startswith("# Model-written") for path in (HOME / purpose).iterdir())


def test_the_two_texts_share_no_passage():
    def runs(purpose):
        words = re.findall(r"[^\W\d_]{2,}", " ".join(passages_of(purpose)))
        return {tuple(words[start : start + 12]) for start in range(len(words))}

    assert runs("calibration") & runs("evaluation") == set()


@pytest.mark.parametrize("template", [None, TALK, "{{ raise_exception('no') }}", "{% if %}"])
@pytest.mark.parametrize("purpose", ["calibration", "evaluation"])
def test_no_template_loses_any_of_it(template, purpose):
    text, _ = rendered(template, "builtin", for_calibrating=purpose == "calibration")
    assert [each[:60] for each in passages_of(purpose) if each not in text] == []
    assert ("<assistant>" in text) == (template == TALK)


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.parent.name)
def test_conversations_go_through_publishers_templates(path):
    template = path.read_text() if path.suffix == ".jinja" else json.loads(path.read_text()).get("chat_template")
    text, _ = rendered(template, "builtin", for_calibrating=True)
    assert len(text) > 0.95 * sum(map(len, passages_of("calibration")))
    assert (len(re.findall(r'^Tools: \[\{"type"', text, re.MULTILINE)) > 15) == ("tool" not in (template or ""))


def test_a_short_start_has_every_kind():
    text, _ = rendered(None, "builtin", for_calibrating=True, tokens=60_000)
    for path in (HOME / "calibration").iterdir():
        first = tomllib.loads(path.read_text(encoding="utf-8"))["records"][0]
        assert (first.get("text") or first["messages"][-1]["content"]).strip() in text, path.name


def test_it_takes_turns_with_a_text_of_ones_own(tmp_path):
    own = write_letters(tmp_path / "own.txt", 1000)
    mixed, alone, mine = (rendered(None, *each, tokens=160)[1] for each in (["builtin", own], ["builtin"], [own]))
    np.testing.assert_equal([mixed[::2], mixed[1::2]], [alone[:10], mine[:10]])


def test_a_file_of_that_name_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("builtin").write_text("My own words. " * 9)
    assert rendered(None, "builtin")[0].startswith("My own words.")


def test_every_command_takes_it(model, tmp_path):
    options = {"context": CONTEXT, "tokens": 4 * CONTEXT}
    assert read_keys(calibrate(model, "builtin", tmp_path, **options).path)["imatrix.datasets"] == ["builtin"]
    (path,) = hf2gguf(model, tmp_path, outtype="q4_0", calibrate="builtin", **options).paths
    assert evaluate(path, model, "builtin", **options).chunks == 4

    texts = {"calibrate": "builtin", "evaluate": "builtin", "evaluate_tokens": 2 * CONTEXT}
    result = release(model, tmp_path / "out", types="q4_0", **texts, **options)

    card = (tmp_path / "out" / "README.md").read_text()
    assert not [each for each in result.warnings if "flatter" in each]
    assert f"{4 * CONTEXT} tokens of `builtin` (moe2gguf's own text, which is model-written)" in card
    assert f"on {2 * (CONTEXT // 2 - 1)} tokens of `builtin`" in card


def test_the_note_about_an_uncalibrated_size_names_it(model):
    assert any("--calibrate builtin" in note for note in hf2gguf(model, target_size="9bpw", dry_run=True).notes)
