"""An option is declared once, and reaches every command and every output."""

import inspect
import json
import pydoc
import re

import pytest

from convert import InputError, UsageError, calibrate, edit, evaluate, gguf2gguf, hf2gguf, release
from convert.specs import OPTIONS, Request
from convert.specs.declaration import flag_of
from fixtures.adapters import write_adapter
from tests.support.command import run
from tests.support.real import ROOT

pytestmark = pytest.mark.quick

CALLS = [hf2gguf, gguf2gguf, release, edit, calibrate, evaluate]


def flags_of(keywords):
    return {
        flag
        for keyword in keywords
        for flag in [switch.flags[0] for switch in OPTIONS[keyword].switches] or [flag_of(keyword)]
    }


def options_of(call):
    return inspect.signature(call).parameters.keys() & OPTIONS.keys()


@pytest.mark.parametrize("call", CALLS)
def test_a_command_has_the_options_of_its_call(call):
    shown = set(re.findall(r"^  (--[\w-]+)", run("--help", command=call.__name__).stdout, re.MULTILINE))
    only_in_python = {"--scheduler"} if call is edit else set()
    assert shown & flags_of(OPTIONS) == flags_of(options_of(call)) - only_in_python


def test_each_option_is_in_the_manual():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert [flag for flag in flags_of(OPTIONS) if f"`{flag}" not in manual] == []


def test_an_unknown_keyword(model):
    with pytest.raises(TypeError, match="tensor_types"):
        hf2gguf(model, tensor_types=["ffn=q8_0"])
    with pytest.raises(TypeError, match="overwrite"):  # which only another call takes
        hf2gguf(model, overwrite=True)


def test_iterators_reach_every_type_of_a_release(model, tmp_path):
    write_adapter(model, tmp_path / "adapter", target_modules=["o_proj"])
    options = {"lora": [tmp_path / "adapter"], "tensor_type": ["attn_output=f32"]}

    paths = release(
        model, tmp_path / "all", types=iter(["q4_0", "q5_0"]), **{key: iter(options[key]) for key in options}
    ).paths

    for path, outtype in zip(paths, ["q4_0", "q5_0"], strict=True):
        (alone,) = hf2gguf(model, tmp_path, outtype=outtype, **options).paths
        assert path.read_bytes() == alone.read_bytes()


def test_the_calls_that_take_nearly_every_option():
    assert OPTIONS.keys() - options_of(release) == {
        "dspark",
        "target_model_dir",
        "target_size",
        "vram",
        "ram",
        "ctx_size",
    }
    only_in_release = {"config", "evaluate", "base_model", "repo", "unset", "replace_source", "overwrite"}
    only_in_release |= {"evaluate_tokens", "max_kl"}
    assert OPTIONS.keys() - options_of(hf2gguf) == {"allow_requantize", *only_in_release}


@pytest.mark.parametrize("call", CALLS)
def test_each_option_shows_in_help(call):
    assert "chat_template" in options_of(call)
    assert all(f"    {keyword}: " in pydoc.render_doc(call) for keyword in options_of(call))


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


@pytest.mark.parametrize("keyword", ["split_max_size", "target_size", "ram"])
@pytest.mark.parametrize(
    ("given", "size"), [("24GiB", 24 * 2**30), (" 1.5 gb", 15 * 10**8), (".5Gi", 2**29), ("2,000,000", 2 * 10**6)]
)
def test_all_sizes_are_parsed_alike(keyword, given, size):
    request = Request.parse({keyword: given})
    found = request.split.split_max_size or (request.size.target_size or request.machine.ram).in_bytes()
    assert found == size


def test_messages_name_the_option_that_was_typed(model, tmp_path):
    with pytest.raises(UsageError, match=r"^--types 1KiB cannot be reached"):
        release(model, tmp_path / "out", types="1KiB")
    with pytest.raises(UsageError, match=r"^--types q9 is not supported"):
        release(model, tmp_path / "out", types="q9")


def test_all_missing_extras_are_named_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("convert.extras.find_spec", lambda module: module == "transformers")
    with pytest.raises(UsageError, match=r"torch.*llama_cpp and matplotlib.*\[transformers,llama,plot,dask\]"):
        release(tmp_path / "absent", tmp_path, calibrate="builtin", evaluate="builtin", scheduler="tcp://127.0.0.1:1")
