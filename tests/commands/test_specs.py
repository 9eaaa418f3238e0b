"""An option is declared once, and reaches every command and every output."""

import inspect
import json
import pydoc
import re
from typing import get_args

import pytest

from convert import InputError, calibrate, edit, evaluate, gguf2gguf, hf2gguf, release
from convert.jobs.calibrate import CALIBRATE_OPTIONS
from convert.jobs.evaluate import EVALUATE_OPTIONS
from convert.specs import ALL_SPECS, GGUF_SPECS, HF2GGUF_SPECS, RELEASE_SPECS, KeySpec, RunSpec
from convert.specs.option import flag_of, options_of
from fixtures.adapters import write_adapter
from tests.support.command import run
from tests.support.real import ROOT

FLAGS = [
    flag
    for spec in ALL_SPECS
    for keyword, option in options_of(spec).items()
    for flag in [switch.flags[0] for switch in option.switches] or [flag_of(keyword)]
]


@pytest.mark.parametrize("command", ["hf2gguf", "release"])
def test_each_option_is_a_flag(command):
    assert set(FLAGS) <= {word.rstrip(",") for word in run("--help", command=command).stdout.split()}


def test_each_option_is_in_the_manual():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert [flag for flag in FLAGS if f"`{flag}" not in manual] == []


def test_an_unknown_keyword(model):
    with pytest.raises(TypeError, match="tensor_types"):
        hf2gguf(model, tensor_types=["ffn=q8_0"])


def test_iterators_reach_every_type_of_a_release(model, tmp_path):
    write_adapter(model, tmp_path / "adapter", target_modules=["o_proj"])
    options = {"lora": [tmp_path / "adapter"], "tensor_type": ["attn_output=f32"]}

    paths = release(
        model, tmp_path / "all", types=iter(["q4_0", "q5_0"]), **{key: iter(options[key]) for key in options}
    ).paths

    for path, outtype in zip(paths, ["q4_0", "q5_0"], strict=True):
        (alone,) = hf2gguf(model, tmp_path, outtype=outtype, **options).paths
        assert path.read_bytes() == alone.read_bytes()


@pytest.mark.parametrize(
    ("call", "specs"),
    [(hf2gguf, HF2GGUF_SPECS), (gguf2gguf, GGUF_SPECS), (release, RELEASE_SPECS), (edit, (KeySpec, RunSpec))],
)
def test_each_option_shows_in_the_signature_and_in_help(call, specs):
    keywords = {keyword for spec in specs for keyword in options_of(spec)}
    declared = get_args(call.__annotations__["options"])[0].__annotations__
    assert declared.keys() == keywords < inspect.signature(call).parameters.keys()
    assert all(f"    {keyword}: " in pydoc.render_doc(call) for keyword in keywords)


def test_the_keywords_of_the_calls_that_run_text():
    for call, accepted in ((calibrate, CALIBRATE_OPTIONS), (evaluate, EVALUATE_OPTIONS)):
        assert get_args(call.__annotations__["options"])[0].__annotations__.keys() == set(accepted)


def test_help_groups_the_options():
    groups = dict(re.findall(r"^(\w[\w ]*):\n((?:  .*\n)+)", run("--help").stdout, re.MULTILINE))
    assert "--target-size" in groups["Types"]
    assert "--chat-template" in groups["Metadata"]
    assert "--split-max-size" in groups["Splits"]


def test_metadata_as_a_dict(model, tmp_path):
    metadata = {"general.author": "Us", "general.tags": ["a", "b"]}
    (tmp_path / "metadata.json").write_text(json.dumps(metadata))
    files = [
        hf2gguf(model, vocab_only=True, metadata=each).paths[0].read_bytes()
        for each in (metadata, tmp_path / "metadata.json")
    ]
    assert files[0] == files[1]
    with pytest.raises(InputError, match="author is not a key"):
        hf2gguf(model, metadata={"author": "Us"})
