"""Pixtral, the tower of Mistral 3 and Mistral 4."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from arch.base.component import Part
from arch.base.config import Layers, Width
from arch.base.output import Metadata, Remark
from arch.base.scope import Inventory
from arch.errors import ArchError
from arch.parts.mlp import mlp_names
from arch.repack import Repacker, Source, evens_then_odds, interleaved_order, reorder_heads
from arch.towers.config import ImageSettings, PatchSide, Side, VisionConfig
from arch.towers.parts import Convolution, Linear, Norm, gated_mlp
from arch.towers.tower import GELUS, Tower


class PixtralConfig(VisionConfig):
    hidden_size: Width = 1024
    intermediate_size: Width = 4096
    num_hidden_layers: Layers = 24
    hidden_act: str = "gelu"
    image_size: Side = 1024
    spatial_merge_size: PatchSide = 2
    projector_hidden_act: str = "gelu"
    multimodal_projector_bias: bool = False
    vision_feature_layer: int | list[int] = -1


class Pixtral(Tower[PixtralConfig]):
    architectures = ["Mistral3ForConditionalGeneration"]
    model_types = ["mistral3"]
    projector_type = "pixtral"
    config_type = PixtralConfig
    layer_prefix = "vision.transformer.layers.{}."
    wrapper_keys = ("spatial_merge_size", "projector_hidden_act", "multimodal_projector_bias", "vision_feature_layer")
    token_rows = {"v.token_embd.img_break": "[IMG_BREAK]"}
    # From Mistral's own format. Its wq and wk need more than a name.
    renames = {
        r"\.w([vo])\.": r".\1_proj.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
        r"^pre_mm_projector_norm\.": "multi_modal_projector.norm.",
        r"^patch_merger\.": "multi_modal_projector.patch_merger.",
        r"^vision_language_adapter\.w_in\.": "multi_modal_projector.linear_1.",
        r"^vision_language_adapter\.w_out\.": "multi_modal_projector.linear_2.",
    }
    replacements = {
        "v.patch_embd": "vision.patch_conv",
        "v.pre_ln": "vision.ln_pre",
        "mm.input_norm": "multi_modal_projector.norm",
        "mm.patch_merger": "multi_modal_projector.patch_merger.merging_layer",
        "mm.1": "multi_modal_projector.linear_1",
        "mm.2": "multi_modal_projector.linear_2",
        "ln1": "attention_norm",
        **{f"attn_{side}": f"attention.{side}_proj" for side in "qkv"},
        "attn_out": "attention.o_proj",
        "ln2": "ffn_norm",
        **mlp_names("feed_forward"),
    }
    needed_tensors = ("v.patch_embd.weight", "v.pre_ln.weight", "mm.1.weight", "mm.2.weight", *token_rows)
    needed_in_layers = ("ln1", "attn_q", "attn_k", "attn_v", "attn_out", "ln2", "ffn_gate", "ffn_up", "ffn_down")
    assumed_keys = {"vision.spatial_merge_size": 1}
    epsilon = 1e-5

    @property
    def merge_size(self) -> int:
        return self.config.spatial_merge_size

    def restore(self, inventory: Inventory) -> Mapping[str, Repacker]:
        """Mistral rotates adjacent rows, where transformers rotates halves."""
        halves = evens_then_odds(self.config.head_size)
        restored = {}
        for name, shape in inventory.items():
            for side in "qk":
                if f".w{side}." in name and shape[0] == self.config.hidden_size:
                    own_name = name.replace(f".w{side}.", f".{side}_proj.")
                    restored[own_name] = reorder_heads(Source(name, shape), halves)
        return restored

    def parts(self) -> Sequence[Part]:
        config = self.config
        width = config.hidden_size
        bias = config.multimodal_projector_bias
        if config.projector_hidden_act not in GELUS:
            raise self.refusal("projector_hidden_act", config.projector_hidden_act, "libmtmd always takes GELU there")
        if config.vision_feature_layer not in (-1, [-1], self.layer_count, [self.layer_count]):
            raise self.refusal("vision_feature_layer", config.vision_feature_layer, "libmtmd takes the last layer")
        return (
            Convolution("v.patch_embd", 3, width, config.patch_size, bias=False),
            Norm("v.pre_ln", width),
            Norm("mm.input_norm", width),
            Linear("mm.patch_merger", width * self.merge_size**2, width),
            Linear("mm.1", width, self.text_width, bias=bias),
            Linear("mm.2", self.text_width, self.text_width, bias=bias),
        )

    def layer(self) -> Sequence[Part]:
        width = self.config.hidden_size
        pairs = interleaved_order(self.config.head_size)
        return (
            Norm("ln1", width),
            Linear("attn_q", width, width, head_order=pairs),
            Linear("attn_k", width, width, head_order=pairs),
            Linear("attn_v", width, width),
            Linear("attn_out", width, width),
            Norm("ln2", width),
            *gated_mlp(width, self.config.intermediate_size),
        )

    def metadata(self) -> Metadata:
        return super().metadata() | {
            "vision.image_size": self.config.image_size,
            "vision.spatial_merge_size": self.merge_size,
            "vision.preproc_image_size": self.images.size.longest_edge or 1024,
        }

    def remarks(self) -> Iterator[Remark]:
        yield from super().remarks()
        # transformers gives the projector's norm the text model's epsilon. A smaller one changes nothing that shows.
        if (epsilon := self.text.config.rms_norm_eps) > self.epsilon:
            yield Remark(f"rms_norm_eps is {epsilon:g}, but libmtmd takes {self.epsilon:g} for the projector's norm")


def from_params(params: Mapping[str, Any]) -> tuple[dict[str, Any], ImageSettings]:
    """A wrapper's config and the image settings, from the `vision_encoder` of Mistral's params.json."""
    encoder = params["vision_encoder"]
    if encoder.get("mm_projector_id") != "patch_merge" or not encoder.get("add_pre_mm_projector_layer_norm"):
        raise ArchError(
            "params.json: a vision_encoder without the mm_projector_id patch_merge and add_pre_mm_projector_layer_norm "
            "is not supported."
        )
    wrapper = {
        "model_type": "mistral3",
        "vision_config": {**encoder, "hidden_act": "silu"},
        "spatial_merge_size": encoder.get("spatial_merge_size", 1),
        "multimodal_projector_bias": encoder.get("adapter_bias", True),
    }
    images = {
        "size": {"longest_edge": encoder.get("max_image_size") or encoder.get("image_size")},
        # mistral-common has no setting for these.
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    }
    return wrapper, ImageSettings.of(images, "params.json")
