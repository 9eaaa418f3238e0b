"""Reads a checkpoint's tokenizer files into one plain vocabulary value, as llama.cpp needs it."""

from tokenizer.findings import TokenizerError
from tokenizer.vocabulary import TOKENIZER_FILES, Vocabulary, load_vocabulary

__all__ = ["TOKENIZER_FILES", "TokenizerError", "Vocabulary", "load_vocabulary"]
