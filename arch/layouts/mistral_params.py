"""Mistral's params.json as the config.json that Mistral publishes beside it."""

from collections.abc import Mapping
from itertools import cycle, islice
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from arch.base.config import (
    Count,
    Experts,
    Heads,
    Layers,
    NonNegative,
    Positions,
    Positive,
    Section,
    VocabularySize,
    Width,
)
from arch.base.output import Remark
from arch.errors import ArchError

_USUAL_CONTEXT = 128_000  # what Mistral's runtimes assume
_MOST_REMARKS = 20  # on unknown keys
_LATENT_KEYS = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
# They describe other modalities, or how the model was trained and is served.
_HARMLESS_KEYS = (
    *("vision_encoder", "multimodal", "dtype", "max_batch_size", "dropout"),
    *("moe.expert_parallel", "moe.expert_model_parallel"),
    *("mtp", "dsa.fp8_indexer", "dsa.fp8_kv_cache"),
)


class _Open(Section):
    """A section that remembers the keys that it does not know."""

    model_config = ConfigDict(extra="allow")


class _Moe(_Open):
    num_experts: Experts
    num_experts_per_tok: Experts
    expert_hidden_dim: Width | None = None
    num_shared_experts: Count = 0
    first_k_dense_replace: Count = 0
    route_every_n: Layers = 1
    routed_scale: Positive = 1.0
    num_expert_groups: Count = 1
    num_expert_groups_per_tok: Count = 1


class _Yarn(_Open):
    factor: Positive
    original_max_position_embeddings: Positions
    beta: NonNegative = 32
    alpha: NonNegative = 1
    apply_scale: bool = True


class _QueryTemperature(_Open):
    beta: NonNegative
    original_max_position_embeddings: Positions


class _Quantization(Section):
    qformat_weight: str
    block_size_out: Width | None = None
    block_size_in: Width | None = None


class _Params(_Open):
    dim: Width
    n_layers: Layers
    hidden_dim: Width
    n_heads: Heads
    vocab_size: VocabularySize
    n_kv_heads: Heads | None = None
    head_dim: Width | None = None
    norm_eps: NonNegative = 1e-5
    rope_theta: Positive | None = None
    max_position_embeddings: Positions | None = None
    max_seq_len: Positions | None = None
    sliding_window: Count | list[Count | None] | None = None
    tied_embeddings: bool = False
    activation: str = "silu"
    model_type: str = "transformer"
    q_lora_rank: Count | None = None
    kv_lora_rank: Width | None = None
    qk_nope_head_dim: Width | None = None
    qk_rope_head_dim: Width | None = None
    v_head_dim: Width | None = None
    moe: _Moe | None = None
    yarn: _Yarn | None = None
    llama_4_scaling: _QueryTemperature | None = None
    quantization: _Quantization | None = None
    quantization_config: dict[str, Any] | None = None


class _Indexer(_Open):
    topk: Positions
    n_heads: Heads
    head_dim: Width
    rope_head_dim: int = -1  # that of the attention
    sharing: Annotated[str, Field(pattern="^((full|shared)(,(full|shared))*)?$")] = ""
    norm_eps: Annotated[float, Field(ge=1e-6, le=1e-6)] = 1e-6
    match_nope: Literal[True]
    ssmax_scaling: Literal[True]


class _KvSharing(Section):
    model_config = ConfigDict(extra="forbid")

    source_layers_str: Annotated[str, Field(pattern=r"^(\d{1,9}(,\d{1,9})*)?$")] = ""


class _SparseParams(_Params):
    """Mistral Large 4's keys. Neither transformers nor llama.cpp can do without those that have no default."""

    dsa: _Indexer
    nope: Annotated[str, Field(pattern="^((rope|nope)(,(rope|nope))*)?$")] = ""
    kv_sharing: _KvSharing | None = None
    softmax_tanh_gating: Positive
    ssmax_scaling: Literal[True]
    lerope: Literal[True]


def config_from_params(document: Mapping[str, Any]) -> tuple[dict[str, Any], list[Remark]]:
    params = _parse(document)
    config = {
        "hidden_size": params.dim,
        "num_hidden_layers": params.n_layers,
        "intermediate_size": params.hidden_dim,
        "num_attention_heads": params.n_heads,
        "num_key_value_heads": params.n_kv_heads or params.n_heads,
        "vocab_size": params.vocab_size,
        "rms_norm_eps": params.norm_eps,
        "hidden_act": params.activation,
        "tie_word_embeddings": params.tied_embeddings,
        "max_position_embeddings": params.max_position_embeddings or params.max_seq_len or _USUAL_CONTEXT,
        "sliding_window": _shortest_window(params),
        "rope_parameters": _rope(params),
        "quantization_config": params.quantization_config or _fp8(params.quantization),
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config |= _latent_model(params) if params.kv_lora_rank else _grouped_model(params)
    if isinstance(params, _SparseParams):
        config |= _sparse_model(params)
    remarks = [Remark(f"params.json: {key} is not known, so the file ignores it") for key in _unknown_keys(params)]
    if not (params.max_position_embeddings or params.max_seq_len):
        text = f"params.json gives no context length, so the file has {_USUAL_CONTEXT:,}; add max_position_embeddings"
        remarks.append(Remark(f"{text} to change it", is_warning=False))
    return config, remarks


def _parse(document: Mapping[str, Any]) -> _Params:
    if "multiple_of" in document and "hidden_dim" not in document:
        raise ArchError("params.json is in Meta's format, not Mistral's. Convert the model's Hugging Face checkpoint.")
    if document.get("model_type") not in (None, "transformer"):
        raise _refusal(f"model_type {document['model_type']!r:.40}")
    if document.get("dsa") and not document.get("kv_lora_rank"):
        raise _refusal("sparse attention (dsa), but no latent attention (kv_lora_rank)")
    try:
        return (_SparseParams if document.get("dsa") else _Params).parse(document)
    except ArchError as error:
        raise error.about("params.json") from None


def _refusal(what: str) -> ArchError:
    return ArchError(f"params.json: a model with {what} is not supported.")


def _identity(architecture: str, model_type: str) -> dict[str, Any]:
    return {"architectures": [architecture], "model_type": model_type}


def _grouped_model(params: _Params) -> dict[str, Any]:
    head = {"head_dim": params.head_dim or params.dim // params.n_heads}
    if (moe := params.moe) is None:
        if params.llama_4_scaling:
            return head | _identity("Ministral3ForCausalLM", "ministral3")
        return head | _identity("MistralForCausalLM", "mistral")
    is_mixtral = not (moe.num_shared_experts or moe.first_k_dense_replace or params.llama_4_scaling)
    if not is_mixtral or (moe.route_every_n, moe.routed_scale, moe.num_expert_groups) != (1, 1, 1):
        raise _refusal("more under moe than Mixtral has, but no latent attention (kv_lora_rank)")
    experts = {
        "intermediate_size": moe.expert_hidden_dim or params.hidden_dim,
        "num_local_experts": moe.num_experts,
        "num_experts_per_tok": moe.num_experts_per_tok,
    }
    return head | experts | _identity("MixtralForCausalLM", "mixtral")


def _latent_model(params: _Params) -> dict[str, Any]:
    moe = params.moe or _Moe(num_experts=1, num_experts_per_tok=1, first_k_dense_replace=params.n_layers)
    if moe.route_every_n != 1:
        raise _refusal("moe.route_every_n above 1")
    return {
        **_identity("Mistral4ForCausalLM", "mistral4"),
        **{key: getattr(params, key) for key in _LATENT_KEYS},
        "n_routed_experts": moe.num_experts,
        "num_experts_per_tok": moe.num_experts_per_tok,
        "moe_intermediate_size": moe.expert_hidden_dim or params.hidden_dim,
        "n_shared_experts": moe.num_shared_experts,
        "first_k_dense_replace": moe.first_k_dense_replace,
        "routed_scaling_factor": moe.routed_scale,
        "n_group": moe.num_expert_groups,
        "topk_group": moe.num_expert_groups_per_tok,
        "norm_topk_prob": True,
    }


def _sparse_model(params: _SparseParams) -> dict[str, Any]:
    def by_layer(pattern: str) -> list[str]:
        return list(islice(cycle(pattern.split(",")), params.n_layers))

    dsa = params.dsa
    sources = params.kv_sharing.source_layers_str if params.kv_sharing else ""
    if dsa.rope_head_dim not in (-1, params.qk_rope_head_dim):
        raise _refusal("a dsa.rope_head_dim other than its qk_rope_head_dim")
    if params.yarn and params.yarn.apply_scale:
        raise _refusal("both dsa and yarn.apply_scale")
    return {
        **_identity("MistralLarge4ForConditionalGeneration", "mistral_large4_text"),
        "index_topk": dsa.topk,
        "index_n_heads": dsa.n_heads,
        "index_head_dim": dsa.head_dim,
        "indexer_types": by_layer(dsa.sharing or "full"),
        "no_rope_layers": [int(kind == "rope") for kind in by_layer(params.nope or "rope")],
        "kv_source_layers": [int(source) for source in sources.split(",")] if sources else None,
        "final_logit_softcapping": params.softmax_tanh_gating,
    }


def _rope(params: _Params) -> dict[str, Any]:
    # Only Mistral 7B v0.1, which has a window, and Mixtral 8x7B were published without a base.
    usual_theta = 1e6 if params.moe and not params.kv_lora_rank else 1e4
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": params.rope_theta or usual_theta}
    if temperature := params.llama_4_scaling:
        rope["llama_4_scaling_beta"] = temperature.beta
        rope["original_max_position_embeddings"] = temperature.original_max_position_embeddings
    if yarn := params.yarn:
        length = rope.setdefault("original_max_position_embeddings", yarn.original_max_position_embeddings)
        if length != yarn.original_max_position_embeddings:
            raise _refusal("one original_max_position_embeddings in yarn and another in llama_4_scaling")
        rope |= {"rope_type": "yarn", "factor": yarn.factor, "beta_fast": yarn.beta, "beta_slow": yarn.alpha}
        if isinstance(params, _SparseParams):
            rope["attention_factor"] = 1.0
        # Equal scales leave the sines and cosines as they are. Latent attention scales its scores in their place.
        elif params.kv_lora_rank or not yarn.apply_scale:
            rope |= {"mscale": 1.0, "mscale_all_dim": 1.0}
    return rope


def _shortest_window(params: _Params) -> int | None:
    """A list gives the layers their windows in turn. llama.cpp has none for these models, so the shortest counts."""
    windows = params.sliding_window if isinstance(params.sliding_window, list) else [params.sliding_window]
    return min(filter(None, windows), default=None)


def _fp8(quantization: _Quantization | None) -> dict[str, Any] | None:
    if quantization is None:
        return None
    if quantization.qformat_weight != "fp8_e4m3":
        raise _refusal(f"weights in {quantization.qformat_weight:.40}")
    block = [quantization.block_size_out, quantization.block_size_in]
    return {"quant_method": "fp8", "weight_block_size": block if all(block) else None}


def _unknown_keys(params: _Params) -> list[str]:
    sections = {f"{key}.": value for key, value in params if isinstance(value, _Open)}
    keys = []
    for prefix, section in {"": params, **sections}.items():
        extra = section.model_extra or {}
        keys += [f"{prefix}{key:.60}" for key, value in extra.items() if value]
    return [key for key in keys if key not in _HARMLESS_KEYS][:_MOST_REMARKS]
