"""Reads a checkpoint's tokenizer files into one plain vocabulary value, as llama.cpp needs it."""

from tokenizer.findings import TokenizerError
from tokenizer.load import TOKENIZER_FILES, load_vocabulary
from tokenizer.vocabulary import Vocabulary

__all__ = ["TOKENIZER_FILES", "TokenizerError", "Vocabulary", "load_vocabulary"]
