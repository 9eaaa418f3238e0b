"""Tokens and logits in real llama.cpp against transformers."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type

from arch.architectures import runtime_of
from arch.config import DecoderConfig
from arch.family import Family
from arch.first_layers import cut_config
from convert.arrays import Array
from convert.checks.first_layers import write_first_layers
from convert.checks.peft_reference import merged_by_peft
from convert.containers.gguf_model import ModelFiles
from convert.errors import InputError, UsageError
from convert.lora.adapter import Adapter
from convert.sources.checkpoint import Checkpoint
from tokenizer.bpe import encoder_of

TEXTS = (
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


class LoadError(Exception):
    """llama.cpp cannot run the file."""


def require_extras(*, with_peft: bool) -> None:
    if missing := [name for name in ("llama_cpp", "torch", "transformers") if not find_spec(name)]:
        raise UsageError(
            f"--logits needs {missing[0]}. In moe2gguf's folder run `pip install '.[transformers,llama]'`."
        )
    if with_peft and not find_spec("peft"):
        raise UsageError("--logits with --lora needs peft, which merges the reference. Run `pip install peft`.")


def run_in_llama_cpp(files: ModelFiles, layers: int | None, threads: int) -> RuntimeOutput:
    with tempfile.TemporaryDirectory(prefix="moe2gguf-") as folder:
        path, logits = files.files[0].file.path, Path(folder, "logits.npy")
        if layers:
            write_first_layers(files, layers, path := Path(folder, "cut.gguf"))
        request = {"model": str(path), "texts": TEXTS, "length": _LENGTH, "logits": str(logits), "threads": threads}
        # -P keeps the current folder, which may be a checkpoint's, off the import path.
        command = [sys.executable, "-P", str(Path(__file__).with_name("llama_process.py"))]
        done = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True, errors="replace")
        if done.returncode:
            causes = [line for line in done.stderr.splitlines() if any(word in line for word in ("error", "ASSERT"))]
            subject = f"the first {layers} layers alone (try another --layers)" if layers else "the file"
            raise LoadError(f"llama.cpp cannot run {subject}: {(causes or ['it gave no reason'])[0].strip():.300}")
        return RuntimeOutput(**json.loads(done.stdout.splitlines()[-1]), logits=np.load(logits))


def source_tokens(folder: Path) -> list[list[int]] | None:
    """The ids of each of TEXTS, or None if only the checkpoint's own code could tell."""
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer

    try:
        if (folder / "tokenizer.json").exists():  # AutoTokenizer may put other split rules in place of the file's
            tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
            return [encoder_of(tokenizer).encode(text, add_special_tokens=False).ids for text in TEXTS]
        loaded: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return [loaded.encode(text, add_special_tokens=False) for text in TEXTS]
    except Exception:  # these libraries have no error type of their own
        return None


def token_problems(found: list[list[int]], expected: list[list[int]]) -> Iterator[str]:
    for text, theirs, ours in zip(TEXTS, found, expected, strict=True):
        if theirs != ours:
            yield f"{text!r} is {theirs} in llama.cpp, but {ours} in the source's tokenizer"


def source_logits(
    checkpoint: Checkpoint,
    family: Family[DecoderConfig],
    adapters: Sequence[tuple[Adapter, float]],
    ids: list[int],
    layers: int | None,
) -> Array:
    import torch

    config = cut_config(checkpoint.config, layers) if layers else checkpoint.config
    try:
        kind = _model_class(config, family.architectures)
        model = kind.from_pretrained(
            checkpoint.store.folder,
            config=kind.config_class.from_dict(config),
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            trust_remote_code=False,
        )
        with torch.no_grad():
            if adapters:
                model = merged_by_peft(model, adapters, family.config.vocab_size)
            logits: Array = model(torch.tensor([ids]), use_cache=False).logits[0].numpy()
    except InputError:
        raise
    except Exception as error:  # transformers raises whatever its layers do
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"transformers cannot run {checkpoint.store.folder} ({reason:.300}). If memory is short, add --layers; "
            "otherwise leave out --logits."
        ) from None
    return logits


def _model_class(config: Mapping[str, Any], of_the_family: Sequence[str]) -> Any:
    """A class that gives logits. `architectures` may name a wrapper's class, or one with another head or none."""
    import transformers
    from transformers.models.auto import modeling_auto as auto

    tables = [auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES] if "text_config" in config else []
    tables += [auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
    by_type = [table.get(config.get("model_type", "")) for table in tables]
    listed = [name for name in config.get("architectures") or [] if name in of_the_family]
    # The family comes last, for a model_type that transformers does not know.
    for name in map(str, [*listed, *by_type, *of_the_family]):
        if name.endswith(("ForCausalLM", "ForConditionalGeneration")) and hasattr(transformers, name):
            return getattr(transformers, name)
    raise LookupError(f"it has no class for the model_type {config.get('model_type')}")


def judge(files: ModelFiles, found: Array, expected: Array) -> tuple[bool, str]:
    """Whether the logits agree as well as the file's coarsest type allows, and the figures."""
    if found.shape != expected.shape:
        return False, f"llama.cpp gives logits of {list(found.shape)}, and transformers of {list(expected.shape)}"
    errors = np.square(found - expected.astype(np.float64)).sum(axis=1)
    sizes = np.square(expected).sum(axis=1)
    tensors = files.tensors.values()
    name, value = "median NMSE", np.median(errors / sizes)
    if any(tensor.type not in (Type.F32, Type.I32) for tensor in tensors):
        bits = min(8 * tensor.row_size / tensor.shape[-1] for tensor in tensors)
        gate = next(each for least, each in _MEDIAN_GATES.items() if bits >= least)
    elif runtime_of(files.architecture).has_f16_activation:
        gate = _F16_ACTIVATION_GATE
    else:
        name, value, gate = "NMSE", errors.sum() / sizes.sum(), _F32_GATE
    return bool(value < gate), f"{name} {value:.2g} over {len(found)} tokens; the gate is {gate:g}"
