"""Whether a file has the keys and tensors that its architecture needs, judged from the file alone."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from gguf import ExpertGatingFuncType, Keys

from arch.repack import Shape
from convert.containers.gguf_model import ModelFiles

_ALWAYS = (
    "block_count",
    "context_length",
    "embedding_length",
    "attention.head_count",
    "attention.layer_norm_rms_epsilon",
)
_KEYS_OF_MODULES = {
    "ffn_down": ("feed_forward_length",),
    "ffn_down_exps": ("expert_count", "expert_used_count"),
    "attn_kv_a_mqa": ("attention.kv_lora_rank",),
    "attn_q_b": ("attention.q_lora_rank",),
    "attn_k_b": ("attention.key_length_mla", "attention.value_length_mla"),
}
_KEYS_OF_ARCHITECTURES = {
    "deepseek2": ("expert_feed_forward_length", "expert_shared_count"),
    "granitemoe": ("logit_scale",),
    "gpt-oss": ("attention.sliding_window", "expert_feed_forward_length"),
}
# In these, a routing bias belongs to sigmoid gating, which llama.cpp does not assume.
_GATED_BY_KEY = ("deepseek2", "deepseek32", "glm4moelite", "kimi-linear", "minimax-m2", "dots1")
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
    "attn_k": ("attn_q", "attn_output"),
    "attn_v": ("attn_k",),
    "": ("attn_norm", "attn_output|attn_output_b|ssm_out", "ffn_down|ffn_down_exps"),
}
# Layers of one model may rightly differ in these.
_VARYING = ("indexer", "nextn", "compressor", "ple_", "tid2eid", ".scale", ".input_scale")


def architecture_problems(model: ModelFiles) -> Iterator[str]:
    keys, prefix = model.own_keys, model.architecture
    layers: dict[int, dict[str, Shape]] = {}
    for name, tensor in model.tensors.items():
        kind, number, rest = (*name.split(".", 2), "", "")[:3]
        if kind == "blk" and number.isdecimal():
            layers.setdefault(int(number), {})[rest] = tensor.shape
    modules = {name.rpartition(".")[0] for layer in layers.values() for name in layer}
    needed = [*_ALWAYS, *_KEYS_OF_ARCHITECTURES.get(prefix, ())]
    needed += (key for module in modules for key in _KEYS_OF_MODULES.get(module, ()))
    if missing := sorted({key for key in needed if not isinstance(keys.get(key), int | float | list)}):
        yield from (f"the key {prefix}.{key} is missing" for key in missing)
        return
    if prefix in _GATED_BY_KEY and "exp_probs_b" in modules and keys.get("expert_gating_func") != _SIGMOID:
        found = keys.get("expert_gating_func", "missing")
        yield f"{prefix}.expert_gating_func is {found}, but a model with a routing bias gates by sigmoid ({_SIGMOID})"
    if "token_embd.weight" not in model.tensors:
        yield "token_embd.weight is missing"
    if "output_norm.weight" not in model.tensors and not any("hc_" in name for name in model.tensors):
        yield "output_norm.weight is missing"
    yield from _layer_problems(layers, keys)
    yield from _shape_problems(model, keys)


def _layer_problems(layers: Mapping[int, Mapping[str, Shape]], keys: Mapping[str, Any]) -> Iterator[str]:
    count = _number(keys, "block_count")
    main = count - _number(keys, "nextn_predict_layers")
    is_draft = main < count and min(layers, default=0) >= main
    yield from (f"blk.{index} lies past block_count ({count})" for index in layers if index >= count)
    yield from (f"blk.{index} is missing" for index in range(min(main, 4096)) if index not in layers and not is_draft)
    kinds: dict[tuple[bool, ...], dict[int, set[str]]] = {}
    for index, layer in layers.items():
        modules = {"", *(name.rpartition(".")[0] for name in layer)}
        wanted = [each for module in modules for each in _NEEDS.get(module, ())]
        wanted += (each for group in _GROUPS if modules & set("|".join(group).split("|")) for each in group)
        absent = {each.partition("|")[0] for each in wanted if not modules & set(each.split("|"))}
        if "hc_" in " ".join(modules):  # hyper-connections bring their own norms
            absent.discard("attn_norm")
        yield from (f"blk.{index}.{module}.weight is missing" for module in sorted(absent))
        kind = (
            index < main,
            "ffn_down_exps" in modules,
            "ssm_out" in modules or "ssm_a" in layer,
            "ffn_gate_tid2eid" in modules,
        )
        kinds.setdefault(kind, {})[index] = {name for name in layer if not any(word in name for word in _VARYING)}
    for alike in kinds.values():
        usual = Counter(name for names in alike.values() for name in names)
        for index, names in alike.items():
            # Gemma's full-attention layers take their values from the keys.
            lacking = sorted(name for name in usual.keys() - names if "attention.key_length_swa" not in keys)
            yield from (f"blk.{index}.{name} is missing" for name in lacking)


def _shape_problems(model: ModelFiles, keys: Mapping[str, Any]) -> Iterator[str]:
    hidden, experts, heads = (
        _number(keys, key) for key in ("embedding_length", "expert_count", "attention.head_count")
    )
    latent, width = _number(keys, "attention.kv_lora_rank"), _number(keys, "expert_feed_forward_length")
    tokens = model.keys.get(Keys.Tokenizer.LIST)
    vocabulary = len(tokens) if isinstance(tokens, list) else 0
    # Zero stands for any size.
    shapes = {
        **dict.fromkeys(("token_embd", "output"), (vocabulary, hidden)),
        **dict.fromkeys(("output_norm", "attn_norm", "ffn_norm"), (hidden,)),
        **dict.fromkeys(("ffn_gate", "ffn_up", "attn_q", "attn_k", "attn_v", "attn_q_a", "attn_kv_a_mqa"), (0, hidden)),
        **dict.fromkeys(("ffn_down", "attn_output"), (hidden, 0)),
        **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (experts, width, hidden)),
        "ffn_down_exps": (experts, hidden, width),
        "ffn_gate_inp": (experts, hidden),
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
    """Zero if the key is absent or varies by layer."""
    value = keys.get(key)
    return value if isinstance(value, int) else 0
