"""A file against what its checkpoint implies, allowing for what other converters rightly do otherwise."""

import math
from collections.abc import Iterator, Mapping, Set
from typing import Any

from gguf import ExpertGatingFuncType, Keys, RopeScalingType, TokenType

from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.matching.binding import Mtp
from arch.repack import Concat, Repacker, Shape
from arch.runtimes.architectures import runtime_of
from arch.runtimes.gguf_keys import is_unread
from arch.runtimes.gguf_tensors import has_unabsorbed_mla, parts_of
from convert.chat.problems import named_stops, stop_ids, tokens_of
from convert.containers.gguf_model import ModelFiles
from convert.model.model import Model
from convert.specs import ModelSpec
from tokenizer.split_rules import RULE_SETS, WITH_DERIVED_MERGES
from tokenizer.vocabulary import SUPPRESS_TOKENS

# What llama.cpp assumes where a key is absent.
_DEFAULTS: dict[str, object] = {
    "attention.q_lora_rank": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_gating_func": ExpertGatingFuncType.SOFTMAX,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_norm": False,
    "expert_weights_scale": 1.0,
    "leading_dense_block_count": 0,
    "nextn_predict_layers": 0,
    "rope.freq_base": 10000.0,
    "rope.scaling.type": RopeScalingType.NONE.value,
    "rope.scaling.factor": 1.0,
    "rope.scaling.attn_factor": 1.0,
    "rope.scaling.yarn_log_multiplier": 0.0,
}
# A file may lack these: the runtime does not read them, or works them out.
_OPTIONAL = ("vocab_size", "rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow", "expert_feed_forward_length")
# A file may add these where the architecture fixes them, and so does not read them.
_UNREAD_UNLESS_EXPECTED = (
    "expert_gating_func",
    "expert_weights_norm",
    "leading_dense_block_count",
    "attention.q_lora_rank",
)


def options_of(files: ModelFiles, family: Family[DecoderConfig]) -> ModelSpec:
    """The target and the choice about multi-token prediction that the file shows."""
    mtp = Mtp.OMIT
    if any(".nextn." in name for name in files.tensors):
        mtp = Mtp.KEEP if any(name.startswith("blk.0.") for name in files.tensors) else Mtp.ONLY
    older_family = runtime_of(family.gguf_architecture).older_family
    target = "llama.cpp"
    if runtime_of(files.architecture).is_ollama_dialect:
        target = "ollama"
    elif older_family and older_family(family).gguf_architecture == files.architecture:
        target = "compat"
    return ModelSpec(mtp=mtp, target=target)


def metadata_problems(files: ModelFiles, model: Model) -> Iterator[str]:
    if files.architecture != model.architecture:
        yield f"general.architecture is {files.architecture}, but the source is {model.architecture}"
        return
    ours = model.own_keys
    if has_unabsorbed_mla(files.own_keys, files.tensors):
        ours = _unabsorbed(ours)
    expected, found = _effective(ours), _effective(files.own_keys)
    unread = runtime_of(files.architecture).unread_keys
    for key, value in expected.items():
        may_be_absent = key not in found and key in _OPTIONAL
        is_ignored = key not in files.own_keys and is_unread(files.architecture, key)
        is_fixed = key in _UNREAD_UNLESS_EXPECTED and key not in ours
        if may_be_absent or is_ignored or is_fixed or key in unread:
            continue
        if not is_same(found.get(key), value):
            shown = files.own_keys.get(key, "missing")
            yield f"{model.architecture}.{key} is {shown!s:.100}, but the config implies {value!s:.100}"


def _unabsorbed(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of an MLA model as those of plain multi-head attention, which is how llama.cpp runs attn_kv_b."""
    plain = {key: value for key, value in keys.items() if not key.endswith("_mla")}
    plain |= {key.removesuffix("_mla"): value for key, value in keys.items() if key.endswith("_mla")}
    return plain | {"attention.head_count_kv": keys["attention.head_count"]}


def _effective(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The values that llama.cpp goes by."""
    values = {**_DEFAULTS, **keys}
    hidden, heads = values.get("embedding_length"), values.get("attention.head_count")
    if isinstance(hidden, int) and isinstance(heads, int) and heads:
        values.setdefault("attention.head_count_kv", heads)
        values.setdefault("attention.value_length", hidden // heads)
        values.setdefault("attention.key_length", hidden // heads)
        values.setdefault("rope.dimension_count", values["attention.key_length"])
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        if key in values:
            values.setdefault(f"{key}_swa", values[key])
    if values["expert_group_count"] in (0, 1, values["expert_group_used_count"]):
        values |= {"expert_group_count": 1, "expert_group_used_count": 1}
    values["expert_weights_scale"] = values["expert_weights_scale"] or 1.0
    return values


def is_same(found: Any, expected: Any) -> bool:
    if not isinstance(expected, str | int | float):
        entries = found if isinstance(found, list) else [found] * len(expected)
        return len(entries) == len(expected) and all(map(is_same, entries, expected))
    if isinstance(found, list):
        return all(is_same(entry, expected) for entry in found)
    if isinstance(expected, float) and isinstance(found, int | float):
        return math.isclose(found, expected, rel_tol=1e-6)
    return bool(found == expected)


def tokenizer_problems(keys: Mapping[str, Any], expected: Mapping[str, Any]) -> Iterator[str]:
    yield from _token_list_problems(keys, expected)
    yield from _splitting_problems(keys, expected)
    yield from _special_token_problems(keys, expected)
    if Keys.Tokenizer.CHAT_TEMPLATE in expected and Keys.Tokenizer.CHAT_TEMPLATE not in keys:
        yield "tokenizer.chat_template is missing, though the source has one"


def _token_list_problems(keys: Mapping[str, Any], expected: Mapping[str, Any]) -> Iterator[str]:
    tokens, ours, types = tokens_of(keys), tokens_of(expected), expected[Keys.Tokenizer.TOKEN_TYPE]
    if len(tokens) != len(ours):
        yield f"tokenizer.ggml.tokens has {len(tokens)} tokens, but the source has {len(ours)}"
    # Converters name padding differently, and some write an added token's ▁ as a space.
    differing = (
        index
        for index, (token, our) in enumerate(zip(tokens, ours, strict=False))
        if token != our
        and types[index] != TokenType.UNUSED
        and token != our.replace("▁", " ")
        and not token.startswith("[PAD")
    )
    if (index := next(differing, None)) is not None:
        yield f"tokenizer.ggml.tokens has {tokens[index]!r} at {index}, but the source has {ours[index]!r}"


def _splitting_problems(keys: Mapping[str, Any], expected: Mapping[str, Any]) -> Iterator[str]:
    if keys.get(Keys.Tokenizer.MODEL) != expected[Keys.Tokenizer.MODEL]:
        yield f"tokenizer.ggml.model is {keys.get(Keys.Tokenizer.MODEL)}, not {expected[Keys.Tokenizer.MODEL]}"
    elif _merges_differ(keys, expected):
        yield "tokenizer.ggml.merges differs from the source's"
    pre, our_pre = keys.get(Keys.Tokenizer.PRE), expected.get(Keys.Tokenizer.PRE)
    if any(our_pre in rules.names and pre not in rules.names for rules in RULE_SETS):
        yield f"tokenizer.ggml.pre is {pre}, but the source's split rules are those of {our_pre}"


def _special_token_problems(keys: Mapping[str, Any], expected: Mapping[str, Any]) -> Iterator[str]:
    ours, types = tokens_of(expected), expected[Keys.Tokenizer.TOKEN_TYPE]
    kinds = keys.get(Keys.Tokenizer.TOKEN_TYPE)
    pairs = zip(ours, types, kinds if isinstance(kinds, list) else (), strict=False)
    plain = [token for token, our_kind, kind in pairs if our_kind == TokenType.CONTROL and kind == TokenType.NORMAL]
    if plain:
        yield f"tokenizer.ggml.token_type makes ordinary text of {len(plain)} special tokens, such as {plain[0]}"
    for stop in sorted(named_stops(expected) - stop_ids(keys)):
        yield f"the stop token {ours[stop]} (eos_token_id {stop}) is lost: generation would run past it"
    for key in (Keys.Tokenizer.ADD_BOS, Keys.Tokenizer.ADD_EOS):
        if keys.get(key, expected[key]) != expected[key]:
            yield f"{key} is {keys[key]}, but the source implies {expected[key]}"
    bos = Keys.Tokenizer.BOS_ID
    if expected[Keys.Tokenizer.ADD_BOS] and keys.get(bos) != expected.get(bos):
        yield f"{bos} is {keys.get(bos, 'missing')}, but the source has {expected.get(bos)}"
    if (mask := Keys.Tokenizer.MASK_ID) in expected and keys.get(mask) != expected[mask]:  # a draft's
        yield f"{mask} is {keys.get(mask, 'missing')}, but the source has {expected[mask]}"
    if SUPPRESS_TOKENS in expected and keys.get(SUPPRESS_TOKENS) != expected[SUPPRESS_TOKENS]:
        yield f"{SUPPRESS_TOKENS} does not hold the suppress_tokens of generation_config.json"


def _merges_differ(keys: Mapping[str, Any], expected: Mapping[str, Any]) -> bool:
    if expected.get(Keys.Tokenizer.PRE) in WITH_DERIVED_MERGES:
        return False
    return keys.get(Keys.Tokenizer.MERGES) != expected.get(Keys.Tokenizer.MERGES)


def match_tensors(files: ModelFiles, model: Model) -> tuple[dict[str, Repacker], list[str]]:
    """What each of the file's tensors should hold, and those that are missing, misshapen or unexpected."""
    ours = {output.name: output.repacker for output in model.outputs}
    _lay_out_as(files.tensors.keys(), ours)
    problems = [f"{name} is missing" for name in ours if name not in files.tensors]
    expected = {}
    for name, tensor in files.tensors.items():
        if name in ours and _squeezed(tensor.shape) == _squeezed(ours[name].shape):
            expected[name] = ours[name].reshape(*tensor.shape)
        elif name in ours:
            problems.append(f"{name} is {list(tensor.shape)}, but the source implies {list(ours[name].shape)}")
        elif not name.endswith((".scale", ".input_scale")) and ".nextn." not in name:
            problems.append(f"{name} has no counterpart in the source")
    return expected, problems


def _lay_out_as(names: Set[str], ours: dict[str, Repacker]) -> None:
    """Fuse and split our tensors where the file has them otherwise."""
    for name in names - ours.keys():
        parts = parts_of(name)
        if parts and all(part in ours for part in parts):
            pieces = [ours.pop(part) for part in parts]
            if ".attn_k_b." in parts[0]:  # absorbing has transposed each head's matrix
                pieces[0] = pieces[0].transpose()
            joined = Concat(tuple(pieces), _axis_of_outputs(name, pieces[0]))
            ours[name] = _flat(joined) if ".attn_kv_b." in name else joined
        elif name == "output.weight":  # a tied head may be written out
            ours[name] = ours["token_embd.weight"]
    for name in ours.keys() - names:
        if ".ffn_gate_up_exps." in name and names >= set(parts_of(name)):
            fused, (gate, up) = ours.pop(name), parts_of(name)
            axis = _axis_of_outputs(name, fused)
            half = fused.shape[axis] // 2
            ours |= {gate: fused.slice(axis, 0, half), up: fused.slice(axis, half, 2 * half)}


def _flat(tensor: Repacker) -> Repacker:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _axis_of_outputs(name: str, tensor: Repacker) -> int:
    return max(0, len(tensor.shape) - (2 if name.endswith(".weight") else 1))


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
