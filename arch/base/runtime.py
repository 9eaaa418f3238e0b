"""What llama.cpp, llama-quantize and Ollama do with one GGUF architecture."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from arch.base.memory import Memory
from arch.base.output import Metadata, Remark

_Family = Any  # arch.base.family builds on this module


@dataclass(frozen=True)
class Description:
    """What is known of a model before its weights are read."""

    architecture: str
    keys: Metadata  # the architecture's, with their prefix
    tokenizer: Metadata


@dataclass(frozen=True)
class Renderer:
    """A chat format that is built into Ollama, with a parser of the same name."""

    name: str
    template_marks: tuple[str, ...]  # a chat template that holds all of these is in this format
    prompt: Callable[[Any], str]  # what it makes of pairs of role and content


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """The facts about one GGUF architecture. No default promises anything, and None means that nobody has checked."""

    # Older runtimes.
    in_b9222: bool | None = None
    # "proven": Ollama 0.24 gave transformers' greedy tokens. "absent": it does not load our file.
    in_ollama: Literal["proven", "absent"] | None = None
    # The family that older runtimes get in place of the given one.
    older_family: Callable[[_Family], _Family] | None = None
    # Whatever sliding_window_pattern says, it gives full attention to the last of every so many layers.
    b9222_window_period: int | None = None
    for_ollama: Callable[[_Family, Description], tuple[Description, list[Remark]]] | None = None
    is_ollama_dialect: bool = False  # which llama.cpp does not load
    ollama_renderer: Renderer | None = None

    # llama.cpp applies an adapter to the modules that the parts list, with or without the output head.
    adapters: Literal["with_head", "without_head"] | None = None

    memory: type[Memory] = Memory  # what llama.cpp allocates beside the weights

    # llama-quantize. The patterns are searched for in tensors' names.
    unquantised_pattern: str | None = None
    q8_0_pattern: str | None = None
    layers_of_70b: int | None = None  # at this depth, attention's values get more bits
    # How many more layers run than are stored, given a reader of the file's integers. Rules by depth count them too.
    repeated_layers: Callable[[Callable[[str], int]], int] | None = None
    is_70b_only_if_grouped: bool = False
    # Falcon's presets give fewer bits to down projections and attention's output, and more to the head.
    has_lean_presets: bool = False

    # What a sound file holds. Keys lack their prefix.
    needed_keys: tuple[str, ...] = ()  # beyond those that its tensors imply
    unread_keys: tuple[str, ...] = ()  # other converters may give these any value
    reads_gating: bool = False  # so a routing bias needs expert_gating_func to say sigmoid
    lacks_norms: bool = False  # there is no attn_norm and no output_norm
    final_norm: str | None = None  # its name, if that is not output_norm
    lacks_gates: bool = False  # MLPs and experts have only up and down
    fuses_shared_gate: bool = False  # ffn_up_shexp holds the gate too
    has_one_mixer: bool = False  # a layer has attention, a recurrence or an MLP, and not two of them
    values_from_keys: bool = False  # the layers with full attention may all lack attn_v
    varying_tensors: tuple[str, ...] = ()  # parts of the names of tensors that only some layers have
    own_scales: tuple[str, ...] = ()  # `.scale` tensors that are weights, and no by-product of quantising
    passes_key: str | None = None  # block_count is so many times the layers that are stored
    router_input_keys: tuple[str, ...] = ()  # their sum is the width that a router sees, if not the hidden size
    has_f16_activation: bool = False  # so even an F32 file's logits are rounded

    def of_derived_architecture(self) -> "Runtime":
        """The facts that follow from a family's parts, and so hold under another architecture's name too."""
        return Runtime(
            lacks_norms=self.lacks_norms,
            lacks_gates=self.lacks_gates,
            fuses_shared_gate=self.fuses_shared_gate,
            has_one_mixer=self.has_one_mixer,
            values_from_keys=self.values_from_keys,
            varying_tensors=self.varying_tensors,
        )
