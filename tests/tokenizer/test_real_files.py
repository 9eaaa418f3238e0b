"""Publishers' tokenizers in llama.cpp, against the libraries that they were made for."""

import base64
import json
import shutil

import pytest
import sentencepiece
import tiktoken

from fixtures.corpus import CORPUS, LEADING_SPACE
from fixtures.tokenizers import added_token
from tests.support.real import GRANITE, SMOLLM, real_file, real_model
from tests.tokenizer.builders import editing, load, reference
from tests.tokenizer.publishers import published_rules


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def load_with_config(folder):
    config = read_json(folder / "config.json")
    return load(folder, config["vocab_size"], config)


@pytest.mark.parametrize(("repo_id", "pre"), [(GRANITE, "gpt-2"), (SMOLLM, "smollm")])
def test_real_models_tokenizers_encode_alike(repo_id, pre, llama):
    folder = real_model(repo_id)
    vocabulary = load_with_config(folder)
    runtime = llama(vocabulary)
    config = read_json(folder / "tokenizer_config.json")
    chat = f"{config['bos_token']}user\n Hi {config['eos_token']}\n{config['additional_special_tokens'][0]}"

    assert (vocabulary.pre, vocabulary.warnings, vocabulary.notes) == (pre, (), ())
    assert runtime.disagreements(reference(folder), [*CORPUS, chat]) == []
    assert read_json(folder / "generation_config.json")["eos_token_id"] in runtime.stop_ids()
    assert runtime.chat_template() == config["chat_template"]


def test_granite_is_the_same_from_vocab_and_merges(tmp_path):
    folder = real_model(GRANITE)
    for name in ["config.json", "vocab.json", "merges.txt", "tokenizer_config.json"]:
        shutil.copy(folder / name, tmp_path)
    vocabulary = load_with_config(tmp_path)
    assert vocabulary.metadata() == load_with_config(folder).metadata()
    assert vocabulary.warnings == ()


def test_llama_2_sentencepiece_model(llama):
    path = real_file("tokenizers/llama-2/tokenizer.model")
    source = sentencepiece.SentencePieceProcessor(str(path))
    vocabulary = load(path.parent, 32000)

    assert vocabulary.warnings == ()
    assert ["no chat template" in note for note in vocabulary.notes] == [True]
    assert vocabulary.scores == tuple(map(source.get_score, range(32000)))
    assert llama(vocabulary).disagreements(lambda text: source.encode(text, add_bos=True), CORPUS) == []


def test_mistral_differs_only_by_the_space_prefix(llama):
    folder = real_file("tokenizers/mistral-7b-v0.3")
    vocabulary = load(folder, 32768)
    runtime, source = llama(vocabulary), reference(folder)

    assert vocabulary.warnings == ()
    assert "adds a space" in vocabulary.notes[0]
    assert runtime.disagreements(source, CORPUS) == LEADING_SPACE
    assert runtime.disagreements(lambda text: source(" " + text), LEADING_SPACE) == []
    assert runtime.encode("[INST]Hi[/INST]") == source("[INST] Hi[/INST]")


def test_kimis_tokenizer_encodes_alike(llama):
    folder = real_file("configs/moonshotai--Kimi-K2-Instruct")
    lines = map(bytes.split, (folder / "tiktoken.model").read_bytes().splitlines())
    added = read_json(folder / "tokenizer_config.json")["added_tokens_decoder"]
    specials = {token["content"]: int(token_id) for token_id, token in added.items()}
    source = tiktoken.Encoding(
        "kimi",
        pat_str=published_rules("kimi-k2.json")["pat_str"],
        mergeable_ranks={base64.b64decode(token): int(rank) for token, rank in lines},
        special_tokens=specials | {"<|reserved_token_163700|>": 163700},
    )
    vocabulary = load_with_config(folder)
    runtime = llama(vocabulary)
    chat = "<|im_user|>user<|im_middle|>Hi<|im_end|><|tool_call_begin|><|reserved_token_163700|>"
    differences = runtime.disagreements(lambda text: source.encode(text, allowed_special="all"), [*CORPUS, chat])

    assert (vocabulary.pre, len(vocabulary.tokens), vocabulary.warnings) == ("kimi-k2", 163840, ())
    assert differences == [text for text in CORPUS if text.startswith(("नमस्ते", "สวัสดี"))]
    assert "Hindi and Thai" in vocabulary.notes[0]
    assert runtime.stop_ids() >= {163585, 163586}


@pytest.mark.parametrize(
    ("model", "size", "stops"),
    [("zai-org--GLM-4.5", 151552, {151329, 151336, 151338}), ("MiniMaxAI--MiniMax-M2", 200064, {200020})],
)
def test_published_configs_over_a_stand_in_vocabulary(model, size, stops, tiny, llama):
    shutil.copytree(real_file(f"configs/{model}"), tiny, dirs_exist_ok=True, copy_function=shutil.copyfile)
    vocabulary = load(tiny, size, read_json(tiny / "config.json"))
    runtime = llama(vocabulary)
    assert vocabulary.warnings == ()
    assert runtime.stop_ids() >= stops
    assert runtime.chat_template() == vocabulary.chat_templates.get("default")


def test_deepseek_asks_for_bos_only_in_its_config(tiny, llama):
    shutil.copyfile(
        real_file("configs/deepseek-ai--DeepSeek-V3.1/tokenizer_config.json"), tiny / "tokenizer_config.json"
    )
    with editing(tiny / "tokenizer.json") as document:
        document |= published_rules("deepseek-v3.json")
        document["added_tokens"] += [
            added_token(300, "<｜begin▁of▁sentence｜>"),
            added_token(301, "<｜end▁of▁sentence｜>"),
        ]
    vocabulary = load(tiny)
    assert (vocabulary.pre, vocabulary.warnings, vocabulary.notes) == ("deepseek-v3", (), ())
    assert llama(vocabulary).encode("Hi") == [300, *reference(tiny)("Hi")]
