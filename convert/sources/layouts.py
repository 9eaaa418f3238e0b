"""Weights that another library has arranged, as transformers would save them."""

from collections.abc import Mapping

from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.layouts import mistral, mlx
from convert.arrays import Scratch
from convert.containers.safetensors_file import saving_library
from convert.remarks import Remarks
from convert.sources.derived import restored
from convert.sources.weights import Weight

Weights = Mapping[str, Weight]


def from_mistral(weights: Weights, family: Family[DecoderConfig]) -> dict[str, Weight]:
    shapes = {name: weight.shape for name, weight in weights.items()}
    return restored(weights, mistral.restore(shapes, family.config.head_size))


def from_mlx(weights: Weights, family: Family[DecoderConfig], remarks: Remarks) -> dict[str, Weight]:
    """Weights that MLX has not touched stay as they are."""
    shapes = {name: weight.shape for name, weight in weights.items()}
    recipes = dict(mlx.restore(shapes))
    if recipes:
        remarks.note(f"{len(recipes):,} tensors, such as {min(recipes)}, are restored from MLX's layout")
    if mlx.may_hide_shifted_norms(shapes) and _are_norms_shifted(weights, remarks):
        recipes |= mlx.unshifted_norms(shapes)
    biases, warnings = mlx.dropped_routing_biases(family.model_types, shapes)
    remarks.add(warnings)
    return restored(weights, {**recipes, **biases})


def _are_norms_shifted(weights: Weights, remarks: Remarks) -> bool:
    """For a checkpoint that may be only half way back from MLX. transformers stores these norms around 0."""
    norm = weights[mlx.FIRST_NORM]
    is_mlx_file = norm.stored.file.name.endswith(".safetensors") and saving_library(norm.stored.file) == "mlx"
    has_mlx_names = norm.stored.name.startswith("language_model.model.") or any(
        ".switch_mlp." in name for name in weights
    )
    if not (is_mlx_file or has_mlx_names) or not _lies_around_one(norm):
        return False
    signs = "the checkpoint has passed through MLX, which adds 1 to the norms, but its conv1d is not in MLX's layout"
    if is_mlx_file:
        remarks.warn(f"{signs}; the norms lie around 1, so that 1 is taken off: check the model's answers")
    else:
        remarks.warn(f"{signs}; if the norms still have that 1, the file is garbage: convert MLX's own files")
    return is_mlx_file


def _lies_around_one(norm: Weight) -> bool:
    norm.check()
    return 0 not in norm.shape and bool(norm.f32_rows(0, 1, Scratch()).mean() > 0.5)
