"""PEFT's adapter_config.json: what is refused, and each module's rank and scale, with rsLoRA and patterns."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

from pydantic import Field

from arch.base.config import Section, Width
from arch.errors import ArchError
from convert.errors import InputError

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

T = TypeVar("T")

_NAME = re.compile(r"(?P<start>\^?\.\*|\^|)(?P<name>(?:\w|\\?\.)+)\$?")
_COUNTS = r"\{[0-9]*,?[0-9]*\}"
# Backreferences, inline flags, atomic groups and the like, and possessive repeats.
_UNSUPPORTED = re.compile(rf"\\\D|(\\\d|\(\?(?!:|P<|<?[=!]).|(?:[*+?]|{_COUNTS})\+)", re.DOTALL)
# Plain characters to `re`, with which `regex` would begin a fuzzy match or a POSIX class.
_PLAIN_TO_RE = re.compile(rf"\\N\{{|\\.|((?!{_COUNTS})\{{|(?<=\[):)", re.DOTALL)
_MAX_UNROLLED = 1_000_000  # characters in all expressions of a table
# Of this thread's CPU time, so that a busy machine changes nothing. An ordinary match takes some microseconds.
_SECONDS_AT_FIRST = 10.0
_SECONDS_PER_MODULE = 0.005
_TOO_MUCH_WORK = "takes too much work to match"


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


class Scaling:
    """The rank and scale of each module."""

    def __init__(self, config: AdapterConfig, path: Path) -> None:
        self._ranks = PatternTable(config.rank_pattern, config.r, f"{path}: rank_pattern")
        self._alphas = PatternTable(config.alpha_pattern, config.lora_alpha, f"{path}: alpha_pattern")
        self._is_rank_stabilised = config.use_rslora

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = self._ranks.value_for(module)
        return rank, self._alphas.value_for(module) / (math.sqrt(rank) if self._is_rank_stabilised else rank)


@dataclass(frozen=True)
class _Form:
    """The shape of a key that is just a name. Keys of one form are looked up in one dict."""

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
    """`rank_pattern` or `alpha_pattern`: the first key that matches the end of a module's name decides.

    As in PEFT's `get_pattern_key`, a key is a regular expression, whose match starts where the name does or after a
    dot. Most keys are just names, of which there may be one per expert matrix, so those are looked up in an index. The
    others go to the `regex` package, which unlike `re` can give up on one that backtracks without end.
    """

    def __init__(self, table: Mapping[str, T], default: T, where: str) -> None:
        """`where` names the file and the setting in messages."""
        self._keys = list(table)
        self._values = [*table.values(), default]
        self._where = where
        self._seconds_left = _SECONDS_AT_FIRST
        self._room_left = _MAX_UNROLLED
        self._names: dict[_Form, dict[str, int]] = {}
        self._expressions: list[tuple[int, str, Any]] = []
        for number, key in enumerate(table):
            if match := _NAME.fullmatch(key):
                characters = re.findall(r"\\?.", match["name"])
                wildcards = tuple(position for position, each in enumerate(characters) if each == ".")
                form = _Form(match["start"][-2:], len(characters), wildcards)
                self._names.setdefault(form, {}).setdefault(match["name"].replace("\\", ""), number)
            else:
                self._expressions.append((number, _required_text(key), self._compile(key)))

    def value_for(self, path: str) -> T:
        if not self._keys:
            return self._values[0]
        deadline = time.thread_time() + self._seconds_left + _SECONDS_PER_MODULE
        first = min(self._matching_names(path), default=len(self._keys))
        for number, required_text, expression in self._expressions:
            if number < first and required_text in path:
                try:
                    if expression.match(path, timeout=max(0, deadline - time.thread_time())):
                        first = number
                        break
                except (TimeoutError, MemoryError):
                    raise self._refusal(self._keys[number], _TOO_MUCH_WORK) from None
        self._seconds_left = deadline - time.thread_time()
        if self._seconds_left < 0:
            raise self._refusal(self._keys[0], _TOO_MUCH_WORK)
        return self._values[first]

    def _matching_names(self, path: str) -> Iterator[int]:
        for form, numbers in self._names.items():
            if form.length <= len(path) and (spelling := form.spelling(path)) and spelling in numbers:
                yield numbers[spelling]

    def _compile(self, key: str) -> Any:
        import regex  # type: ignore[import-untyped]  # here, since few adapters need it

        try:
            re.compile(key)  # `regex` accepts more than PEFT does
            if token := next(filter(None, _UNSUPPORTED.findall(key)), None):
                raise self._refusal(key, f"uses {token}, which is not supported")
            self._room_left -= _unrolled_size(key)
            if self._room_left < 0:
                raise self._refusal(key, _TOO_MUCH_WORK)
            escaped = _PLAIN_TO_RE.sub(lambda match: f"\\{match[1]}" if match[1] else match[0], key)
            return regex.compile(rf"(.*\.)?({escaped})$", regex.VERSION0)
        except (re.error, regex.error, OverflowError, RecursionError) as error:
            raise self._refusal(key, f"is not valid ({error})") from None

    def _refusal(self, key: str, problem: str) -> InputError:
        return InputError(
            f"{self._where}: the regular expression {key!r:.80} {problem}. Write the modules' names in its place."
        )


def _required_text(key: str) -> str:
    """The plain text that every match starts with. Looking for it spares most matches in a large table."""
    has_alternatives = "|" in re.sub(r"\([^()\[\\]*\)", "", key)
    start = re.match(r"\^?((?:\w|\\\.)*)(?![*?{])", key)
    return start[1].replace("\\", "") if start and not has_alternatives else ""


def _unrolled_size(key: str) -> int:
    """A bound on the compiled size: `regex` copies each required round of a repeat, and has no timeout for that."""
    size, most_of_one_item = len(key), 1
    for repeats_a_group, least in re.findall(r"(\))?(?:\+|\{0*([0-9]{1,9}))", key):
        copies = int(least or 1) + 1
        if repeats_a_group:
            size = min(size * copies, _MAX_UNROLLED + 1)
        else:
            most_of_one_item = max(most_of_one_item, copies)
    return size * most_of_one_item
