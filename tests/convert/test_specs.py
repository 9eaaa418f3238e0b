"""An option is declared once, and reaches every command and every output."""

import pytest

from convert import hf2gguf, release
from convert.specs import ALL_SPECS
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
        assert (path.name, path.read_bytes()) == (alone.name, alone.read_bytes())
