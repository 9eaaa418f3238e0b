"""Small tokenizers, trained by the reference libraries or edited by hand."""

import base64
import contextlib
import functools
import io
import json

import sentencepiece
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from fixtures.corpus import CORPUS
from fixtures.tokenizers import (
    CHAT_TEMPLATE,
    added_token,
    byte_level_document,
    write_json,
    write_tiny_tekken,
    write_tiny_tokenizer,
)
from tokenizer import load_vocabulary


def load(folder, size=320, config=None, **options):
    return load_vocabulary(folder, size=size, model_config=config or {}, **options)


@contextlib.contextmanager
def editing(path):
    document = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    yield document
    write_json(path, document)


def add_template(folder):
    """So that no note says that it is missing."""
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


def configure(folder, **keys):
    with editing(folder / "tokenizer_config.json") as config:
        config |= keys


def reference(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return lambda text: tokenizer.encode(text).ids


@functools.cache
def _train_without_splitting(texts):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=9000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), model["merges"]


def write_revealing_tokenizer(folder, pre_tokenizer, ignore_merges, texts=CORPUS):
    """A vocabulary whose merges cross every boundary in `texts`, so that a wrong split changes the ids."""
    pairs = [text[start : start + 2] for text in texts for start in range(len(text) - 1)]
    tokens, merges = _train_without_splitting((*texts, *pairs))
    added = [added_token(len(tokens), "<|endoftext|>")]
    document = byte_level_document(tokens, merges, added, pre_tokenizer, ignore_merges)
    write_json(folder / "tokenizer.json", document)
    add_template(folder)
    return len(tokens) + 1


def train_sentencepiece(**options):
    """The bytes of a tokenizer.model, with Llama's options unless others are given."""
    model = io.BytesIO()
    llama_options = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "character_coverage": 0.98,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text for text in CORPUS if text.isascii()]),
        model_writer=model,
        vocab_size=400,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **llama_options | options,
    )
    return model.getvalue()


def sentencepiece_style_document(**steps):
    """A tokenizer.json like Llama 2's, with a handful of pieces."""
    merges = [["▁", "a"], ["b", "c"], ["a", "b"], ["▁", "▁"], ["▁a", "bc"]]
    specials = ["<unk>", "<s>", "</s>"]
    tokens = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "c"]
    tokens += reversed(["".join(pair) for pair in merges])  # So that ids say nothing of ranks.
    added = [added_token(*entry) for entry in enumerate(specials)]
    document = byte_level_document(tokens, merges, added, ignore_merges=False)
    document["model"] |= {"byte_fallback": True, "unk_token": "<unk>"}
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    normalizer = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace]}
    return document | {"normalizer": normalizer, "pre_tokenizer": None, "post_processor": None} | steps


def convert_to_vocab_and_merges(folder, tokenizer_class="GPT2Tokenizer"):
    model = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    (folder / "tokenizer.json").unlink()
    write_json(folder / "vocab.json", model["vocab"])
    lines = ["#version: 0.2", *map(" ".join, model["merges"]), ""]
    (folder / "merges.txt").write_text("\n".join(lines), encoding="utf-8")
    with editing(folder / "tokenizer_config.json") as config:
        config["tokenizer_class"] = tokenizer_class


def write_small_tiktoken(folder, words=(b"th", b"he", b"the", b" the")):
    tokens = [bytes([byte]) for byte in range(256)] + list(words)
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    added = {len(tokens): {"content": "[BOS]", "special": True}, len(tokens) + 1: {"content": "[EOS]"}}
    config = {"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "eos_token": "[EOS]"}
    write_json(folder / "tokenizer_config.json", config | {"added_tokens_decoder": added})


def _write_vocab_and_merges(folder):
    write_tiny_tokenizer(folder)
    convert_to_vocab_and_merges(folder)


def _write_hunyuan(folder):
    write_small_tiktoken(folder)
    (folder / "tiktoken.model").rename(folder / "hy.tiktoken")
    write_json(folder / "tokenizer_config.json", {"eos_token": "<|eos|>"})


# By format: what writes one into an empty folder. Each fits an embedding of `FORMAT_ROWS`.
FORMATS = {
    "byte-level": write_tiny_tokenizer,
    "sentencepiece-style": lambda folder: write_json(folder / "tokenizer.json", sentencepiece_style_document()),
    "sentencepiece": lambda folder: (folder / "tokenizer.model").write_bytes(train_sentencepiece()),
    "versioned": lambda folder: (folder / "tokenizer.model.v3").write_bytes(train_sentencepiece()),
    "vocab": _write_vocab_and_merges,
    "tiktoken": write_small_tiktoken,
    "hunyuan": _write_hunyuan,
    "tekken": write_tiny_tekken,
}
FORMAT_ROWS = 480
