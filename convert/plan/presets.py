"""llama-quantize's presets: the type that each gives to each tensor.

The promise is equality with that program, so these rules go by GGUF names, as its own do, and not by roles.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from gguf import GGMLQuantizationType as Type

from arch.base.runtime import Runtime
from arch.runtimes.architectures import runtime_of
from convert.tensor_types import PRESETS, block_size, facts_of

EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")

_UNDER_THREE_BITS = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m")
# What down projections, and attention's values and output, get in any layer.
_RAISED_DOWN = {"q2_k": Type.Q3_K, "q3_k_m": Type.Q4_K, "q3_k_l": Type.Q5_K}
_RAISED_ATTENTION = _RAISED_DOWN | {"iq3_m": Type.Q4_K}
_VALUES = ("attn_v.weight", "attn_qkv.weight", "attn_qkv_gate.weight", "attn_kv_b.weight")


@dataclass(frozen=True)
class Proportions:
    """What the rules ask about a model."""

    runtime: Runtime
    layers: int
    experts: int
    heads_per_kv: int  # in the first layer; 0 if that has no attention

    @classmethod
    def of(cls, architecture: str, keys: Mapping[str, Any]) -> "Proportions":
        def first(key: str) -> int:
            value: Any = keys.get(f"{architecture}.{key}", 0)
            if isinstance(value, list) and value:  # with an entry for each layer
                value = value[0]
            return value if isinstance(value, int) else 0

        heads, kv_heads = first("attention.head_count"), first("attention.head_count_kv")
        runtime = runtime_of(architecture)
        return cls(
            runtime=runtime,
            layers=first("block_count") + (runtime.repeated_layers(first) if runtime.repeated_layers else 0),
            experts=first("expert_count"),
            heads_per_kv=heads // kv_heads if kv_heads else 0,
        )

    @property
    def is_70b(self) -> bool:
        if self.runtime.is_70b_only_if_grouped and self.heads_per_kv <= 1:
            return False
        return self.layers == self.runtime.layers_of_70b


def needs_imatrix(name: str, type_: Type, outtype: str) -> bool:
    is_too_coarse = facts_of(type_).needs_imatrix or (type_ == Type.Q2_K and outtype == "q2_k_s")
    return is_too_coarse and name not in (*EMBEDDINGS, "output.weight")


def is_left_unquantised(name: str, model: Proportions) -> bool:
    pattern = model.runtime.unquantised_pattern
    return bool(pattern and re.search(pattern, name))


def is_q8_0_or_better(name: str, model: Proportions) -> bool:
    pattern = model.runtime.q8_0_pattern
    return bool(pattern and re.search(pattern, name))


def layer_of(name: str) -> int:
    match = re.match(r"blk\.(\d{1,9})\.", name)
    return int(match[1]) if match else -1


class PresetRules:
    """One preset on one model. Some rules count the tensors before, so ask in the order of layer, then name."""

    def __init__(self, preset: str, model: Proportions, names: Collection[str], *, has_imatrix: bool) -> None:
        self._preset = preset
        self._usual = PRESETS[preset]
        self._model = model
        self._has_imatrix = has_imatrix
        self._is_tied = "output.weight" not in names
        self._value_count = sum(name.endswith(_VALUES) for name in names)
        self._values_seen = 0
        self._downs_seen = 0
        self._gates_seen = 0
        self._ups_seen = 0

    def next_type(self, name: str, columns: int) -> Type:
        """The type that the preset wants for the next tensor, whether or not its rows fit that."""
        if is_q8_0_or_better(name, self._model):
            return Type.Q8_0
        if self._preset == "mxfp4_moe":  # b9222 takes any stack of matrices for experts, even latent attention's heads
            return Type.MXFP4 if re.search(r"(_exps|_chexps|attn_[kv]_b)\.weight", name) else Type.Q8_0
        if name == "output.weight" or (self._is_tied and name in EMBEDDINGS):
            return self._head(columns)
        rule = self._under_three_bits if self._preset in _UNDER_THREE_BITS else self._three_bits_or_more
        type_ = self._embedding() if name in EMBEDDINGS else rule(name)
        self._values_seen += name.endswith(_VALUES)
        self._downs_seen += "ffn_down" in name
        self._gates_seen += "ffn_gate" in name
        self._ups_seen += "ffn_up" in name
        return type_ or self._usual

    def _head(self, columns: int) -> Type:
        if columns % block_size(self._usual) or self._model.runtime.has_lean_presets:
            return Type.Q8_0
        return Type.Q5_K if self._preset in (*_UNDER_THREE_BITS, "iq3_xxs") else Type.Q6_K

    def _embedding(self) -> Type | None:
        if self._preset in ("iq2_s", "iq2_m", "iq3_xxs"):
            return Type.IQ3_S
        return Type.Q2_K if self._preset in _UNDER_THREE_BITS else None

    def _under_three_bits(self, name: str) -> Type | None:
        model = self._model
        raised = Type.IQ3_S if self._preset in ("iq2_s", "iq2_m") else Type.Q2_K
        if name.endswith(_VALUES):
            return Type.Q4_K if max(model.heads_per_kv, model.experts) >= 4 else raised
        if name.endswith("attn_k.weight") and model.experts == 8:
            return Type.Q4_K
        if "ffn_down" in name and self._downs_seen < model.layers // 8:
            return raised
        if name.endswith("attn_output.weight"):
            by_preset = {"iq1_s": Type.IQ2_XXS, "iq1_m": Type.IQ2_XXS, "iq2_s": raised, "iq2_m": raised}
            return Type.Q5_K if model.experts == 8 else by_preset.get(self._preset)
        return None

    def _three_bits_or_more(self, name: str) -> Type | None:
        layers = self._model.layers
        if self._model.experts == 8 and name.endswith((*_VALUES, "attn_k.weight")):
            return Type.Q8_0
        if name.endswith(_VALUES):
            type_ = self._value() or self._usual
            return Type.Q5_K if self._model.is_70b and type_ in (Type.Q3_K, Type.Q4_K) else type_
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            return {"iq3_xs": Type.IQ3_XXS, "iq3_xxs": Type.IQ2_S}.get(self._preset)
        if name.endswith("attn_output.weight"):
            return self._attention_output()
        if "ffn_down" in name:
            layer = layer_of(name) if self._model.experts > 1 else self._downs_seen
            return self._lean_down(layer) if self._model.runtime.has_lean_presets else self._down(layer)
        if self._preset == "iq3_xs" and ("ffn_gate" in name or "ffn_up" in name):
            seen = self._ups_seen if "ffn_up" in name else self._gates_seen
            layer = layer_of(name) if self._model.experts > 1 else seen
            return Type.IQ3_XXS if layers // 8 <= layer < 7 * layers // 8 else None
        return None

    def _value(self) -> Type | None:
        is_grouped, index = self._model.heads_per_kv >= 4, self._values_seen
        match self._preset:
            case "q2_k" | "q2_k_s" | "iq3_xxs" | "iq3_xs" | "iq3_s" if is_grouped:
                return Type.Q4_K
            case "iq4_nl" | "iq4_xs" if is_grouped:
                return Type.Q5_K
            case "iq3_xxs" if not self._has_imatrix:
                return Type.IQ3_S
            case "q3_k_m" if index < 2:
                return Type.Q5_K
            case "q4_k_s" if index < 4:
                return Type.Q5_K
            case "q4_k_m" | "q5_k_m" if _is_favoured(index, self._value_count):
                return Type.Q6_K
        return _RAISED_ATTENTION.get(self._preset)

    def _attention_output(self) -> Type | None:
        if self._model.runtime.has_lean_presets:
            return Type.Q4_K if self._preset == "q3_k_l" else None
        if self._model.experts == 8:
            is_exempt = self._preset in ("q2_k_s", "q3_k_l", "q4_0", "q4_1", "q5_0", "q5_1", "q6_k")
            return None if is_exempt else Type.Q5_K
        return Type.IQ3_S if self._preset == "iq3_xxs" else _RAISED_ATTENTION.get(self._preset)

    def _down(self, layer: int) -> Type | None:
        layers = self._model.layers
        is_early, is_favoured = layer < layers // 8, _is_favoured(layer, layers)
        match self._preset:
            case "q2_k_s" | "iq3_m" if is_early:
                return Type.Q4_K
            case "iq3_m" if is_favoured and self._model.experts == 8:
                return Type.Q4_K
            case "iq3_xxs" if not self._has_imatrix:
                return Type.Q4_K if is_early else Type.Q3_K
            case "q3_k_m" if layer < layers // 16:
                return Type.Q5_K
            case "q4_k_s" if is_early:
                return Type.Q5_K
            case "iq4_nl" | "iq4_xs" if is_early and not self._has_imatrix:
                return Type.Q5_K
            case "q4_k_m" | "q5_k_m" if is_favoured:
                return Type.Q6_K
            case "q4_0" | "q5_0" if is_early and self._has_imatrix:
                return Type.Q4_1 if self._preset == "q4_0" else Type.Q5_1
        return _RAISED_DOWN.get(self._preset)

    def _lean_down(self, layer: int) -> Type | None:
        is_first, is_favoured = layer < self._model.layers // 16, _is_favoured(layer, self._model.layers)
        match self._preset:
            case "q3_k_m" if not is_first and not is_favoured:
                return Type.Q3_K
            case "q3_k_l" | "q4_k_s":
                return Type.Q4_K
            case "q4_k_m" if not is_first and is_favoured:
                return Type.Q5_K
        return self._down(layer)


def _is_favoured(index: int, count: int) -> bool:
    """More bits go to the first and last eighth, and to every third between."""
    is_in_the_middle = count // 8 <= index < 7 * count // 8
    return not is_in_the_middle or (index - count // 8) % 3 == 2
