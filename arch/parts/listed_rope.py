"""RoPE in the layers that have an entry in `layer_rope_theta`. llama.cpp gives it to the sliding layers."""

from collections.abc import Iterator, Sequence

from arch.base.config import NonNegative, unsupported
from arch.base.output import Metadata, Remark
from arch.parts.rope import Rope
from arch.parts.window import MixedWindowConfig


class ListedRopeConfig(MixedWindowConfig):
    layer_rope_theta: list[NonNegative] | None = None

    def sliding_by_default(self) -> Sequence[int]:
        """All but the last layer and every fourth before it. The default of RoPE is the same, whatever slides."""
        last = self.num_hidden_layers - 1
        return [index for index in range(last) if (last - index) % 4]

    @property
    def rotating_layers(self) -> Sequence[int]:
        if self.layer_rope_theta is None:
            return self.sliding_by_default()
        return [index for index, theta in enumerate(self.per_layer("layer_rope_theta", self.layer_rope_theta)) if theta]


class ListedRope(Rope):
    config: ListedRopeConfig

    def __init__(self, config: ListedRopeConfig) -> None:
        super().__init__(config, kinds=("dynamic",))  # llama.cpp scales no sliding layer
        if config.rotating_layers != config.sliding_layers:
            reason = "llama.cpp has RoPE in the layers that slide by layer_types, and in no others"
            raise unsupported("layer_rope_theta", config.layer_rope_theta, reason)

    def metadata(self) -> Metadata:
        return super().metadata() | {"rope.freq_base_swa": self.theta}

    def remarks(self) -> Iterator[Remark]:
        yield from super().remarks()
        if others := set(self.config.layer_rope_theta or ()) - {0, self.theta}:
            yield Remark(
                f"layer_rope_theta holds {min(others):g}, but transformers and the file rotate every layer by "
                f"{self.key}.rope_theta ({self.theta:g}). Make them agree."
            )
