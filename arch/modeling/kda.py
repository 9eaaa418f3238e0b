"""The recurrence of Kimi delta attention (KDA), computed for a span of tokens at a time.

For each token, a head's state decays by channel, is corrected so that the key recalls more of the value, and is read:

    state = exp(log_decay)[:, None] * state
    state = state + outer(key, beta * (value - key @ state))
    output = query @ state

transformers' form holds a decay for each channel and each pair of tokens in a span, which with 96 heads of 128 channels
is 3 MB for each token, several times over.
"""

import torch
from torch import Tensor

SPAN = 64  # a power of two


def delta_rule(queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor) -> Tensor:
    """All are [chunks, tokens, heads, size], as is the result. The size of `betas` is 1."""
    length = queries.shape[1]
    queries, keys, values, log_decays, betas = map(_in_spans, (queries, keys, values, log_decays, betas))
    totals = log_decays.cumsum(-2)  # since the start of the span
    query_key, key_key = _decayed_products(torch.stack([queries, keys * betas]), keys, totals)
    # A token's correction depends on those before it in the span, which makes a triangular system.
    identity = torch.eye(SPAN, device=keys.device)
    solver = torch.linalg.solve_triangular(key_key, identity, upper=False, unitriangular=True)
    since_start, until_end = totals.exp(), (totals[..., -1:, :] - totals).exp()
    # u and w are the WY representation of a span, as the paper names them.
    spans = zip(
        solver @ (values * betas),
        solver @ (keys * betas * since_start),
        queries * since_start,
        query_key,
        keys * until_end,
        since_start[..., -1, :, None],
        strict=True,
    )
    state = keys.new_zeros(*keys.shape[1:3], keys.shape[-1], values.shape[-1])
    outputs = []
    for u, w, decayed_queries, scores, decayed_keys, decay in spans:
        corrections = u - w @ state
        outputs.append(decayed_queries @ state + scores @ corrections)
        state = decay * state + decayed_keys.mT @ corrections
    return torch.cat(outputs, dim=2)[:, :, :length].transpose(1, 2)


def _in_spans(values: Tensor) -> Tensor:
    """As [spans, chunks, heads, tokens, size]. Zeros fill up the last span."""
    padded = torch.nn.functional.pad(values, (0, 0, 0, 0, 0, -values.shape[1] % SPAN))
    spans: Tensor = padded.unflatten(1, (-1, SPAN))
    return spans.permute(1, 0, 3, 2, 4).contiguous()


def _decayed_products(later: Tensor, earlier: Tensor, totals: Tensor) -> Tensor:
    """At [i, j], the sum over channels of later[i] * earlier[j] * exp(totals[i] - totals[j]), or 0 if j > i.

    exp(-totals[j]) alone would overflow. But between the two halves of the tokens, the decay is the product of that up
    to the middle and that from the middle on, and neither exceeds 1. Each half is then divided in the same way.
    """
    if totals.shape[-2] == 1:
        return (later * earlier).sum(-1, keepdim=True)
    later, earlier, totals = (each.unflatten(-2, (2, -1)) for each in (later, earlier, totals))
    within_first, within_second = _decayed_products(later, earlier, totals).unbind(-3)
    first, second = totals.unbind(-3)
    middle = first[..., -1:, :]
    across = (later.select(-3, 1) * (second - middle).exp()) @ (earlier.select(-3, 0) * (middle - first).exp()).mT
    upper = torch.cat([within_first, torch.zeros_like(across)], dim=-1)
    return torch.cat([upper, torch.cat([across, within_second], dim=-1)], dim=-2)
