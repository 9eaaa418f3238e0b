"""What real llama.cpp allocates for a file, as its log tells."""

import ctypes
import re
from typing import NamedTuple

import llama_cpp
from llama_cpp._logger import llama_log_callback


class Allocations(NamedTuple):
    cache: float
    state: float
    compute_buffer: float


def bytes_in(log, pattern):
    return 2**20 * sum(map(float, re.findall(rf"{pattern} = +([\d.]+) MiB", log)))


def allocations(path, context, sequences=1, *, is_simulated=False, has_flash_attention=True):
    """For each sequence. The log rounds to 10 kB, so a tiny state shows only with many."""
    lines = []
    listener = llama_cpp.llama_log_callback(lambda _, text, __: lines.append(text))
    llama_cpp.llama_log_set(listener, ctypes.c_void_p())
    llama_cpp.llama_backend_init()
    settings = llama_cpp.llama_model_default_params()
    settings.no_alloc, settings.use_extra_bufts = is_simulated, False
    settings.load_mode = llama_cpp.llama_load_mode_from_str(b"none")
    model = llama_cpp.llama_model_load_from_file(str(path).encode(), settings)
    params = llama_cpp.llama_context_default_params()
    params.n_ctx, params.n_seq_max, params.swa_full = context * sequences, sequences, False  # as in llama-server
    on, off = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED, llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    params.flash_attn_type = on if has_flash_attention else off
    running = model and llama_cpp.llama_init_from_model(model, params)
    llama_cpp.llama_free(running)
    llama_cpp.llama_model_free(model)
    llama_cpp.llama_log_set(llama_log_callback, ctypes.c_void_p())
    log = b"".join(lines).decode(errors="replace")
    assert running, log[-1000:]
    cache, state = bytes_in(log, "llama_kv_cache: size"), bytes_in(log, "(?:RS|state) buffer size")
    return Allocations(cache / sequences, state / sequences, bytes_in(log, "CPU compute buffer size"))
