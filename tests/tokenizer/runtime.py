"""Real llama.cpp, given a GGUF file that holds only a vocabulary."""

import ctypes
import json

import gguf
import llama_cpp

from tests.support.real import compat_program
from tests.support.waiting import run_program

_ARRAY_TYPES = {
    str: gguf.GGUFValueType.STRING,
    int: gguf.GGUFValueType.INT32,
    float: gguf.GGUFValueType.FLOAT32,
}
_SCALAR_TYPES = {
    str: gguf.GGUFValueType.STRING,
    int: gguf.GGUFValueType.UINT32,
    bool: gguf.GGUFValueType.BOOL,
}


def write_gguf(vocabulary, path, name="Tiny"):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    for key, value in vocabulary.metadata().items():
        if isinstance(value, list):
            writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, _ARRAY_TYPES[type(value[0])])
        else:
            writer.add_key_value(key, value, _SCALAR_TYPES[type(value)])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


class Runtime:
    """The llama.cpp inside llama-cpp-python."""

    def __init__(self, path):
        self.path = path
        parameters = llama_cpp.llama_model_default_params()
        parameters.vocab_only = True
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), parameters)
        assert self.model, "llama.cpp did not load the vocabulary"
        self.vocab = llama_cpp.llama_model_get_vocab(self.model)

    def close(self):
        llama_cpp.llama_model_free(self.model)

    def encode(self, text, add_special=True, parse_special=True):
        data = text.encode()
        ids = (llama_cpp.llama_token * (3 * len(data) + 8))()
        count = llama_cpp.llama_tokenize(self.vocab, data, len(data), ids, len(ids), add_special, parse_special)
        return ids[:count]

    def decode(self, ids):
        text = ctypes.create_string_buffer(1 << 16)
        tokens = (llama_cpp.llama_token * len(ids))(*ids)
        length = llama_cpp.llama_detokenize(self.vocab, tokens, len(ids), text, len(text), True, False)
        return text.raw[:length].decode()

    def stop_ids(self):
        size = llama_cpp.llama_vocab_n_tokens(self.vocab)
        return {token_id for token_id in range(size) if llama_cpp.llama_vocab_is_eog(self.vocab, token_id)}

    def suppressed_ids(self):
        read = llama_cpp.llama_cpp._lib.llama_vocab_get_suppress_tokens
        read.argtypes, read.restype = [ctypes.c_void_p, ctypes.c_void_p], ctypes.POINTER(ctypes.c_int32)
        count = ctypes.c_int32()
        return read(self.vocab, ctypes.byref(count))[: count.value]

    def chat_template(self, name=None):
        text = llama_cpp.llama_model_chat_template(self.model, name and name.encode())
        return text and text.decode()

    def disagreements(self, reference, texts):
        """The texts for which `reference` gives other ids."""
        return [text for text in texts if self.encode(text) != reference(text)]


def encode_with_program(path, text):
    """The ids from `llama-tokenize` b9222, an older llama.cpp than llama-cpp-python's."""
    command = [compat_program("llama-tokenize"), "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
    return json.loads(run_program(command, input=text.encode(), capture_output=True, check=True).stdout)
