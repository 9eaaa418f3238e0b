"""Logits from real llama.cpp and from transformers, and the gates between them."""

import ctypes
from contextlib import ExitStack, contextmanager

import llama_cpp
import numpy as np
import torch
import transformers
from llama_cpp._logger import set_verbose

F32_GATE = 1e-8
F16_GELU_GATE = 1e-6
# Below F32, rounding flips expert choices, so these bound the median over tokens.
MEDIAN_GATES = {"f16": 2e-5, "bf16": 1e-3, "q8_0": 1e-2}


def f32_gate(recipe):
    return F16_GELU_GATE if recipe.has_f16_gelu else F32_GATE


def tokens(count=48, vocabulary=300):
    return np.random.default_rng(0).integers(2, vocabulary, count).tolist()


def reference_logits(folder, ids, model_class=transformers.AutoModelForCausalLM):
    model = model_class.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


@contextmanager
def runtime_context(path, length, adapter=None, **settings):
    set_verbose(False)
    llama_cpp.llama_backend_init()
    model_params = llama_cpp.llama_model_default_params()
    model_params.use_extra_bufts = False
    model = llama_cpp.llama_model_load_from_file(str(path).encode(), model_params)
    assert model, f"llama.cpp cannot load {path}"
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = params.n_batch = params.n_ubatch = max(length, 64)
    params.n_threads = params.n_threads_batch = 1
    params.type_k = params.type_v = llama_cpp.GGML_TYPE_F32
    params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    for name, value in settings.items():
        setattr(params, name, value)
    context = llama_cpp.llama_init_from_model(model, params)
    try:
        assert context, f"llama.cpp cannot run {path}"
        if adapter:
            loaded = llama_cpp.llama_adapter_lora_init(model, str(adapter).encode())
            assert loaded, f"llama.cpp cannot load {adapter}"
            llama_cpp.llama_set_adapters_lora(context, ctypes.pointer(loaded), 1, (ctypes.c_float * 1)(1))
        yield context, llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    finally:
        llama_cpp.llama_free(context)
        llama_cpp.llama_model_free(model)


def runtime_logits(path, ids, step=None, adapter=None, **settings):
    """Logits at every position, fed `step` tokens at a time. `settings` are context parameters."""
    step = step or len(ids)
    rows = []
    with runtime_context(path, len(ids), adapter, **settings) as (context, vocabulary):
        batch = llama_cpp.llama_batch_init(step, 0, 1)
        for start in range(0, len(ids), step):
            piece = ids[start : start + step]
            batch.n_tokens = len(piece)
            for slot, token in enumerate(piece):
                batch.token[slot], batch.pos[slot], batch.logits[slot] = token, start + slot, True
                batch.n_seq_id[slot], batch.seq_id[slot][0] = 1, 0
            assert llama_cpp.llama_decode(context, batch) == 0
            rows.append(np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(piece), vocabulary)).copy())
        llama_cpp.llama_batch_free(batch)
    return np.concatenate(rows)


def draft_logits(path, ids, states, **settings):
    """Run only the MTP layer, on tokens and on the hidden states that the model would hand it."""
    with ExitStack() as stack:
        model_params = llama_cpp.llama_model_default_params()
        model_params.load_mtp, model_params.use_extra_bufts = True, False
        model = llama_cpp.llama_model_load_from_file(str(path).encode(), model_params)
        assert model
        stack.callback(llama_cpp.llama_model_free, model)
        params = llama_cpp.llama_context_default_params()
        params.ctx_type, params.n_ctx = llama_cpp.LLAMA_CONTEXT_TYPE_MTP, 64
        params.n_threads = params.n_threads_batch = 1
        params.type_k = params.type_v = llama_cpp.GGML_TYPE_F32
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        for name, value in settings.items():
            setattr(params, name, value)
        context = llama_cpp.llama_init_from_model(model, params)
        assert context
        stack.callback(llama_cpp.llama_free, context)
        batch = llama_cpp.llama_batch_ext_init(context)
        stack.callback(llama_cpp.llama_batch_ext_free, batch)
        for position, (token, state) in enumerate(zip(ids, states.numpy(), strict=True)):
            llama_cpp.llama_batch_ext_add_token(batch, 0, token)
            llama_cpp.llama_batch_ext_set_pos(batch, position, (llama_cpp.llama_pos * 4)(*[position] * 4))
            row = llama_cpp.llama_embd(np.ctypeslib.as_ctypes(state), 1, len(state))
            assert llama_cpp.llama_batch_ext_set_embd_state(batch, position, row)
            llama_cpp.llama_batch_ext_set_output_logits(batch, position, True)  # or the experts might skip it
        assert llama_cpp.llama_process(context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), (300,)).copy()


def nmse(logits, reference, axis=None):
    reference = reference.astype(np.float64)
    return np.square(logits - reference).sum(axis) / np.square(reference).sum(axis)


def median_nmse(logits, reference):
    return np.median(nmse(logits, reference, axis=1))
