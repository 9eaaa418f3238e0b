"""Whether a file has the keys and tensors that its architecture needs, judged from the file alone."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gguf import ExpertGatingFuncType, Keys
from gguf import GGMLQuantizationType as Type

from arch.base.runtime import Runtime
from arch.drafts import GGUF_ARCHITECTURES as DRAFTS
from arch.drafts.files import draft_problems, draft_shapes
from arch.repack import Shape
from arch.runtimes.architectures import runtime_of
from arch.runtimes.gguf_keys import missing_tokenizer_keys, needed_keys
from arch.runtimes.gguf_tensors import parts_of
from convert.chat.problems import tokens_of
from convert.containers.gguf_model import ModelFiles, read_raw_rows
from convert.errors import InputError
from convert.model.gguf import index_problems
from convert.model.index_tables import check_token_ids

_ALWAYS = ("block_count", "context_length", "embedding_length", "attention.head_count")
_RMS_EPSILON, _EPSILON = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
_NGRAM_KEYS = (
    *("ple.layers", "ple.ngram_size", "ple.heads_per_ngram", "embedding_length_per_layer_input"),
    *("ple.layer_multipliers", "ple.head_offsets", "ple.head_vocab_sizes"),
)
# The keys that a file needs if some layer has this module.
_KEYS_OF_MODULES = {
    "ffn_down": ("feed_forward_length",),
    "ffn_down_exps": ("expert_count", "expert_used_count"),
    "attn_kv_a_mqa": ("attention.kv_lora_rank",),
    "attn_q_b": ("attention.q_lora_rank",),
    "attn_k_b": (
        *("attention.key_length_mla", "attention.value_length_mla"),
        *("attention.key_length", "attention.head_count_kv"),  # whose defaults are those of plain attention
    ),
    "ple_key": (*_NGRAM_KEYS, "ple.conv_kernel", "ple.eos_token_id"),
    "engram_kv": (*_NGRAM_KEYS, "engram.pad_token_id", "engram.token_map"),
    "indexer.proj": ("attention.indexer.head_count", "attention.indexer.key_length", "attention.indexer.top_k"),
}
_SIGMOID = ExpertGatingFuncType.SIGMOID.value
# A layer has all of a group or none. `a|b` is either.
_GROUPS = (
    ("ffn_gate", "ffn_up", "ffn_down"),
    ("ffn_gate_inp", "ffn_gate_exps|ffn_gate_up_exps", "ffn_up_exps|ffn_gate_up_exps", "ffn_down_exps"),
    ("ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"),
    ("attn_q_a", "attn_q_a_norm", "attn_q_b"),
    ("attn_k_b", "attn_v_b"),
)
# The other modules that a layer needs if it has this one.
_NEEDS = {
    "attn_kv_a_mqa": ("attn_kv_a_norm", "attn_k_b|attn_kv_b", "attn_q|attn_q_b", "attn_output"),
    "attn_k_b": ("attn_kv_a_mqa",),
    "attn_k": ("attn_q", "attn_v|attn_v_exps", "attn_output"),
    "attn_v": ("attn_k",),
    "ssm_in": ("ssm_conv1d", "ssm_out"),
    "shortconv.in_proj": ("shortconv.conv", "shortconv.out_proj"),
}
_IN_EVERY_LAYER = ("attn_output|attn_output_b|ssm_out|shortconv.out_proj", "ffn_down|ffn_down_exps")
_GATES = {"ffn_gate", "ffn_gate_exps", "ffn_gate_shexp"}
_OF_KEYS_AND_VALUES = {"attn_k.weight", "attn_k_norm.weight", "attn_v.weight"}
_OF_LATENTS = {"attn_kv_a_mqa.weight", "attn_kv_a_norm.weight"}
# Keys that list the layers which have one of these modules.
_LISTS_OF_LAYERS = {
    "ple.layers": {"ple_key", "engram_kv"},
    "attention.kv_source_layers": {"attn_compressor_kv"},
    "attention.indexer.source_layers": {"indexer.proj"},
}
_SWA_PATTERN = "attention.sliding_window_pattern"
_HEADS, _KV_HEADS = "attention.head_count", "attention.head_count_kv"
# The key that may make a tensor's shape differ by layer.
_SHAPED_BY = {
    "attn_output.weight": _HEADS,
    "attn_kv_a_mqa.weight": "attention.rope_pattern",
    "ffn_down.weight": "feed_forward_length",
}
MOST_LAYERS = 4096  # so that a damaged block_count gives a report of bounded length

_Layer = Mapping[str, Shape]  # by the name within the layer


def architecture_problems(model: ModelFiles) -> Iterator[str]:
    keys, prefix = model.own_keys, model.architecture
    runtime = runtime_of(prefix)
    layers = model.layers("blk.")
    modules = {module for layer in layers.values() for module in _modules_of(layer)}
    epsilon = _EPSILON if _EPSILON in (*runtime.needed_keys, *keys) else _RMS_EPSILON
    needed = [*_ALWAYS, epsilon, *runtime.needed_keys]
    needed += (key for module in modules for key in _KEYS_OF_MODULES.get(module, ()))
    needed += needed_keys(prefix, keys, len(tokens_of(model.keys)))
    yield from (f"the key {key} is missing" for key in missing_tokenizer_keys(model.keys))
    if missing := sorted({key for key in needed if not isinstance(keys.get(key), int | float | list)}):
        yield from (f"the key {prefix}.{key} is missing" for key in missing)
        return
    if runtime.reads_gating and "exp_probs_b" in modules and keys.get("expert_gating_func") != _SIGMOID:
        found = keys.get("expert_gating_func", "missing")
        yield f"{prefix}.expert_gating_func is {found}, but a model with a routing bias gates by sigmoid ({_SIGMOID})"
    if prefix in DRAFTS:  # which may borrow their target's embedding
        yield from draft_problems(model.keys, model.tensors.keys())
        yield from _token_id_problems(model)
    elif "token_embd.weight" not in model.tensors:
        yield "token_embd.weight is missing"
    final_norm = f"{runtime.final_norm or 'output_norm'}.weight"
    if final_norm not in model.tensors and not runtime.lacks_norms:
        yield f"{final_norm} is missing"
    yield from _count_problems(layers, keys, runtime)
    yield from _missing_tensor_problems(layers, keys, runtime)
    main = {index: layers[index] for index in sorted(layers) if index < _main_layer_count(keys)}
    by_layer = (
        *_listed_layer_problems(main, keys),
        *_layer_kind_problems(main, keys, runtime),
        *_layer_shape_problems(main, keys),
        *_key_head_problems(main, keys),
    )
    yield from (f"{prefix}.{problem}" for problem in by_layer)
    yield from _shape_problems(model, keys)
    yield from index_problems(model)


def _token_id_problems(model: ModelFiles) -> Iterator[str]:
    if not (table := model.tensors.get("d2t")):
        return
    if table.type != Type.I64 or len(table.shape) != 1 or not table.size:
        yield f"d2t is {table.type.name} {list(table.shape)}, but llama.cpp needs a vector of I64"
        return
    try:
        check_token_ids("d2t", read_raw_rows(table, range(1)).view(np.int64), len(tokens_of(model.keys)))
    except InputError as error:
        yield str(error)


def _modules_of(layer: _Layer) -> set[str]:
    return {name.rpartition(".")[0] for name in layer}


def _main_layer_count(keys: Mapping[str, Any]) -> int:
    return _number(keys, "block_count") - _number(keys, "nextn_predict_layers")


def _count_problems(layers: Mapping[int, _Layer], keys: Mapping[str, Any], runtime: Runtime) -> Iterator[str]:
    passes = _number(keys, runtime.passes_key or "") or 1
    count = _number(keys, "block_count") // passes
    main = _main_layer_count(keys) // passes
    yield from (f"blk.{index} lies past block_count ({count})" for index in layers if index >= count)
    is_draft = main < count and min(layers, default=0) >= main
    if not is_draft:
        yield from (f"blk.{index} is missing" for index in range(min(main, MOST_LAYERS)) if index not in layers)


def _listed_layer_problems(layers: Mapping[int, _Layer], keys: Mapping[str, Any]) -> Iterator[str]:
    for key, modules in _LISTS_OF_LAYERS.items():
        if layers and isinstance(listed := keys.get(key), list):
            having = [index for index, layer in layers.items() if modules & _modules_of(layer)]
            if any(index not in having for index in listed) or any(index not in listed for index in having):
                yield f"{key} is {listed!s:.100}, but the layers that have its tensors are {having!s:.100}"


def _layer_kind_problems(layers: Mapping[int, _Layer], keys: Mapping[str, Any], runtime: Runtime) -> Iterator[str]:
    """Keys that make a layer another kind than its tensors are, as when layers were pruned and arrays only cut."""
    indexed = [index for index, layer in layers.items() if any(name.startswith("indexer.") for name in layer)]
    for index, layer in layers.items():
        heads = _of_layer(keys, _KV_HEADS, index)
        lacks_mlp = not runtime.has_one_mixer or _of_layer(keys, "feed_forward_length", index) == 0
        if heads == 0 and lacks_mlp and not _is_recurrent(layer):
            culprit = f"{_KV_HEADS} and feed_forward_length are" if runtime.has_one_mixer else f"{_KV_HEADS} is"
            yield f"{culprit} 0 for blk.{index}, which stands for a recurrent layer, but its tensors are not"
        elif heads and _is_recurrent(layer) and isinstance(keys[_KV_HEADS], list) and 0 in keys[_KV_HEADS]:
            yield f"{_KV_HEADS} is {heads} for blk.{index}, but its tensors are of a recurrent layer"
        may_be_indexed = _number(keys, "attention.indexer.top_k") and not _is_recurrent(layer)
        if may_be_indexed and _of_layer(keys, "attention.indexer.types", index) and index not in indexed:
            yield f"attention.indexer.types gives blk.{index} an indexer, but it has none"
    if indexed and all(_of_layer(keys, "attention.indexer.types", index) == 0 for index in indexed):
        yield f"attention.indexer.types gives no indexer to blk.{indexed[0]}, which has one"
    if keys.get(_SWA_PATTERN) == 1 and _number(keys, "attention.sliding_window"):
        yield f"{_SWA_PATTERN} is a period of 1, which leaves no layer for the sliding window"


def _layer_shape_problems(layers: Mapping[int, _Layer], keys: Mapping[str, Any]) -> Iterator[str]:
    """Layers to which the keys give the same sizes must have the same shapes."""
    has_window_sizes = any(re.search(r"(length|mla|rank)_swa$", key) for key in keys)
    for name, key in _SHAPED_BY.items():
        deciding = (key, _SWA_PATTERN) if has_window_sizes else (key,)
        first_with: dict[str, int] = {}
        for index, layer in layers.items():
            if name in layer and not _is_recurrent(layer):
                first = first_with.setdefault(str([_of_layer(keys, each, index) for each in deciding]), index)
                if layer[name] != layers[first][name]:
                    shapes = f"{list(layers[first][name])} and {list(layer[name])}"
                    yield f"{key} is the same for blk.{first} and blk.{index}, but their {name} are {shapes}"


def _key_head_problems(layers: Mapping[int, _Layer], keys: Mapping[str, Any]) -> Iterator[str]:
    for index, layer in layers.items():
        heads = _of_layer(keys, _KV_HEADS if _KV_HEADS in keys else _HEADS, index)
        shape = layer.get("attn_k.weight")
        if not (shape and isinstance(heads, int)) or _is_recurrent(layer):
            continue
        if heads and (query_heads := _of_layer(keys, _HEADS, index) or 0) % heads:
            yield f"{_HEADS} is {query_heads} for blk.{index}, which is no multiple of its {heads} heads of keys"
        usual_size = _number(keys, "embedding_length") // (_of_layer(keys, _HEADS, 0) or 1)
        size = _number(keys, "attention.key_length") or usual_size
        if _of_layer(keys, _SWA_PATTERN, index):
            size = _number(keys, "attention.key_length_swa") or size
        if shape[0] != heads * size:
            yield (
                f"{_KV_HEADS} and key_length, or their defaults, give blk.{index} {heads} heads of {size}, "
                f"but its attn_k.weight has {shape[0]} rows"
            )


def _is_recurrent(layer: _Layer) -> bool:
    return any(name in layer for name in ("ssm_out.weight", "ssm_a", "shortconv.conv.weight", "attn_norm_2.weight"))


def _of_layer(keys: Mapping[str, Any], key: str, index: int) -> Any:
    """A key's value for one layer. A single value holds for every layer."""
    value = keys.get(key)
    if isinstance(value, list):
        return value[index] if index < len(value) else None
    return value


def _missing_tensor_problems(layers: Mapping[int, _Layer], keys: Mapping[str, Any], runtime: Runtime) -> Iterator[str]:
    absent = [(index, f"{module}.weight") for index in layers for module in _absent_modules(layers[index], runtime)]
    absent += _gaps_among_alike_layers(layers, keys, runtime)
    excused = _excused_tensors(layers, keys, runtime)
    yield from (f"blk.{index}.{name} is missing" for index, name in absent if name not in excused.get(index, ()))


def _absent_modules(layer: _Layer, runtime: Runtime) -> list[str]:
    """The modules that a layer lacks, though every layer needs them, or its other modules do."""
    modules = _modules_of(layer)

    def has(choices: str) -> bool:
        return not modules.isdisjoint(choices.split("|"))

    wanted = ["|".join(_IN_EVERY_LAYER)] if runtime.has_one_mixer else [*_IN_EVERY_LAYER]
    if not runtime.lacks_norms:
        wanted.append("attn_norm|attn_q_inp_norm")
    wanted += (choices for module in modules for choices in _NEEDS.get(module, ()))
    wanted += (choices for group in _GROUPS if any(map(has, group)) for choices in group)
    absent = {choices.partition("|")[0] for choices in wanted if not has(choices)}
    if runtime.fuses_shared_gate:
        absent.discard("ffn_gate_shexp")
    return sorted(absent - _GATES if runtime.lacks_gates else absent)


def _gaps_among_alike_layers(
    layers: Mapping[int, _Layer], keys: Mapping[str, Any], runtime: Runtime
) -> Iterator[tuple[int, str]]:
    """The layer and name of each tensor that a layer lacks, though another layer of its kind has it."""
    kinds: dict[tuple[bool, ...], list[int]] = {}
    for index, layer in layers.items():
        is_main = index < _main_layer_count(keys)
        has_experts = "ffn_down_exps.weight" in layer
        is_mlp_alone = runtime.has_one_mixer and "ffn_down.weight" in layer
        routes_by_table = "ffn_gate_tid2eid.weight" in layer
        kinds.setdefault((is_main, has_experts, _is_recurrent(layer), is_mlp_alone, routes_by_table), []).append(index)
    for alike in kinds.values():
        seen = {name for index in alike for name in layers[index]}
        held = {index: _unfused(layers[index], seen) for index in alike}
        usual = {name for names in held.values() for name in names if not _may_vary(name, runtime)}
        for index in alike:
            yield from ((index, name) for name in sorted(usual - held[index]))


def _unfused(layer: _Layer, seen: set[str]) -> set[str]:
    """A layer's names, with the parts for a fused tensor that other layers have in parts."""
    names: set[str] = set()
    for name in layer:
        parts = parts_of(name)
        names.update([name] if seen.isdisjoint(parts) else parts)
    return names


def _may_vary(name: str, runtime: Runtime) -> bool:
    if name.endswith((".scale", ".input_scale")):  # only the matrices in NVFP4 have these
        return name not in runtime.own_scales
    return any(word in name for word in ("nextn", *runtime.varying_tensors))


def _excused_tensors(layers: Mapping[int, _Layer], keys: Mapping[str, Any], runtime: Runtime) -> dict[int, set[str]]:
    """What layers may lack because they share another's keys and values, or take their values from their keys."""
    first_sharing = _main_layer_count(keys) - _number(keys, "attention.shared_kv_layers")
    excused = {index: _OF_KEYS_AND_VALUES for index in layers if first_sharing <= index < _main_layer_count(keys)}
    if isinstance(sources := keys.get("attention.kv_source_map"), list):
        excused |= {index: _OF_LATENTS for index, source in enumerate(sources) if source != index}
    if "target_layers" in keys and not any("attn_v.weight" in layer for layer in layers.values()):  # some drafts
        excused |= {index: {"attn_v.weight"} for index in layers}
    pattern = keys.get(_SWA_PATTERN)
    if runtime.values_from_keys and isinstance(pattern, list):
        full = [index for index, is_sliding in enumerate(pattern) if not is_sliding and index not in excused]
        if not any("attn_v.weight" in layers.get(index, {}) for index in full):
            excused |= {index: {"attn_v.weight"} for index in full}
    return excused


def _shape_problems(model: ModelFiles, keys: Mapping[str, Any]) -> Iterator[str]:
    hidden = _number(keys, "embedding_length")
    # Where the layers' experts differ, expert_count is only the most that one has.
    experts = 0 if isinstance(keys.get("expert_used_count"), list) else _number(keys, "expert_count")
    heads = _number(keys, _HEADS)
    latent = _number(keys, "attention.kv_lora_rank")
    width = _number(keys, "expert_feed_forward_length")
    experts_input = _number(keys, "moe_latent_size") or _number(keys, "expert_latent_length") or hidden
    router_input = sum(_number(keys, key) for key in runtime_of(model.architecture).router_input_keys) or hidden
    if _number(keys, "attention.kv_lora_rank_swa") not in (0, latent):  # so it varies by layer
        latent = 0
    tokens = model.keys.get(Keys.Tokenizer.LIST)
    vocabulary = len(tokens) if isinstance(tokens, list) else 0
    if vocabulary == keys.get("vocab_size_unpadded"):
        vocabulary = _number(keys, "vocab_size")
    # Zero stands for any size.
    shapes = {
        **dict.fromkeys(("token_embd", "output"), (vocabulary, hidden)),
        **dict.fromkeys(("output_norm", "attn_norm", "ffn_norm"), (hidden,)),
        **dict.fromkeys(("ffn_gate", "ffn_up", "attn_q", "attn_k", "attn_v", "attn_q_a", "attn_kv_a_mqa"), (0, hidden)),
        "attn_qkv": (0, hidden),
        "ffn_gate_tid2eid": (vocabulary, _number(keys, "expert_used_count")),
        "attn_kv_b": (0, latent),
        "ffn_gate_up_exps": (experts, 2 * width, experts_input),
        **dict.fromkeys(("ffn_down", "attn_output"), (hidden, 0)),
        **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (experts, width, experts_input)),
        "ffn_down_exps": (experts, experts_input, width),
        "ffn_gate_inp": (_number(keys, "router_hidden_size") or experts, router_input),
        "attn_k_b": (heads, latent, 0),
        "attn_v_b": (heads, 0, latent),
    }
    if model.architecture in DRAFTS:
        table = model.tensors.get("d2t")
        shapes |= draft_shapes(model.architecture, keys, vocabulary, table.shape[-1] if table else vocabulary)
    for name, tensor in model.tensors.items():
        parts = name.split(".")
        is_weight = len(parts) in (2, 4) and parts[-1] == "weight"  # MODULE.weight, or blk.N.MODULE.weight
        wanted = shapes.get(parts[-2]) if is_weight else None
        if wanted and not _fits(tensor.shape, wanted):
            yield f"{name} is {list(tensor.shape)}, but the keys imply {[size or '*' for size in wanted]}"


def _fits(shape: Shape, wanted: Shape) -> bool:
    padded = (1,) * (len(wanted) - len(shape)) + shape
    return len(padded) == len(wanted) and all(size in (0, found) for size, found in zip(wanted, padded, strict=True))


def _number(keys: Mapping[str, Any], key: str) -> int:
    """A key's value, or zero if it is absent or varies by layer."""
    value = keys.get(key)
    return value if isinstance(value, int) else 0
