"""What mlx-lm renames, splits, transposes, shifts and drops when it saves a model.

Its stacked experts need nothing here: the replacement tables know them.
"""

import re
from collections.abc import Iterator, Sequence

from arch.base.output import Remark
from arch.base.scope import Inventory
from arch.layouts import Restored
from arch.repack import Concat, Repacker, Shape, Source, zeros

FIRST_NORM = "model.layers.0.input_layernorm.weight"
_SHIFTED_NORM = re.compile(r"model\.(.*\.(input_layernorm|post_attention_layernorm|q_norm|k_norm)|norm)\.weight")
_KIMI_CONVOLUTION = re.compile(r"(.*\.self_attn\.[qkv]_conv)\.conv\.weight")

_Tensors = Iterator[tuple[str, Repacker]]


def restore(inventory: Inventory) -> Restored:
    """Nothing for a checkpoint from another library. A tensor of an unexpected shape is left for binding to report."""
    steps = (_latent_expansions, _delta_nets, _delta_attention, _gemma_experts)
    return {name: repacker for step in steps for name, repacker in step(inventory)}


def may_hide_shifted_norms(inventory: Inventory) -> bool:
    """Whether this is a model whose norms mlx-lm shifts, without the transposed convolutions that would show it."""
    has_delta_nets = any(name.endswith(".linear_attn.conv1d.weight") for name in inventory)
    return has_delta_nets and FIRST_NORM in inventory and not any(_delta_nets(inventory))


def unshifted_norms(inventory: Inventory) -> Restored:
    norms = [Source(name, shape) for name, shape in inventory.items() if _SHIFTED_NORM.fullmatch(name)]
    return {norm.name: norm.add(-1) for norm in norms if len(norm.shape) == 1}


def dropped_routing_biases(model_types: Sequence[str], inventory: Inventory) -> tuple[Restored, list[Remark]]:
    """mlx-lm runs ERNIE without the bias on its choice of experts, and does not save it."""
    if "ernie4_5_moe" not in model_types or any(name.endswith("e_score_correction_bias") for name in inventory):
        return {}, []
    suffix = "switch_mlp.up_proj.weight"
    restored = {
        f"{name.removesuffix(suffix)}moe_statics.e_score_correction_bias": zeros(1, *shape[:1])
        for name, shape in inventory.items()
        if name.endswith(suffix) and len(shape) == 3
    }
    warning = Remark(
        "mlx-lm dropped e_score_correction_bias when it saved this model: the file chooses experts without it, as "
        "MLX does, and not as the original checkpoint"
    )
    return restored, [warning] if restored else []


def _latent_expansions(inventory: Inventory) -> _Tensors:
    """kv_b_proj is split by head into its keys, which are transposed, and its values."""
    for name, shape in inventory.items():
        attention = name.removesuffix("embed_q.weight")
        if attention == name or len(shape) != 3:
            continue
        heads, latent, _ = shape
        values = Source(f"{attention}unembed_out.weight", inventory.get(f"{attention}unembed_out.weight", ()))
        if len(values.shape) == 3 and (values.shape[0], values.shape[2]) == (heads, latent):
            by_head = Concat((Source(name, shape).transpose(), values), axis=1)
            yield f"{attention}kv_b_proj.weight", by_head.reshape(heads * by_head.shape[1], latent)


def _delta_nets(inventory: Inventory) -> _Tensors:
    """Qwen's convolutions are transposed, and 1 is added to its norms. mlx-lm itself tells the second by the first."""
    convolutions = [
        Source(name, shape)
        for name, shape in inventory.items()
        if name.endswith(".linear_attn.conv1d.weight") and _has_channels_last(shape)
    ]
    # Qwen4 has other norms, and mlx-lm has no rule for those.
    if not convolutions or FIRST_NORM not in inventory:
        return
    for convolution in convolutions:
        yield convolution.name, _channels_first(convolution)
    yield from unshifted_norms(inventory).items()


def _delta_attention(inventory: Inventory) -> _Tensors:
    """Kimi-Linear's convolutions are renamed and transposed, and its routing bias leaves the router."""
    candidates = (name for name in inventory if name.endswith(".conv.weight"))  # far faster than the pattern
    convolutions = [match for match in map(_KIMI_CONVOLUTION.fullmatch, candidates) if match]
    for match in convolutions:
        if len(shape := inventory[match.string]) == 3 and shape[2] == 1:
            yield f"{match[1]}1d.weight", _channels_first(Source(match.string, shape))
    for name, shape in inventory.items():
        if convolutions and name.endswith(".mlp.e_score_correction_bias"):
            yield name.replace(".mlp.", ".mlp.gate."), Source(name, shape)


def _gemma_experts(inventory: Inventory) -> _Tensors:
    for name, shape in inventory.items():
        if ".experts.switch_glu." in name:
            yield name.replace(".switch_glu.", "."), Source(name, shape)


def _has_channels_last(shape: Shape) -> bool:
    return len(shape) == 3 and shape[1] > 1 and shape[2] == 1


def _channels_first(convolution: Source) -> Repacker:
    channels, kernel, _ = convolution.shape
    return convolution.reshape(channels, 1, kernel)
