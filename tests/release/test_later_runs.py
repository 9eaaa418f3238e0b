"""One release over several days: sizes, variants, later runs, edits, uploads and the card."""

import hashlib
import json
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import ModelCard
from huggingface_hub.utils import filter_repo_objects, validate_repo_id

from convert import InputError, StorageError, UsageError, edit, hf2gguf, release, verify
from fixtures.adapters import write_adapter
from fixtures.edit import add_mtp_layer, editing_json, editing_tensors
from fixtures.families import RECIPES
from fixtures.towers import TOWERS
from tests.calibration.texts import CONTEXT, write_letters
from tests.release.test_build import assert_sums_hold, stamps
from tests.support.command import convert, run
from tests.support.files import read_keys, read_raw_tensors, read_types
from tests.support.interrupting import interrupt
from tests.support.quantising import random_entries, write_gguf_imatrix

TEMPLATE = "{% for m in messages %}NEW {{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "release"


@pytest.fixture
def template(tmp_path):
    (tmp_path / "new.jinja").write_text(TEMPLATE)
    return tmp_path / "new.jinja"


@pytest.fixture
def imatrix(model, tmp_path):
    return write_gguf_imatrix(tmp_path / "imatrix.gguf", random_entries(hf2gguf(model, dry_run=True).tensors))


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def card_of(folder):
    return (folder / "README.md").read_text()


def notes_of(result):
    return "\n".join(result.notes)


def record_hashing(monkeypatch):
    """A list that gets the path of each file as it is hashed."""
    paths, file_digest = [], hashlib.file_digest

    def recording(file, name):
        paths.append(Path(file.name))
        return file_digest(file, name)

    monkeypatch.setattr(hashlib, "file_digest", recording)
    return paths


def test_one_run_calibrates_sizes_and_evaluates(model, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)
    # On few tokens, one flip of an expert would decide the order of the figures.
    texts = [write_letters(tmp_path / f"{seed}.txt", chunks * CONTEXT, seed) for seed, chunks in ((0, 3), (1, 40))]
    arguments = [model, "--types", "bf16,q8_0,q4_k_m,1.3M,1.1M", "--outdir", folder, "--context", CONTEXT, "--json"]
    arguments += ["--calibrate", texts[0], "--evaluate", texts[1]]
    planned = json.loads(run(*arguments, "--dry-run", command="release").stdout)
    assert not folder.exists()

    result = json.loads(run(*arguments, command="release").stdout)

    assert (result["paths"], result["imatrix"]) == (planned["paths"], planned["imatrix"])
    assert 1.287e6 < result["types"][3]["size"] <= 1.3e6
    assert_sums_hold(folder, 6)
    qualities = [record["quality"]["kl_mean"] for record in manifest_of(folder)["types"].values()]
    assert qualities[0] < qualities[1] < qualities[3] < qualities[4]
    assert all(f"| {quality:.3g} ± " in card_of(folder) for quality in qualities)
    assert [each["quality"]["kl_mean"] for each in result["types"]] == qualities
    assert "](quality.png)" in card_of(folder)
    assert (folder / "quality.png").read_bytes().startswith(b"\x89PNG")

    before = stamps(folder)
    with monkeypatch.context() as patch:
        for module in ("layerwise.skeleton", "layerwise.calibration", "kernels.encode"):  # they bring torch and numba
            patch.setitem(sys.modules, f"convert.{module}", None)
        patch.setattr("convert.checks.llama.running", None)
        hashed = record_hashing(patch)
        assert json.loads(run(*arguments, command="release").stdout)["written"] == []
        assert stamps(folder) == before
        assert sorted(path for path in hashed if path.suffix == ".gguf") == sorted(folder.glob("*.gguf"))
    with pytest.raises(UsageError, match=r"take 1\.3M past its size"):
        edit(folder, override_kv={"general.description": "Long " * 9000})
    edit(folder, override_kv={"general.description": "Long " * 200})  # for which a size leaves room
    monkeypatch.setattr("convert.layerwise.model.LayerwiseModel.start_layer", None)
    later = release(model, folder, types="q4_k_m,1.3M,1.2M")
    assert (later.written, "is guessed" in notes_of(later)) == (later.paths[2:], False)
    assert later.paths[2].stat().st_size <= 1.2e6
    assert card_of(folder).count(" ± ") == 5
    assert "no figures for 1.2M; --evaluate with 1.txt" in notes_of(later)

    longer = release(model, folder, override_kv={"general.description": "Long " * 9000})
    assert [each.action for each in longer.types] == ["edit"] * 3 + ["make"] * 3
    assert [each.size <= 1e6 * float(each.name[:-1]) for each in longer.types[3:]] == [True] * 3
    assert [bool(each.quality) for each in longer.types] == [True] * 3 + [False] * 3


def test_variants_side_by_side(model, folder, tmp_path):
    (tmp_path / "types.txt").write_text("ffn_down=q5_1")
    config = (
        '[variants.Mine]\r\ntype = "q4_0"\r\ntensor-type-file = "types.txt"\r\ntensor_type = {attn_output = "f16"}\r\n'
    )
    (tmp_path / "release.toml").write_text(f'{config}[variants.tiny]\ntype = "1.1M"\n', encoding="utf-8-sig")

    result = release(model, folder, types="q4_k_m,Q4_K_M:moe", config=tmp_path / "release.toml", model_name="Tiny")

    assert list(manifest_of(folder)["types"]) == ["q4_k_m", "q4_k_m:moe", "mine", "tiny"]
    assert [path.stem for path in result.paths] == [
        "Tiny-Q4_K_M",
        "Tiny-moe_Q4_K_M",
        "Tiny-mine_Q4_0",
        "Tiny-tiny_Q6_K",
    ]
    alone = [
        ("q4_k_m",),
        ("q4_k_m", "--recipe", "moe"),
        ("q4_0", "--tensor-type", "ffn_down=q5_1", "--tensor-type", "attn_output=f16"),
    ]
    for path, options in zip(result.paths, alone, strict=False):
        assert path.read_bytes() == convert(model, "--outtype", *options).read_bytes()
    assert release(model, folder, types="mine", config=tmp_path / "release.toml").paths == result.paths[2:3]
    (tmp_path / "types.txt").unlink()
    contents = result.paths[2].read_bytes()
    result.paths[2].unlink()
    assert release(model, folder, types="mine").written[0].read_bytes() == contents

    replacing = release(model, folder, types="q4_k_m", recipe="moe")
    assert replacing.written == result.paths[:1]
    assert re.search(
        rf"in place of {result.paths[0].name}: .*made without --recipe.*with --recipe moe", notes_of(replacing)
    )
    assert_sums_hold(folder, 4)


@pytest.mark.parametrize(
    ("types", "config", "words"),
    [
        ("q4_k_m:big", None, "no variant"),
        ("bf16:moe", None, "no variant"),
        ("12X", None, "not a size"),
        (None, "[variants.a", "not valid TOML"),
        (None, "[a]\ntype = 'q4_0'", "only tables such as"),
        (None, "[variants.a]\nrecipe = 'moe'", "needs one type"),
        (None, "[variants.a]\ntype = 'q9'", "variant a: type q9"),
        (None, "[variants.a]\ntype = 'q4_0'\nlora = 'x'", "cannot set lora"),
        (None, "[variants.a]\ntype = 'q4_0'\npure = 'no'", "pure cannot be 'no'"),
        (None, "[variants.q8_0]\ntype = 'q4_0'", "cannot be called"),
        (None, "[variants.'../a']\ntype = 'q4_0'", "cannot be called"),
    ],
)
def test_bad_variants_are_refused(types, config, words, model, folder, tmp_path):
    (tmp_path / "release.toml").write_text(config or "")
    with pytest.raises(UsageError, match=words):
        release(model, folder, types=types, config=config and tmp_path / "release.toml")
    assert not folder.exists()


def test_the_dry_run_says_what_it_would_keep_and_make(model, folder):
    (kept,) = release(model, folder, types="q8_0").paths
    before = stamps(folder)
    shown = run(model, "--outdir", folder, "--types", "q8_0,q4_0", "--dry-run", command="release").stdout
    assert stamps(folder) == before

    (made,) = release(model, folder, types="q4_0").paths

    assert re.search(rf"would keep Q8_0 .*{kept.name}\nwould make Q4_0 +{made.stat().st_size / 1e3:.2f} KB", shown)
    assert f"({made.stat().st_size:,} bytes)" in shown


@pytest.mark.parametrize("name", ["Named", None])
def test_a_later_type_has_the_name_the_metadata_and_the_template(name, model, folder, template, tmp_path):
    options = {
        "model_name": name,
        "metadata": {"general.author": "Us"},
        "chat_template": template,
        "override_kv": {"a.b": 1},
    }
    (expected,) = hf2gguf(model, tmp_path, outtype="q4_0", **options).paths
    release(model, folder, types="q8_0", **options)
    template.unlink()

    result = release(model.rename(tmp_path / "renamed"), folder, types="q8_0,q4_0")

    assert [(path.name, path.read_bytes()) for path in result.written] == [
        (f"{name or 'model'}-Q4_0.gguf", expected.read_bytes())
    ]
    assert_sums_hold(folder, 2)


def test_another_model_is_refused(model, folder, tmp_path):
    (first,) = release(model, folder, types="q8_0", model_name="First").paths
    contents = first.read_bytes()
    with editing_tensors(other := shutil.copytree(model, tmp_path / "other")) as tensors:
        tensors["lm_head.weight"] *= 2
    with pytest.raises(UsageError, match="other weights"):
        release(other, folder, types="q4_0")
    assert first.read_bytes() == contents


def test_a_run_that_remakes_a_file_says_why(model, folder, imatrix, template):
    def reasons(**options):
        return {
            each.name: each.reason for each in release(model, folder, types="q8_0,q4_0", **options).types if each.reason
        }

    assert reasons() == {}
    assert reasons(imatrix=imatrix) == {"q4_0": "there is an importance matrix now"}
    assert (folder / imatrix.name).read_bytes() == imatrix.read_bytes()
    assert reasons() == {}
    assert reasons(chat_template=template)["q8_0"] == "the key tokenizer.chat_template changes"
    with editing_tensors(model) as tensors:
        tensors["lm_head.weight"] *= 2
    with pytest.raises(UsageError, match=r"imatrix\.gguf, which is of the earlier source"):
        reasons(replace_source=True)
    assert set(reasons(replace_source=True, unset="imatrix").values()) == {"the source is replaced"}
    assert "quantize.imatrix.file" not in read_keys(folder / "model-Q4_0.gguf")
    (folder / imatrix.name).unlink()
    assert_sums_hold(folder, 2)


def test_uploaded_types_stay_listed(model, folder):
    uploaded = release(model, folder, types="bf16,q8_0", split_max_size="1.5M").paths
    sums = (folder / "SHA256SUMS").read_text()
    for path in uploaded[1:]:
        path.unlink()
    (model / "model.safetensors").touch()

    assert release(model, folder).written == ()
    assert len(release(model, folder, types="q4_k_m").written) == 1

    assert (folder / "SHA256SUMS").read_text().startswith(sums)
    assert card_of(folder).count("| BF16 |") == card_of(folder).count("| Q8_0 |") == 1
    assert [each.status for each in verify(folder).checks] == ["pass", "skip", "skip", "pass"]
    assert release(model, folder, types="bf16,q8_0", split_max_size="1.5M").written == uploaded
    assert_sums_hold(folder, 5)


def test_an_edit_reaches_every_type_and_lasts(model, folder, template, tmp_path):
    (tmp_path / "old.jinja").write_text("{% for %}")
    options = {"chat_template": tmp_path / "old.jinja", "split_max_size": "1.5M"}
    first = release(model, folder, types="bf16,q4_0", **options)
    assert "does not render" in card_of(folder)
    changes = ("--chat-template", template, "--model-name", "Better", "--override-kv", "a.b=int:3")

    done = run(folder, *changes, command="edit")

    assert done.stdout.count("wrote ") == 2
    assert_sums_hold(folder, 3)
    assert "does not render" not in card_of(folder)
    assert "# `Better`" in card_of(folder)
    later = release(model, folder, types="bf16,q4_0,q5_0", strict=True, **options)
    assert (later.paths[:3], later.written) == (first.paths, later.paths[3:])
    (from_member,) = release(first.paths[0], folder, types="q5_1").written
    for path in (later.paths[0], *later.paths[2:], from_member):
        keys = read_keys(path)
        assert (keys["tokenizer.chat_template"], keys["general.name"], keys["a.b"]) == (TEMPLATE, "Better", 3)
    assert verify(folder).ok
    assert read_keys(release(model, folder, types="q4_0", override_kv={"a.b": 4}).written[0])["a.b"] == 4


@pytest.mark.parametrize("failing", range(1, 9))
def test_an_edit_that_stops_is_finished_by_the_same_command(failing, model, folder, template, monkeypatch):
    paths = release(model, folder, types="q8_0,q4_0").paths
    renames, rename = [], Path.replace

    def fail(source, target):
        renames.append(source)
        if len(renames) == failing:
            raise OSError(5, "Input/output error")
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail)
        with pytest.raises(StorageError):
            edit(folder, chat_template=template)
    edit(folder, chat_template=template)

    assert_sums_hold(folder, 2)
    assert [read_keys(path)["tokenizer.chat_template"] for path in paths] == [TEMPLATE] * 2
    assert release(model, folder, types="q8_0,q4_0").written == ()


def test_damage_is_found_and_no_edit_hides_it(model, folder):
    _, damaged = release(model, folder, types="q8_0,q4_0").paths
    damaged.write_bytes(damaged.read_bytes()[:-40] + b"x" * 40)
    before = stamps(folder)
    done = run(folder, command="verify")
    assert (done.returncode, f"{damaged.name} has changed" in done.stdout) == (1, True)
    with pytest.raises(InputError, match="has changed since"):
        edit(folder, model_name="Other")
    assert stamps(folder) == before


def test_the_upload_leaves_out_unfinished_work(model, folder):
    interrupt((model, "--outdir", folder, "--types", "bf16"), command="release")
    result = release(model, folder, types="q4_0")
    assert re.search(r"unfinished work is left in \S+BF16.gguf.partial", notes_of(result))
    paths = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    _, _, _, _, _, flag, pattern = shlex.split(result.upload_command)
    uploaded = set(filter_repo_objects(paths, ignore_patterns=pattern))
    assert (flag, uploaded) == ("--exclude", {result.paths[0].name, "README.md", "SHA256SUMS", "manifest.json"})


@pytest.mark.parametrize("name", ["Big (tuned) 30B", "模型", "a..b--c.", "x" * 200, "--", "é.git"])
def test_the_repository_id_is_valid(name, model, folder):
    validate_repo_id(shlex.split(release(model, folder, types="q4_0", model_name=name, dry_run=True).upload_command)[2])


def test_the_publishers_words_survive(model, folder):
    (model / "README.md").write_text("---\nlicense: mit\n---\n")
    release(model, folder, types="q8_0")
    text = (
        card_of(folder).replace("license: mit", "license: other\ndatasets: [ours]").replace("---\n\n", "---\nAbove\n")
    )
    (folder / "README.md").write_bytes(f"{text}Below é".replace("\n", "\r\n").encode())

    release(model, folder, types="q4_0", base_model="org/name")

    card = ModelCard.load(folder / "README.md")
    assert (card.data.license, card.data.datasets, card.data.base_model) == ("other", ["ours"], "org/name")
    assert re.fullmatch(r"Above\s+<!-- moe2gguf:begin -->.*\| Q4_0 \|.*end -->\s+Below é", card.text, re.DOTALL)


def test_the_card_names_the_base_model(model, tmp_path):
    def lineage(source=model, **options):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        data = ModelCard.load(release(source, tmp_path / "out", types="q4_0", **options).folder / "README.md").data
        return data.base_model, data.get("base_model_relation")

    write_adapter(model, tmp_path / "adapter", target_modules=["o_proj"])
    assert lineage() == (None, None)
    assert lineage(base_model="org/own") == ("org/own", "quantized")
    assert lineage(base_model="org/own", lora=tmp_path / "adapter") == ("org/own", "finetune")
    with editing_json(tmp_path / "adapter" / "adapter_config.json") as config:
        config["base_model_name_or_path"] = "org/base"
    assert lineage(lora=tmp_path / "adapter") == ("org/base", "finetune")
    (model / "README.md").write_text("---\nbase_model: org/parent\n---\n")
    assert lineage() == lineage(convert(model)) == ("org/parent", "finetune")
    with editing_json(model / "config.json") as config:
        config["_name_or_path"] = "org/model"
    assert lineage() == ("org/model", "quantized")
    with pytest.raises(UsageError, match="no model's id"):
        lineage(base_model="not an id")


def test_a_release_for_ollama_follows_an_edit(model, folder, template):
    (path,) = release(model, folder, types="q4_0", target="ollama").paths
    edit(folder, chat_template=template)
    assert "NEW " in (folder / "Modelfile").read_text()
    assert ("-f Modelfile" in card_of(folder), "llama-server" in card_of(folder)) == (True, False)
    assert "Q4_0" in read_types(path).values()


def test_a_fine_tune_stays_one(model, folder, tmp_path):
    for seed, name in enumerate(("adapter", "other")):
        write_adapter(model, tmp_path / name, seed, target_modules=["o_proj"])
    release(model, folder, types="q8_0", lora=[(tmp_path / "adapter", 0.5)])
    before = stamps(folder)

    for lora in ([], [tmp_path / "adapter"], [(tmp_path / "other", 0.5)]):
        with pytest.raises(UsageError, match=r"made with --lora \.\.\./adapter=0\.5"):
            release(model, folder, types="q4_0", lora=lora)
    assert stamps(folder) == before

    lora = [((tmp_path / "adapter").rename(tmp_path / "moved"), 0.5)]
    (path,) = release(model, folder, types="q4_0", lora=lora).written
    assert path.name == "model-adapter-Q4_0.gguf"
    assert path.read_bytes() == hf2gguf(model, tmp_path, outtype="q4_0", lora=lora).paths[0].read_bytes()


def test_a_later_type_has_the_options_until_they_are_unset(model, folder):
    with editing_tensors(model) as tensors:
        add_mtp_layer(tensors, 3)
    options = ("--keep-mtp", "--recipe", "moe", "--tensor-type", "attn_output=f16", "--model-name", "Tiny")
    run(model, "--outdir", folder, "--types", "q4_0", *options, command="release")

    run(model, "--outdir", folder, "--types", "q4_0", "--types", "q5_0", command="release")

    assert (folder / "Tiny-Q5_0.gguf").read_bytes() == convert(model, "--outtype", "q5_0", *options).read_bytes()
    assert list(manifest_of(folder)["types"]) == ["q4_0", "q5_0"]
    assert "--spec-type draft-mtp" in card_of(folder)
    (plain,) = release(model, folder, types="q5_0", unset=["--recipe", "tensor-type"]).written
    assert plain.read_bytes() == convert(model, "--outtype", "q5_0", "--keep-mtp").read_bytes()
    assert release(model, folder, types="q4_0").written == ()
    with pytest.raises(UsageError, match="--unset nothing is no setting"):
        release(model, folder, unset="nothing")


@pytest.mark.parametrize("name", ["model-Q4_0.gguf", "model-max1.1M_Q6_K.tensor-types.txt", "SHA256SUMS"])
def test_a_foreign_file_is_replaced_only_on_request(name, model, folder):
    folder.mkdir()
    (folder / name).write_text("Mine")
    with pytest.raises(UsageError, match=f"{re.escape(name)}.*--overwrite"):
        release(model, folder, types="q4_0,1.1M")
    assert {path.name: path.read_text() for path in folder.iterdir()} == {name: "Mine"}
    release(model, folder, types="q4_0,1.1M", overwrite=True)
    assert_sums_hold(folder, 2)


def test_an_edit_checks_the_space_first_and_a_release_finishes_a_stopped_one(model, folder, monkeypatch):
    paths = release(model, folder, types="q4_0,q8_0").paths
    before, sizes = stamps(folder), [path.stat().st_size for path in paths]
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=sum(sizes) // 2))
        with pytest.raises(StorageError, match="too little disk space"):
            edit(folder, model_name="Second")
    assert stamps(folder) == before

    def stop_in_the_second_file(done, _):
        if done > sizes[0] + 100:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        edit(folder, model_name="Second", progress=stop_in_the_second_file)
    assert [read_keys(path)["general.name"] for path in paths] == ["Second", "Model"]
    assert not verify(folder).ok

    release(model, folder, types="q4_0")

    assert [read_keys(path)["general.name"] for path in paths] == ["Second"] * 2
    assert (verify(folder).ok, list(folder.glob("*.partial"))) == (True, [])


def test_a_size_is_chosen_again_for_another_checkpoint(model, folder, tmp_path):
    release(model, folder, types="1.1M")
    other = RECIPES["glm-4.7-flash"].publish(tmp_path / "other", vocab_size=512)
    (path,) = release(other, folder, replace_source=True).written
    assert (path.name[:6], 1.089e6 < path.stat().st_size <= 1.1e6) == ("other-", True)
    assert "# `other`" in card_of(folder)


def test_figures_against_another_reference_share_no_table(model, folder, tmp_path):
    options = {"evaluate": write_letters(tmp_path / "text.txt", 2 * CONTEXT), "threads": 1}
    _, q8_0, uploaded = release(model, folder, types="bf16,q8_0,q4_0", context=CONTEXT, tokens=CONTEXT, **options).paths
    uploaded.unlink()
    later = release(model, folder, types="q5_0", **options)
    assert all(each.quality for each in (*later.types, *later.other_types))
    assert "on 23 tokens of `text.txt`" in card_of(folder)

    again = release(q8_0, folder, **options)

    figures = {each.name: each.quality and each.quality.kl_mean for each in (*again.types, *again.other_types)}
    assert (figures["q8_0"] < 1e-6, figures["q4_0"]) == (True, None)
    assert "compared with the Q8_0 file" in card_of(folder)


def test_evaluating_on_the_calibration_text_is_warned_of(model, folder, tmp_path):
    text = write_letters(tmp_path / "text.txt", 2 * CONTEXT)
    release(model, folder, types="q4_0", calibrate=text, context=CONTEXT, threads=1)
    renamed = text.rename(tmp_path / "heldout.txt")

    done = run(model, "--outdir", folder, "--evaluate", renamed, "--threads", 1, command="release")

    assert "warning: heldout.txt is also the text of the importance matrix" in done.stderr
    assert "so the figures flatter them" in card_of(folder)
    assert f"{manifest_of(folder)['types']['q4_0']['quality']['kl_mean']:.3g} ±" in done.stdout


def test_a_deleted_matrix_is_measured_again_on_any_text(model, folder, tmp_path):
    text = write_letters(tmp_path / "text.txt", CONTEXT)
    options = {"types": "q4_0", "calibrate": text, "context": CONTEXT, "rounding": "nearest", "threads": 1}
    release(model, folder, **options).imatrix.unlink()
    write_letters(text, CONTEXT, seed=1)
    (second,) = release(model, folder, **options).types
    write_letters(text, CONTEXT, seed=2)  # under the same name, and with the matrix in place
    (third,) = release(model, folder, **options).types
    assert second.reason == third.reason == "the importance matrix has changed"


def test_an_overridden_key_does_not_hide_a_change_of_the_tokenizer(model, folder, tmp_path):
    chat = tmp_path / "chat.jsonl"
    words = write_letters(tmp_path / "text.txt", 2 * CONTEXT).read_text()
    chat.write_text(json.dumps({"messages": [{"role": "user", "content": words}]}))
    options = {"types": "q4_0", "calibrate": chat, "context": CONTEXT, "rounding": "nearest", "threads": 1}
    for template in (TEMPLATE, TEMPLATE.replace("NEW", "OTHER WORDS")):
        (model / "chat_template.jinja").write_text(template)
        (made,) = release(model, folder, remove_key=["tokenizer.chat_template"], **options).types
    assert made.reason == "the importance matrix has changed"


def test_an_mtp_module_that_no_type_held_is_measured_again_once_it_changes(model, folder, tmp_path):
    text = write_letters(tmp_path / "text.txt", 2 * CONTEXT)
    options = {"types": "q4_0", "calibrate": text, "context": CONTEXT, "rounding": "nearest", "threads": 1}
    with editing_tensors(model) as tensors:
        add_mtp_layer(tensors, 3)
    before = read_raw_tensors(release(model, folder, mtp="omit", **options).imatrix)
    with editing_tensors(model) as tensors:
        tensors["model.layers.3.enorm.weight"] *= 2
    after = read_raw_tensors(release(model, folder, mtp="only", **options).imatrix)
    changed = {name for name in before if bytes(before[name]) != bytes(after[name])}
    assert changed
    assert all(name.startswith("blk.3.") for name in changed)


def test_a_source_from_the_folder_is_hashed_once(model, folder, monkeypatch):
    (path,) = release(model, folder, types="bf16").paths
    hashed = record_hashing(monkeypatch)
    assert (release(path, folder).written, hashed.count(path)) == ((), 1)


def test_several_matrices_become_one_file(model, folder, imatrix, tmp_path):
    entries = random_entries(hf2gguf(model, dry_run=True).tensors)
    both = [imatrix, write_gguf_imatrix(tmp_path / "b.gguf", {name: means + 1 for name, means in entries.items()})]
    release(model, folder, types="q4_0", imatrix=both)
    later = release(model, folder, types="q4_0,q4_1")
    (alone,) = hf2gguf(model, tmp_path, outtype="q4_1", imatrix=both).paths
    assert [read_raw_tensors(path) for path in later.written] == [read_raw_tensors(alone)]
    assert release(model, folder, imatrix=both).written == ()
    assert_sums_hold(folder, 3)


def test_a_routing_table_that_only_draws_a_warning_does_not_stop_it(published, folder, tmp_path):
    model = shutil.copytree(published("deepseek-v4"), tmp_path / "model")
    with editing_tensors(model) as tensors:
        for name in [name for name in tensors if name.endswith("tid2eid")]:
            tensors[name][:, 1] = tensors[name][:, 0]
    release(model, folder, types="bf16")
    assert "the same expert twice" in card_of(folder)


def test_splits_last_and_replaced_files_are_named(model, folder):
    splits = release(model, folder, types="q8_0", split_max_size="1M").paths
    assert release(model, folder, types="q8_0").written == ()
    assert len(release(model, folder, types="bf16").written) > 1

    whole = release(model, folder, types="bf16,q8_0", split_max_size=0)

    assert len(whole.written) == 2
    assert "the release no longer has" in notes_of(whole)
    assert {str(path.relative_to(folder)) for path in splits} < set(shlex.split(whole.upload_command))
    assert all(path.exists() for path in splits)
    for path in folder.glob("*/*.gguf"):
        path.unlink()
    assert_sums_hold(folder, 2)
    release(model, folder, types="q8_0", model_name="Other")
    assert [read_keys(path)["general.name"] for path in whole.paths] == ["Other"] * 2
    assert_sums_hold(folder, 2)


def test_a_touch_drops_neither_the_draft_nor_the_text_types(model, folder):
    with editing_tensors(model) as tensors:
        add_mtp_layer(tensors, 3)
    release(model, folder, types="q8_0")
    for mtp in ("only", "omit"):
        (model / "model.safetensors").touch()
        release(model, folder, types="q8_0", mtp=mtp)
        assert_sums_hold(folder, 2)
    with editing_tensors(model) as tensors:
        tensors["model.layers.3.eh_proj.weight"] *= 2
    with pytest.raises(UsageError, match="other weights than mtp-"):
        release(model, folder, types="q8_0")


def test_every_type_may_be_uploaded_and_deleted(model, folder):
    for path in release(model, folder).paths:
        path.unlink()
    sums = (folder / "SHA256SUMS").read_text()
    (model / "model.safetensors").touch()
    assert release(model, folder).written == ()
    assert (folder / "SHA256SUMS").read_text() == sums


def test_a_command_may_repeat_what_edits_did(model, folder, template):
    release(model, folder, types="q8_0,q4_0", model_name="First")
    edit(folder, chat_template=template)
    edit(folder, model_name="Second")
    for name in ("First", "Second"):
        assert release(model, folder, types="q8_0", model_name=name, chat_template=template).written == ()
    edit(folder, model_name="First")
    later = release(model, folder, types="q8_0,q4_0")
    assert (later.written, read_keys(later.paths[0])["general.name"]) == ((), "First")


def test_edited_types_are_kept_whichever_source_made_them(model, folder):
    bf16, _ = release(model, folder, types="bf16,q8_0").paths
    edit(folder, model_name="Second")
    assert len(release(bf16, folder, types="q8_0,q4_0").written) == 1
    edit(folder, model_name="Third")
    assert release(model, folder, types="bf16,q8_0,q4_0").written == ()
    assert "will no longer match its checksum" in notes_of(edit(bf16, model_name="Alone", dry_run=True))


def test_the_projector_follows_edits_and_moves(folder, template, tmp_path):
    model = TOWERS["qwen3.5"].publish(tmp_path / "model")
    projector = release(
        model, folder, types="q8_0", override_kv={"general.author": "Us", "clip.mine": 1, "a.b": 2}
    ).projector
    edit(folder, model_name="Better", chat_template=template)
    keys = read_keys(projector)
    assert (keys["general.name"], keys["general.author"], keys["clip.mine"]) == ("Better", "Us", 1)
    assert not {"a.b", "tokenizer.chat_template"} & keys.keys()
    moved = folder.rename(tmp_path / "moved")
    before = stamps(moved)[moved / projector.name]
    (model / "model.safetensors").touch()
    assert release(model, moved, types="q8_0").written == ()
    assert stamps(moved)[moved / projector.name] == before
    assert verify(moved).ok


def test_no_matrix_is_overwritten_or_changed_unseen(model, folder, imatrix):
    folder.mkdir()
    own = Path(shutil.copy(imatrix, folder))
    contents = own.read_bytes()
    release(model, folder, types="q4_0,q4_1", imatrix=own)
    entries = random_entries(hf2gguf(model, dry_run=True).tensors)
    write_gguf_imatrix(imatrix, {name: means + 1 for name, means in entries.items()})

    second = release(model, folder, types="q4_0", imatrix=imatrix)

    assert (own.read_bytes(), second.imatrix.read_bytes()) == (contents, imatrix.read_bytes())
    assert "Q4_1 was made with another importance matrix" in notes_of(second)
    assert release(model, folder, types="q4_0").written == ()
    second.imatrix.write_bytes(contents)
    for types in ("q4_0", "q8_0"):
        with pytest.raises(UsageError, match="has changed since"):
            release(model, folder, types=types)


def test_evaluating_later_makes_no_type(model, folder, tmp_path):
    options = {"evaluate": write_letters(tmp_path / "text.txt", CONTEXT, 0), "context": CONTEXT, "threads": 1}
    release(model, folder, types="q4_0")
    (folder / "quality.png").write_text("The publisher's")
    with pytest.raises(UsageError, match="would overwrite it"):
        release(model, folder, **options)
    (folder / "quality.png").unlink()

    assert release(model, folder, **options).written == ()

    assert manifest_of(folder)["types"]["q4_0"]["quality"]
    assert (folder / "quality.png").exists()
    release(model, folder, types="q4_0", recipe="moe")
    assert not (folder / "quality.png").exists()


def test_a_readme_that_was_there_first_keeps_all_its_words(model, folder):
    begin, end = "<!-- moe2gguf:begin -->", "<!-- moe2gguf:end -->"
    folder.mkdir()
    (folder / "README.md").write_text(f"---\nlicense: mit\ndate: 2026-01-01\n---\n{begin}\nMine\n{begin}\n{end}\n")
    release(model, folder, types="q8_0")
    assert all(words in card_of(folder) for words in ("license: mit", "date: 2026", "- gguf", "Mine", "| Q8_0 |"))


def test_a_damaged_manifest_is_refused_with_the_place(model, folder):
    release(model, folder, types="q8_0")
    with editing_json(folder / "manifest.json") as manifest:
        manifest["types"]["q8_0"]["files"] = []
    with pytest.raises(UsageError, match=r"damaged at types\.q8_0\.files"):
        verify(folder)


def test_a_type_that_was_listed_and_not_yet_renamed_does_not_pass_for_uploaded(model, folder, monkeypatch):
    rename = Path.replace

    def fail(source, target):
        if Path(target).suffix == ".gguf":
            raise OSError(5, "Input/output error")
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail)
        with pytest.raises(StorageError):
            release(model, folder, split_max_size="1.5M")
    release(model, folder)
    assert_sums_hold(folder, 5)


def test_a_machine_is_refused_with_the_way_to_a_size(model, folder):
    done = run(model, "--outdir", folder, "--vram", "24GiB", command="release")
    assert done.returncode == 2
    assert "takes sizes in --types" in done.stderr
