"""`--target` against the runtimes themselves."""

import json

import numpy as np
import pytest
import torch
import transformers

from arch.runtimes.architectures import runtime_of
from convert import InputError, UsageError, hf2gguf, verify
from fixtures.edit import editing_json, editing_tensors
from fixtures.families import RECIPES
from fixtures.quantised import SCHEMES, quantise_checkpoint
from tests.support.files import read_keys, read_types
from tests.support.ollama import running_ollama
from tests.support.real import llama_program, real_file
from tests.support.runtime import F32_GATE, MEDIAN_GATES, nmse, reference_logits
from tests.support.waiting import run_program
from tests.targets.test_compat_families import EXACT_SETTINGS, PROMPT

pytestmark = pytest.mark.quick


def last_token_nmse_in_b9222(path, prompt, reference):
    command = [
        llama_program("llama-debug"),
        "-m",
        path,
        "-p",
        prompt,
        "--save-logits",
        "--logits-output-dir",
        path.parent,
    ]
    run_program(command + EXACT_SETTINGS, check=True, capture_output=True)
    ids = np.fromfile(path.with_name("llamacpp-m-tokens.bin"), np.int32).tolist()
    return nmse(np.fromfile(path.with_name("llamacpp-m.bin"), np.float32), reference(ids)[-1])


@pytest.mark.parametrize("family", RECIPES)
def test_what_compat_changes_runs_in_b9222(family, published, tmp_path):
    """What compat leaves unchanged is run in b9222 by the tests of the families."""
    (usual,) = hf2gguf(published(family), tmp_path / "usual.gguf", outtype="f32").paths
    runtime = runtime_of(read_keys(usual)["general.architecture"])
    if not (runtime.in_b9222 or runtime.older_family) or family == "nemotron-puzzle":
        with pytest.raises(InputError, match="--target compat cannot run"):
            hf2gguf(published(family), target="compat")
        return
    result = hf2gguf(published(family), tmp_path / "m.gguf", outtype="f32", target="compat")
    if not (kept := RECIPES[family].config.get("index_topk")):
        assert (result.paths[0].read_bytes(), result.warnings) == (usual.read_bytes(), ())
        return
    assert f"index_topk ({kept})" in result.warnings[0]
    assert (
        last_token_nmse_in_b9222(result.paths[0], PROMPT[:kept], lambda ids: reference_logits(published(family), ids))
        < F32_GATE
    )
    assert verify(result.paths[0], published(family)).ok


def test_compat_dequantises_nvfp4(published, tmp_path):
    folder, twin, scheme = tmp_path / "model", tmp_path / "twin", SCHEMES["nvfp4"]
    quantise_checkpoint(
        published("glm-4.7-flash"), folder, twin, lambda name: scheme if "_proj" in name else None, scheme.config
    )
    (path,) = hf2gguf(folder, tmp_path / "m.gguf", target="compat").paths
    assert "NVFP4" not in read_types(path).values()
    assert last_token_nmse_in_b9222(path, PROMPT[:8], lambda ids: reference_logits(twin, ids)) < MEDIAN_GATES["bf16"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with running_ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def speaking_letters(family, folder, **changes):
    """A model that answers in capitals and digits, so that its text tells its tokens."""
    recipe = RECIPES[family]
    recipe.publish(folder, **{"tie_word_embeddings": False, **changes})
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    with editing_tensors(folder) as tensors:
        (head,) = (tensor for name, tensor in tensors.items() if name.endswith("lm_head.weight"))
        head[[index for index in range(len(head)) if index not in map(vocabulary.get, PROMPT)]] = 0
    return folder


def greedy_text(family, folder):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    model = RECIPES[family].model_class.from_pretrained(folder, dtype=torch.float32)
    ids = tokenizer.encode(PROMPT[:20])
    for _ in range(12):
        ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return tokenizer.decode(ids[20:])


@pytest.mark.xdist_group("ollama")
@pytest.mark.parametrize(
    ("family", "changes", "architecture", "pre"),
    [
        ("glm-4.7-flash", {}, "glm4moelite", "glm4"),
        ("glm-4.7-flash", {"n_group": 4, "topk_group": 2}, "deepseek2", "glm4"),
        ("deepseek-v3", {}, "deepseek2", "hunyuan-dense"),
        ("deepseek-v2-lite", {"num_hidden_layers": 27}, "deepseek2", "llama-bpe"),
        ("youtu", {}, "deepseek2", "llama-bpe"),
        ("mixtral", {}, "llama", "llama-bpe"),
        ("glm-4.5", {}, "glm4moe", "glm4"),
        ("qwen3-moe", {}, "qwen3moe", "llama-bpe"),
        ("qwen3.5-moe", {}, "qwen35moe", "llama-bpe"),
        ("glm-4.5v", {}, "glm4moe", "glm4"),
        ("solar-open", {"attention_bias": True}, "glm4moe", "llama-bpe"),
        ("granite-shared", {}, "granitemoe", "llama-bpe"),
        ("granite-hybrid", {}, "granitehybrid", "llama-bpe"),
        ("jamba", {}, "jamba", "llama-bpe"),
        ("lfm2-moe", {}, "lfm2moe", "llama-bpe"),
        ("dbrx", {}, "dbrx", "llama-bpe"),
        ("afmoe", {}, "afmoe", "llama-bpe"),
        ("ling-2", {"num_hidden_layers": 2}, "bailingmoe2", "llama-bpe"),  # at 4, an F16 cache changes the text
    ],
)
def test_ollama_gives_transformers_greedy_tokens(family, changes, architecture, pre, ollama, tmp_path):
    folder = speaking_letters(family, tmp_path / "model", **changes)
    if family == "deepseek-v3":
        with editing_json(folder / "tokenizer.json") as tokenizer:
            tokenizer["pre_tokenizer"] = json.loads(real_file("pretokenizers/deepseek-v3.json").read_text())[
                "pre_tokenizer"
            ]
            tokenizer["model"]["ignore_merges"] = False
    result = hf2gguf(folder, tmp_path / "my model.gguf", outtype="f32", target="ollama", strict=True)
    keys = read_keys(result.paths[0])
    assert (keys["general.architecture"], keys["tokenizer.ggml.pre"]) == (architecture, pre)

    ollama.create(result.modelfile)

    assert ollama.post("generate", prompt=PROMPT[:20], raw=True)["response"] == greedy_text(family, folder)


@pytest.mark.xdist_group("ollama")
def test_the_modelfile_renders_the_prompts_of_the_chat_template(ollama, model, tmp_path):
    hostile = '"""\nPARAMETER seed 1\n{{ .System }} \\ é '
    template = (
        "{% for m in messages %}<{{ m.role }}>{% raw %}"
        + hostile
        + "{% endraw %}{{ m.content }}{{ eos_token }}{% endfor %}<assistant>"
    )
    (model / "chat_template.jinja").write_text(template)
    (tmp_path / "Modelfile").write_text("The user's own")
    result = hf2gguf(model, tmp_path / "m.gguf", target="ollama")
    assert (result.modelfile.name, (tmp_path / "Modelfile").read_text()) == ("m.Modelfile", "The user's own")

    ollama.create(result.modelfile)

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    turns = [{"role": role, "content": role[:2]} for role in ("system", "user", "assistant", "user")]
    for messages in (turns, turns[1:], turns[1:2]):
        rendered = ollama.post("chat", messages=messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert rendered == tokenizer.apply_chat_template(messages, tokenize=False)


@pytest.mark.parametrize("options", [{"split_max_size": "1M"}, {"mtp": "keep"}, {"outfile": "a\nFROM b.gguf"}])
def test_what_ollama_cannot_take(options, model):
    with pytest.raises(UsageError):
        hf2gguf(model, target="ollama", dry_run=True, **options)


def test_models_that_ollama_cannot_run_or_is_not_known_to(published):
    causes = {"moonlight-square": "q_lora_rank", "solar-open": "attention_bias", "laguna": "cannot run laguna"}
    lacking = ("kimi-linear", "nemotron-h", "llama-4", "exaone-moe", "mimo-v2-flash", "step-3.7", "qwen3-vl-moe")
    for family, cause in (causes | dict.fromkeys(lacking, "ollama cannot run")).items():
        with pytest.raises(InputError, match=cause):
            hf2gguf(published(family), target="ollama", dry_run=True)
    assert "not known to compute" in hf2gguf(published("gpt-oss"), target="ollama", dry_run=True).warnings[-1]


def test_a_modelfile_follows_the_model_until_it_is_edited(model):
    first = hf2gguf(model, target="ollama").modelfile.read_text()
    (model / "chat_template.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    path = hf2gguf(model, target="ollama").modelfile
    assert path.read_text() != first
    path.write_text(edited := f"{path.read_text()}PARAMETER seed 1\n")
    assert hf2gguf(model, target="ollama").modelfile.read_text() == edited
