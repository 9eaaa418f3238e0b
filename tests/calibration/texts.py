"""Texts whose tokens the tests can tell without our tokenizer."""

import numpy as np
from tokenizers import Tokenizer

CONTEXT = 48
LETTERS = list("QWERTYUIOPASDFGHJKLZXCVBNM0123456789!#$%&()*+,-./:;")  # one token each in the tiny tokenizer


def write_letters(path, count, seed=0):
    path.write_text("".join(np.random.default_rng(seed).choice(LETTERS, count)))
    return path


def chunks_of(path, folder, context=CONTEXT):
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(path.read_text()).ids
    return np.reshape(ids[: len(ids) // context * context], (-1, context))
