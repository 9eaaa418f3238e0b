"""Whether a file has the keys and tensors that its architecture needs, judged from the file alone."""

from collections.abc import Iterator, Mapping
from typing import Any

from gguf import ExpertGatingFuncType, Keys

from arch.architectures import runtime_of
from arch.repack import Shape
from arch.runtime import Runtime
from convert.containers.gguf_model import ModelFiles

_ALWAYS = (
    "block_count",
    "context_length",
    "embedding_length",
    "attention.head_count",
)
_RMS_EPSILON, _EPSILON = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
_KEYS_OF_MODULES = {
    "ffn_down": ("feed_forward_length",),
    "ffn_down_exps": ("expert_count", "expert_used_count"),
    "attn_kv_a_mqa": ("attention.kv_lora_rank",),
    "attn_q_b": ("attention.q_lora_rank",),
    "attn_k_b": ("attention.key_length_mla", "attention.value_length_mla"),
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
_NEEDS = {
    "attn_kv_a_mqa": ("attn_kv_a_norm", "attn_k_b|attn_kv_b", "attn_q|attn_q_b", "attn_output"),
    "attn_k_b": ("attn_kv_a_mqa",),
    "attn_k": ("attn_q", "attn_v", "attn_output"),
    "attn_v": ("attn_k",),
    "ssm_in": ("ssm_conv1d", "ssm_out"),
    "shortconv.in_proj": ("shortconv.conv", "shortconv.out_proj"),
}
_IN_EVERY_LAYER = ("attn_output|attn_output_b|ssm_out|shortconv.out_proj", "ffn_down|ffn_down_exps")
_GATES = {"ffn_gate", "ffn_gate_exps", "ffn_gate_shexp"}
_OF_KEYS_AND_VALUES = {"attn_k.weight", "attn_k_norm.weight", "attn_v.weight"}
_OF_LATENTS = {"attn_kv_a_mqa.weight", "attn_kv_a_norm.weight"}
MOST_LAYERS = 4096  # so that a damaged block_count gives a report of bounded length

_Layer = Mapping[str, Shape]  # by the name within the layer


def architecture_problems(model: ModelFiles) -> Iterator[str]:
    keys, prefix, runtime = model.own_keys, model.architecture, runtime_of(model.architecture)
    layers = model.layers("blk.")
    modules = {module for layer in layers.values() for module in _modules_of(layer)}
    needed = [*_ALWAYS, _EPSILON if _EPSILON in (*runtime.needed_keys, *keys) else _RMS_EPSILON, *runtime.needed_keys]
    needed += (key for module in modules for key in _KEYS_OF_MODULES.get(module, ()))
    if missing := sorted({key for key in needed if not isinstance(keys.get(key), int | float | list)}):
        yield from (f"the key {prefix}.{key} is missing" for key in missing)
        return
    if runtime.reads_gating and "exp_probs_b" in modules and keys.get("expert_gating_func") != _SIGMOID:
        found = keys.get("expert_gating_func", "missing")
        yield f"{prefix}.expert_gating_func is {found}, but a model with a routing bias gates by sigmoid ({_SIGMOID})"
    if "token_embd.weight" not in model.tensors:
        yield "token_embd.weight is missing"
    final_norm = f"{runtime.final_norm or 'output_norm'}.weight"
    if final_norm not in model.tensors and not runtime.lacks_norms:
        yield f"{final_norm} is missing"
    yield from _count_problems(layers, keys)
    absent = [(index, f"{module}.weight") for index in layers for module in _absent_modules(layers[index], runtime)]
    absent += _gaps_among_alike_layers(layers, keys, runtime)
    excused = _excused_tensors(layers, keys, runtime)
    yield from (f"blk.{index}.{name} is missing" for index, name in absent if name not in excused.get(index, ()))
    yield from _shape_problems(model, keys)


def _modules_of(layer: _Layer) -> set[str]:
    return {name.rpartition(".")[0] for name in layer}


def _main_layer_count(keys: Mapping[str, Any]) -> int:
    return _number(keys, "block_count") - _number(keys, "nextn_predict_layers")


def _count_problems(layers: Mapping[int, _Layer], keys: Mapping[str, Any]) -> Iterator[str]:
    count, main = _number(keys, "block_count"), _main_layer_count(keys)
    yield from (f"blk.{index} lies past block_count ({count})" for index in layers if index >= count)
    is_draft = main < count and min(layers, default=0) >= main
    if not is_draft:
        yield from (f"blk.{index} is missing" for index in range(min(main, MOST_LAYERS)) if index not in layers)


def _absent_modules(layer: _Layer, runtime: Runtime) -> list[str]:
    """The modules that a layer lacks, though every layer needs them, or its other modules do."""
    modules = _modules_of(layer)

    def has(choices: str) -> bool:
        return not modules.isdisjoint(choices.split("|"))

    wanted = ["|".join(_IN_EVERY_LAYER)] if runtime.has_one_mixer else [*_IN_EVERY_LAYER]
    wanted += [] if runtime.lacks_norms else ["attn_norm|attn_q_inp_norm"]
    wanted += (choices for module in modules for choices in _NEEDS.get(module, ()))
    wanted += (choices for group in _GROUPS if any(map(has, group)) for choices in group)
    absent = {choices.partition("|")[0] for choices in wanted if not has(choices)}
    return sorted(absent - _GATES if runtime.lacks_gates else absent)


def _gaps_among_alike_layers(
    layers: Mapping[int, _Layer], keys: Mapping[str, Any], runtime: Runtime
) -> Iterator[tuple[int, str]]:
    """The layer and name of each tensor that a layer lacks, though another layer of its kind has it."""
    kinds: dict[tuple[bool, ...], list[int]] = {}
    for index, layer in layers.items():
        is_main = index < _main_layer_count(keys)
        has_experts = "ffn_down_exps.weight" in layer
        is_recurrent = any(name in layer for name in ("ssm_out.weight", "ssm_a", "shortconv.conv.weight"))
        is_mlp_alone = runtime.has_one_mixer and "ffn_down.weight" in layer
        routes_by_table = "ffn_gate_tid2eid.weight" in layer
        kinds.setdefault((is_main, has_experts, is_recurrent, is_mlp_alone, routes_by_table), []).append(index)
    for alike in kinds.values():
        usual = {name for index in alike for name in layers[index] if not _may_vary(name, runtime)}
        for index in alike:
            yield from ((index, name) for name in sorted(usual - layers[index].keys()))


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
    pattern = keys.get("attention.sliding_window_pattern")
    if runtime.values_from_keys and isinstance(pattern, list):
        full = [index for index, is_sliding in enumerate(pattern) if not is_sliding and index not in excused]
        if not any("attn_v.weight" in layers.get(index, {}) for index in full):
            excused |= {index: {"attn_v.weight"} for index in full}
    return excused


def _shape_problems(model: ModelFiles, keys: Mapping[str, Any]) -> Iterator[str]:
    hidden = _number(keys, "embedding_length")
    experts = _number(keys, "expert_count")
    heads = _number(keys, "attention.head_count")
    latent = _number(keys, "attention.kv_lora_rank")
    width = _number(keys, "expert_feed_forward_length")
    experts_input = _number(keys, "moe_latent_size") or _number(keys, "expert_latent_length") or hidden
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
        **dict.fromkeys(("ffn_down", "attn_output"), (hidden, 0)),
        **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (experts, width, experts_input)),
        "ffn_down_exps": (experts, experts_input, width),
        "ffn_gate_inp": (_number(keys, "router_hidden_size") or experts, hidden),
        "attn_k_b": (heads, latent, 0),
        "attn_v_b": (heads, 0, latent),
    }
    for name, tensor in model.tensors.items():
        *scope, module, parameter = ("", *name.split("."))
        wanted = shapes.get(module) if parameter == "weight" and len(scope) in (1, 3) else None
        if wanted and not _fits(tensor.shape, wanted):
            yield f"{name} is {list(tensor.shape)}, but the keys imply {[size or '*' for size in wanted]}"


def _fits(shape: Shape, wanted: Shape) -> bool:
    padded = (1,) * (len(wanted) - len(shape)) + shape
    return len(padded) == len(wanted) and all(size in (0, found) for size, found in zip(wanted, padded, strict=True))


def _number(keys: Mapping[str, Any], key: str) -> int:
    """A key's value, or zero if it is absent or varies by layer."""
    value = keys.get(key)
    return value if isinstance(value, int) else 0
