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
_PROJECTOR_FACTOR = 1.5  # for its own compute buffer
_AMPLE_BITS = 9  # for each weight; Q8_0 has 8.5
_CHECKPOINTS = 4
_MOST_PROMPT_CACHE = 8192  # MiB, which is llama-server's default


def _gpu_reserve(size: int) -> int:
    """For the driver and a desktop."""
    return 512 * _MIB + size // 32


def _ram_reserve(size: int) -> int:
    """For the system and the server itself."""
    return 256 * _MIB + size // 16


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
    """Whether a tensor must be on a GPU when RAM holds part of the model. A tied embedding must, as the head."""
    return not is_routed(name) and name != TABLE and (is_tied or name not in EMBEDDINGS)


def runs_by_itself(keys: Mapping[str, Any], tensors: Iterable[str]) -> bool:
    """Whether a file is a whole model, and not a vocabulary, a projector, an adapter or a draft."""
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
    """The spec with the projector's memory and the context filled in.

    The default context is never longer than the model's, nor than the file is exact for.
    """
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
    """What a placement that does not fit lacks, and what would help."""
    full = min(placement.memories, key=lambda each: each.free)
    others = full.size - full.free - full.weights - full.experts
    lack = (
        f"{full.name} is short of {format_size(-full.free)} after {format_size(others)} for cache, buffers and reserve"
    )
    if all(each.name != "RAM" for each in placement.memories):
        return lack, ["lower --ctx-size", "add --ram"]
    return lack, ["lower --ctx-size", "give more --ram" if full.name == "RAM" else "give --ram alone"]


class Placer:
    """Spreads a model's tensors, in one choice of types, over a machine's GPUs and RAM."""

    def __init__(self, machine: MachineSpec, model: Model | ModelFiles, tensors: Sequence[Tensor]) -> None:
        assert machine.ctx_size
        self._machine = machine
        self._context = machine.ctx_size
        memory = runtime_of(model.architecture).memory(model.own_keys)
        self._flash_attention = "off" if model.architecture in WITHOUT_FLASH_ATTENTION else "on"
        self._is_shared = bool(machine.vram and machine.ram)
        head = memory.stored_layers  # which llama.cpp places as one more layer
        # Bytes for each layer.
        self._weights = [0] * (head + 1)
        self._experts = [0] * (head + 1)
        self._largest_stack = [0] * (head + 1)
        self._embeddings = self._on_disk = 0
        is_tied = all(tensor.name != "output.weight" for tensor in tensors)
        for tensor in tensors:
            layer = layer_of(tensor.name)
            if not 0 <= layer < head:
                layer = head
            if tensor.name == TABLE and tensor.size > LARGEST_LOADED_TABLE:
                self._on_disk += tensor.size
            elif tensor.name in EMBEDDINGS and self._is_shared:
                self._embeddings += tensor.size
                if needs_gpu(tensor.name, is_tied=is_tied):
                    self._weights[head] += tensor.size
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
        """The placement that leaves the experts of the fewest layers in the RAM."""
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
        (*gpus, _ram), _ = self._spread(in_ram=len(self._weights) - 1)
        return in_all, _to_spare(gpus)

    def _spread(self, in_ram: int) -> tuple[list[MemoryUse], list[int]]:
        """With the experts of so many layers in the RAM: the memories, and how many layers each of them runs."""
        machine = self._machine
        memories = self._empty_memories()
        first = memories[0]
        first.projector = machine.projector
        # For a prompt, llama.cpp copies each stack of experts from the RAM to the first GPU.
        first.compute_buffer += max(self._largest_stack[:in_ram], default=0)
        if machine.ram:
            ram = memories[-1]
            ram.weights = self._embeddings
            ram.experts = sum(self._experts[:in_ram])
            ram.checkpoints = self._checkpoints
        layer_counts = [0] * (len(machine.vram) or 1)
        place = 0
        remaining = [0] * in_ram + self._experts[in_ram:]
        for weights, experts, cache, state in zip(self._weights, remaining, self._caches, self._states, strict=True):
            while place + 1 < len(layer_counts) and memories[place].free < weights + experts + cache + state:
                place += 1
            layer_counts[place] += 1
            memories[place].weights += weights
            memories[place].experts += experts
            memories[place].cache += cache
            memories[place].state += state
        return memories, layer_counts

    def _empty_memories(self) -> list[MemoryUse]:
        vram, ram = self._machine.vram, self._machine.ram
        memories = []
        for number, gpu in enumerate(vram, 1):
            name = f"GPU {number}" if len(vram) > 1 else "GPU"
            memories.append(MemoryUse(name, gpu.in_bytes(), _gpu_reserve(gpu.in_bytes()), self._compute_buffer))
        if ram:
            memories.append(MemoryUse("RAM", ram.in_bytes(), _ram_reserve(ram.in_bytes()), self._compute_buffer))
        return memories

    def _flags(self, memories: Sequence[MemoryUse], layer_counts: Sequence[int], in_ram: int) -> tuple[str, ...]:
        """Each of these keeps llama-server to what has been counted."""
        machine = self._machine
        flags: list[object] = ["--ctx-size", self._context, "--parallel", 1, "--flash-attn", self._flash_attention]
        if machine.vram:
            flags += ["--n-gpu-layers", "all"]
        if len(layer_counts) > 1:
            flags += ["--tensor-split", ",".join(map(str, layer_counts))]
        if self._is_shared and memories[-1].experts:
            flags += ["--n-cpu-moe", in_ram]
        if machine.ram:
            # Repacking makes a second copy of the weights that the CPU runs.
            flags += ["--no-repack", "--cache-ram", min(max(0, memories[-1].free) // _MIB, _MOST_PROMPT_CACHE)]
        if machine.ram and self._checkpoints:
            flags += ["--ctx-checkpoints", _CHECKPOINTS]
        return tuple(map(str, flags))


def _to_spare(memories: Sequence[MemoryUse]) -> int:
    """The free bytes or, if any memory is overfull, minus the excess: room in another does not make up for that."""
    return sum(min(0, each.free) for each in memories) or sum(each.free for each in memories)
