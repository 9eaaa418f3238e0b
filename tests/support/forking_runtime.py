"""A script that runs files in llama.cpp, each in a forked child, since a bad file can abort it.

For each path on standard input it prints a line of JSON: the digest of the logits, or else llama.cpp's complaint.
It imports little, so that a fork is quick.
"""

import ctypes
import hashlib
import json
import os
import re
import resource
import signal
import sys
import tempfile

import llama_cpp

TOKENS = 24


def digest_of_logits(path):
    settings = llama_cpp.llama_model_default_params()
    settings.use_extra_bufts = False
    model = llama_cpp.llama_model_load_from_file(path.encode(), settings) or os._exit(1)
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = settings.n_batch = settings.n_ubatch = 32
    settings.n_threads = settings.n_threads_batch = 1
    settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context = llama_cpp.llama_init_from_model(model, settings) or os._exit(1)
    ids = (llama_cpp.llama_token * TOKENS)(*range(10, 10 + TOKENS))
    if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(ids, TOKENS)):
        os._exit(1)
    width = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    return hashlib.sha256(ctypes.string_at(llama_cpp.llama_get_logits_ith(context, -1), 4 * width)).hexdigest()


def outcome(path):
    with tempfile.TemporaryFile() as log:
        if not (child := os.fork()):
            try:
                signal.alarm(60)
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
                os.write(1, f"\n{digest_of_logits(path)}".encode())
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitpid(child, 0)[1]
        log.seek(0)
        text = log.read().decode(errors="replace")
    if status == 0:
        return {"logits": text.splitlines()[-1]}
    complaint = re.search(r".*(error loading|failed to|GGML_ASSERT|fatal error|what\(\)).*", text)
    return {"complaint": complaint[0] if complaint else f"status {status}"}


if __name__ == "__main__":
    os.environ["GGML_NO_BACKTRACE"] = "1"
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    llama_cpp.llama_log_set(ctypes.cast(None, llama_cpp.llama_log_callback), None)  # its own, to standard error
    llama_cpp.llama_backend_init()
    for line in sys.stdin:
        print(json.dumps(outcome(line.rstrip("\n"))), flush=True)
