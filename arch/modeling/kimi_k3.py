"""Kimi K3 and K3.1. In llama.cpp, see `kimi-k3.cpp` and `kimi-k31.cpp`."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from arch.families.kimi import KimiK3Config, KimiK31Config
from arch.modeling.attention import empty_indices, index_scores, store_top_k
from arch.modeling.common import CausalModel, Decoder, GgufKeys, linear, parameter
from arch.modeling.kda import delta_rule
from arch.modeling.mla import LatentAttention
from arch.modeling.moe import Activation, Experts, Mlp, deepseek_router

_L2_EPSILON = 1e-6


def build(config: KimiK3Config, keys: GgufKeys) -> CausalModel:
    return CausalModel(KimiDecoder(config, keys))


class KimiDecoder(Decoder):
    def __init__(self, config: KimiK3Config, keys: GgufKeys) -> None:
        super().__init__(config, (Layer(config, keys, index) for index in range(config.num_hidden_layers)))
        self.output_attn_res_proj, self.output_attn_res_norm = _residual_query(config)

    def forward(self, ids: Tensor) -> Tensor:
        """The finished blocks are gathered here, so that a layer hands on only the sum of the block under way."""
        hidden = self.embed_tokens(ids)
        blocks: list[Tensor] = []
        for layer in self.layers:
            entering, hidden = hidden, layer(hidden, blocks)
            if layer.is_block_boundary:
                blocks = [*blocks, entering]
        result: Tensor = self.norm(_mixed([*blocks, hidden], self.output_attn_res_proj, self.output_attn_res_norm))
        return result


class Layer(nn.Module):
    def __init__(self, config: KimiK3Config, keys: GgufKeys, index: int) -> None:
        super().__init__()
        hidden, block_size = config.hidden_size, config.attn_res_block_size
        self.is_block_boundary = block_size is not None and index % block_size == 0
        self.self_attention_res_proj, self.self_attention_res_norm = _residual_query(config)
        self.input_layernorm = nn.RMSNorm(hidden, config.rms_norm_eps)
        is_linear = index in config.linear_layers
        self.self_attn = DeltaAttention(config, keys) if is_linear else _latent_attention(config, keys)
        self.mlp_res_proj, self.mlp_res_norm = _residual_query(config)
        self.post_attention_layernorm = nn.RMSNorm(hidden, config.rms_norm_eps)
        situ = partial(_situ, keys["activation.situ_beta"], keys["activation.situ_linear_beta"])
        is_dense = index in config.dense_layers
        self.block_sparse_moe = Mlp(hidden, config.dense_width, situ) if is_dense else LatentMoe(config, situ)

    def forward(self, hidden: Tensor, blocks: list[Tensor]) -> Tensor:
        mixed = _mixed([*blocks, hidden], self.self_attention_res_proj, self.self_attention_res_norm)
        attended = self.self_attn(self.input_layernorm(mixed))
        if self.is_block_boundary:
            blocks, hidden = [*blocks, hidden], attended
        else:
            hidden = hidden + attended
        mixed = _mixed([*blocks, hidden], self.mlp_res_proj, self.mlp_res_norm)
        result: Tensor = hidden + self.block_sparse_moe(self.post_attention_layernorm(mixed))
        return result


def _residual_query(config: KimiK3Config) -> tuple[nn.Linear | None, nn.RMSNorm | None]:
    if not config.attn_res_block_size:
        return None, None
    return linear(config.hidden_size, 1), nn.RMSNorm(config.hidden_size, config.rms_norm_eps)


def _mixed(states: Sequence[Tensor], query: nn.Linear | None, norm: nn.RMSNorm | None) -> Tensor:
    """Attention residuals (AttnRes): a softmax mix of the states, by their scores against a learnt query."""
    if query is None or norm is None:
        return states[-1]
    shares = torch.stack([(norm(state) * query.weight).sum(-1, keepdim=True) for state in states]).softmax(0)
    result = shares[0] * states[0]
    for share, state in zip(shares[1:], states[1:], strict=True):
        result = result.addcmul(share, state)
    return result


def _situ(beta: float, linear_beta: float, gate: Tensor, up: Tensor) -> Tensor:
    """SwiGLU with soft limits on both factors."""
    if linear_beta:
        up = linear_beta * torch.tanh(up / linear_beta)
    return beta * torch.tanh(gate / beta) * gate.sigmoid() * up


class LatentMoe(nn.Module):
    """The routed experts may work in a narrower space than the router and the shared experts."""

    def __init__(self, config: KimiK3Config, activation: Activation) -> None:
        super().__init__()
        hidden, routed = config.hidden_size, config.routed_experts()
        self.gate = deepseek_router(config, config.moe_router_activation_func)
        latent, has_norm = routed.latent, config.latent_moe_use_norm
        self.routed_expert_down_proj = linear(hidden, latent) if latent else nn.Identity()
        self.experts = Experts(routed.count, routed.input_size, routed.width, activation)
        self.routed_expert_norm = nn.RMSNorm(latent, config.rms_norm_eps) if latent and has_norm else nn.Identity()
        self.routed_expert_up_proj = linear(latent, hidden) if latent else nn.Identity()
        self.shared_experts = Mlp(hidden, config.shared_width, activation) if config.shared_width else None

    def forward(self, hidden: Tensor) -> Tensor:
        routed = self.experts(self.routed_expert_down_proj(hidden), *self.gate(hidden))
        result: Tensor = self.routed_expert_up_proj(self.routed_expert_norm(routed))
        return result if self.shared_experts is None else result + self.shared_experts(hidden)


class DeltaAttention(nn.Module):
    """KDA with a full-rank output gate."""

    def __init__(self, config: KimiK3Config, keys: GgufKeys) -> None:
        super().__init__()
        hidden, heads, size = config.hidden_size, config.num_attention_heads, keys["kda.head_dim"]
        width = heads * size
        self._head_shape = (heads, size)
        self._lower_bound = config.linear_attn_config.gate_lower_bound
        self.q_proj, self.k_proj, self.v_proj, self.g_proj = (linear(hidden, width) for _ in range(4))
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (
            nn.Conv1d(width, width, keys["ssm.conv_kernel"], groups=width, bias=False) for _ in range(3)
        )
        self.f_a_proj, self.f_b_proj = linear(hidden, size), linear(size, width)
        self.A_log, self.dt_bias = parameter(heads), parameter(width)
        self.b_proj = linear(hidden, heads)
        self.o_norm = nn.RMSNorm(size, config.rms_norm_eps)
        self.o_proj = linear(width, hidden)

    def forward(self, hidden: Tensor) -> Tensor:
        queries = _l2_normalised(self._convolved(self.q_proj(hidden), self.q_conv1d)) * self._head_shape[1] ** -0.5
        keys = _l2_normalised(self._convolved(self.k_proj(hidden), self.k_conv1d))
        values = self._convolved(self.v_proj(hidden), self.v_conv1d)
        read = delta_rule(queries, keys, values, self._log_decays(hidden), self.b_proj(hidden).sigmoid()[..., None])
        result: Tensor = self.o_proj(self.o_norm(read).flatten(-2) * self.g_proj(hidden).sigmoid())
        return result

    def _convolved(self, values: Tensor, convolution: nn.Conv1d) -> Tensor:
        padded = functional.pad(values.mT, (convolution.kernel_size[0] - 1, 0))
        by_head: Tensor = functional.silu(convolution(padded)).mT.contiguous().unflatten(-1, self._head_shape)
        return by_head

    def _log_decays(self, hidden: Tensor) -> Tensor:
        gates = (self.f_b_proj(self.f_a_proj(hidden)) + self.dt_bias).unflatten(-1, self._head_shape)
        rates = self.A_log.exp()[:, None]
        if self._lower_bound is None:
            return -rates * functional.softplus(gates)
        return self._lower_bound * torch.sigmoid(rates * gates)


def _l2_normalised(values: Tensor) -> Tensor:
    return values * torch.rsqrt(values.square().sum(-1, keepdim=True) + _L2_EPSILON)


def _latent_attention(config: KimiK3Config, keys: GgufKeys) -> LatentAttention:
    """MLA without positions. What would be rotated is only shared by the heads."""
    indexer = Indexer(config, keys) if isinstance(config, KimiK31Config) else None
    return LatentAttention(config, indexer=indexer, is_gated=config.mla_use_output_gate)


class Indexer(nn.Module):
    def __init__(self, config: KimiK31Config, keys: GgufKeys) -> None:
        super().__init__()
        hidden, heads, size = config.hidden_size, config.index_n_heads, config.index_head_dim
        self._heads = heads
        self._top_k = config.index_topk
        self.wq_b = linear(config.q_lora_rank or 0, heads * size)
        self.wk = linear(hidden, size)
        self.k_norm = nn.LayerNorm(size, keys["attention.layer_norm_epsilon"])
        self.weights_proj = linear(hidden, heads)

    @torch.no_grad()
    def forward(self, hidden: Tensor, query_inputs: Tensor) -> Tensor:
        """The tokens that each query attends to. Early queries are also given some that they may not see."""
        queries = self.wq_b(query_inputs).unflatten(-1, (self._heads, -1))
        chosen = empty_indices(hidden, min(self._top_k, hidden.shape[1]))
        for block, scores in index_scores(queries, self.k_norm(self.wk(hidden)), self.weights_proj(hidden)):
            store_top_k(scores, chosen[:, block])
        return chosen
