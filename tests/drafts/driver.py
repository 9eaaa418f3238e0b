"""One round of drafting in real llama.cpp, with the calls that llama-server makes, and the same round in torch."""

import ctypes
import shlex
from contextlib import ExitStack

import llama_cpp
import numpy as np
import torch
import transformers

from fixtures.references.drafts import Eagle3, Proposal, Target
from tests.support.runtime import runtime_context


def reference_target(folder, ids):
    """The target has not yet seen the last token."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    ).requires_grad_(False)
    unnormed = []
    model.model.norm.register_forward_pre_hook(lambda _, inputs: unnormed.append(inputs[0]))
    states = model(torch.tensor([ids[:-1]]), output_hidden_states=True, use_cache=False).hidden_states
    return Target(
        [each[0] for each in (*states[:-1], *unnormed)], model.model.embed_tokens.weight, model.lm_head.weight
    )


def runtime_proposal(target_path, result, ids):
    """It goes by the flags of the result's command, and by the keys of its file."""
    words = shlex.split(result.run_command)
    flags = dict(zip(words[1::2], words[2::2], strict=True))
    with ExitStack() as stack:
        target, vocabulary = stack.enter_context(runtime_context(target_path, 64))
        draft, _ = stack.enter_context(runtime_context(flags["--model-draft"], 64, ctx_other=target))
        pair = _Pair(target, draft, vocabulary)
        if flags["--spec-type"] == "draft-eagle3":
            return pair.token_by_token(ids)
        return pair.block(ids, flags["--spec-type"], int(flags["--spec-draft-n-max"]))


def _process(context, first, tokens=(), rows=(), kind=llama_cpp.LLAMA_PROCESS_TYPE_DECODE, *, has_outputs=True):
    batch = llama_cpp.llama_batch_ext_init(context)
    for index in range(max(len(tokens), len(rows))):
        row = len(rows) and llama_cpp.llama_embd(np.ctypeslib.as_ctypes(rows[index]), 1, len(rows[index]))
        if tokens:
            llama_cpp.llama_batch_ext_add_token(batch, 0, tokens[index])
            assert not len(rows) or llama_cpp.llama_batch_ext_set_embd_token(batch, index, row)
        else:
            llama_cpp.llama_batch_ext_add_embd(batch, 0, row)
        llama_cpp.llama_batch_ext_set_pos(batch, index, (llama_cpp.llama_pos * 4)(*[first + index] * 3, 0))
        llama_cpp.llama_batch_ext_set_output_logits(batch, index, has_outputs)
    status = llama_cpp.llama_process(context, kind, batch)
    llama_cpp.llama_batch_ext_free(batch)
    assert status == 0


def _copy(pointer, *shape):
    return np.ctypeslib.as_array(pointer, shape).copy()


class _Pair:
    def __init__(self, target, draft, vocabulary):
        self.target, self.draft, self.vocabulary = target, draft, vocabulary
        self.model = llama_cpp.llama_get_model(draft)
        self.width = llama_cpp.llama_model_n_embd(self.model)

    def key(self, name):
        text = ctypes.create_string_buffer(32)
        llama_cpp.llama_model_meta_val_str(self.model, f"dflash.{name}".encode(), text, len(text))
        return text.value.decode()

    def features(self, ids, *, last_is_nextn=False):
        model = llama_cpp.llama_get_model(self.target)
        layers = llama_cpp.llama_model_target_layer_ids(self.model)[
            : llama_cpp.llama_model_target_layer_ids_n(self.model)
        ]
        nextn = llama_cpp.llama_model_n_layer(model) if last_is_nextn else None
        for layer in layers:
            if layer == nextn:
                llama_cpp.llama_set_embeddings_nextn(self.target, True, False)
            else:
                llama_cpp.llama_set_embeddings_layer_inp(self.target, layer, True)
        _process(self.target, 0, ids)
        pointers = (
            llama_cpp.llama_get_embeddings_nextn(self.target)
            if layer == nextn
            else llama_cpp.llama_get_embeddings_layer_inp(self.target, layer)
            for layer in layers
        )
        return np.concatenate([_copy(each, len(ids), llama_cpp.llama_model_n_embd(model)) for each in pointers], 1)

    def states(self, count):
        return _copy(llama_cpp.llama_get_embeddings_nextn(self.draft), count, self.width)

    def logits(self, count):
        return _copy(llama_cpp.llama_get_logits(self.draft), count, self.vocabulary)

    def token_by_token(self, ids):
        llama_cpp.llama_set_embeddings_nextn(self.draft, True, True)
        features = self.features(ids[:-1], last_is_nextn=True)
        _process(self.draft, 0, rows=features, kind=llama_cpp.LLAMA_PROCESS_TYPE_ENCODE)
        states, tokens, first, scores = self.states(len(features)), ids[1:], 0, []
        for _ in range(Eagle3.steps):
            _process(self.draft, first, tokens, states)
            scores.append(self.logits(len(tokens))[-1])
            first, states, tokens = first + len(tokens), self.states(len(tokens))[-1:], [int(scores[-1].argmax())]
        return Proposal(np.argmax(scores, 1).tolist(), np.stack(scores))

    def block(self, ids, spec_type, count):
        variant = {"draft-dflash": "DFLASH", "draft-dflash2": "DFLASH2", "draft-dspark": "DSPARK"}[spec_type]
        assert llama_cpp.llama_model_dflash_variant(self.model) == getattr(llama_cpp, f"LLAMA_DFLASH_VARIANT_{variant}")
        llama_cpp.llama_set_embeddings_nextn(self.draft, True, variant != "DFLASH2")
        llama_cpp.llama_set_causal_attn(self.draft, self.key("attention.causal") == "true")
        _process(self.draft, 0, rows=self.features(ids[:-1]), has_outputs=False)
        skipped = 0 if variant == "DSPARK" and self.key("sample_from_anchor") != "false" else 1
        mask = llama_cpp.llama_vocab_mask(llama_cpp.llama_model_get_vocab(self.model))
        block = [ids[-1], *[mask] * (count + skipped - 1)]
        _process(self.draft, len(ids) - 1, block, has_outputs=variant != "DFLASH2")
        scores = self.walk(self.states(len(block))[1:]) if variant == "DFLASH2" else self.logits(len(block))[skipped:]
        has_confidence = variant == "DSPARK" and self.key("has_confidence_head") != "false"
        confidences = self.states(len(block))[skipped:, 0].tolist() if has_confidence else []
        return Proposal(scores.argmax(1).tolist(), scores, confidences)

    def walk(self, lattice):
        """A row has a place's candidates, and then their scores after each candidate of the place before."""
        count, chosen = llama_cpp.llama_model_dflash_selector_top_k(self.model), 0
        scores = np.full((len(lattice), self.vocabulary), -np.inf, np.float32)
        for place, row in enumerate(lattice):
            own = row[count * (chosen + 1) :][:count]
            scores[place, row[:count].astype(int)], chosen = own, own.argmax()
        return scores
