"""Tokens and logits in real llama.cpp against transformers."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type

from arch.registry.choice import load_family_despite_biases
from arch.repack import Source
from arch.runtimes.architectures import runtime_of
from arch.runtimes.first_layers import cut_config, cut_keys
from convert.arrays import Array
from convert.checks.llama import running
from convert.containers.gguf_model import ModelFiles, read_raw_rows
from convert.containers.gguf_packing import pack_entries, pack_header
from convert.fileio import scratch_folder
from convert.model.checkpoint import Runnable
from convert.plan.plan import PlannedTensor
from convert.rows import row_ranges
from tokenizer.bpe import encoder_of

_TEXTS = (
    "The river rose all night, and by morning the old bridge carried nothing but water.",
    "def mean(values):\n    return sum(values) / len(values)  # 12345.678\n",
    "Grüße aus Köln! ¿Qué tal? Привет, мир. 今天天气很好。こんにちは 🙂",
)
_LENGTH = 48
_F32_GATE = 1e-8
# On the median over tokens, since rounding flips some choices of experts. By the least bits per weight.
_MEDIAN_GATES = {16: 1e-3, 8: 1e-2, 5: 0.1, 4: 0.3, 0: 0.7}
_F16_ACTIVATION_GATE = 1e-6  # on the median too


@dataclass(frozen=True)
class RuntimeOutput:
    tokens: list[list[int]]  # of each text
    ids: list[int]
    logits: Array


def run_in_llama_cpp(files: ModelFiles, layers: int | None, threads: int, flags: Sequence[str]) -> RuntimeOutput:
    """Tokenise the texts, and run the file or its first `layers` on them. Raise LoadError if llama.cpp cannot."""
    with scratch_folder() as folder:
        path = files.files[0].file.path
        if layers:
            path = folder / "cut.gguf"
            _write_first_layers(files, layers, path)
        with running(path, _LENGTH, threads, flags, is_exact=True) as llama:
            tokens = [llama.tokenize(text) for text in _TEXTS]
            ids = [token for each in tokens for token in each][:_LENGTH]
            return RuntimeOutput(tokens, ids, llama.logits(ids))


def source_tokens(folder: Path) -> list[list[int]] | None:
    """The ids of each of _TEXTS, or None if only the checkpoint's own code could tell."""
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer

    try:
        if (folder / "tokenizer.json").exists():  # AutoTokenizer may put other split rules in place of the file's
            tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
            return [encoder_of(tokenizer).encode(text, add_special_tokens=False).ids for text in _TEXTS]
        loaded: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return [loaded.encode(text, add_special_tokens=False) for text in _TEXTS]
    except Exception:  # these libraries have no error type of their own
        return None


def token_problems(found: list[list[int]], expected: list[list[int]]) -> Iterator[str]:
    for text, theirs, ours in zip(_TEXTS, found, expected, strict=True):
        if theirs != ours:
            yield f"{text!r} is {theirs} in llama.cpp, but {ours} in the source's tokenizer"


def source_logits(runnable: Runnable, ids: list[int], layers: int | None, threads: int) -> Array:
    from convert.layerwise.logits import streamed_logits

    if layers:
        config = cut_config(dict(runnable.config), layers)
        runnable = replace(runnable, config=config, family=load_family_despite_biases(config)[0])
    (logits,) = streamed_logits(runnable, np.array([ids]), slice(None), threads=threads)
    return logits


def judge(files: ModelFiles, found: Array, expected: Array, flags: Sequence[str]) -> tuple[bool, str]:
    """Whether the logits agree as well as the file's coarsest type allows, and the figures."""
    if found.shape != expected.shape:
        return False, f"llama.cpp gives logits of {list(found.shape)}, and transformers of {list(expected.shape)}"
    errors = np.square(found - expected.astype(np.float64)).sum(axis=1)
    sizes = np.square(expected).sum(axis=1)
    tensors = files.tensors.values()
    name, value = "median NMSE", np.median(errors / sizes)
    if any(tensor.type not in (Type.F32, Type.I32) for tensor in tensors):
        bits = min(tensor.bits_per_weight for tensor in tensors)
        gate = next(each for least, each in _MEDIAN_GATES.items() if bits >= least)
    elif runtime_of(files.architecture).has_f16_activation or "--flash-attn on" in shlex.join(flags):  # both in F16
        gate = _F16_ACTIVATION_GATE
    else:
        name, value, gate = "NMSE", errors.sum() / sizes.sum(), _F32_GATE
    how = f" with {shlex.join(flags)}" if flags else ""
    return bool(value < gate), f"{name} {value:.2g} over {len(found)} tokens{how}; the gate is {gate:g}"


def _write_first_layers(model: ModelFiles, layers: int, path: Path) -> None:
    """So that a model too large for memory can still be run."""
    first = model.files[0]
    keys = {"general.architecture": model.architecture}
    for key, value in model.keys.items():
        if not key.startswith(("split.", "general.")) and value != []:
            keys[key] = value
    keys |= {f"{model.architecture}.{key}": value for key, value in cut_keys(model.own_keys, layers).items()}
    kept = [
        each for name, each in model.tensors.items() if not name.startswith("blk.") or int(name.split(".")[1]) < layers
    ]
    planned = [PlannedTensor(each.name, each.type, Source(each.name, each.shape)) for each in kept]
    entries = pack_entries({key: replace(first.typed_keys[key], value=value) for key, value in keys.items()})
    header, offsets = pack_header(entries, planned)
    with path.open("wb") as file:
        file.write(header)
        for tensor, offset in zip(kept, offsets, strict=False):
            file.seek(offset)
            file.writelines(read_raw_rows(tensor, rows).data for rows in row_ranges(tensor.shape))
        file.truncate(offsets[-1])
