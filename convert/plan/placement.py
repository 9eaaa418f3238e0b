"""--vram and --ram: what goes where when llama-server runs a model, and the flags that put it there.

This is llama.cpp's GPU offloading. GPUs take whole layers in order, and the last one also takes the output head.
Where RAM is given too, it holds the embedding, and the routed experts of as many of the first layers as it must.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from arch.drafts import GGUF_ARCHITECTURES as DRAFTS
from arch.parts.ngrams import TABLE
from arch.projectors import is_projector
from arch.runtimes.architectures import WITHOUT_FLASH_ATTENTION, runtime_of
from convert.containers.gguf_model import ModelFiles
from convert.model.model import Model
from convert.plan.presets import EMBEDDINGS, layer_of
from convert.remarks import Remarks
from convert.specs import MachineSpec
from convert.units import format_size

_MIB = 2**20
_DEFAULT_CONTEXT = 8192
LARGEST_LOADED_TABLE = 4 * 2**30  # llama.cpp reads the rows of a larger one from the disk
_ROUTED = re.compile(r"\.ffn_(up|down|gate|gate_up)_(ch)?exps")  # what --n-cpu-moe moves
# For the driver and a desktop, and for the system and the server itself: bytes, and one part in so many.
_GPU_RESERVE, _RAM_RESERVE = (512 * _MIB, 32), (256 * _MIB, 16)
_PROJECTOR_FACTOR = 1.5  # for its own compute buffer
_AMPLE_BITS = 9  # for each weight; Q8_0 has 8.5
_CHECKPOINTS = 4
_MOST_PROMPT_CACHE = 8192  # MiB, which is llama-server's default


class Tensor(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def size(self) -> int: ...


@dataclass
class MemoryUse:
    """One GPU, or the RAM. All figures are bytes."""

    name: str
    size: int
    reserve: int
    compute_buffer: int
    weights: int = 0  # other than those of routed experts
    experts: int = 0
    cache: int = 0
    state: int = 0
    checkpoints: int = 0
    projector: int = 0

    @property
    def free(self) -> int:
        taken = self.weights + self.experts + self.cache + self.state + self.checkpoints + self.projector
        return self.size - self.reserve - self.compute_buffer - taken


@dataclass(frozen=True)
class Placement:
    context: int
    fits: bool
    memories: tuple[MemoryUse, ...]  # the GPUs, and then the RAM
    on_disk: int  # bytes of a lookup table
    flags: tuple[str, ...]  # of llama-server


def is_routed(name: str) -> bool:
    return bool(_ROUTED.search(name))


def needs_gpu(name: str, *, is_tied: bool) -> bool:
    """Where GPUs and RAM share a model. A tied embedding is in both, since it is the head too."""
    return not is_routed(name) and name != TABLE and (is_tied or name not in EMBEDDINGS)


def runs_by_itself(keys: Mapping[str, Any], tensors: Iterable[str]) -> bool:
    """Unlike a vocabulary, a projector, an adapter or a draft."""
    is_companion = is_projector(keys) or keys.get("general.architecture") in DRAFTS
    return keys.get("general.type", "model") == "model" and not is_companion and 0 in map(layer_of, tensors)


def note_needless_bits(machine: MachineSpec, size: int, weight_count: int, remarks: Remarks) -> None:
    is_in_ram = machine.vram and machine.ram and size > sum(each.in_bytes() for each in machine.vram)
    if is_in_ram and 8 * size > _AMPLE_BITS * weight_count:
        remarks.note(
            "this machine has room for more bits than anyone will notice, but what lies in RAM runs slowly; less "
            "--ram, or --vram alone, gives a smaller and faster model"
        )


def completed(machine: MachineSpec, own_keys: Mapping[str, Any], projector_size: int, remarks: Remarks) -> MachineSpec:
    """For one model. The default context is never longer than the model's, nor than the file is exact for."""
    machine = replace(machine, projector=int(_PROJECTOR_FACTOR * projector_size))
    longest = own_keys.get("context_length")
    limits = [longest] if isinstance(longest, int) and longest > 0 else []
    if machine.ctx_size:
        if limits and machine.ctx_size > limits[0]:
            remarks.note(f"--ctx-size {machine.ctx_size} is more than the {longest:,} tokens that the model is for")
        return machine
    if "--ctx-size" in remarks.run_flags:
        limits.append(int(remarks.run_flags[remarks.run_flags.index("--ctx-size") + 1]))
    context = min([_DEFAULT_CONTEXT, *limits])
    remarks.note(f"there is room for a context of {context:,} tokens; --ctx-size asks for another")
    return replace(machine, ctx_size=context)


def shortfall(placement: Placement) -> tuple[str, list[str]]:
    """For one that does not fit: what is lacking, and what would help."""
    full, names = min(placement.memories, key=lambda each: each.free), [each.name for each in placement.memories]
    others = full.size - full.free - full.weights - full.experts
    lack = (
        f"{full.name} is short of {format_size(-full.free)} after {format_size(others)} for cache, buffers and reserve"
    )
    if "RAM" not in names:
        return lack, ["lower --ctx-size", "add --ram"]
    return lack, ["lower --ctx-size", "give more --ram" if full.name == "RAM" else "give --ram alone"]


class Placer:
    """For one choice of types."""

    def __init__(self, machine: MachineSpec, model: Model | ModelFiles, tensors: Sequence[Tensor]) -> None:
        assert machine.ctx_size
        self._machine, self._context = machine, machine.ctx_size
        self._memory = memory = runtime_of(model.architecture).memory(model.own_keys)
        self._flash_attention = "off" if model.architecture in WITHOUT_FLASH_ATTENTION else "on"
        self._is_shared = bool(machine.vram and machine.ram)
        head = memory.stored_layers  # which llama.cpp places as one more layer
        self._weights, self._experts, self._largest_stack = ([0] * (head + 1) for _ in range(3))
        self._embeddings = self._on_disk = 0
        is_tied = all(tensor.name != "output.weight" for tensor in tensors)
        for tensor in tensors:
            layer = layer_of(tensor.name) if 0 <= layer_of(tensor.name) < head else head
            if tensor.name == TABLE and tensor.size > LARGEST_LOADED_TABLE:
                self._on_disk += tensor.size
            elif tensor.name in EMBEDDINGS and self._is_shared:
                self._embeddings += tensor.size
                self._weights[head] += tensor.size * needs_gpu(tensor.name, is_tied=is_tied)
            elif is_routed(tensor.name):
                self._experts[layer] += tensor.size
                self._largest_stack[layer] = max(self._largest_stack[layer], tensor.size)
            else:
                self._weights[layer] += tensor.size
        vocabulary = max((each.shape[0] for each in tensors if each.name == "token_embd.weight"), default=0)
        self._compute_buffer = memory.compute_buffer(self._context, vocabulary)
        idle = [0] * (head + 1 - len(memory.layers))  # MTP layers do not run
        self._caches = [memory.cache(layer, self._context) for layer in memory.layers] + idle
        self._states = [memory.state(layer) for layer in memory.layers] + idle
        self._checkpoints = _CHECKPOINTS * memory.checkpoint(self._context)

    def place(self) -> Placement:
        """With as many experts on the GPUs as those hold."""
        for in_ram in range(len(self._weights) if self._is_shared else 1):
            memories, layer_counts = self._spread(in_ram)
            if all(each.free >= 0 for each in memories[: len(layer_counts)]):
                break
        fits = all(each.free >= 0 for each in memories)
        flags = self._flags(memories, layer_counts, in_ram)
        return Placement(self._context, fits, tuple(memories), self._on_disk, flags)

    def room(self) -> tuple[int, int]:
        """The bytes to spare, or lacking: in all, and on the GPUs for what cannot go to the RAM."""
        in_all = _to_spare(self.place().memories)
        if not self._is_shared:
            return in_all, max(0, in_all)
        return in_all, _to_spare(self._spread(len(self._weights) - 1)[0][:-1])

    def _spread(self, in_ram: int) -> tuple[list[MemoryUse], list[int]]:
        """With the experts of so many layers in the RAM: the memories, and how many layers each of them runs."""
        machine, sizes = self._machine, [each.in_bytes() for each in self._machine.vram]
        names = [f"GPU {number + 1}" for number in range(len(sizes))] if len(sizes) > 1 else ["GPU"] * len(sizes)
        memories = [self._empty(name, size, _GPU_RESERVE) for name, size in zip(names, sizes, strict=True)]
        memories += [self._empty("RAM", machine.ram.in_bytes(), _RAM_RESERVE)] if machine.ram else []
        first = memories[0]
        first.projector = machine.projector
        # For a prompt, llama.cpp copies each stack of experts from the RAM to the first GPU.
        first.compute_buffer += max(self._largest_stack[:in_ram], default=0)
        if machine.ram:
            ram = memories[-1]
            ram.weights, ram.experts, ram.checkpoints = self._embeddings, sum(self._experts[:in_ram]), self._checkpoints
        layer_counts, place = [0] * (len(sizes) or 1), 0
        layers = zip(self._weights, self._experts, self._caches, self._states, strict=True)
        for layer, (weights, experts, cache, state) in enumerate(layers):
            experts *= layer >= in_ram
            while place + 1 < len(layer_counts) and memories[place].free < weights + experts + cache + state:
                place += 1
            layer_counts[place] += 1
            memories[place].weights += weights
            memories[place].experts += experts
            memories[place].cache += cache
            memories[place].state += state
        return memories, layer_counts

    def _empty(self, name: str, size: int, reserve: tuple[int, int]) -> MemoryUse:
        return MemoryUse(name, size, reserve[0] + size // reserve[1], self._compute_buffer)

    def _flags(self, memories: Sequence[MemoryUse], layer_counts: Sequence[int], in_ram: int) -> tuple[str, ...]:
        """Each of these keeps llama-server to what has been counted."""
        machine = self._machine
        flags: list[object] = ["--ctx-size", self._context, "--parallel", 1, "--flash-attn", self._flash_attention]
        if machine.vram:
            flags += ["--n-gpu-layers", "all"]
        if len(layer_counts) > 1:
            flags += ["--tensor-split", ",".join(map(str, layer_counts))]
        if machine.ram and memories[-1].experts and machine.vram:
            flags += ["--n-cpu-moe", in_ram]
        if machine.ram:
            # Repacking makes a second copy of the weights that the CPU runs.
            flags += ["--no-repack", "--cache-ram", min(max(0, memories[-1].free) // _MIB, _MOST_PROMPT_CACHE)]
        if machine.ram and self._checkpoints:
            flags += ["--ctx-checkpoints", _CHECKPOINTS]
        return tuple(map(str, flags))


def _to_spare(memories: Sequence[MemoryUse]) -> int:
    """What one of them lacks, another's room does not make up for."""
    return sum(min(0, each.free) for each in memories) or sum(each.free for each in memories)
