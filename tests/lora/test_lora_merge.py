"""`lora-merge` against numpy and PEFT."""

import json

import numpy as np
import pytest
import torch
import yaml
from safetensors.numpy import load_file, save_file

from fixtures.adapters import load_base, merged_by_peft, write_adapter
from fixtures.edit import editing_json
from tests.support.command import BAD_INPUT, USAGE, run

SAME = {
    "target_modules": ["o_proj", "kv_b_proj"],
    "target_parameters": ["experts.down_proj"],
    "modules_to_save": ["lm_head"],
}


@pytest.fixture
def base(published):
    return published("glm-4.7-flash")


@pytest.fixture
def adapters(base, tmp_path):
    for seed in range(3):
        write_adapter(base, tmp_path / str(seed), seed, **SAME)
    return [tmp_path / str(seed) for seed in range(3)]


def merge(adapters, weights, *options):
    output = adapters[0].parent / "merged"
    listed = [
        part for adapter, weight in zip(adapters, weights, strict=True) for part in ("--adapter", f"{adapter}={weight}")
    ]
    return run(*listed, "--output", output, *options, command="lora-merge"), output


def vector(folder):
    tensors = load_file(folder / "adapter_model.safetensors")
    return np.concatenate([tensors[key].ravel() for key in sorted(tensors)]).astype(np.float64)


def slerp(a, b, t):
    lengths = np.linalg.norm(a), np.linalg.norm(b)
    angle = np.arccos(a @ b / np.prod(lengths))
    direction = (np.sin((1 - t) * angle) * a / lengths[0] + np.sin(t * angle) * b / lengths[1]) / np.sin(angle)
    return direction * ((1 - t) * lengths[0] + t * lengths[1])


@pytest.mark.parametrize("method", ["linear", "slerp"])
def test_each_method_gives_the_weighted_average(method, base, adapters):
    done, output = merge(adapters, [1, 3, 4], "--method", method)
    assert done.returncode == 0, done.stderr
    a, b, c = map(vector, adapters)
    expected = (a + 3 * b + 4 * c) / 8 if method == "linear" else slerp(slerp(a, b, 3 / 4), c, 1 / 2)
    np.testing.assert_allclose(vector(output), expected, atol=1e-6)
    head = load_file(output / "adapter_model.safetensors")["base_model.model.lm_head.weight"]
    np.testing.assert_array_equal(merged_by_peft(base, output).lm_head.weight.detach(), head)


@pytest.mark.parametrize("factor", [0, 2, -1])
def test_slerp_is_linear_for_zero_and_parallel_vectors(factor, adapters):
    tensors = load_file(adapters[0] / "adapter_model.safetensors")
    save_file({key: factor * tensor for key, tensor in tensors.items()}, adapters[1] / "adapter_model.safetensors")
    _, output = merge(adapters[:2], [3, 1], "--method", "slerp")
    np.testing.assert_allclose(vector(output), (3 + factor) / 4 * vector(adapters[0]), atol=1e-6)


@pytest.mark.parametrize(
    "other",
    [
        {**SAME, "r": 7, "lora_alpha": 2, "use_rslora": True, "rank_pattern": {"kv_b_proj": 3}},
        {
            **SAME,
            "target_modules": ["o_proj", "q_a_proj"],
            "target_parameters": ["experts.gate_up_proj", "gate.weight"],
        },
    ],
)
def test_cat_gives_the_mean_of_the_deltas(other, base, tmp_path):
    adapters = [tmp_path / "a", tmp_path / "b"]
    write_adapter(base, adapters[0], 0, **SAME)
    write_adapter(base, adapters[1], 1, **other)
    done, output = merge(adapters, [1, 3], "--method", "cat")
    assert done.returncode == 0, done.stderr
    a, b, merged = (merged_by_peft(base, folder).state_dict() for folder in (*adapters, output))
    for name in load_base(base).state_dict():
        torch.testing.assert_close(merged[name], (a[name] + 3 * b[name]) / 4, atol=1e-6, rtol=1e-5, msg=name)


def test_side_files_and_the_card(adapters):
    for name in ("tokenizer_config.json", "preprocessor_config.json", "chat_template.jinja", "optimizer.pt"):
        (adapters[1] / name).write_text("from the second")
    hostile = "org/x`\n---\n<script>: #"
    _, output = merge(adapters[:2], [1, 3], "--reference-index", 1, "--base-model", hostile)

    record = json.loads((output / "merge_config.json").read_text())
    assert (record["method"], record["base_model"], record["weights"]) == ("linear", hostile, [0.25, 0.75])
    assert record["adapters"] == [adapter.name for adapter in adapters[:2]]
    assert json.loads((output / "adapter_config.json").read_text())["base_model_name_or_path"] == hostile
    copied = {path.name for path in output.iterdir() if path.read_bytes() == b"from the second"}
    assert copied == {"tokenizer_config.json", "preprocessor_config.json", "chat_template.jinja"}
    _, front, text = (output / "README.md").read_text().split("---\n")
    assert yaml.safe_load(front)["base_model"] == " ".join(hostile.split())
    assert "`` org/x` --- <script>: # ``" in text


def test_the_card_and_the_record_name_no_local_folder(base, adapters):
    done, output = merge(adapters[:2], [1, 3])
    for name in ("README.md", "merge_config.json"):
        assert "pytest-" not in (output / name).read_text()
    assert f"adapter_config.json names the folder {base}" in done.stderr


def test_bad_adapters_and_outputs_are_refused(base, adapters):
    def refusal(code, *arguments):
        done, output = merge(*arguments)
        assert (done.returncode, list(output.parent.glob("merged*"))) == (code, [])
        return done.stderr

    for weights in ([0, 0, 0], [1, -2, 0], [1, "nan", 1], [1e308, 1e308, 1]):
        assert "finite" in refusal(USAGE, adapters, weights)
    assert "--reference-index" in refusal(USAGE, adapters, [1] * 3, "--reference-index", 3)
    with editing_json(adapters[1] / "adapter_config.json") as config:
        config["lora_alpha"] = 99
    assert "lora_alpha" in refusal(BAD_INPUT, adapters, [1] * 3)
    write_adapter(base, adapters[1], **SAME, r=5)
    assert "but [5, 128] in" in refusal(BAD_INPUT, adapters, [1] * 3)
    write_adapter(base, adapters[1], target_modules=["o_proj"])
    assert "lm_head.weight is [300, 192]" in refusal(BAD_INPUT, adapters, [1] * 3, "--method", "cat")
    done = run("--adapter", adapters[0], "--output", adapters[0], command="lora-merge")
    assert (done.returncode, "not an empty folder" in done.stderr) == (USAGE, True)
