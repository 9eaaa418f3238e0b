"""What llama.cpp asks of a GGUF file's keys. It refuses a file in which a key that it reads has another form.

The tables follow its loaders: `get_key`, `get_arr` and `get_key_or_arr`. tests/gguf_files/key_sweep.py checks them
against llama.cpp itself.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from gguf import GGUFValue
from gguf import GGUFValueType as Kind

from arch.families import BY_GGUF_ARCHITECTURE


class _Per(Enum):
    """What an array has an item for."""

    LAYER = "layers (block_count)"
    MAIN_LAYER = "layers (block_count, without nextn_predict_layers)"
    AXIS = "axes of M-RoPE"
    TOKEN = "tokens"
    NGRAM_TOKEN = "tokens in the n-grams (ple.ngram_size for each of ple.layers)"
    NGRAM_HEAD = "heads of the n-gram tables"
    NAMED_TENSOR = "names in general.tensor_extra.name"


@dataclass(frozen=True)
class _Form:
    scalar: Kind | None = None  # its type as a single value, if it may be one
    items: tuple[Kind, ...] = ()  # the types of its items, if it may be an array
    per: _Per | None = None
    may_be_longer: bool = False


def _each(form: _Form, keys: str) -> dict[str, _Form]:
    return dict.fromkeys(keys.split(), form)


_UINT32, _FLOAT32, _BOOL, _STRING = map(_Form, (Kind.UINT32, Kind.FLOAT32, Kind.BOOL, Kind.STRING))
_INTEGERS = (Kind.INT32, Kind.UINT32)
_BY_LAYER = _Form(Kind.UINT32, (*_INTEGERS, Kind.BOOL), _Per.LAYER)
_BY_MAIN_LAYER = replace(_BY_LAYER, per=_Per.MAIN_LAYER)
# llama.cpp fills up a short one with zeros, and then computes another model without a word.
_PATTERN = replace(_BY_MAIN_LAYER, scalar=None, may_be_longer=True)
_NGRAM_TOKENS = _Form(items=(Kind.UINT64,), per=_Per.NGRAM_TOKEN)
_NGRAM_HEADS = _Form(items=(Kind.UINT64,), per=_Per.NGRAM_HEAD)

_TOKEN_ROLES = """bos eos eot eom unknown seperator padding mask prefix suffix middle
    fim_pre fim_suf fim_mid fim_pad fim_rep fim_sep"""
_TOKENIZER = {
    **{f"{role}_token_id": _UINT32 for role in _TOKEN_ROLES.split()},
    "token_type_count": _UINT32,
    **_each(_STRING, "model pre metaspace.prepend_scheme"),
    **_each(
        _BOOL,
        """add_bos_token add_eos_token add_sep_token add_space_prefix clean_spaces remove_extra_whitespaces
        dna_auto_tags normalizer.lowercase normalizer.nfc normalizer.strip_accents""",
    ),
    **_each(_Form(items=(Kind.STRING,)), "tokens merges"),
    "token_type": _Form(items=(Kind.INT32,), per=_Per.TOKEN, may_be_longer=True),
    "scores": _Form(items=(Kind.FLOAT32, Kind.INT32), per=_Per.TOKEN, may_be_longer=True),
    "suppress_tokens": _Form(items=(Kind.INT32,)),
}
_COMMON = {
    **{f"tokenizer.ggml.{key}": form for key, form in _TOKENIZER.items()},
    **_each(_STRING, "general.architecture general.name tokenizer.chat_template adapter.type"),
    **_each(_UINT32, "general.file_type general.alignment"),
    "general.tensor_extra.name": _Form(items=(Kind.STRING,)),
    "general.tensor_extra.prec_a4": _Form(items=(Kind.BOOL,), per=_Per.NAMED_TENSOR),
    "split.count": _Form(Kind.UINT16),
    "adapter.lora.alpha": _FLOAT32,
}
_OF_SPLITS = {"split.no": _Form(Kind.UINT16), "split.tensors.count": _Form(Kind.INT32)}

# The keys below lack the architecture's prefix.
_OF_EVERY_MODEL = {
    **_each(
        _UINT32,
        """block_count context_length embedding_length embedding_length_out nextn_predict_layers pooling_type
        expert_count expert_group_count expert_group_used_count attention.key_length attention.key_length_swa
        attention.value_length attention.value_length_swa rope.dimension_count rope.dimension_count_swa
        rope.scaling.original_context_length classifier.pooling_type""",
    ),
    **_each(_BY_LAYER, "feed_forward_length expert_used_count attention.head_count attention.head_count_kv"),
    **_each(
        _FLOAT32, "rope.freq_base rope.scale_linear rope.scaling.alpha rope.scaling.attn_factor rope.scaling.factor"
    ),
    **_each(_BOOL, "attention.causal rope.scaling.finetuned"),
    **_each(_STRING, "rope.scaling.type rope.section_order"),
}
_OF_SOME_MODELS = {
    **_each(
        _UINT32,
        """attention.indexer.block_size attention.indexer.candidate_block_size attention.indexer.candidate_top_k_blocks
        attention.indexer.head_count attention.indexer.key_length attention.indexer.kpool attention.indexer.local_blocks
        attention.indexer.top_k attention.key_length_mla attention.key_length_mla_swa attention.kv_lora_rank
        attention.kv_lora_rank_swa attention.log_scale_floor attention.output_group_count attention.output_lora_rank
        attention.q_lora_rank attention.relative_extent attention.relative_length attention.shared_kv_layers
        attention.sliding_window attention.temperature_length attention.value_length_mla attention.value_length_mla_swa
        attn_res.block_size embedding_length_per_layer_input engram.pad_token_id expert_gating_func expert_latent_length
        expert_shared_count expert_shared_feed_forward_length full_attention_interval hash_layer_count
        hyper_connection.count hyper_connection.low_rank hyper_connection.sinkhorn_iterations interleave_moe_layer_step
        kda.head_dim leading_dense_block_count loop.count loop.end loop.gate_rank loop.start moe_every_n_layers
        moe_latent_size n_deepstack_layers ple.conv_kernel ple.eos_token_id ple.heads_per_ngram ple.image_token_id
        ple.ngram_size router_hidden_size shortconv.l_cache ssm.conv_kernel ssm.group_count ssm.inner_size
        ssm.state_size ssm.time_step_rank vocab_size vocab_size_unpadded""",
    ),
    **_each(
        _FLOAT32,
        """activation.situ_beta activation.situ_linear_beta attention.clamp_kqv attention.compress_rope_freq_base
        attention.group_norm_epsilon attention.layer_norm_epsilon attention.layer_norm_rms_epsilon
        attention.log_scale_alpha attention.max_alibi_bias attention.output_scale attention.qk_clip
        attention.relative_clip attention.scale attention.temperature_scale attention.value_scale attn_logit_softcapping
        embedding_scale expert_weights_scale final_logit_softcapping hyper_connection.epsilon hyper_connection.magnitude
        kda.gate_lower_bound logit_scale post_norm_epsilon residual_scale rope.freq_base_swa
        rope.scaling.yarn_attn_factor rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow
        rope.scaling.yarn_ext_factor rope.scaling.yarn_log_multiplier router_logit_softcapping ssm.norm_epsilon""",
    ),
    **_each(
        _BOOL,
        """attention.indexer.kpool_select_tail expert_weights_norm hyper_connection.single_pass kda.safe_gate
        loop.varying use_parallel_residual""",
    ),
    "hidden_activation": _STRING,
    "attention.indexer.candidate_source_layer": _Form(Kind.INT32),
    **_each(_BY_LAYER, "expert_feed_forward_length attention.recurrent_layers attention.compress_ratios"),
    **_each(_BY_MAIN_LAYER, "attention.indexer.types attention.kv_source_map attention.rope_pattern"),
    "attention.sliding_window_pattern": replace(_PATTERN, scalar=Kind.UINT32),  # a single value is a period
    **_each(_Form(Kind.FLOAT32, (Kind.FLOAT32,), _Per.LAYER), "swiglu_clamp_exp swiglu_clamp_shexp"),
    "rope.dimension_sections": _Form(Kind.INT32, _BY_LAYER.items, _Per.AXIS),
    **_each(
        _Form(items=_INTEGERS), "attention.indexer.source_layers attention.kv_source_layers engram.token_map ple.layers"
    ),
    "ple.layer_multipliers": _NGRAM_TOKENS,
    **_each(_NGRAM_HEADS, "ple.head_offsets ple.head_vocab_sizes"),
}
_OF_PROJECTORS = {
    **_each(
        _UINT32,
        """vision.block_count vision.embedding_length vision.feed_forward_length vision.projection_dim vision.image_size
        vision.patch_size vision.attention.head_count vision.spatial_merge_size vision.projector.scale_factor
        vision.image_min_pixels vision.image_max_pixels vision.n_wa_pattern audio.block_count audio.embedding_length
        audio.feed_forward_length audio.projection_dim audio.attention.head_count audio.num_mel_bins""",
    ),
    **_each(_FLOAT32, "vision.attention.layer_norm_epsilon audio.attention.layer_norm_epsilon"),
    **_each(_BOOL, "has_vision_encoder has_audio_encoder use_gelu use_silu"),
    **_each(_STRING, "projector_type vision.projector_type audio.projector_type"),
    **_each(_Form(items=(Kind.FLOAT32,)), "vision.image_mean vision.image_std"),
}

# A key, the form that some architectures read it in instead, and those architectures.
_EXCEPTIONS = (
    (
        "attention.sliding_window_pattern",
        _PATTERN,
        "dots3note flint gemma4 granite_swa kolibri1 mimo2 muse-spark step35",
    ),
    ("attention.sliding_window_pattern", replace(_BY_LAYER, scalar=None), "beam"),
    ("attention.sliding_window_pattern", replace(_BY_MAIN_LAYER, scalar=None), "inkling2 inkling2_loop"),
    ("attention.recurrent_layers", replace(_BY_LAYER, scalar=None), "minimax-01"),
    ("attention.indexer.types", _PATTERN, "dots3note"),
    ("attention.rope_pattern", _PATTERN, "flint granite_swa"),
    ("attention.compress_ratios", replace(_PATTERN, per=_Per.LAYER), "deepseek4 deepseek41"),
    ("ple.layer_multipliers", replace(_NGRAM_TOKENS, may_be_longer=True), "qwen4exp"),
    ("ple.head_offsets", replace(_NGRAM_HEADS, may_be_longer=True), "qwen4exp"),
    ("ple.head_vocab_sizes", replace(_NGRAM_HEADS, may_be_longer=True), "qwen4exp"),
)
# Converters write these keys for architectures that never read them, where any form will do.
_READ_ONLY_BY = {
    "vocab_size": "deepseek2 inkling2 inkling2_loop llama mistral4 xing4_0",
    "rope.scaling.yarn_beta_fast": "laguna mistral3",
    "rope.scaling.yarn_beta_slow": "laguna mistral3",
}
_UNREAD_BY = {
    "attention.layer_norm_rms_epsilon": "dbrx",
    "attention.q_lora_rank": "kimi-linear plm",
    "expert_feed_forward_length": "dbrx granite_swa granitehybrid granitemoe jamba llama minimax-01 olmoe",
    "expert_gating_func": "inkling2 inkling2_loop llama4 mimo2 nemotron_h_moe",
    "expert_shared_count": "ernie4_5-moe hunyuan-moe llama4 step35",
    "expert_shared_feed_forward_length": "afmoe llama4",
    "expert_weights_norm": "inkling2 inkling2_loop kimi-linear lfm2moe llama4 mimo2 minimax-m2",
    "expert_weights_scale": "kolibri1 lfm2moe llama4 mellum mimo2 minimax-m2",
    "leading_dense_block_count": "kolibri1",
}

_GDN = "qwen35 qwen35moe qwen3next qwen4exp"
_V4 = "deepseek4 deepseek41"
# Keys without a default, and the architectures that fail to load without them, beyond their `Runtime.needed_keys`.
_NEEDED_BY = {
    "attention.layer_norm_rms_epsilon": "glm5-next kimi-k31 mistral-large4",
    "attention.layer_norm_epsilon": "mistral-large4",
    "attention.indexer.head_count attention.indexer.key_length attention.indexer.top_k": f"""{_V4} deepseek32 dots3note
        glm-dsa glm5-next kimi-k31 minimax-m3 mistral-large4 qwen4exp""",
    "attention.sliding_window": f"{_V4} dots3note gemma4 inkling2 inkling2_loop muse-spark",
    "attention.sliding_window_pattern": "dots3note gemma4 inkling2 inkling2_loop muse-spark",
    "expert_feed_forward_length": f"""{_V4} afmoe bailingmoe3 beam cohere2moe deepseek32 dots1 dots3note ernie4_5-moe
        exaone-moe flint glm-dsa glm4moe glm5-next hunyuan-moe hy_v3 hy_v4 inkling2 inkling2_loop kimi-k3 kimi-k31
        kimi-linear kolibri1 laguna lfm2moe llama4 mellum mimo2 minimax-m2 minimax-m3 mistral-large4 mistral4 step35""",
    "expert_gating_func": f"""{_V4} bailingmoe3 deepseek32 dots3note flint kimi-linear kolibri1 lfm2moe minimax-m3
        mistral-large4 muse-spark""",
    "expert_shared_count": f"""{_V4} deepseek32 dots1 dots3note flint glm-dsa glm4moe glm5-next hy_v4 kimi-linear
        kolibri1 minimax-m3 mistral-large4 mistral4""",
    "expert_shared_feed_forward_length": "flint kolibri1",
    "expert_weights_norm": f"{_V4} beam flint kolibri1 muse-spark",
    "expert_weights_scale": f"{_V4} beam muse-spark",
    "leading_dense_block_count": "bailingmoe3 beam cohere2moe dots3note flint",
    "hyper_connection.count hyper_connection.epsilon hyper_connection.sinkhorn_iterations": f"{_V4} glm5-next",
    "hyper_connection.count hyper_connection.epsilon hyper_connection.magnitude": "hy_v4",
    "hyper_connection.count hyper_connection.low_rank": "qwen4exp",
    "rope.dimension_sections": "qwen35 qwen35moe qwen3vl qwen3vlmoe qwen4exp",
    "kda.head_dim ssm.conv_kernel": "glm5-next kimi-linear",
    "ssm.conv_kernel ssm.inner_size ssm.state_size ssm.time_step_rank": f"{_GDN} granitehybrid jamba nemotron_h_moe",
    "ssm.group_count": f"{_GDN} granitehybrid nemotron_h_moe",
    """attention.compress_ratios attention.compress_rope_freq_base attention.output_group_count
        attention.output_lora_rank hash_layer_count swiglu_clamp_exp""": _V4,
    "attention.indexer.source_layers attention.kv_source_layers": "deepseek41",
    """attention.indexer.types attention.key_length_mla_swa attention.kv_lora_rank_swa attention.value_length_mla_swa
        rope.freq_base_swa""": "dots3note",
    "interleave_moe_layer_step": "ernie4_5-moe",
    "attention.key_length_swa attention.value_length_swa embedding_length_per_layer_input": "gemma4",
    "attention.indexer.kpool": "glm5-next",
    """activation.situ_beta activation.situ_linear_beta attention.log_scale_alpha attention.log_scale_floor
        attention.qk_clip attention.relative_clip attention.relative_extent
        attention.relative_length""": "inkling2 inkling2_loop",
    "loop.count loop.end loop.gate_rank loop.start": "inkling2_loop",
    "attention.indexer.block_size attention.indexer.local_blocks": "minimax-m3",
    "final_logit_softcapping": "muse-spark",
}
_NEEDED = re.compile(r"tokenizer\.ggml\.(model|tokens|merges)|[^.]+\.(block_count|(embedding|context)_length)")
_SHAPING = re.compile(
    r"block_count|vocab_size|(embedding|feed_forward|key|value)_length|head_count|expert_(shared_)?count|lora_rank"
)


def expected_type(architecture: str, key: str) -> Kind | None:
    """The type of a key as a single value, or ARRAY if it cannot be one. None if that is not known."""
    form = _form_of(architecture, key)
    if form is None:
        return None
    return Kind.ARRAY if form.scalar is None else form.scalar


def key_problems(keys: Mapping[str, GGUFValue]) -> Iterator[str]:
    """Each key that llama.cpp reads, and whose type or length it does not take."""
    architecture = str(keys["general.architecture"].value) if "general.architecture" in keys else ""
    counts = _counts(architecture, keys)
    is_split = "split.count" in keys and keys["split.count"].value not in (0, 1)
    for key, typed in keys.items():
        form = _OF_SPLITS[key] if is_split and key in _OF_SPLITS else _form_of(architecture, key)
        if form is None or not _is_read(architecture, key):
            continue
        is_array = typed.type == Kind.ARRAY
        has_right_type = typed.sub_type in form.items if is_array else typed.type == form.scalar
        if not has_right_type:
            yield f"{key} is {type_name(typed)}, but llama.cpp needs {_spelled(form)}{_remedy(key, typed, form)}"
        elif is_array and form.per and (count := counts[form.per]):
            length = len(typed.value)
            if length < count or (length > count and not form.may_be_longer):
                yield f"{key} has {length:,} items, but llama.cpp needs one for each of the {count:,} {form.per.value}"
    if "general.tensor_extra.name" in keys and "general.tensor_extra.prec_a4" not in keys:
        yield "general.tensor_extra.name is there without general.tensor_extra.prec_a4, which llama.cpp then needs"


def needed_keys(architecture: str, own_keys: Mapping[str, Any], token_count: int) -> list[str]:
    """The keys without which llama.cpp does not load this model. They lack their prefix, as `own_keys` do."""
    needed = [key for keys, where in _NEEDED_BY.items() if architecture in where.split() for key in keys.split()]
    if architecture in ("deepseek2", "mistral4"):
        # Its loader guesses from the size which models have no LoRA for queries.
        layers = own_keys.get("block_count", 0) - own_keys.get("nextn_predict_layers", 0)
        if layers not in (26, 27) and (layers, own_keys.get("vocab_size", token_count)) != (48, 128256):
            needed.append("attention.q_lora_rank")
    if architecture == "deepseek41" and own_keys.get("attention.indexer.candidate_source_layer", -1) >= 0:
        needed += ("attention.indexer.candidate_block_size", "attention.indexer.candidate_top_k_blocks")
    if own_keys.get("expert_group_count", 0) > 1:
        needed.append("expert_group_used_count")
    return needed


def missing_tokenizer_keys(keys: Mapping[str, Any]) -> list[str]:
    has_merges = keys.get("tokenizer.ggml.model") in ("gpt2", "gemma4") and keys.get("tokenizer.ggml.pre") != "kimi-k2"
    needed = ["tokenizer.ggml.model", *(["tokenizer.ggml.merges"] if has_merges else [])]
    return [key for key in needed if key not in keys]


def is_unread(architecture: str, own: str) -> bool:
    """Whether llama.cpp is known to pass over a key, given without its prefix."""
    if own in _READ_ONLY_BY and architecture in BY_GGUF_ARCHITECTURE:
        return architecture not in _READ_ONLY_BY[own].split()
    return architecture in _UNREAD_BY.get(own, "").split()


def type_name(typed: GGUFValue) -> str:
    """Such as UINT32 or ARRAY[STRING]."""
    return typed.type.name if typed.sub_type is None else f"ARRAY[{typed.sub_type.name}]"


def _form_of(architecture: str, key: str) -> _Form | None:
    if not key.startswith(f"{architecture}."):
        return _COMMON.get(key)
    own = key.removeprefix(f"{architecture}.")
    if architecture == "clip":
        return _OF_PROJECTORS.get(own)
    exceptions = (form for each, form, where in _EXCEPTIONS if each == own and architecture in where.split())
    return next(exceptions, None) or _OF_EVERY_MODEL.get(own) or _OF_SOME_MODELS.get(own)


def _is_read(architecture: str, key: str) -> bool:
    """Of an architecture that no family writes, only what every model reads is known."""
    own = key.removeprefix(f"{architecture}.")
    if own == key or own not in _OF_SOME_MODELS:
        return True
    return architecture in BY_GGUF_ARCHITECTURE and not is_unread(architecture, own)


def _counts(architecture: str, keys: Mapping[str, GGUFValue]) -> dict[_Per, int]:
    """How many items each kind of array needs, or zero where the keys do not tell."""

    def number(own: str) -> int:
        typed = keys.get(f"{architecture}.{own}")
        return int(typed.value) if typed and typed.type == Kind.UINT32 else 0

    def length(key: str) -> int:
        return len(keys[key].value) if key in keys and keys[key].type == Kind.ARRAY else 0

    tables, ngram = length(f"{architecture}.ple.layers"), number("ple.ngram_size")
    return {
        _Per.LAYER: number("block_count"),
        _Per.MAIN_LAYER: max(0, number("block_count") - number("nextn_predict_layers")),
        _Per.AXIS: 4,
        _Per.TOKEN: length("tokenizer.ggml.tokens"),
        _Per.NGRAM_TOKEN: tables * ngram,
        _Per.NGRAM_HEAD: tables * max(0, ngram - 1) * number("ple.heads_per_ngram"),
        _Per.NAMED_TENSOR: length("general.tensor_extra.name"),
    }


def _spelled(form: _Form) -> str:
    scalar = [] if form.scalar is None else [form.scalar.name]
    return " or ".join([*scalar, *(f"ARRAY[{kind.name}]" for kind in form.items)])


def _remedy(key: str, typed: GGUFValue, form: _Form) -> str:
    """Advice to append to the message, for a number in the wrong type, which is the usual slip."""
    if is_structural(key) or not isinstance(typed.value, int | float) or not math.isfinite(typed.value):
        return ""
    if form.scalar == Kind.FLOAT32:
        setting = f"float:{float(typed.value)}"
    elif form.scalar == Kind.BOOL:
        setting = f"bool:{str(bool(typed.value)).lower()}"
    elif form.scalar in _INTEGERS and typed.value == int(typed.value) >= 0:
        setting = f"int:{int(typed.value)}"
    else:
        return ""
    return f"; `edit` with --override-kv {key}={setting} mends that"


def is_structural(key: str) -> bool:
    """Whether the key says how to find the tensors or the other keys."""
    return key.startswith("split.") or key in ("general.alignment", "general.architecture")


def is_needed(architecture: str, key: str) -> bool:
    """Whether no model that has the key loads without it."""
    return key.startswith(("tokenizer.", f"{architecture}.")) and bool(_NEEDED.fullmatch(key))


def describes_shapes(architecture: str, key: str) -> bool:
    return key.startswith(f"{architecture}.") and bool(_SHAPING.search(key))
