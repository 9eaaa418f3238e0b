"""What a user meets around a draft: its target, its name and command, refusals and warnings, and `verify`."""

import json
import shutil

import pytest
import torch

from convert import InputError, UsageError, calibrate, gguf2gguf, hf2gguf, release, verify
from fixtures.drafts import BLOCK, DRAFTS, SELECTOR, TARGET, WINDOWS
from fixtures.edit import editing_json, editing_tensors
from fixtures.families import RECIPES
from fixtures.families.shapes import FULL, SLIDING
from fixtures.tokenizers import write_tiny_tokenizer
from tests.calibration.texts import write_letters
from tests.support.command import run
from tests.support.files import read_keys
from tests.support.hub import REPO, as_the_hub


@pytest.fixture
def draft(tmp_path):
    def publish(name, **changes):
        """The changes are made to the config alone."""
        folder = tmp_path / "tiny"
        DRAFTS[name].publish(folder)
        with editing_json(folder / "config.json") as config:
            config |= changes
        return folder

    return publish


@pytest.fixture
def bare_target(tmp_path):
    def write(recipe="qwen3-moe", **changes):
        """It has no weights."""
        folder = tmp_path / "target"
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(RECIPES[recipe].config_json(**TARGET | changes)))
        write_tiny_tokenizer(folder, 300)
        return folder

    return write


@pytest.mark.parametrize(
    ("name", "prefix", "flags"),
    [
        ("eagle3", "eagle3", "draft-eagle3"),
        ("dflash", "dflash", "draft-dflash --spec-draft-n-max 5"),
        ("dflash2", "dflash", "draft-dflash2 --spec-draft-n-max 5"),
        ("dspark", "dspark", "draft-dspark --spec-draft-n-max 7"),
        ("dspark-speculators", "dspark", "draft-dspark --spec-draft-n-max 4"),
    ],
)
def test_the_name_and_the_command(name, prefix, flags, draft, bare_target):
    done = run(draft(name), "--target-model-dir", bare_target(), "--json")
    result = json.loads(done.stdout)
    (path,) = result["paths"]

    assert f"/tiny/{prefix}-" in path
    assert result["run_command"] == f"llama-server --model MODEL.gguf --spec-type {flags} --model-draft {path}"


def test_dflash_scales_the_embedding_that_it_borrows_from_gemma(draft, published):
    target = published("gemma-4-moe")
    sizes = json.loads((target / "config.json").read_text())
    hidden = sizes.get("text_config", sizes)["hidden_size"]
    folder = draft("dflash")
    DRAFTS["dflash"].publish(
        folder, hidden_size=hidden, num_target_layers=None, dflash_config={**BLOCK, "target_layer_ids": [0]}
    )

    (file,) = hf2gguf(folder, target_model_dir=target).paths

    assert read_keys(file)["dflash.embedding_scale"] == pytest.approx(hidden**0.5)


def test_info_knows_a_draft(draft, bare_target):
    folder = draft("eagle3-speculators")
    (file,) = hf2gguf(folder, target_model_dir=bare_target()).paths
    of_folder, of_file = (run(each, command="info") for each in (folder, file))

    assert "--target-model-dir" in of_folder.stdout + of_folder.stderr
    assert (of_file.returncode, "eagle3" in of_file.stdout) == (0, True)


def test_the_classes_are_listed():
    assert {"Eagle3Speculator", "DFlashDraftModel"} < set(run("--print-supported-models").stdout.split())


def test_of_a_target_on_the_hub_no_weights_are_fetched(draft, target, monkeypatch, tmp_path):
    folder = draft("eagle3")
    local = hf2gguf(folder, tmp_path / "local.gguf", target_model_dir=target.folder)
    with as_the_hub(shutil.copytree(target.folder, tmp_path / "served"), monkeypatch) as hub:
        remote = hf2gguf(folder, tmp_path / "remote.gguf", target_model_dir=REPO)

    assert remote.paths[0].read_bytes() == local.paths[0].read_bytes()
    assert not hub.resolutions()


@pytest.mark.parametrize("name", DRAFTS)
def test_a_draft_needs_its_target(name, draft):
    hint = ".*org/target" if "speculators" in name else ""
    with pytest.raises(UsageError, match=f"is a draft model.*--target-model-dir{hint}"):
        hf2gguf(draft(name))


def test_arguments_that_are_mixed_up(draft, target, tmp_path):
    folder = draft("eagle3")
    with pytest.raises(UsageError, match="give the draft as the first argument"):
        hf2gguf(target.folder, target_model_dir=folder)
    with pytest.raises(InputError, match=r"--target-model-dir .*this is a draft model"):
        hf2gguf(folder, target_model_dir=folder)
    with pytest.raises(InputError, match=r"--target-model-dir .*Give the folder that holds config\.json"):
        hf2gguf(folder, target_model_dir=target.file)
    with pytest.raises(InputError, match=r"--target-model-dir .*no such folder"):
        hf2gguf(folder, target_model_dir=tmp_path / "absent")
    with pytest.raises(UsageError, match="would overwrite the input"):
        hf2gguf(folder, target.folder / "config.json", target_model_dir=target.folder, dry_run=True)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("eagle3", {"hidden_size": 192}, "hidden_size is 192"),
        ("eagle3", {"vocab_size": 320}, "the target's is 320"),
        ("eagle3", {"num_hidden_layers": 2}, "the target has 2"),
        ("dflash", {"num_hidden_layers": 8}, "num_target_layers is 7"),
        ("dspark", {"num_hidden_layers": 5}, "the target has 5"),
    ],
)
def test_a_target_that_does_not_fit(name, changes, cause, draft, bare_target):
    with pytest.raises(InputError, match=f"does not fit this target: .*{cause}.*Give --target-model-dir the model"):
        hf2gguf(draft(name), target_model_dir=bare_target(**changes))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("eagle3", {"architectures": ["Eagle3DeepseekV2ForCausalLM"]}, "Eagle3DeepseekV2ForCausalLM is a kind of"),
        ("eagle3", {"num_hidden_layers": 2}, "num_hidden_layers"),
        ("eagle3", {"fc_norm": True}, "fc_norm"),
        ("eagle3", {"attention_bias": True}, "attention_bias"),
        ("eagle3", {"hidden_act": "gelu"}, "hidden_act"),
        ("eagle3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2]}, "exactly 3 layers"),
        ("eagle3", {"eagle_config": {"use_last_layernorm": False}}, "use_last_layernorm"),
        ("eagle3", {"eagle_config": [1]}, "eagle_config"),
        ("eagle3", {"draft_vocab_size": 301}, "draft_vocab_size"),
        ("eagle3-speculators", {"speculators_model_type": "eagle"}, "speculators_model_type eagle is a kind of"),
        ("dflash", {"dflash_config": {"target_layer_ids": [1]}}, "mask_token_id is missing"),
        ("dflash", {"dflash_config": {"mask_token_id": 1}}, "target_layer_ids is missing"),
        ("dflash", {"dflash_config": {**BLOCK, "mask_token_id": 300}}, "mask_token_id"),
        ("dflash", {"dflash_config": {**BLOCK, "projector_type": "domino"}}, "projector_type"),
        ("dflash", {"dflash_config": {**BLOCK, "attention_mode": "mla"}}, "attention_mode"),
        ("dflash", {"target_hidden_size": 192}, "target_hidden_size"),
        ("dflash", {"layer_types": [SLIDING, SLIDING]}, "sliding_window"),
        ("dflash2", {"dflash_config": BLOCK}, "conv_kernel_size is missing"),
        ("dflash2", {"dflash_config": {**BLOCK, **SELECTOR, "selector_top_k": 11}}, "selector_top_k"),
        ("dspark", {"architectures": ["Gemma4DSparkModel"]}, "Gemma4DSparkModel is a kind of"),
        ("dspark", {"markov_head_type": "gated"}, "markov_head_type"),
        ("dspark", {"output_multiplier": 2.0}, "output_multiplier"),
    ],
)
def test_what_llama_cpp_cannot_run_is_refused_by_name(name, changes, cause, draft, bare_target):
    with pytest.raises(InputError, match=cause):
        hf2gguf(draft(name, **changes), target_model_dir=bare_target())


@pytest.mark.parametrize(
    ("name", "changes", "recipe", "cause"),
    [
        ("eagle3", {"norm_output": True}, "qwen3-moe", "norm_output"),
        ("eagle3", {"sliding_window": 9, "use_sliding_window": True}, "qwen3-moe", "sliding_window"),
        ("eagle3", {}, "deepseek-v3", "deepseek2 does not hand its hidden states"),
        ("dspark", {"target_layer_ids": [0, 2, 3, 6]}, "qwen3-moe", "the target's last layer"),
        ("dflash", {**WINDOWS, "layer_types": [SLIDING, FULL]}, "qwen3-moe", "only some are causal"),
        ("dflash", {"dflash_config": {**BLOCK, "new_trick": 2}}, "qwen3-moe", "dflash_config.new_trick"),
    ],
)
def test_what_llama_cpp_runs_otherwise_draws_a_warning(name, changes, recipe, cause, draft, bare_target):
    (warning,) = hf2gguf(draft(name, **changes), target_model_dir=bare_target(recipe), dry_run=True).warnings

    assert cause in warning


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("d2t", torch.full((200,), 101), "its own token"),
        ("d2t", -torch.arange(200), "its own token"),
        ("d2t", torch.zeros(200), "table of indices"),
        ("d2t", None, "d2t"),
        ("lm_head.weight", None, "lm_head.weight"),
        ("midlayer.self_attn.q_norm.weight", torch.ones(32), "Qwen3's layer"),
    ],
)
def test_tensors_that_cannot_be_run(name, tensor, cause, draft, bare_target):
    folder = draft("eagle3")
    with editing_tensors(folder) as tensors:
        tensors.pop(name) if tensor is None else tensors.update({name: tensor})

    with pytest.raises(InputError, match=cause):
        hf2gguf(folder, target_model_dir=bare_target())


def test_a_mask_embedding_is_not_lost_in_silence(draft, bare_target):
    folder = draft("dflash")
    torch.save({"mask_token_id": 299, "embedding": torch.ones(128)}, folder / "mask_embedding.pt")

    with pytest.raises(InputError, match=r"mask_embedding\.pt"):
        hf2gguf(folder, target_model_dir=bare_target())


def test_what_needs_a_model_that_runs_alone(draft, bare_target, tmp_path):
    folder, options, text = draft("dspark"), {"target_model_dir": bare_target()}, tmp_path / "text.txt"
    write_letters(text, 600, 0)
    with pytest.raises(UsageError, match=r"\(DSpark\).*cannot be calibrated"):
        hf2gguf(folder, outtype="q4_k_m", calibrate=text, **options)
    with pytest.raises(UsageError, match="cannot be calibrated"):
        calibrate(folder, text)
    with pytest.raises(UsageError, match="a model that runs by itself"):
        hf2gguf(folder, vram="24GiB", **options)
    with pytest.raises(UsageError, match="--mtp"):
        hf2gguf(folder, mtp="only", **options)
    with pytest.raises(InputError, match="cannot run dflash"):
        hf2gguf(folder, target="compat", **options)
    with pytest.raises(UsageError, match="is a draft model"):
        release(folder, tmp_path / "release")
    assert not list(folder.glob("*.gguf"))


@pytest.mark.parametrize(
    ("name", "options", "problem"),
    [
        ("eagle3", {"remove_key": "eagle3.target_layers"}, "eagle3.target_layers is missing"),
        ("eagle3", {"override_kv": {"eagle3.target_hidden_size": 64}}, "fc.weight is [128, 384]"),
        ("eagle3", {"override_kv": {"eagle3.norm_before_fc": True}}, "enc.output_norm.weight is missing"),
        ("dflash", {"remove_key": "tokenizer.ggml.mask_token_id"}, "mask_token_id is missing"),
        ("dflash2", {"remove_key": "dflash.selector_rank"}, "dflash.selector_rank is missing"),
        ("dspark", {"remove_key": "dflash.block_size"}, "dflash.block_size is missing"),
    ],
)
def test_verify_finds_a_damaged_draft(name, options, problem, draft, bare_target, tmp_path):
    (sound,) = hf2gguf(draft(name), target_model_dir=bare_target()).paths
    (damaged,) = gguf2gguf(sound, tmp_path / "damaged.gguf", **options).paths
    (check,) = (check for check in verify(damaged).checks if check.status == "fail")

    assert any(problem in detail for detail in check.details)


def test_verify_takes_the_target_too(draft, bare_target):
    folder, target = draft("dflash"), bare_target()
    (file,) = hf2gguf(folder, target_model_dir=target).paths
    options = (file, "--source", folder, "--logits")

    assert "--target-model-dir" in run(*options, command="verify").stderr
    assert run(*options, "--target-model-dir", target, command="verify").returncode == 0
    (other,) = hf2gguf(folder, target_model_dir=target, override_kv={"tokenizer.ggml.mask_token_id": 5}).paths
    assert not verify(other, folder, target_model_dir=target).ok
