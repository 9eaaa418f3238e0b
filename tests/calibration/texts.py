"""Texts whose tokens the tests can tell without our tokenizer, and our reading of them."""

import json

import numpy as np
from tokenizers import Tokenizer

from convert.remarks import Remarks
from convert.specs import TextSpec
from convert.specs.values import texts
from convert.texts.chunks import read_chunks
from tokenizer.encoding import Encoder

CONTEXT = 48
LETTERS = list("QWERTYUIOPASDFGHJKLZXCVBNM0123456789!#$%&()*+,-./:;")  # one token each in the tiny tokenizer


def write_letters(path, count, seed=0):
    path.write_text("".join(np.random.default_rng(seed).choice(LETTERS, count)))
    return path


def chunks_of(path, folder, context=CONTEXT):
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(path.read_text()).ids
    return np.reshape(ids[: len(ids) // context * context], (-1, context))


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def chunks(keys, *paths, context=8, tokens=None, remarks=None, encode=None, for_calibrating=False):
    given, spec = texts(paths, "--text"), TextSpec(context, tokens)
    return read_chunks(
        given, encode or Encoder(keys), keys, spec, remarks or Remarks(), for_calibrating=for_calibrating
    )
