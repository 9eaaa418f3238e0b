"""A script that runs a file in llama.cpp. A bad file can abort that, so it gets a process of its own.

It reads a JSON request on standard input, writes the logits to the path in it, and prints the tokens of its texts.
"""

import ctypes
import json
import sys

import llama_cpp
import numpy as np


def _tokenize(vocabulary: llama_cpp.llama_vocab_p, text: str) -> list[int]:
    data = text.encode()
    tokens = (ctypes.c_int32 * (len(data) + 8))()
    count = llama_cpp.llama_tokenize(vocabulary, data, len(data), tokens, len(tokens), False, False)
    return list(tokens[:count])


def _logits(model: llama_cpp.llama_model_p, ids: list[int], width: int, threads: int) -> np.ndarray:
    """With an F32 cache and no flash attention, which leaves only the weights' own rounding."""
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = settings.n_batch = settings.n_ubatch = max(len(ids), 64)
    settings.n_threads = settings.n_threads_batch = threads
    settings.type_k = settings.type_v = llama_cpp.GGML_TYPE_F32
    settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context = llama_cpp.llama_init_from_model(model, settings)
    if not context:
        sys.exit(1)
    batch = llama_cpp.llama_batch_init(len(ids), 0, 1)
    batch.n_tokens = len(ids)
    for position, token in enumerate(ids):
        batch.token[position], batch.pos[position], batch.logits[position] = token, position, True
        batch.n_seq_id[position], batch.seq_id[position][0] = 1, 0
    if llama_cpp.llama_decode(context, batch):
        sys.exit(1)
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(ids), width))


def main() -> None:
    request = json.load(sys.stdin)
    llama_cpp.llama_backend_init()
    settings = llama_cpp.llama_model_default_params()
    settings.n_gpu_layers, settings.use_extra_bufts = 0, False
    model = llama_cpp.llama_model_load_from_file(request["model"].encode(errors="surrogateescape"), settings)
    vocabulary = llama_cpp.llama_model_get_vocab(model) if model else None
    if not model or not vocabulary:
        sys.exit(1)
    tokens = [_tokenize(vocabulary, text) for text in request["texts"]]
    ids = [token for each in tokens for token in each][: request["length"]]
    np.save(request["logits"], _logits(model, ids, llama_cpp.llama_vocab_n_tokens(vocabulary), request["threads"]))
    print(json.dumps({"tokens": tokens, "ids": ids}))


if __name__ == "__main__":
    main()
