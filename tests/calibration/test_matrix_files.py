"""Importance matrices as other tools write them, several at once, and in `info` and `verify`."""

import json
import re
import shlex
import shutil

import gguf
import numpy as np
import pytest
import torch

from convert import InputError, calibrate, edit, gguf2gguf, hf2gguf, model_info, verify
from fixtures.adapters import write_adapter
from fixtures.edit import add_mtp_layer, editing_json, editing_tensors
from fixtures.families import RECIPES
from tests.calibration.texts import CONTEXT, write_letters
from tests.support.command import USAGE, refusal, run
from tests.support.files import read_keys, read_raw_tensors, read_types
from tests.support.quantising import random_entries, random_importance, write_gguf_imatrix, write_legacy_imatrix

WIDE = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return RECIPES["qwen3-moe"].publish(tmp_path_factory.mktemp("wide") / "model", torch.bfloat16, **WIDE)


@pytest.fixture
def entries(wide):
    """Matrices with the same input have the same entry."""
    entries = random_entries(hf2gguf(wide, dry_run=True).tensors)
    return {name: entries[re.sub("attn_[kv]", "attn_q", name).replace("gate_exps", "up_exps")] for name in entries}


@pytest.fixture
def tensors_with(wide, tmp_path):
    def convert(imatrix):
        return read_raw_tensors(hf2gguf(wide, tmp_path / "out.gguf", outtype="q4_0", imatrix=imatrix).paths[0])

    return convert


def renamed(pattern, replacement):
    return lambda entries: {re.sub(pattern, replacement, name): rows for name, rows in entries.items()}


def one_entry_for_each_expert(entries):
    single = {name: rows for name, rows in entries.items() if "_exps" not in name}
    for name in entries.keys() - single.keys():
        single |= {name.replace("_exps", f".{number}"): row[None] for number, row in enumerate(entries[name])}
    return single


@pytest.mark.parametrize("write", [write_gguf_imatrix, write_legacy_imatrix])
@pytest.mark.parametrize(
    "change",
    [
        renamed("(gate|up)_exps", "gate_up_exps"),
        renamed("gate_exps", "up_exps"),
        renamed(r"attn_[qkv]\.", "attn_qkv."),
        renamed("$", " (view) (permuted)"),
        one_entry_for_each_expert,
    ],
    ids=["fused experts", "no gate", "fused attention", "views", "single experts"],
)
def test_the_same_data_under_other_names(change, write, entries, tensors_with, tmp_path):
    options = {"tokens": np.array([64])} if write is write_gguf_imatrix else {}
    twin = write_legacy_imatrix(tmp_path / "twin.dat", entries)
    assert (
        tensors_with(write(tmp_path / "given", change(entries), **options)) == tensors_with(twin) != tensors_with(None)
    )


def test_one_row_may_stand_for_all_experts(entries, tensors_with, tmp_path):
    given = write_legacy_imatrix(tmp_path / "given", {name: rows[:1] for name, rows in entries.items()})
    twin = {name: np.repeat(rows[:1], len(rows), axis=0) for name, rows in entries.items()}
    assert tensors_with(given) == tensors_with(write_legacy_imatrix(tmp_path / "twin", twin))


def test_a_matrix_that_the_gguf_library_gave_an_architecture(entries, tensors_with, tmp_path):
    twin, given = write_gguf_imatrix(tmp_path / "twin.gguf", entries), tmp_path / "given.gguf"
    given.write_bytes(twin.read_bytes().replace(b"\7\0\0\0\0\0\0\0imatrix", b"\7\0\0\0\0\0\0\0mistral"))
    assert read_keys(given)["general.architecture"] == "mistral"
    assert tensors_with(given) == tensors_with(twin)
    assert (model_info(given).imatrix.entries, verify(given).ok) == (len(entries), True)


def test_several_matrices_are_merged_by_their_counts(wide, entries, tensors_with, tmp_path):
    first = {name: np.ceil(rows) for name, rows in entries.items()}  # whole numbers add exactly
    second = {name: np.ceil(random_importance(rows.shape, 7)) for name, rows in entries.items()}
    only_in_the_first = second.pop("blk.0.attn_output.weight")
    a = write_gguf_imatrix(tmp_path / "a.gguf", first, np.array([1536]))
    b = write_gguf_imatrix(tmp_path / "b.gguf", second, np.array([512]))
    meant = first | {name: (3 * first[name] + rows) / 4 for name, rows in second.items()}
    expected = tensors_with(write_gguf_imatrix(tmp_path / "meant.gguf", meant, np.array([64])))

    done = run(wide, "--outtype", "q4_0", "--imatrix", a, "--imatrix", b, "--outfile", tmp_path / "merged.gguf")

    assert (done.returncode, read_raw_tensors(tmp_path / "merged.gguf")) == (0, expected)
    assert read_keys(tmp_path / "merged.gguf")["quantize.imatrix.file"] == "a.gguf,b.gguf"
    assert tensors_with([a, a]) == tensors_with(a) != expected
    wider = write_gguf_imatrix(tmp_path / "c.gguf", {"blk.0.attn_output.weight": np.tile(only_in_the_first, 2)})
    with pytest.raises(InputError, match=r"differ in the shape of blk\.0\.attn_output"):
        tensors_with([a, wider])


def test_a_legacy_matrix_counts_512_tokens_a_call_and_none_for_an_unreached_expert(entries, tensors_with, tmp_path):
    first = {name: np.ceil(rows) + 1 for name, rows in entries.items()}
    second = {name: rows[:, ::-1].copy() for name, rows in first.items()}
    meant = {name: (3 * second[name] + rows) / 4 for name, rows in first.items()}
    name = "blk.1.ffn_down_exps.weight"
    first[name][3], meant[name][3] = 1, second[name][3]
    legacy = write_legacy_imatrix(tmp_path / "a.dat", first)  # of 4 calls
    newer = write_gguf_imatrix(tmp_path / "b.gguf", second, np.array([3 * 4 * 512]))
    assert tensors_with([legacy, newer]) == tensors_with(write_legacy_imatrix(tmp_path / "meant.dat", meant))


def test_no_other_file_is_dropped_for_being_given_first(wide, tmp_path):
    for name, text in {"a": "attn_q=q5_0", "b": "attn_k=q5_1 attn_q=q8_0"}.items():
        (tmp_path / name).write_text(text)
    both = ("--tensor-type-file", tmp_path / "a", "--tensor-type-file", tmp_path / "b")
    types = {
        each["name"]: each["type"] for each in json.loads(run(wide, *both, "--dry-run", "--json").stdout)["tensors"]
    }
    assert (types["blk.0.attn_q.weight"], types["blk.0.attn_k.weight"]) == ("Q5_0", "Q5_1")
    for flag in ("--chat-template", "--metadata"):
        assert f"{flag} is given twice" in refusal(wide, flag, tmp_path / "a", flag, tmp_path / "b", code=USAGE)


def test_a_few_tensors_that_it_lacks_get_a_type_that_needs_none(wide, entries, tmp_path):
    lacking = [f"blk.{layer}.attn_{kind}.weight" for layer in (0, 1) for kind in "qkv"]
    imatrix = write_gguf_imatrix(tmp_path / "imatrix.gguf", {name: entries[name] for name in entries.keys() - lacking})
    result = hf2gguf(wide, outtype="iq2_xxs", pure=True, imatrix=imatrix, dry_run=True)
    assert {each.name for each in result.tensors if each.type == "Q4_K"} == set(lacking)
    assert any(note.startswith("6 tensors are Q4_K") for note in result.notes)


@pytest.mark.parametrize("options", [("--outtype", "iq2_xs"), ("--tensor-type", "blk=iq1_s")], ids=["preset", "named"])
def test_the_advice_for_many_mends_them_all_at_once(options, wide, entries, tmp_path):
    imatrix = write_gguf_imatrix(tmp_path / "m.gguf", {name: entries[name] for name in entries if "exps" not in name})
    advice = shlex.split(re.search(r"--tensor-type '.*'", refusal(wide, *options, "--imatrix", imatrix))[0])
    done = run(wide, *advice, *options, "--imatrix", imatrix, "--dry-run", "--json")
    raised = {each["name"] for each in json.loads(done.stdout)["tensors"] if each["type"] == "Q4_K"}
    assert {name for name in raised if "attn_v" not in name} == {name for name in entries if "exps" in name}


@pytest.mark.parametrize("mtp", ["keep", "only"])
def test_the_mtp_layer_needs_no_entries(mtp, tmp_path):
    folder = RECIPES["glm-4.7-flash"].publish(tmp_path / "model", **WIDE)
    imatrix = write_legacy_imatrix(tmp_path / "m.dat", random_entries(hf2gguf(folder, dry_run=True).tensors))
    with editing_tensors(folder) as tensors, editing_json(folder / "config.json") as config:
        add_mtp_layer(tensors, 2)
        config["num_nextn_predict_layers"] = 1
    result = hf2gguf(folder, outtype="iq2_xxs", imatrix=imatrix, mtp=mtp, dry_run=True)
    types = {each.name: each.type for each in result.tensors}
    assert types["blk.2.ffn_up_exps.weight"] == "Q4_K"
    assert types.get("blk.1.ffn_up_exps.weight") == ("IQ2_XXS" if mtp == "keep" else None)


@pytest.fixture(scope="module")
def ours(published, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ours")
    text = write_letters(folder / "letters.txt", 4 * CONTEXT)
    return calibrate(published("glm-4.7-flash", torch.bfloat16), text, folder, context=CONTEXT, sensitivity=True)


def says_other_weights(result):
    return any("measured on other weights" in warning for warning in result.warnings)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_our_own_matrix_knows_its_weights(ours, model, tmp_path):
    options = {"outtype": "q4_0", "imatrix": ours.path}
    same = [hf2gguf(model, tmp_path, outtype=each).paths[0] for each in ("bf16", "f16", "q8_0")]
    assert not says_other_weights(hf2gguf(model, tmp_path, **options))
    assert not any(says_other_weights(gguf2gguf(path, allow_requantize=True, **options)) for path in same)

    write_adapter(model, tmp_path / "adapter", target_modules=["o_proj"])
    (tuned,) = hf2gguf(model, tmp_path / "tuned.gguf", lora=tmp_path / "adapter").paths
    assert says_other_weights(hf2gguf(model, tmp_path, lora=tmp_path / "adapter", **options))
    assert says_other_weights(gguf2gguf(tuned, **options))
    assert not verify(ours.path, model, lora=[tmp_path / "adapter"]).ok
    with pytest.raises(InputError, match="--strict refuses"):
        gguf2gguf(tuned, tmp_path / "strict.gguf", strict=True, **options)
    assert not (tmp_path / "strict.gguf").exists()


def test_one_without_a_sample_of_the_weights_is_checked_by_its_checksum(ours, model, tmp_path):
    older = shutil.copy(ours.path, tmp_path / "older.gguf")
    edit(older, remove_key=[key for key in read_keys(older) if "weight_sample" in key])
    assert not says_other_weights(hf2gguf(model, outtype="q4_0", imatrix=older))
    with editing_tensors(model) as tensors:
        tensors["model.layers.1.mlp.experts.4.up_proj.weight"][3, 3] += 1
    assert says_other_weights(hf2gguf(model, outtype="q4_0", imatrix=older))


def test_info_and_verify_describe_it(ours, model):
    described = json.loads(run(ours.path, "--json", command="info").stdout)["imatrix"]
    tensors = gguf.GGUFReader(ours.path).tensors
    counts = np.concatenate([each.data.ravel() for each in tensors if each.name.endswith("down_exps.weight.counts")])
    assert (described["tokens"], described["texts"]) == (4 * CONTEXT, ["letters.txt"])
    assert (described["entries"], described["experts"]) == (len(tensors) // 2, len(counts))
    assert len(described["rare_experts"]) == (counts < 32).sum()
    assert described["sensitivities"] == len(read_keys(ours.path)["moe2gguf.sensitivity.tensors"])
    for command, options in (("info", ()), ("verify", ("--source", model))):
        done = run(ours.path, *options, command=command)
        assert done.returncode == 0
        for words in ("192 tokens in 4 chunks", "letters.txt", f"of {len(counts)} experts", "ensitivities"):
            assert words in done.stdout


@pytest.mark.parametrize("write", [write_gguf_imatrix, write_legacy_imatrix])
def test_verify_finds_what_is_wrong_with_a_matrix(write, wide, entries, tmp_path):
    name = "blk.0.attn_output.weight"

    def failed(changed):
        checks = verify(write(tmp_path / "matrix", changed), wide).checks
        return [check.name for check in checks if check.status == "fail" and name in check.details[0]]

    assert verify(write(tmp_path / "matrix", entries), wide).ok
    assert failed(entries | {name: entries[name] * np.nan}) == ["structure"]
    assert failed(entries | {name: entries[name] * 0}) == ["values"]
    assert failed(entries | {name: entries[name][:, 1:]}) == ["entries"]
    assert failed({each: entries[each] for each in entries.keys() - {name}}) == ["entries"]


def test_mxfp4_tensors_forbid_4_bit_activations(wide, tmp_path):
    def policy(path):
        keys = read_keys(path)
        names, allowed = (keys.get(f"general.tensor_extra.{key}", []) for key in ("name", "prec_a4"))
        assert names == [name for name, type_ in read_types(path).items() if type_ == "MXFP4"]
        return set(allowed)

    (direct,) = hf2gguf(wide, tmp_path / "direct.gguf", outtype="mxfp4_moe").paths
    (bf16,) = hf2gguf(wide, tmp_path / "bf16.gguf").paths
    (indirect,) = gguf2gguf(bf16, tmp_path / "indirect.gguf", outtype="mxfp4_moe").paths
    (partly,) = gguf2gguf(direct, tmp_path / "partly.gguf", tensor_type="down_exps=bf16").paths
    (back,) = gguf2gguf(direct, tmp_path / "back.gguf", outtype="bf16").paths
    assert [policy(path) for path in (direct, partly, bf16, back)] == [{False}, {False}, set(), set()]
    assert direct.read_bytes() == indirect.read_bytes()
