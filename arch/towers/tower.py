"""The base class of a tower."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from arch.base.component import Component, Part, Stack
from arch.base.config import DecoderConfig, unsupported
from arch.base.family import Family
from arch.base.output import Metadata, Remark
from arch.errors import ArchError
from arch.matching.naming import without_wrappers
from arch.projectors import ARCHITECTURE
from arch.towers.audio import AudioEncoder
from arch.towers.config import ImageSettings, VisionConfig

ConfigT = TypeVar("ConfigT", bound=VisionConfig, covariant=True)

GELUS = ("gelu", "gelu_pytorch_tanh", "gelu_new", "gelu_fast")
# With neither key, libmtmd takes quick GELU.
_ACTIVATIONS: dict[str, Metadata] = {
    **{name: {"use_gelu": True} for name in GELUS},
    **{name: {"use_silu": True} for name in ("silu", "swish")},
    "quick_gelu": {},
}
# Libraries differ in what they call the tower itself. Here it is `vision`.
_TOWER = re.compile(r"(?<![^.])(visual|vision_tower|vision_encoder|vision_model)\.")
_BESIDE_THE_TOWER = re.compile(
    r"(?<![^.])(vision_\w+|embed_vision|audio_\w+|embed_audio|"
    r"multi_modal_projector|mm_projector|patch_merger|pre_mm_projector_norm)\."
)


class Tower(Component, Generic[ConfigT]):
    """An image encoder, with what projects its output into the text model."""

    architectures: ClassVar[Sequence[str]]  # of the wrapper, as in config.json
    model_types: ClassVar[Sequence[str]]
    projector_type: ClassVar[str]  # libmtmd's name
    config_type: ClassVar[type[VisionConfig]]
    layer_prefix: ClassVar[str]

    # Keys of the wrapper's config that the tower reads as if they were its own.
    wrapper_keys: ClassVar[Sequence[str]] = ()
    # Pattern -> replacement, applied in turn. They lead from a publisher's names to those of transformers in memory.
    renames: ClassVar[Mapping[str, str]] = {}
    # Keys that libmtmd can run with only this value.
    required_settings: ClassVar[Mapping[str, object]] = {}
    # GGUF name -> the token whose row of the text model's embedding it is.
    token_rows: ClassVar[Mapping[str, str]] = {}
    audio_type: ClassVar[type[AudioEncoder] | None] = None  # of an encoder that may share the file
    rope_theta: ClassVar[float] = 10000.0  # libmtmd has no key for it
    normalises_by_default: ClassVar[bool] = True

    # What a sound file holds, whichever converter made it. Keys lack their prefix.
    needed_tensors: ClassVar[Sequence[str]]
    needed_in_layers: ClassVar[Sequence[str]] = ("ln1", "attn_qkv", "attn_out", "ln2", "ffn_up", "ffn_down")
    needed_keys: ClassVar[Sequence[str]] = ()
    unread_keys: ClassVar[Sequence[str]] = ()
    assumed_keys: ClassVar[Metadata] = {}  # libmtmd's values for those that a file lacks

    key_prefix = ARCHITECTURE

    def __init__(self, config: ConfigT, images: ImageSettings, text: Family[DecoderConfig]) -> None:
        self.config = config
        self.images = images
        self.text = text
        for key, required in {"in_channels": 3, **self.required_settings}.items():
            if (value := getattr(config, key, required)) != required:
                raise self.refusal(key, value, f"libmtmd's {self.projector_type} runs only with {required!r}")
        if config.hidden_act not in _ACTIVATIONS:
            raise self.refusal("hidden_act", config.hidden_act, "libmtmd has only GELU, quick GELU and SiLU")
        if self.layer_count and config.head_size % 4:
            raise self.refusal("num_attention_heads", config.num_attention_heads, "a head must be 4n wide for its RoPE")
        if self.layer_count:
            self._require_usual_rope()

    @classmethod
    def load(cls, wrapper: Mapping[str, Any], images: ImageSettings, text: Family[DecoderConfig]) -> "AnyTower":
        borrowed = {key: wrapper[key] for key in cls.wrapper_keys if key in wrapper}
        try:
            config = cls.config_type.parse({**wrapper["vision_config"], **borrowed})
        except ArchError as error:
            raise error.about("config.json's vision_config") from None
        return cls(config, images, text)  # type: ignore[arg-type]

    @classmethod
    def plain_name(cls, stored: str) -> str | None:
        """A tensor's name whatever wrapped the model, or None if it is no part of the projector."""
        name = without_wrappers(stored)
        if match := _TOWER.search(name):
            name = f"vision.{name[match.end() :]}"
        elif match := _BESIDE_THE_TOWER.search(name):
            name = name[match.start() :]
        else:
            return None
        for pattern, replacement in cls.renames.items():
            name = re.sub(pattern, replacement, name)
        return name

    def refusal(self, key: str, value: object, reason: str) -> ArchError:
        spelled = self.config_type.spellings(key)
        return unsupported(spelled if key in self.wrapper_keys else f"vision_config.{spelled}", value, reason)

    @abstractmethod
    def layer(self) -> Sequence[Part]:
        """The parts of each layer. `parts` has those outside the layers."""

    @property
    @abstractmethod
    def epsilon(self) -> float: ...

    @property
    @abstractmethod
    def merge_size(self) -> int:
        """How many patches along each side become one token."""

    @property
    def layer_count(self) -> int:
        return self.config.num_hidden_layers

    @property
    def text_width(self) -> int:
        return self.text.config.hidden_size

    def stacks(self) -> Sequence[Stack]:
        return [Stack(self.layer(), range(self.layer_count), self.layer_prefix, "v.blk.{}.")]

    def metadata(self) -> Metadata:
        config = self.config
        return {
            "has_vision_encoder": True,
            "projector_type": self.projector_type,
            "vision.projection_dim": self.text_width,
            "vision.patch_size": config.patch_size,
            "vision.embedding_length": config.hidden_size,
            "vision.feed_forward_length": config.intermediate_size,
            "vision.block_count": self.layer_count,
            "vision.attention.head_count": config.num_attention_heads,
            "vision.attention.layer_norm_epsilon": self.epsilon,
            **self.images.normalisation(by_default=self.normalises_by_default),
            **_ACTIVATIONS[config.hidden_act],
        }

    def remarks(self) -> Iterator[Remark]:
        yield from self.images.remarks(self.config.patch_size, self.merge_size)
        for part in self.text.parts():
            yield from part.image_remarks()

    def _require_usual_rope(self) -> None:
        section = self.config.rope_parameters
        theta = (section.rope_theta if section else None) or self.config.rope_theta or self.rope_theta
        if theta != self.rope_theta:
            raise self.refusal("rope_theta", theta, f"libmtmd always takes {self.rope_theta:g}")
        if section and section.kind not in ("default", "axial"):
            raise self.refusal("rope_type", section.kind, "libmtmd does not scale RoPE")


AnyTower = Tower[VisionConfig]
TowerType = type[AnyTower]
