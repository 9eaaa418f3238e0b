"""Kimi K2.5's tower, MoonViT."""

from collections.abc import Iterator, Mapping, Sequence

from arch.base.component import Part
from arch.base.config import Heads, Layers, NonNegative, Width, aliased
from arch.base.output import Metadata, Remark
from arch.base.scope import Inventory
from arch.repack import Repacker, Source, evens_then_odds, reorder_heads
from arch.towers.config import PatchSide, VisionConfig
from arch.towers.parts import Convolution, Joined, Linear, Norm, Table, plain_mlp
from arch.towers.tower import Tower

_PATCHES_ON_ONE_SIDE = 512  # the most, in libmtmd


class KimiVisionConfig(VisionConfig):
    """Each key under transformers' name, and under Moonshot's."""

    hidden_size: Width = aliased(1152, "vt_hidden_size", "hidden_size")
    intermediate_size: Width = aliased(4304, "vt_intermediate_size", "intermediate_size")
    num_hidden_layers: Layers = aliased(27, "vt_num_hidden_layers", "num_hidden_layers")
    num_attention_heads: Heads = aliased(16, "vt_num_attention_heads", "num_attention_heads")
    patch_size: PatchSide = 14
    pos_emb_height: Heads = aliased(64, "init_pos_emb_height", "pos_emb_height")
    pos_emb_width: Heads = aliased(64, "init_pos_emb_width", "pos_emb_width")
    merge_kernel_size: PatchSide = 2
    projection_layer_norm_eps: NonNegative = aliased(1e-5, "projector_ln_eps", "projection_layer_norm_eps")


class KimiTower(Tower[KimiVisionConfig]):
    architectures = ["KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration"]
    model_types = ["kimi_k25"]
    projector_type = "kimik25"
    config_type = KimiVisionConfig
    layer_prefix = "vision.layers.{}."
    wrapper_keys = ("projection_layer_norm_eps",)
    required_settings = {
        "mm_projector_type": "patchmerger",
        "merge_type": "sd2_tpool",
        "pos_emb_type": "divided_fixed",
        "projector_hidden_act": "gelu",
    }
    # Moonshot counts norms and the MLP's matrices from 0, and transformers from 1.
    renames = {
        r"(encoder\.blocks\.\d+\.(norm|mlp\.fc))1\.": r"\g<1>2.",
        r"(encoder\.blocks\.\d+\.(norm|mlp\.fc))0\.": r"\g<1>1.",
        r"\.encoder\.blocks\.": ".layers.",
        r"\.encoder\.": ".",
        r"\.wo\.": ".attn.proj.",
        r"pos_emb\.weight$": "pos_emb.position_embeddings",
        r"^mm_projector\.proj\.0\.": "mm_projector.in_proj.",
        r"^mm_projector\.proj\.2\.": "mm_projector.out_proj.",
    }
    replacements = {
        "v.patch_embd": "vision.patch_embed.proj",
        "v.position_embd.weight": "vision.patch_embed.pos_emb.position_embeddings",
        "v.post_ln": "vision.final_layernorm",
        "mm.input_norm": "mm_projector.pre_norm",
        "mm.1": "mm_projector.in_proj",
        "mm.2": "mm_projector.out_proj",
        "ln1": "norm1",
        **{f"attn_{side}": f"attn.{side}_proj" for side in "qkv"},
        "attn_out": "attn.proj",
        "ln2": "norm2",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
    }
    needed_tensors = (
        *("v.patch_embd.weight", "v.patch_embd.bias", "v.position_embd.weight", "v.post_ln.weight", "v.post_ln.bias"),
        *("mm.input_norm.weight", "mm.input_norm.bias", "mm.1.weight", "mm.1.bias", "mm.2.weight", "mm.2.bias"),
    )
    unread_keys = ("vision.image_min_pixels",)
    epsilon = 1e-5

    @property
    def merge_size(self) -> int:
        return self.config.merge_kernel_size

    def restore(self, inventory: Inventory) -> Mapping[str, Repacker]:
        """Moonshot fuses Q, K and V, and rotates adjacent rows where transformers rotates halves."""
        width, size = self.config.hidden_size, self.config.head_size
        halves = evens_then_odds(size)
        restored = {}
        for name, shape in inventory.items():
            if ".wqkv." in name and shape[0] == 3 * width:
                for place, side in enumerate("qkv"):
                    rows = Source(name, shape).slice(0, place * width, (place + 1) * width)
                    own_name = name.replace(".wqkv.", f".attn.{side}_proj.")
                    restored[own_name] = rows if side == "v" else reorder_heads(rows, halves)
        return restored

    def parts(self) -> Sequence[Part]:
        config, width = self.config, self.config.hidden_size
        merged = width * self.merge_size**2
        return (
            Convolution("v.patch_embd", 3, width, config.patch_size),
            Table("v.position_embd.weight", (config.pos_emb_height, config.pos_emb_width, width)),
            Norm("v.post_ln", width, bias=True),
            Norm("mm.input_norm", width, bias=True),
            Linear("mm.1", merged, merged, bias=True),
            Linear("mm.2", merged, self.text_width, bias=True),
        )

    def layer(self) -> Sequence[Part]:
        width, half = self.config.hidden_size, self.config.head_size // 2
        # transformers' frequencies take turns between the axes. libmtmd has one axis after the other, in pairs.
        order = [turn + partner for axis in (0, 1) for turn in range(axis, half, 2) for partner in (0, half)]
        queries, keys = (Linear(name, width, width, bias=True, head_order=order) for name in ("attn_q", "attn_k"))
        return (
            Norm("ln1", width, bias=True),
            Joined("attn_qkv", (queries, keys, Linear("attn_v", width, width, bias=True))),
            Linear("attn_out", width, width, bias=True),
            Norm("ln2", width, bias=True),
            *plain_mlp(width, self.config.intermediate_size),
        )

    def metadata(self) -> Metadata:
        per_patch = self.config.patch_size**2
        return super().metadata() | {
            "vision.image_size": self.config.pos_emb_height * self.config.patch_size,
            "vision.projector.scale_factor": self.merge_size,
            **self.images.pixel_limits(per_patch, self.images.max_patches * per_patch),
        }

    def remarks(self) -> Iterator[Remark]:
        config, images = self.config, self.images
        yield from super().remarks()
        if config.projection_layer_norm_eps != self.epsilon:
            yield Remark(
                f"projector_ln_eps / projection_layer_norm_eps is {config.projection_layer_norm_eps:g}, but libmtmd "
                f"takes the tower's {self.epsilon:g} there too"
            )
        if config.pos_emb_height != config.pos_emb_width:
            yield Remark("pos_emb_width differs from pos_emb_height, and transformers reads such a table otherwise")
        if (limit := images.patch_limit_on_one_side or images.size.max_height) not in (None, _PATCHES_ON_ONE_SIDE):
            yield Remark(
                f"{images.file_name}: patch_limit_on_one_side / size.max_height is {limit}, but libmtmd always takes "
                f"{_PATCHES_ON_ONE_SIDE}"
            )
