"""How much KL divergence each tensor's relative error causes: as calibration measured it, or else a guess."""

import re
from collections.abc import Mapping, Sequence
from statistics import median

from convert.plan.presets import layer_of

# A matrix's relative error is about that of its output, whatever its size, so one figure serves each kind. These are
# for all layers together, rounded from what calibration finds in small models. The first pattern that fits decides.
_BY_KIND = {
    r"attn_(v|v_b|qkv\w*|kv\w*)\.": 14.0,
    r"ffn_down": 5.0,
    r"ffn_up": 4.0,
    r"": 2.5,
}
_HEAD, _EMBEDDING = 5.0, 1.0
_FIRST_LAYER, _LAST_MLPS = 2.0, (6.0, 2.0)  # factors; those of the MLPs count from the last layer back
_TRUST = 2 / 3  # in a measurement, beside the guess. A few tokens can sway it, and gradients miss flips of experts
_CAUTION = 4.0  # for a tensor that has no gradient where others do, such as one that only picks what to attend to


def sensitivities_of(names: Sequence[str], measured: Mapping[str, float]) -> dict[str, float]:
    layers = 1 + max(map(layer_of, names), default=0)
    is_tied = "output.weight" not in names
    guessed = {name: _guess(name, layers, is_tied=is_tied) for name in names}
    ratios = [measured[name] / guess for name, guess in guessed.items() if name in measured]
    if not ratios:
        return guessed
    scale = median(ratios)
    sensitivities = {}
    for name, guess in guessed.items():
        if name in measured:
            sensitivities[name] = measured[name] ** _TRUST * (scale * guess) ** (1 - _TRUST)
        else:
            sensitivities[name] = _CAUTION * scale * guess
    return sensitivities


def _guess(name: str, layers: int, *, is_tied: bool) -> float:
    layer = layer_of(name)
    if name == "token_embd.weight":
        return _EMBEDDING + _HEAD * is_tied
    if layer < 0:
        return _HEAD if name == "output.weight" else _EMBEDDING
    guess = next(total for pattern, total in _BY_KIND.items() if re.search(pattern, name)) / layers
    layers_after = layers - 1 - layer
    if "ffn_" in name and layers_after < len(_LAST_MLPS):
        return guess * _LAST_MLPS[layers_after]
    return guess * _FIRST_LAYER if layer == 0 else guess
