"""Gemma 4's audio encoders, which share a projector with its vision tower."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import ConfigDict

from arch.base.component import Component, Part, Stack
from arch.base.config import Heads, Layers, Section, Width, aliased, unsupported
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.scope import Scope
from arch.errors import ArchError
from arch.projectors import ARCHITECTURE
from arch.repack import Map
from arch.towers.parts import Convolution, Linear, Module, Norm, kernel

_MEL_BINS = 128


class AudioConfig(Section):
    model_config = ConfigDict(extra="allow")

    hidden_size: Width = 1024
    num_hidden_layers: Layers = 12
    num_attention_heads: Heads = 8
    subsampling_conv_channels: tuple[Width, Width] = (128, 32)
    conv_kernel_size: Width = 5
    use_clipped_linears: bool = True
    output_proj_dims: Width = 1536


class AudioEncoder(Component):
    projector_type: ClassVar[str]
    config_type: ClassVar[type[AudioConfig]] = AudioConfig
    # Keys of audio_config, and of the feature extractor's settings, that libmtmd runs with only this value.
    required_settings: ClassVar[Mapping[str, object]]
    required_features: ClassVar[Mapping[str, object]]

    key_prefix = ARCHITECTURE
    layer_prefix = "audio_tower.layers.{}."
    epsilon = 1e-6

    def __init__(self, section: Mapping[str, Any], features: Mapping[str, Any], text_width: int) -> None:
        self.config = self.config_type.parse(section)
        self.text_width = text_width
        for key, required in {"rms_norm_eps": self.epsilon, **self.required_settings}.items():
            if section.get(key, required) != required:
                raise unsupported(f"audio_config.{key}", section[key], f"libmtmd runs only with {required!r}")
        for key, required in {"sampling_rate": 16000, **self.required_features}.items():
            if (features.get(key, required) or None) != (required or None):
                raise ArchError(
                    f"the feature extractor's {key} is {features[key]!r:.60}, and libmtmd takes {required}."
                )

    @property
    def layer_count(self) -> int:
        return self.config.num_hidden_layers

    def metadata(self) -> Metadata:
        return {
            "has_audio_encoder": True,
            "audio.projector_type": self.projector_type,
            "audio.projection_dim": self.text_width,
            "audio.embedding_length": self.config.hidden_size,
            "audio.feed_forward_length": 4 * self.config.hidden_size if self.layer_count else 0,
            "audio.block_count": self.layer_count,
            "audio.attention.head_count": self.config.num_attention_heads if self.layer_count else 0,
            "audio.attention.layer_norm_epsilon": self.epsilon,
            "audio.num_mel_bins": _MEL_BINS,
        }


@dataclass(frozen=True)
class _QueryScales(Module):
    """The checkpoint holds these scales before their softplus."""

    size: int

    def tensors(self, scope: Scope) -> Iterator[Output]:
        stored = scope.source("per_dim_scale.weight", self.size)
        yield scope.output("per_dim_scale.weight", Role.CONSTANT, Map(stored, "logaddexp", 0.0))


@dataclass(frozen=True)
class _DepthwiseConvolution(Module):
    width: int
    size: int

    def tensors(self, scope: Scope) -> Iterator[Output]:
        weight = kernel(scope, "conv_dw.weight", self.width, 1, self.size)
        yield scope.output("conv_dw.weight", Role.CONSTANT, weight.reshape(self.width, self.size))


class Conformer(AudioEncoder):
    projector_type = "gemma4a"
    required_settings = {
        "hidden_act": "silu",
        "residual_weight": 0.5,
        "attention_logit_cap": 50.0,
        "gradient_clipping": 1e10,
        "attention_chunk_size": 12,
        "attention_context_left": 13,
        "attention_context_right": 0,
    }
    required_features = {
        "feature_size": _MEL_BINS,
        "frame_length": 320,
        "hop_length": 160,
        "fft_length": 512,
        "frame_length_ms": 20.0,
        "hop_length_ms": 10.0,
        "fft_overdrive": False,
        "min_frequency": 0,
        "max_frequency": 8000,
        "mel_floor": 0.001,
        "input_scale_factor": 1,
        "preemphasis": 0,
        "dither": 0,
        "per_bin_mean": None,
        "per_bin_stddev": None,
    }
    replacements = {
        **{f"a.conv1d.{step}": f"audio_tower.subsample_conv_projection.layer{step}.conv" for step in (0, 1)},
        **{f"a.conv1d.{step}.norm": f"audio_tower.subsample_conv_projection.layer{step}.norm" for step in (0, 1)},
        "a.input_projection": "audio_tower.subsample_conv_projection.input_proj_linear",
        "a.pre_encode.out": "audio_tower.output_proj",
        "mm.a.input_projection": "embed_audio.embedding_projection",
        **{
            f"ffn_{name}{suffix}": f"feed_forward{number}.{module}"
            for number, suffix in ((1, ""), (2, "_1"))
            for name, module in {
                "norm": "pre_layer_norm",
                "up": "ffw_layer_1",
                "down": "ffw_layer_2",
                "post_norm": "post_layer_norm",
            }.items()
        },
        "attn_pre_norm": "norm_pre_attn",
        **{f"attn_{side}": f"self_attn.{side}_proj" for side in "qkv"},
        "attn_k_rel": "self_attn.relative_k_proj",
        "per_dim_scale.weight": "self_attn.per_dim_scale",
        "attn_out": "self_attn.post",
        "attn_post_norm": "norm_post_attn",
        "conv_norm": "lconv1d.pre_layer_norm",  # libmtmd reads these two norms crosswise
        "norm_conv": "lconv1d.conv_norm",
        "conv_pw1": "lconv1d.linear_start",
        "conv_dw": "lconv1d.depthwise_conv1d",
        "conv_pw2": "lconv1d.linear_end",
        "ln2": "norm_out",
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        first, second = config.subsampling_conv_channels
        if first != _MEL_BINS:  # transformers sizes the projection by it
            raise unsupported("audio_config.subsampling_conv_channels", first, f"there are {_MEL_BINS} mel bins")
        return (
            Convolution("a.conv1d.0", 1, first, 3, bias=False),
            Norm("a.conv1d.0.norm", first),
            Convolution("a.conv1d.1", first, second, 3, bias=False),
            Norm("a.conv1d.1.norm", second),
            Linear("a.input_projection", _MEL_BINS // 4 * second, config.hidden_size),
            Linear("a.pre_encode.out", config.hidden_size, config.output_proj_dims, bias=True),
            Linear("mm.a.input_projection", config.output_proj_dims, self.text_width),
        )

    def remarks(self) -> Iterator[Remark]:
        yield Remark(
            "libmtmd raises a sound's faint bands to mel_floor, where transformers adds mel_floor to every band, so "
            "the embeddings of quiet audio differ",
            is_warning=False,
        )

    def stacks(self) -> Sequence[Stack]:
        config = self.config
        width = config.hidden_size
        clamped = config.use_clipped_linears
        norms = ("ffn_norm", "ffn_post_norm", "ffn_norm_1", "ffn_post_norm_1", "attn_pre_norm", "attn_post_norm")
        layer = (
            *(Norm(name, width) for name in (*norms, "conv_norm", "norm_conv", "ln2")),
            *(Linear(name, width, 4 * width, clamped=clamped) for name in ("ffn_up", "ffn_up_1")),
            *(Linear(name, 4 * width, width, clamped=clamped) for name in ("ffn_down", "ffn_down_1")),
            *(Linear(f"attn_{side}", width, width, clamped=clamped) for side in ("q", "k", "v", "out")),
            Linear("attn_k_rel", width, width),
            _QueryScales(width // config.num_attention_heads),
            Linear("conv_pw1", width, 2 * width, clamped=clamped),
            _DepthwiseConvolution(width, config.conv_kernel_size),
            Linear("conv_pw2", width, width, clamped=clamped),
        )
        return [Stack(layer, range(self.layer_count), self.layer_prefix, "a.blk.{}.")]


class _WaveformConfig(AudioConfig):
    hidden_size: Width = aliased(640, "audio_embed_dim")


class Waveform(AudioEncoder):
    """The unified models' one matrix over runs of samples."""

    projector_type = "gemma4ua"
    config_type = _WaveformConfig
    required_settings = {"audio_embed_dim": 640}
    required_features = {"audio_samples_per_token": 640}
    replacements = {"mm.a.input_projection": "embed_audio.embedding_projection"}
    layer_count = 0

    def parts(self) -> Sequence[Part]:
        return [Linear("mm.a.input_projection", self.config.hidden_size, self.text_width)]

    def stacks(self) -> Sequence[Stack]:
        return ()
