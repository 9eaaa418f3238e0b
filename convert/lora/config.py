"""adapter_config.json."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from arch.config import Section, Width
from arch.errors import ArchError
from convert.errors import InputError
from convert.lora.patterns import PatternTable

Alpha = Annotated[float, Field(allow_inf_nan=False)]

# Settings under which the adapter is more than a fixed change of the weights.
_OTHER_METHODS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
# These initialisations also change the base model.
_RESIDUAL_BASES = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class AdapterConfig(Section):
    peft_type: str = "LORA"
    peft_version: str = ""
    base_model_name_or_path: str = ""
    r: Width = 8
    lora_alpha: Alpha = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, Width] = {}
    alpha_pattern: dict[str, Alpha] = {}
    target_parameters: list[str] = []
    modules_to_save: list[str] = []
    ensure_weight_tying: bool = False
    init_lora_weights: bool | str = True

    @property
    def transposes_experts(self) -> bool:
        """Before 0.19, PEFT took every 3-D parameter for [experts, in, out]."""
        version = re.match(r"0\.(\d{1,4})", self.peft_version)
        return not self.peft_version or bool(version and int(version[1]) < 19)


class Scaling:
    """The rank and scale of each module."""

    def __init__(self, config: AdapterConfig, path: Path) -> None:
        self._ranks = PatternTable(config.rank_pattern, config.r, f"{path}: rank_pattern")
        self._alphas = PatternTable(config.alpha_pattern, config.lora_alpha, f"{path}: alpha_pattern")
        self._is_rank_stabilised = config.use_rslora

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = self._ranks.value_for(module)
        return rank, self._alphas.value_for(module) / (math.sqrt(rank) if self._is_rank_stabilised else rank)


def parse_adapter_config(document: Mapping[str, Any], path: Path) -> AdapterConfig:
    try:
        config = AdapterConfig.parse(document)
    except ArchError as error:
        raise InputError(str(error).replace("config.json", str(path), 1)) from None
    merge_in_peft = "Merge it with PEFT, and convert the result."
    if config.peft_type.upper() != "LORA":
        raise InputError(f"{path}: peft_type is {config.peft_type:.40}, and only LORA is read. {merge_in_peft}")
    for key in _OTHER_METHODS:
        if document.get(key):
            raise InputError(f"{path}: {key} is not supported. {merge_in_peft}")
    if str(config.init_lora_weights).lower().startswith(_RESIDUAL_BASES):
        raise InputError(
            f"{path}: init_lora_weights is {config.init_lora_weights}, which changes the base model too. "
            "Save the adapter with path_initial_model_for_weight_conversion, or merge it with PEFT."
        )
    return config
