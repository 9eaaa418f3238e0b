"""DeepSeek V4.1. In llama.cpp, see `deepseek41.cpp`."""

from functools import partial
from itertools import accumulate
from math import ceil, inf

import torch
from torch import Tensor, nn
from torch.nn import functional

from arch.families.deepseek_v4 import CompressedRope
from arch.families.deepseek_v41 import DeepseekV41Config, Engram
from arch.modeling.attention import (
    Attend,
    causal_mask,
    empty_indices,
    index_scores,
    positions,
    query_blocks,
    store_top_k,
    window_mask,
)
from arch.modeling.common import CausalModel, Constant, Decoder, GgufKeys, as_mask, linear, parameter
from arch.modeling.moe import Experts, Mlp, Moe, Router, clamped_swiglu
from arch.modeling.rope import Rotary

# What layers leave for later ones: the compressed "keys" and their "index_keys", and for each query the "chosen" keys
# and the blocks of keys that are "candidates".
Shared = dict[str, Tensor]

_LEAST_MATCH = 1e-6  # under Engram's square root


def build(config: DeepseekV41Config, keys: GgufKeys) -> CausalModel:
    return CausalModel(DeepseekDecoder(config, keys))


class DeepseekDecoder(Decoder):
    def __init__(self, config: DeepseekV41Config, keys: GgufKeys) -> None:
        super().__init__(config, (Layer(config, index) for index in range(config.num_hidden_layers)))
        self._streams = config.hc_mult
        self.token_classes = Constant(keys["engram.token_map"], torch.long) if "engram.token_map" in keys else None
        self._pad_token = config.engram_pad_token_id

    def forward(self, ids: Tensor) -> Tensor:
        streams = self.embed_tokens(ids)[:, :, None].expand(-1, -1, self._streams, -1)
        reading = torch.eye(self._streams, device=ids.device)[0]
        classes = None
        if self.token_classes is not None:
            classes = self.token_classes.values[functional.pad(ids, (1, 0), value=self._pad_token)]
        shared: Shared = {}
        for layer in self.layers:
            streams, reading = layer(streams, reading, classes, shared=shared)
        result: Tensor = self.norm(_read(streams, reading))
        return result


class Layer(nn.Module):
    """Unlike in V4, each sublayer reads the streams by weights that the one before it has computed."""

    def __init__(self, config: DeepseekV41Config, index: int) -> None:
        super().__init__()
        self.engram = NgramMemory(config, index) if index in config.engram_layer_ids else None
        self.attn_hc, self.ffn_hc = HyperConnection(config), HyperConnection(config)
        self.attn_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.ffn_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.attn = Attention(config, index)
        self.mlp = _moe(config)

    def forward(
        self, streams: Tensor, reading: Tensor, classes: Tensor | None, *, shared: Shared
    ) -> tuple[Tensor, Tensor]:
        """`streams` are [chunks, tokens, streams, hidden]."""
        if self.engram is not None:
            streams = _written(streams, *self.engram(streams, classes))
        attended = self.attn(self.attn_norm(_read(streams, reading)), shared)
        reading, writing, mixing = self.attn_hc(streams)
        streams = _written(mixing.mT @ streams, writing, attended)
        next_reading, writing, mixing = self.ffn_hc(streams)
        output = self.mlp(self.ffn_norm(_read(streams, reading)))
        return _written(mixing.mT @ streams, writing, output), next_reading


def _read(streams: Tensor, weights: Tensor) -> Tensor:
    return (weights[..., None] * streams).sum(-2)


def _written(streams: Tensor, weights: Tensor, values: Tensor) -> Tensor:
    return streams.addcmul(weights[..., None], values[..., None, :])


class HyperConnection(nn.Module):
    def __init__(self, config: DeepseekV41Config) -> None:
        super().__init__()
        self._config = config
        count = config.hc_mult
        self._sizes = [count, count, count * count]
        self.fn = parameter(sum(self._sizes), count * config.hidden_size)
        self.base, self.scale = parameter(sum(self._sizes)), parameter(len(self._sizes))

    def forward(self, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The weights for reading the streams and for writing to them, and mHC's matrix, as [from, to]."""
        config, epsilon = self._config, self._config.hc_eps
        logits = _normalised(streams.flatten(-2), config.rms_norm_eps) @ self.fn.T
        parts = zip(logits.split(self._sizes, dim=-1), self.scale, self.base.split(self._sizes), strict=True)
        reading, writing, mixing = (part * scale + base for part, scale, base in parts)
        mixing = mixing.unflatten(-1, (config.hc_mult, -1)).softmax(-1) + epsilon
        for step in range(config.hc_sinkhorn_iters):
            if step:  # the softmax has normalised the rows for the first
                mixing = mixing / (mixing.sum(-1, keepdim=True) + epsilon)
            mixing = mixing / (mixing.sum(-2, keepdim=True) + epsilon)
        return reading.sigmoid() + epsilon, 2 * writing.sigmoid(), mixing


def _normalised(values: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(values, [values.shape[-1]], eps=epsilon)


class NgramMemory(nn.Module):
    """One layer's Engram."""

    def __init__(self, config: DeepseekV41Config, index: int) -> None:
        super().__init__()
        self._config = config
        engram = Engram(config, config.hc_mult)
        table = next(each for each in engram.tables if each.layer == index)
        self._multipliers = engram.multipliers(index)
        self.head_rows = Constant(table.head_rows, torch.long)
        self.first_rows = Constant([*accumulate(table.head_rows[:-1], initial=0)], torch.long)
        self.embed = nn.Embedding(table.rows, config.engram_head_dim)
        self.wkv = linear(len(table.head_rows) * config.engram_head_dim, (config.hc_mult + 1) * config.hidden_size)
        self.q_weight, self.k_weight = (parameter(config.hc_mult, config.hidden_size) for _ in range(2))

    def forward(self, streams: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """How much each stream takes, and the value that it takes."""
        hidden, epsilon = self._config.hidden_size, self._config.rms_norm_eps
        found = self.wkv(self.embed(self._rows(classes)).flatten(-2)).unflatten(-1, (-1, hidden))
        queries = _normalised(streams, epsilon) * self.q_weight
        keys = _normalised(found[..., :-1, :], epsilon) * self.k_weight
        matches = (queries * keys).sum(-1) * hidden**-0.5
        return matches.abs().clamp(min=_LEAST_MATCH).sqrt().copysign(matches).sigmoid(), found[..., -1, :]

    def _rows(self, classes: Tensor) -> Tensor:
        """[chunks, tokens, heads]. Each chunk's `classes` start with the padding's, which stands for all before it."""
        places = positions(slice(1, classes.shape[1]), classes)
        hashes = [classes[:, 1:] * self._multipliers[0]]
        for distance, multiplier in enumerate(self._multipliers[1:], start=1):
            hashes.append(hashes[-1] ^ (classes[:, (places - distance).clamp(min=0)] * multiplier))
        by_head = torch.stack(hashes[1:], dim=-1).repeat_interleave(self._config.engram_n_heads, dim=-1)
        return by_head % self.head_rows.values + self.first_rows.values


def _moe(config: DeepseekV41Config) -> Moe:
    hidden, width = config.hidden_size, config.moe_intermediate_size
    count, used = config.n_routed_experts, config.num_experts_per_tok
    score = partial(_sqrt_softplus, config.gate_temp)
    normalise = config.norm_topk_prob and used > 1
    router = Router(hidden, count, used, score, normalise=normalise, scale=config.routed_scaling_factor)
    activation = partial(clamped_swiglu, config.swiglu_limit or inf)
    return Moe(router, Experts(count, hidden, width, activation), Mlp(hidden, width, activation))


def _sqrt_softplus(temperature: float, logits: Tensor) -> Tensor:
    """It is clamped, because the root of a score that has underflowed would have no gradient."""
    return functional.softplus(logits / temperature).clamp(min=torch.finfo(logits.dtype).tiny).sqrt()


class Attention(nn.Module):
    """Over a window of tokens and, with a ratio, over the compressed keys that an indexer chose. Keys are values."""

    def __init__(self, config: DeepseekV41Config, index: int) -> None:
        super().__init__()
        self._config = config
        self._ratio = config.ratios[index]
        hidden, heads, size, rank = config.hidden_size, config.num_attention_heads, config.head_dim, config.q_lora_rank
        ropes = CompressedRope(config)
        self.rotary = Rotary(ropes.compress if self._ratio else ropes.main)
        self.wq_a = linear(hidden, rank)
        self.q_norm = nn.RMSNorm(rank, config.rms_norm_eps)
        self.wq_b = linear(rank, heads * size)
        self.wkv = linear(hidden, size)
        self.kv_norm = nn.RMSNorm(size, config.rms_norm_eps)
        self.compressor = Compressor(config, self._ratio) if index in config.compressing_layers else None
        self.indexer = Indexer(config, index) if index in config.indexing_layers else None
        self.attend = Attend()
        self.attn_sink = parameter(heads)
        self.wo_a = GroupedLinear(config.o_groups, heads * size // config.o_groups, config.o_lora_rank)
        self.wo_b = linear(config.o_groups * config.o_lora_rank, hidden)

    def forward(self, hidden: Tensor, shared: Shared) -> Tensor:
        query_inputs = self.q_norm(self.wq_a(hidden))
        queries = self.rotary(self.wq_b(query_inputs).unflatten(-1, (self._config.num_attention_heads, -1)))
        keys = self.rotary(self.kv_norm(self.wkv(hidden))[:, :, None])
        latents = None
        if self.compressor is not None:
            latents = self.compressor(hidden)[:, :, None]
            shared["keys"] = self.rotary(latents, self._ratio)
        if self.indexer is not None:
            self.indexer(hidden, query_inputs, latents, self.rotary, shared)
        attended = torch.empty_like(queries)
        for block in query_blocks(hidden.shape[1]):
            attended[:, block] = self._attended(block, queries, keys, shared)
        unrotated = self.rotary(attended, step=-1)
        result: Tensor = self.wo_b(self.wo_a(unrotated.flatten(-2)))
        return result

    def _attended(self, block: slice, queries: Tensor, keys: Tensor, shared: Shared) -> Tensor:
        near, is_visible = window_mask(block, self._config.sliding_window, keys)
        keys = keys[:, near]
        is_visible = is_visible.expand(len(keys), -1, -1)
        if self._ratio:
            count = block.stop // self._ratio
            is_chosen = as_mask(shared["chosen"][:, block], shared["keys"].shape[1])[..., :count]
            keys = torch.cat([keys, shared["keys"][:, :count]], dim=1)
            is_visible = torch.cat([is_visible, is_chosen & causal_mask(block, count, keys, self._ratio)], dim=-1)
        result: Tensor = self.attend(queries[:, block], keys, keys, is_visible, self.attn_sink)
        return result


class GroupedLinear(nn.Module):
    """Each group of the inputs has a matrix of its own."""

    def __init__(self, groups: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self._groups = groups
        self.weight = parameter(groups * outputs, inputs)

    def forward(self, values: Tensor) -> Tensor:
        matrices = self.weight.view(self._groups, -1, self.weight.shape[1])
        by_group = values.reshape(-1, self._groups, self.weight.shape[1]).transpose(0, 1)
        return (by_group @ matrices.mT).transpose(0, 1).reshape(*values.shape[:-1], -1)


class Compressor(nn.Module):
    """One latent for every `ratio` tokens."""

    def __init__(self, config: DeepseekV41Config, ratio: int) -> None:
        super().__init__()
        self._ratio = ratio
        self.wkv = linear(config.hidden_size, config.head_dim)
        self.wgate = linear(config.hidden_size, config.head_dim) if ratio > 1 else None
        self.norm = nn.RMSNorm(config.head_dim, config.rms_norm_eps)

    def forward(self, hidden: Tensor) -> Tensor:
        latents = self.wkv(hidden)
        if self.wgate is not None:
            latents = (self._in_groups(latents) * self._in_groups(self.wgate(hidden)).softmax(2)).sum(2)
        result: Tensor = self.norm(latents)
        return result

    def _in_groups(self, values: Tensor) -> Tensor:
        """The tokens after the last whole group are left out."""
        chunks, length, size = values.shape
        count = length // self._ratio
        return values[:, : count * self._ratio].reshape(chunks, count, self._ratio, size)


class Indexer(nn.Module):
    def __init__(self, config: DeepseekV41Config, index: int) -> None:
        super().__init__()
        self._config = config
        self._ratio = config.ratios[index]
        self._is_restricted = index in config.restricted_layers
        self._picks_candidates = index == config.candidate_source_layer_id and bool(config.restricted_layers)
        heads, size = config.index_n_heads, config.index_head_dim
        self.wq_b = linear(config.q_lora_rank, heads * size)
        self.weights_proj = linear(config.hidden_size, heads)
        if index in config.compressing_layers:
            self.wk = linear(config.head_dim, size)
            self.k_norm = nn.RMSNorm(size, config.rms_norm_eps)

    @torch.no_grad()
    def forward(
        self, hidden: Tensor, query_inputs: Tensor, latents: Tensor | None, rotary: Rotary, shared: Shared
    ) -> None:
        """`latents` are those that this layer has compressed, if it has."""
        config = self._config
        if latents is not None:
            shared["index_keys"] = rotary(self.k_norm(self.wk(latents)), self._ratio)[:, :, 0]
        queries = rotary(self.wq_b(query_inputs).unflatten(-1, (config.index_n_heads, -1)))
        count, size = shared["index_keys"].shape[1], config.candidate_block_size
        shared["chosen"] = empty_indices(hidden, min(config.index_topk, count))
        if self._picks_candidates:
            shared["candidates"] = empty_indices(hidden, min(config.candidate_topk_blocks, ceil(count / size)))
        for block, scores in index_scores(queries, shared["index_keys"], self.weights_proj(hidden), self._ratio):
            if self._picks_candidates:
                store_top_k(self._block_scores(block, scores), shared["candidates"][:, block])
            elif self._is_restricted:
                is_candidate = as_mask(shared["candidates"][:, block], ceil(count / size))
                scores.masked_fill_(~is_candidate.repeat_interleave(size, dim=-1)[..., :count], -inf)
            store_top_k(scores, shared["chosen"][:, block])

    def _block_scores(self, queries: slice, scores: Tensor) -> Tensor:
        """The highest score in each block of keys. The block with a query's newest key is always a candidate."""
        size = self._config.candidate_block_size
        padded = functional.pad(scores, (0, -scores.shape[-1] % size), value=-inf)
        highest = padded.unflatten(-1, (-1, size)).amax(-1)
        newest = ((positions(queries, scores)[:, None] + 1) // self._ratio - 1) // size
        is_newest = positions(slice(0, highest.shape[-1]), scores) == newest
        result: Tensor = highest.masked_fill(is_newest, inf)
        return result
