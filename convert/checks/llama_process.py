"""A script that runs a file in llama.cpp. A bad file can abort that, so it gets a process of its own.

It reads its settings and then requests from standard input, each a line of JSON. It answers each with a line of JSON,
and logits follow their line as bytes. The answer to the settings is the token that begins each text, if there is one.
"""

import ctypes
import json
import os
import sys
from contextlib import suppress
from typing import Any

import llama_cpp
import numpy as np

_MICROBATCH = 512


def _load(settings: dict[str, Any]) -> Any:
    """Memory-mapped, and not repacked, which would copy the weights into memory."""
    parameters = llama_cpp.llama_model_default_params()
    parameters.n_gpu_layers, parameters.use_extra_bufts = 0, False
    parameters.vocab_only = not settings["context"]
    path = settings["model"].encode(errors="surrogateescape")
    return llama_cpp.llama_model_load_from_file(path, parameters) or sys.exit(1)


def _context(model: llama_cpp.llama_model_p, settings: dict[str, Any]) -> Any:
    parameters = llama_cpp.llama_context_default_params()
    parameters.n_ctx = parameters.n_batch = max(settings["context"], 64)
    parameters.n_ubatch = min(parameters.n_batch, _MICROBATCH)
    parameters.n_threads = parameters.n_threads_batch = settings["threads"]
    if settings["is_exact"]:  # which leaves only the weights' own rounding
        parameters.type_k = parameters.type_v = llama_cpp.GGML_TYPE_F32
        parameters.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    for field, value in settings["parameters"].items():
        setattr(parameters, field, value)
    return llama_cpp.llama_init_from_model(model, parameters) or sys.exit(1)


def _tokenize(vocabulary: Any, text: str, parse_special: bool) -> list[int]:
    data = text.encode()
    tokens = (ctypes.c_int32 * (3 * len(data) + 8))()
    count = llama_cpp.llama_tokenize(vocabulary, data, len(data), tokens, len(tokens), False, parse_special)
    return list(tokens[:count])


def _logits(context: llama_cpp.llama_context_p, ids: list[int], first: int, width: int) -> np.ndarray:
    """Of the positions from `first` on."""
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
    batch = llama_cpp.llama_batch_init(len(ids), 0, 1)
    batch.n_tokens = len(ids)
    for position, token in enumerate(ids):
        batch.token[position], batch.pos[position], batch.logits[position] = token, position, position >= first
        batch.n_seq_id[position], batch.seq_id[position][0] = 1, 0
    if llama_cpp.llama_decode(context, batch):
        sys.exit(1)
    llama_cpp.llama_batch_free(batch)
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(ids) - first, width))


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # ggml prints a backtrace there as it aborts

    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):  # with the usual 64 KB, passing on the logits takes a tenth of the time
            fcntl.fcntl(answers, fcntl.F_SETPIPE_SZ, 2**20)

    def answer(value: object, data: memoryview | bytes = b"") -> None:
        answers.write(json.dumps(value).encode() + b"\n")
        answers.write(data)
        answers.flush()

    settings = json.loads(sys.stdin.buffer.readline())
    llama_cpp.llama_backend_init()
    model = _load(settings)
    vocabulary = llama_cpp.llama_model_get_vocab(model) or sys.exit(1)
    context = _context(model, settings) if settings["context"] else None
    answer(llama_cpp.llama_vocab_bos(vocabulary) if llama_cpp.llama_vocab_get_add_bos(vocabulary) else None)
    for request in map(json.loads, sys.stdin.buffer):
        if context and "ids" in request:
            logits = _logits(context, request["ids"], request["first"], llama_cpp.llama_vocab_n_tokens(vocabulary))
            answer(logits.shape, logits.data.cast("B"))
        else:
            answer(_tokenize(vocabulary, request["text"], request["parse_special"]))


if __name__ == "__main__":
    main()
