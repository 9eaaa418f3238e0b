"""adapter_config.json."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

from pydantic import Field

from arch.base.config import Section, Width
from arch.errors import ArchError
from convert.errors import InputError
from convert.lora.expressions import Budget, Expression, ExpressionError

# `rank_pattern` and `alpha_pattern`: the first key that matches the end of a module's name decides.
#
# As in PEFT, a key is a regular expression, and its match starts where the name does or after a dot. Most keys are just
# names, of which there may be one per expert matrix, so those are looked up in an index.

T = TypeVar("T")

_NAME = re.compile(r"(?P<start>\^?\.\*|\^|)(?P<name>(?:\w|\\?\.)+)\$?")
_WORK_AT_FIRST = 100_000_000
_WORK_PER_MODULE = 5_000


@dataclass(frozen=True)
class _Form:
    """What the keys in one part of the index share."""

    start: str  # "^", ".*" or nothing
    length: int
    wildcards: tuple[int, ...]  # a dot without a backslash matches any character

    def spelling(self, path: str) -> str | None:
        """The key of this form that would match."""
        first = len(path) - self.length
        may_start_here = self.start == ".*" or (not self.start and path[first - 1] == ".")
        if first and not may_start_here:
            return None
        characters = list(path[first:])
        for position in self.wildcards:
            characters[position] = "."
        return "".join(characters)


class PatternTable(Generic[T]):
    def __init__(self, table: Mapping[str, T], default: T, where: str) -> None:
        """`where` names the file and the setting in messages."""
        self._keys, self._values, self._where = list(table), [*table.values(), default], where
        self._budget = Budget(_WORK_AT_FIRST)
        self._names: dict[_Form, dict[str, int]] = {}
        self._expressions: list[tuple[int, Expression]] = []
        for number, key in enumerate(table):
            if match := _NAME.fullmatch(key):
                characters = re.findall(r"\\?.", match["name"])
                wildcards = tuple(position for position, each in enumerate(characters) if each == ".")
                form = _Form(match["start"][-2:], len(characters), wildcards)
                self._names.setdefault(form, {}).setdefault(match["name"].replace("\\", ""), number)
            else:
                with self._blaming(number):
                    self._expressions.append((number, Expression(key, self._budget)))

    def value_for(self, path: str) -> T:
        first = min(self._matching_names(path), default=len(self._keys))
        with self._blaming(0):
            self._budget.spend(len(self._expressions) + 10 * len(self._names) - _WORK_PER_MODULE)
        for number, expression in self._expressions:
            if number < first and expression.required_text in path:
                starts = {0, *(dot.end() for dot in re.finditer(r"\.", path))}
                with self._blaming(number):
                    if expression.matches_to_the_end(path, starts):
                        return self._values[number]
        return self._values[first]

    def _matching_names(self, path: str) -> Iterator[int]:
        for form, numbers in self._names.items():
            if form.length <= len(path) and (spelling := form.spelling(path)) and spelling in numbers:
                yield numbers[spelling]

    @contextmanager
    def _blaming(self, number: int) -> Iterator[None]:
        try:
            yield
        except ExpressionError as error:
            raise InputError(
                f"{self._where}: the regular expression {self._keys[number]!r:.80} {error}. "
                "Write the modules' names in its place."
            ) from None


# adapter_config.json.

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
