"""The parameters of the skeleton, decoded from a checkpoint's weights when they are needed."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from math import prod
from typing import Any

import torch

from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.matching.binding import Aliases
from arch.matching.in_memory import in_memory
from arch.matching.naming import plain_names
from arch.repack import Repacker, Source, Transpose, zeros
from convert.arrays import BF16, F16, Array
from convert.containers.stored import StoredTensor
from convert.layerwise.reading import Reading, WeightReader
from convert.model.model import Model
from convert.plan.types import free_matrices
from convert.sources.weights import tensors_of

# In a model with smaller matrices than this, products take too little of the time for BF16 to gain much.
LEAST_WEIGHTS_FOR_BF16 = 2**20
_AS_TORCH = {BF16: torch.bfloat16, F16: torch.float16}
_EXPERTS_IN_FLIGHT = {"cpu": 2}
_EXPERTS_IN_FLIGHT_TO_AN_ACCELERATOR = 4


class Parameters:
    """Names are those of the skeleton's `state_dict`. Only the caller's thread touches the device, as MPS needs it."""

    def __init__(self, skeleton: Any, family: Family[DecoderConfig], model: Model, pool: Executor) -> None:
        self._weights, self._reader = model.weights, WeightReader(model.weights, pool)
        tensors = skeleton.state_dict(keep_vars=True)
        self.name_of = plain_names(tensors).stored  # by plain name, for the text model
        self._shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        shapes = {plain: self._shapes[name] for plain, name in self.name_of.items()}
        solved = in_memory(family, shapes, model.outputs)
        self.outputs = solved.outputs

        aliases = Aliases(family, {name: weight.shape for name, weight in model.weights.items()})
        self.repackers: dict[str, Repacker] = {}
        for plain, name in self.name_of.items():
            if plain in solved.parameters:
                self.repackers[name] = solved.parameters[plain]
            elif stored := aliases.stored_name(plain):  # such as integers that the file holds as keys
                self.repackers[name] = Source(stored, model.weights[stored].shape)
            elif plain.endswith("bias"):  # which was left out for being all zeros
                self.repackers[name] = zeros(*shapes[plain])
        head, embedding = skeleton.get_output_embeddings().weight, skeleton.get_input_embeddings().weight
        if head is embedding:
            twins = [name for name, tensor in tensors.items() if tensor is embedding]
            known = next(self.repackers[name] for name in twins if name in self.repackers)
            self.repackers = dict.fromkeys(twins, known) | self.repackers

        free = {output.name for output in free_matrices(model)}
        sources = (source for output in self.outputs if output.name in free for source in output.repacker.sources())
        self.quantisable = {self.name_of[source.name] for source in sources}  # routers and norms are not

    def add(self, name: str, repacker: Repacker) -> None:
        """One that the skeleton lacks."""
        self.repackers[name], self._shapes[name] = repacker, repacker.shape

    def matrix_shapes(self, names: Iterable[str]) -> list[tuple[int, ...]]:
        return [self._shapes[name][-2:] for name in names if name in self.quantisable]

    def stored_tensors(self, names: Iterable[str]) -> list[StoredTensor]:
        weights = (self._weights[source.name] for name in names for source in self.repackers[name].sources())
        return list(dict.fromkeys(tensors_of(tuple(weights))))

    def checksum(self, names: Iterable[str]) -> str:
        """Of every value of the weights that these are made from. What has been read since `forget_digests` counts."""
        return self._reader.checksum(self.repackers[name] for name in names)

    def forget_digests(self) -> None:
        self._reader.forget_digests()

    def read(self, name: str, place: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The whole parameter, by default in the narrowest type that holds it exactly."""
        return self._arrived(name, self._start(name, 0, 1), 1, place, dtype)

    def pick(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        """Rows of a table, in the narrowest type that holds them exactly."""
        return _as_tensor(self._reader.pick(self.repackers[name], rows.cpu().numpy())).to(rows.device)

    def each_expert(
        self, names: Sequence[str], numbers: Sequence[int], count: int, place: torch.device, dtype: torch.dtype
    ) -> Iterator[dict[str, torch.Tensor]]:
        """Their parts of stacks of `count` experts. Each is valid until the next, which is read meanwhile."""
        depth = _EXPERTS_IN_FLIGHT.get(place.type, _EXPERTS_IN_FLIGHT_TO_AN_ACCELERATOR)
        buffers = [{name: self._buffer(name, count, place) for name in names} for _ in numbers[:depth]]
        in_flight: deque[dict[str, Reading]] = deque()
        for position in range(len(numbers)):
            for ahead in range(position + len(in_flight), min(position + depth, len(numbers))):
                own = buffers[ahead % depth]
                in_flight.append({name: self._start(name, numbers[ahead], count, own[name]) for name in names})
            yield {name: self._arrived(name, each, count, place, dtype) for name, each in in_flight[0].items()}
            in_flight.popleft()

    def _as_read(self, name: str) -> Repacker:
        """torch transposes far faster than the repackers do."""
        repacker = self.repackers[name]
        return repacker.of if self._is_transposed(name) and isinstance(repacker, Transpose) else repacker

    def _is_transposed(self, name: str) -> bool:
        return isinstance(self.repackers[name], Transpose) and self.repackers[name].shape == self._shapes[name]

    def _buffer(self, name: str, count: int, place: torch.device) -> Array:
        repacker = self._as_read(name)
        dtype = self._reader.dtype_of(repacker)
        size = prod(repacker.shape) // count * dtype.itemsize
        memory = torch.empty(size, dtype=torch.uint8, pin_memory=place.type == "cuda")
        return memory.numpy().view(dtype).reshape(-1, repacker.shape[-1])

    def _start(self, name: str, number: int, count: int, out: Array | None = None) -> Reading:
        repacker = self._as_read(name)
        height = prod(repacker.shape[:-1]) // count
        return self._reader.start(repacker, range(number * height, (number + 1) * height), out)

    def _arrived(
        self, name: str, reading: Reading, count: int, place: torch.device, dtype: torch.dtype | None
    ) -> torch.Tensor:
        values = _as_tensor(reading.result()).to(place)  # 16 bits cross to a device faster than 32
        if self._is_transposed(name):
            values = values.view(-1, *self._as_read(name).shape[-2:]).mT
        shape = self._shapes[name]
        return values.to(dtype).contiguous().view((shape[0] // count, *shape[1:]) if shape else ())


def _as_tensor(values: Array) -> torch.Tensor:
    tensor = torch.from_numpy(values)
    return tensor.view(_AS_TORCH.get(values.dtype, tensor.dtype))


def put(root: torch.nn.Module, name: str, values: torch.Tensor) -> None:
    """Replace a parameter or a buffer."""
    path, _, last = name.rpartition(".")
    module = root.get_submodule(path)
    is_parameter = isinstance(getattr(module, last), torch.nn.Parameter)
    setattr(module, last, torch.nn.Parameter(values, requires_grad=False) if is_parameter else values)


def names_under(prefix: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if name.startswith(f"{prefix}.")]
