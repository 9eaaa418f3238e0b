"""A pad token past the embedding is dropped; any other token there is refused."""

import pytest

from fixtures.tokenizers import added_token, write_json
from tests.tokenizer.builders import (
    FORMAT_ROWS,
    FORMATS,
    configure,
    convert_to_vocab_and_merges,
    editing,
    load,
    train_sentencepiece,
)
from tokenizer import TokenizerError

PAD = "<|my_pad|>"


def assert_dropped(vocabulary, clean):
    assert (vocabulary.metadata(), vocabulary.warnings) == (clean.metadata(), ())
    assert sum(PAD in note for note in vocabulary.notes) == 1


@pytest.mark.parametrize("kind", FORMATS)
def test_the_pad_token_is_dropped_in_every_format(kind, tmp_path):
    FORMATS[kind](tmp_path)
    clean = load(tmp_path, FORMAT_ROWS)
    with editing(tmp_path / "tokenizer_config.json") as config:
        config.setdefault("added_tokens_decoder", {})[FORMAT_ROWS] = {"content": PAD, "special": True}
    with pytest.raises(TokenizerError, match="larger than the embedding"):
        load(tmp_path, FORMAT_ROWS)
    configure(tmp_path, pad_token=PAD)
    assert_dropped(load(tmp_path, FORMAT_ROWS), clean)


def in_added_tokens(folder):
    with editing(folder / "tokenizer.json") as document:
        document["added_tokens"].append(added_token(300, PAD))


def in_the_vocabulary_too(folder):
    in_added_tokens(folder)
    with editing(folder / "tokenizer.json") as document:
        document["model"]["vocab"][PAD] = 300


def in_the_older_file(folder):
    write_json(folder / "added_tokens.json", {PAD: 300})


@pytest.mark.parametrize("place", [in_added_tokens, in_the_vocabulary_too, in_the_older_file])
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("tokenizer_config.json", {"pad_token": PAD, "additional_special_tokens": [PAD]}),
        ("special_tokens_map.json", {"pad_token": {"content": PAD}}),
        ("generation_config.json", {"pad_token_id": 300}),
        ("tokenizer.json", {"padding": {"pad_token": PAD, "pad_id": 300}}),
    ],
)
def test_wherever_it_is_declared(place, name, keys, tiny):
    clean = load(tiny, 300)
    place(tiny)
    with editing(tiny / name) as document:
        document |= keys
    assert_dropped(load(tiny, 300), clean)


def test_named_but_in_no_file(tiny):
    clean = load(tiny, 300)
    configure(tiny, pad_token=PAD)
    assert_dropped(load(tiny, 300), clean)


def test_in_vocab_json_and_named_by_the_model(tiny):
    convert_to_vocab_and_merges(tiny)
    clean = load(tiny, 300)
    with editing(tiny / "vocab.json") as vocab:
        vocab[PAD] = 300
    assert_dropped(load(tiny, 300, {"text_config": {"pad_token_id": 300}}), clean)


def test_the_last_piece_of_a_sentencepiece_model(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(train_sentencepiece(pad_id=399, pad_piece=PAD))
    whole, cut = load(tmp_path, 400), load(tmp_path, 399)
    assert (whole.special_ids["padding"], "padding" in cut.special_ids) == (399, False)
    assert (cut.tokens, cut.scores) == (whole.tokens[:399], whole.scores[:399])


@pytest.mark.parametrize(
    ("keys", "config"),
    [({"eos_token": PAD}, {}), ({}, {"eos_token_id": 300}), ({"added_tokens_decoder": {301: {"content": "<x>"}}}, {})],
)
def test_a_token_that_is_needed_is_still_refused(keys, config, tiny):
    in_added_tokens(tiny)
    configure(tiny, pad_token=PAD, **keys)
    with pytest.raises(TokenizerError, match="larger than the embedding"):
        load(tiny, 300, config)
