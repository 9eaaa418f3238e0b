"""A checkpoint's tensors as one .npz file."""

import re
import zipfile
from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Any, Literal

import numpy as np
from gguf import GGMLQuantizationType as Type

from arch.errors import ArchError
from arch.matching.binding import bind
from arch.registry.choice import load_family
from convert.arrays import Array, Scratch, as_bytes
from convert.containers.stored import DTYPES
from convert.errors import InputError, OverflowingValueError, UnwritableValueError, UsageError, public_errors
from convert.fileio import user_path
from convert.lora.adapter import read_adapters
from convert.lora.merge import merge_adapters, resized_config
from convert.partial import require_space, whole_file
from convert.plan.destination import check_replaceable
from convert.remarks import Remarks
from convert.result import Written
from convert.rows import row_ranges
from convert.sources.checkpoint import open_checkpoint
from convert.sources.expert_matrices import expert_matrices
from convert.sources.store import input_paths
from convert.sources.weights import INDEX_DTYPES, Weight, repacked
from convert.threads import OnProgress

_TYPES = {"float16": Type.F16, "float32": Type.F32}

# The arrays' keys are in the style of Meta's original checkpoints.
_MODEL = {"model.embed_tokens": "tok_embeddings", "model.norm": "norm", "lm_head": "output"}
_LAYER = {
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    "mlp": "feed_forward",
    "block_sparse_moe": "feed_forward",
}
_WITHIN = {
    "q_proj": "wq",
    "k_proj": "wk",
    "v_proj": "wv",
    "o_proj": "wo",
    "q_a_proj": "wq_a",
    "q_a_layernorm": "q_norm",
    "q_b_proj": "wq_b",
    "kv_a_proj_with_mqa": "wkv_a",
    "kv_a_layernorm": "kv_norm",
    "kv_b_proj": "wkv_b",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "router": "gate",
    "shared_expert": "shared_experts",
    "e_score_correction_bias": "score_bias",
}


def hf2npz(
    source: str | Path,
    outfile: str | Path,
    *,
    dtype: Literal["float16", "float32"] = "float16",
    tensor_parallel: bool = False,
    progress: OnProgress | None = None,
) -> Written:
    """Write every tensor of a checkpoint's text model, dequantised and with its rows in their stored order.

    An adapter that the source holds is merged.
    """
    if dtype not in _TYPES:
        raise UsageError(f"--dtype {dtype} is not supported. Choose float16 or float32.")
    path, remarks = user_path(outfile).absolute(), Remarks()
    with public_errors():
        checkpoint = open_checkpoint(source)
        scaled = read_adapters(checkpoint, (), remarks)
        config = resized_config(checkpoint.config, [adapter for adapter, _ in scaled])
        family = load_family(config) if tensor_parallel or scaled else None
        weights, files = checkpoint.read_weights(remarks, family, tensor_parallel=tensor_parallel)
        if family and scaled:
            merge_adapters(weights, scaled, family, remarks)
            files += tuple(adapter.file for adapter, _ in scaled)
        _compare_with_config(config, weights, remarks, must_fit=tensor_parallel)
        check_replaceable([path], input_paths([checkpoint.store.folder, checkpoint.source.folder], files))
        arrays = _by_key(weights)
        total = sum(prod(weight.shape) * _dtype_of(weight, dtype).itemsize for weight in arrays.values())
        with whole_file(path, remarks) as part:
            require_space(part.parent, path, total)
            with zipfile.ZipFile(part, "w") as archive:
                for done in _write_arrays(archive, arrays, dtype):
                    if progress:
                        progress(done, total)
            for file in files:
                file.check_unchanged()
        return Written((path,), path.stat().st_size, tuple(remarks.warnings), tuple(remarks.notes))


def _compare_with_config(
    config: Mapping[str, Any], weights: Mapping[str, Weight], remarks: Remarks, *, must_fit: bool
) -> None:
    """An export needs no family, so a mismatch is only a warning, unless slices were joined by the config."""
    family = None
    try:
        family = load_family(config)
        bind(family, {name: weight.shape for name, weight in weights.items()})
    except ArchError as error:
        if must_fit:
            raise
        say = remarks.warn if family else remarks.note
        say(f"tensors are exported as they are stored, though {error}")


def _by_key(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Experts are given one by one, so that the keys do not depend on the checkpoint's layout."""
    matrices = expert_matrices({name: weight.shape for name, weight in weights.items()})
    holders = {rows.weight for rows in matrices.values()}
    named = [(name, weight) for name, weight in weights.items() if name not in holders]
    named += [
        (name.spelled(), repacked(rows.of(weights[rows.weight].shape), weights)) for name, rows in matrices.items()
    ]
    arrays: dict[str, Weight] = {}
    for name, weight in named:
        if weight.format not in INDEX_DTYPES:
            weight.check()
        if arrays.setdefault(_npz_key(name), weight) is not weight:
            raise InputError(f"{name} and another tensor would both be {_npz_key(name)}. Remove the stale one.")
    return dict(sorted(arrays.items()))


def _dtype_of(weight: Weight, dtype: str) -> np.dtype[np.generic]:
    return DTYPES[weight.format] if weight.format in INDEX_DTYPES else np.dtype(dtype)


def _write_arrays(archive: zipfile.ZipFile, arrays: Mapping[str, Weight], dtype: str) -> Iterator[int]:
    """Yield the bytes written so far. A zip entry's checksum needs its bytes in order, so there is one thread."""
    done, scratch = 0, Scratch()
    yield done
    for key, weight in arrays.items():
        # A bare ZipInfo has a fixed date, which keeps the bytes the same.
        with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as entry:
            header = {"descr": _dtype_of(weight, dtype).str, "fortran_order": False, "shape": weight.shape}
            np.lib.format.write_array_header_1_0(entry, header)
            for piece in _pieces(weight, _TYPES[dtype], scratch):
                done += entry.write(as_bytes(piece))
                yield done


def _pieces(weight: Weight, type_: Type, scratch: Scratch) -> Iterator[Array]:
    from convert.kernels.encode import encode

    for span in row_ranges(weight.shape):
        scratch.release()
        rows = weight.rows(span.start, span.stop, scratch)
        try:
            yield rows if weight.format in INDEX_DTYPES else encode(rows, type_, scratch)
        except UnwritableValueError as error:
            fix = " Use --dtype float32." if isinstance(error, OverflowingValueError) else ""
            raise InputError(f"{weight.stored.name} {error}.{fix}") from None


def _npz_key(name: str) -> str:
    """The key for a tensor's name. Any part of the name that the tables lack is kept."""
    name = name.removesuffix(".weight").replace(".router.layer", ".router")
    if match := re.fullmatch(r"model\.(layers\.\d+)\.(.*)", name):
        block, *within = match[2].split(".")
        return ".".join([match[1], _LAYER.get(block, block), *(_WITHIN.get(part, part) for part in within)])
    module = name.removesuffix(".bias")
    return _MODEL.get(module, module.removeprefix("model.")) + name.removeprefix(module)
