"""The base class of a model family."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from arch.base.component import Component, Part, Stack
from arch.base.config import DecoderConfig, unsupported
from arch.base.output import Remark
from arch.base.runtime import Runtime
from arch.base.scope import Replacements

ConfigT = TypeVar("ConfigT", bound=DecoderConfig, covariant=True)


@dataclass(frozen=True)
class MtpLayout:
    """Where a checkpoint keeps its first multi-token-prediction module. `{}` is num_hidden_layers."""

    prefixes: tuple[str, ...]
    layer: str  # the decoder layer within the module
    replacements: Replacements  # the module's other tensors
    # What makes those, if they are not the usual ones. Its `model_tensors` replace the model's own in a draft file.
    around: Part | None = None
    # Whether it gets the last layer's residual streams, or what the final norm makes of their mean.
    takes_streams: bool = False


class Family(Component, Generic[ConfigT]):
    """The text model of a family of checkpoints."""

    architectures: ClassVar[Sequence[str]]  # as in config.json
    model_types: ClassVar[Sequence[str]] = ()  # for configs whose class name is absent or odd
    gguf_architecture: ClassVar[str]
    config_type: ClassVar[type[DecoderConfig]]
    # One family declares this for all that share its GGUF architecture. Read it through `runtime_of`.
    runtime: ClassVar[Runtime] = Runtime()
    # Where transformers has no class: `module:function`, which builds the model in torch from the config and the
    # architecture's GGUF keys. It is only named here, so that converting never imports torch.
    own_model: ClassVar[str] = ""

    layer_prefix: ClassVar[str] = "model.layers.{}."
    # Config keys that llama.cpp can run with only this value. Any other is refused, unless it changes nothing.
    required_settings: ClassVar[Mapping[str, object]] = {}
    # Config keys that the transformers class does not read, with the value that it behaves by.
    unread_settings: ClassVar[Mapping[str, object]] = {}
    # Names within a layer whose presence chooses the layout with matrices as [out, in], if the usual one is not so.
    untransposed_names: ClassVar[Sequence[str]] = ()
    # Whether transformers holds fused experts as [in, out], which `restore` then turns into [out, in].
    holds_experts_transposed: ClassVar[bool] = False
    # Whether transformers' embedding module ends in a norm, after which PEFT adds an adapter's product.
    normalises_embedding: ClassVar[bool] = False
    # What reading config.json gave cause to say, such as that its class name is an odd one.
    config_remarks: tuple[Remark, ...] = ()

    def __init__(self, config: ConfigT) -> None:
        self.config = config
        for key, required in {"is_causal": True, **self.required_settings}.items():
            value = getattr(config, key, required)
            both_are_off = not value and not required  # null, false and an empty list all mean "off"
            if value == required or both_are_off:
                continue
            if not (why := config.why_no_effect(key)):
                reason = f"llama.cpp's {self.gguf_architecture} runs only with {required!r}"
                raise unsupported(config.spellings(key), value, reason)
            text = f"{config.spellings(key)} is {value!r:.60}, which changes nothing: {why}"
            self.config_remarks += (Remark(text, is_warning=False),)

    @property
    def key_prefix(self) -> str:
        return self.gguf_architecture

    def stacks(self) -> Sequence[Stack]:
        return [Stack(self.parts(), range(self.config.num_hidden_layers), self.layer_prefix, "blk.{}.")]

    def variant(self) -> "Family[DecoderConfig]":
        """The family that converts this config, where some configs of a class need another GGUF architecture."""
        return self

    def transformers_settings(self) -> Mapping[str, object]:
        """Config keys that transformers needs besides the checkpoint's, to compute the model that the file holds.

        With `architectures`, they are the whole config of another class. Its `per_layer_config` has, by a layer's
        number, the keys with which that layer is built.
        """
        return {}

    def fused_rows(self) -> Mapping[str, tuple[str, int, int]]:
        """Matrices of transformers that a checkpoint stores within another: its name, and their range of rows."""
        return {}

    def mtp_layout(self) -> MtpLayout | None:
        """None where the module cannot be written."""
        return None


FamilyType = type[Family[DecoderConfig]]
