"""The names of routed experts' tensors, in every layout and without knowing the family."""

import re
from dataclasses import dataclass

_NUMBERED_PROJECTIONS = {"w1": "gate", "w3": "up", "w2": "down"}
_GRANITE_PROJECTIONS = {"input_linear": "gate_up", "output_linear": "down"}
# Model types, which need not be supported ones.
_NUMBERED_MODELS = (
    "deepseek_v4",
    "deepseek_v41",
    "mixtral",
    "minimax",
    "minimax_m2",
    "kimi_linear",
    "lfm2_moe",
    "phimoe",
)
_GRANITE_MODELS = ("granitemoe", "granitemoeshared", "granitemoehybrid")
# Prefixes of model types.
_FUSED_ONLY_MODELS = ("granitemoe", "mistral4", "gemma4")
_TRANSPOSED_MODELS = ("gpt_oss", "llama4", "dbrx")
_UNGATED_MODELS = ("nemotron_h",)
_WEIGHT_SUFFIXES = (
    "",
    "_scale",
    "_scale_inv",
    "_scale_2",
    "_global_scale",
    "_packed",
    "_shape",
    "_zero_point",
    "_g_idx",
)

_ONE_EXPERT = re.compile(r"(.*)\.experts\.(\d{1,6})\.(?:(gate|up|down)_proj|(w[123]))\.(\w+)")
_ALL_EXPERTS = re.compile(r"(.*)\.(?:experts|switch_mlp)\.(gate_up|gate|up|down)_proj(?:\.(\w+)|(\w*))")
_GRANITE = re.compile(r"(.*\.block_sparse_moe)\.(input_linear|output_linear)\.(\w+)")


@dataclass(frozen=True)
class ExpertName:
    block: str  # such as model.layers.3.mlp
    number: int | None  # None for a tensor of all experts
    projection: str  # gate, up, down or gate_up
    parameter: str = "weight"  # or weight_scale_inv, bias, ...

    @property
    def layer(self) -> str:
        """The layer's prefix, which is the same under each name that a family's block goes by."""
        return self.block if self.block.rpartition(".")[2].isdigit() else self.block.rpartition(".")[0]

    def spelled(self, *, numbered: bool = False, granite: bool = False) -> str:
        """The tensor's name. `numbered` is Mixtral's w1, w2 and w3; `granite` is its input_linear and output_linear."""
        if self.number is not None:
            module = _key_of(_NUMBERED_PROJECTIONS, self.projection) if numbered else f"{self.projection}_proj"
            return f"{self.block}.experts.{self.number}.{module}.{self.parameter}"
        if granite:
            return f"{self.block}.{_key_of(_GRANITE_PROJECTIONS, self.projection)}.{self.parameter}"
        suffix = self.parameter.removeprefix("weight") if self.parameter.startswith("weight") else f"_{self.parameter}"
        return f"{self.block}.experts.{self.projection}_proj{suffix}"


def saved_name(name: ExpertName, model_type: str, *, is_fused: bool) -> str:
    """The spelling under which transformers loads this tensor for a model_type."""
    if model_type in _GRANITE_MODELS:
        return name.spelled(granite=is_fused)
    return name.spelled(numbered=model_type in _NUMBERED_MODELS or name.block.endswith("_moe"))


def loads_only_fused(model_type: str) -> bool:
    """Whether transformers lacks a rule to fuse this model_type's experts as it loads them."""
    return model_type.startswith(_FUSED_ONLY_MODELS)


def holds_stacks_transposed(model_type: str) -> bool:
    """Whether transformers wants some of this model_type's stacked matrices as [in, out]."""
    return model_type.startswith(_TRANSPOSED_MODELS)


def projections_of(model_type: str) -> tuple[str, ...]:
    """The projections that each expert has."""
    return ("up", "down") if model_type.startswith(_UNGATED_MODELS) else ("gate", "up", "down")


def parse_expert_name(name: str) -> ExpertName | None:
    if match := _ONE_EXPERT.fullmatch(name):
        block, number, projection, numbered, parameter = match.groups()
        return ExpertName(block, int(number), projection or _NUMBERED_PROJECTIONS[numbered], parameter)
    if match := _ALL_EXPERTS.fullmatch(name):
        block, projection, parameter, suffix = match.groups()
        if not parameter:
            parameter = f"weight{suffix}" if suffix in _WEIGHT_SUFFIXES else suffix.removeprefix("_")
        return ExpertName(block, None, projection, parameter)
    if match := _GRANITE.fullmatch(name):
        block, module, parameter = match.groups()
        return ExpertName(block, None, _GRANITE_PROJECTIONS[module], parameter)
    return None


def interleaved_blocks(names: list[ExpertName]) -> set[str]:
    """gpt-oss alternates gate and up, and stores matrices transposed. Its fused biases give it away."""
    return {name.block for name in names if (name.projection, name.parameter) == ("gate_up", "bias")}


def is_interleaved_transposed(name: str) -> bool:
    """Whether this stack of interleaved experts is [in, out], as all are but the quantised ones."""
    return not name.endswith("_blocks")


def _key_of(table: dict[str, str], value: str) -> str:
    return next(key for key in table if table[key] == value)
