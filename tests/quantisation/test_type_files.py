"""--tensor-type-file with comments or a GGUF file, and files on the Hub."""

import pytest

from convert import InputError, UsageError, calibrate, hf2gguf, release
from tests.calibration.texts import CONTEXT, write_letters
from tests.support.command import convert
from tests.support.files import read_types
from tests.support.hub import REPO, as_the_hub

MIX = {"outtype": "q5_0", "tensor_type": [r"blk\.1\.ffn_down=q8_0", "attn_output=q4_1", r"^output\.=f32"]}


def test_comments(model, tmp_path):
    path = tmp_path / "types.txt"
    path.write_bytes("\ufeff# experts: ffn_up=q4_0\r\nffn_down=q8_0  #more=less\r\n\r\n  # attn=q4_0".encode())
    types = read_types(hf2gguf(model, tmp_path, tensor_type_file=path).paths[0])
    assert {name for name, type_ in types.items() if type_.startswith("Q")} == {n for n in types if "ffn_down" in n}


@pytest.mark.parametrize("split", [0, 20])
def test_a_gguf_files_types_are_copied(split, model, tmp_path):
    (whole,) = hf2gguf(model, tmp_path / "whole.gguf", **MIX).paths
    paths = hf2gguf(model, tmp_path / "theirs.gguf", split_max_tensors=split, **MIX).paths
    result = hf2gguf(model, tmp_path / "ours.gguf", tensor_type_file=paths[-1])
    assert read_types(result.paths[0]) == read_types(whole)
    assert not [note for note in result.notes if "match no tensor" in note]


def test_matrices_that_it_lacks_are_named(model, published, tmp_path):
    (theirs,) = hf2gguf(published("qwen3-moe"), tmp_path / "theirs.gguf", outtype="q8_0").paths
    notes = hf2gguf(model, tensor_type_file=theirs, dry_run=True).notes
    assert any(note.startswith("theirs.gguf lacks ") for note in notes)


def test_it_is_never_overwritten(model, tmp_path):
    (theirs,) = hf2gguf(model, tmp_path / "theirs.gguf", **MIX).paths
    with pytest.raises(UsageError, match="overwrite"):
        hf2gguf(model, theirs, tensor_type_file=theirs)


def test_a_release_keeps_the_types_and_not_the_file(model, tmp_path):
    (theirs,) = hf2gguf(model, tmp_path / "theirs.gguf", **MIX).paths
    expected, config = read_types(theirs), tmp_path / "release.toml"
    config.write_text('[variants.like]\ntype = "auto"\ntensor_type_file = "theirs.gguf"')
    assert read_types(release(model, tmp_path / "out", config=config).paths[0]) == expected
    theirs.unlink()
    assert [each.action for each in release(model, tmp_path / "out").types] == ["keep"]


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    (tmp_path / "served").mkdir()
    with as_the_hub(tmp_path / "served", monkeypatch) as hub:
        yield hub


@pytest.mark.parametrize(
    "address", [f"hf://{REPO}/", f"https://huggingface.co/{REPO}/blob/main/", f"hf://{REPO}@main/"]
)
def test_types_come_from_the_headers_of_a_split_on_the_hub(address, hub, model, tmp_path):
    (whole,) = hf2gguf(model, tmp_path / "whole.gguf", **MIX).paths
    first = hf2gguf(model, hub.folder / "Q5" / "m.gguf", split_max_tensors=30, **MIX).paths[0]
    with first.open("ab") as file:
        file.truncate(2**30)

    ours = convert(model, "--tensor-type-file", f"{address}Q5/{first.name}")

    assert read_types(ours) == read_types(whole)
    assert hub.served < 2**26


def test_an_imatrix_on_the_hub_is_cached(hub, model, tmp_path, monkeypatch):
    text = write_letters(tmp_path / "text.txt", 2 * CONTEXT)
    path = calibrate(model, text, hub.folder / "imatrix.gguf", context=CONTEXT, threads=1).path
    expected = convert(model, "--outtype", "q4_0", "--imatrix", path).read_bytes()
    for is_offline in (False, True):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", is_offline)
        assert convert(model, "--outtype", "q4_0", "--imatrix", f"hf://{REPO}/imatrix.gguf").read_bytes() == expected


@pytest.mark.parametrize("keyword", ["imatrix", "tensor_type_file"])
@pytest.mark.parametrize(
    ("address", "error", "words"),
    [
        (f"hf://{REPO}/other.gguf", InputError, "there is no file other.gguf. The repository has real.gguf"),
        ("hf://org/none/real.gguf", InputError, "org/none is no Hub model that you can read"),
        (f"hf://{REPO}", UsageError, "Write it as hf://OWNER/NAME/FILE"),
        (f"hf://{REPO}/real.gguf", InputError, "real.gguf"),
    ],
)
def test_wrong_addresses(keyword, address, error, words, hub, model):
    (hub.folder / "real.gguf").write_bytes(b"<html>" * 50)
    with pytest.raises(error, match=words):
        hf2gguf(model, outtype="q4_0", **{keyword: address})
